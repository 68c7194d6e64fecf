"""Tells the listeners when an optimizer begins and ends a step."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gradsight._adapters.torch import compat
from gradsight._adapters.torch.record import hook_set
from gradsight._capture.patches import Patches
from gradsight._core.source import live_frames


class _State:
    # Optimizers wrap and extend one another, and only the outermost call is the step. It is known
    # by its frame, since a step that raises runs no closing hook.
    frame: Any = None
    begun = 0


def install(patches: Patches, cleanup: ExitStack) -> None:
    cleanup.enter_context(register_optimizer_step_pre_hook(_before))
    cleanup.enter_context(register_optimizer_step_post_hook(_after))
    patches.wrap(torch.optim.Optimizer, "add_param_group", _add_param_group)
    compat.skip_frame(patches.wrap(torch.amp.GradScaler, "step", _scaled_step))
    compat.skip_frame(compat.STEP_WITH_HOOKS)  # the step inside it is still compiled


def is_stepping() -> bool:
    return _State.frame is not None and _State.frame in live_frames()


@compat.uncompiled
def _before(optimizer: Any, *_: Any) -> None:
    if torch.compiler.is_compiling() or hook_set.at_work() or is_stepping():
        return
    _State.frame = compat.step_frame()
    _State.begun += 1
    hook_set.broadcast(
        "reading the weights before a step", lambda each: each.begin_update(optimizer)
    )


@compat.uncompiled
def _after(optimizer: Any, *_: Any) -> None:
    if torch.compiler.is_compiling():
        _note_compiled(optimizer)
    elif _State.frame is compat.step_frame():
        _State.frame = None
        # A fused optimizer is called for an overflowing step too, and told to skip it.
        _end(optimizer, skipped=getattr(optimizer, "found_inf", 0))


@compat.run_by_compiler
def _note_compiled(optimizer: Any) -> None:
    """A step with no graph break in it runs no hook. PyTorch's own optimizers all have one."""
    hook_set.broadcast("noting a compiled optimizer", lambda listener: listener.lose(optimizer))


@compat.uncompiled
def _end(optimizer: Any, skipped: Any) -> None:
    hook_set.broadcast("reading a training step", lambda each: each.end_update(optimizer, skipped))


@compat.skip_frame
def _scaled_step(
    original: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any
) -> Any:
    begun = _State.begun
    result = original(scaler, optimizer, *args, **kwargs)
    if _State.begun == begun and scaler.is_enabled() and not hook_set.at_work():
        inner = getattr(optimizer, "optimizer", optimizer)
        hook_set.broadcast("reading a skipped step", lambda each: each.begin_update(inner))
        _end(inner, skipped=1)
    return result


def _add_param_group(original: Callable[..., None], optimizer: Any, param_group: Any) -> None:
    original(optimizer, param_group)
    hook_set.broadcast("noting an optimizer", lambda listener: listener.expect(optimizer))
