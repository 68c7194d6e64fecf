"""Tells the listeners when an optimizer begins and ends a step."""

from functools import partial
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gradsight._capture.patches import Original, Patches
from gradsight._core.guard import is_own_code
from .. import compat
from . import causes
from .listener import FORWARD_LOG, HOOKS, is_stepping, wants_incidents
from .running import is_capturing, is_off_limits, this_thread


def install(patches: Patches) -> None:
    patches.enter_context(register_optimizer_step_pre_hook(_before))
    patches.enter_context(register_optimizer_step_post_hook(_after))
    patches.wrap(torch.optim.Optimizer, "add_param_group", _add_param_group)
    compat.skip_frame(patches.wrap(torch.amp.GradScaler, "step", _scaled_step))
    compat.skip_frame(compat.STEP_WITH_HOOKS)  # the step inside it is still compiled


@compat.uncompiled
def _before(optimizer: Any, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    """Begin a step. Where optimizers wrap or extend one another, the outermost call is it."""
    if torch.compiler.is_compiling() or is_own_code() or is_stepping():
        return None
    FORWARD_LOG.leave()
    this_thread.steps_begun += 1
    if is_capturing():
        HOOKS.warn("capture", causes.CAPTURE)
        return None
    this_thread.step_frame = compat.step_frame()
    has_closure = any(map(callable, [*args[1:], *kwargs.values()]))
    HOOKS.broadcast("beginning a step", lambda each: each.begin_update(optimizer, has_closure))
    if not has_closure:
        return None
    wrapped = partial(_wrap_closure, optimizer)
    return (args[0], *map(wrapped, args[1:])), {key: wrapped(x) for key, x in kwargs.items()}


def _wrap_closure(optimizer: Any, closure: Any) -> Any:
    """Tell the listeners when the closure ends, the last moment before the weights move."""

    @compat.skip_frame
    def evaluate(*args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        _end_closure(optimizer)
        return loss

    return evaluate if callable(closure) else closure


@compat.uncompiled
def _end_closure(optimizer: Any) -> None:
    if not torch.compiler.is_compiling():
        HOOKS.broadcast("reading a closure's gradients", lambda each: each.end_closure(optimizer))


@compat.uncompiled
def _after(optimizer: Any, *_: Any) -> None:
    if torch.compiler.is_compiling():
        _note_compiled(optimizer)
    elif this_thread.step_frame is compat.step_frame():
        this_thread.step_frame = None
        # A fused optimizer is called for an overflowing step too, and told to skip it.
        _end(optimizer, skipped=getattr(optimizer, "found_inf", 0))


@compat.run_by_compiler
def _note_compiled(optimizer: Any) -> None:
    """A step with no graph break in it runs no hook. PyTorch's own optimizers all have one."""
    HOOKS.broadcast(
        "noting a compiled optimizer", lambda listener: listener.note_compiled_step(optimizer)
    )


@compat.uncompiled
def _end(optimizer: Any, skipped: Any) -> None:
    HOOKS.broadcast("reading a training step", lambda each: each.end_update(optimizer, skipped))
    if FORWARD_LOG.has_no_model and wants_incidents():
        FORWARD_LOG.enter_without_model()


@compat.skip_frame
def _scaled_step(original: Original, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    begun = this_thread.steps_begun
    this_thread.scaler = scaler if scaler.is_enabled() else None
    try:
        result = original(scaler, optimizer, *args, **kwargs)
    finally:
        this_thread.scaler = None
    if this_thread.steps_begun == begun and scaler.is_enabled() and not is_off_limits():
        inner = getattr(optimizer, "optimizer", optimizer)
        HOOKS.broadcast("reading a skipped step", lambda each: each.begin_update(inner))
        _end(inner, skipped=1)
    return result


def _add_param_group(original: Original, optimizer: Any, param_group: Any) -> None:
    original(optimizer, param_group)
    HOOKS.broadcast("noting an optimizer", lambda listener: listener.expect(optimizer))
