"""Leads each call of a module through the listeners, on the steps that they may record."""

import sys
from functools import partial
from typing import Any

import torch

from gradsight._capture.patches import Patches
from gradsight._core.identity import IdentityMap
from .. import compat
from .listener import FORWARD_LOG, FUNCTIONS, HOOKS, wants_incidents
from .running import ModuleCall, backward_pass, is_off_limits, this_thread

_has_weights: IdentityMap[bool] = IdentityMap()


def install(patches: Patches) -> None:
    patches.replace(torch.nn.Module, compat.DETOUR, _Detour())


def tap(value: Any, name: str) -> None:
    if isinstance(value, torch.Tensor) and _can_read():
        with compat.without_modes():
            HOOKS.broadcast(f"tapping {name!r}", lambda listener: listener.calls.tap(value, name))


def note_compiled_tap(name: str) -> None:
    HOOKS.broadcast(f"tapping {name!r}", lambda listener: listener.steps.expect_tap(name))


class _Detour:
    """Replaces `Module._compiled_call_impl`, so that a module calls `_call` when we want it to.

    At other times it gives what the module itself holds, which is None as a rule.
    """

    def __get__(self, module: Any, _: type) -> Any:
        if module is None:
            return None
        is_compiled = torch.compiler.is_compiling() or compat.compiler_callback()
        # The compiler's guards read it too, and must find what they found before the watch.
        if is_compiled or not _is_of_interest() or not compat.is_calling(sys._getframe(1)):
            return module.__dict__.get(compat.DETOUR)
        return partial(_call, module)

    def __set__(self, module: Any, compiled: Any) -> None:
        """Makes this a data descriptor, which comes before what `module.compile()` stores."""
        module.__dict__[compat.DETOUR] = compiled


def _is_of_interest() -> bool:
    if not this_thread.calls and wants_incidents():
        return _can_read()
    return any(listener.is_awake for listener in HOOKS.listeners) and _can_read()


def _can_read() -> bool:
    if compat.is_in_transform():
        HOOKS.broadcast("noting a transform", lambda listener: listener.note_transform())
        return False
    return not (is_off_limits() or torch.jit.is_tracing())


def _call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if this_thread.calls or not (wants_incidents() and _is_model(module)) or backward_pass():
        return _observe(module, args, kwargs)
    return FORWARD_LOG.call_model(module, args, kwargs, partial(_observe, module, args, kwargs))


def _is_model(module: Any) -> bool:
    """Whether the module has weights. One without, such as a loss, is noted op by op."""
    if module not in _has_weights:
        _has_weights[module] = next(module.parameters(), None) is not None
    return _has_weights[module]


def _observe(module: Any, args: Any, kwargs: Any) -> Any:
    """Call the module, and have each listener that is awake record the call."""
    task, ends, call = f"capturing a {type(module).__name__}", [], ModuleCall(module)
    was_followed = FUNCTIONS.leave()
    for listener in (each for each in HOOKS.listeners if each.is_awake):
        with listener.observer.guard(task), compat.without_modes():
            if end := listener.calls.begin(call, args, kwargs):
                ends.append((listener, end))
    if this_thread.calls:
        this_thread.calls[-1].called.add(id(module))
    this_thread.calls.append(call)
    result, is_followed = None, bool(ends) and FUNCTIONS.is_of_interest(module)
    try:
        if is_followed:
            FORWARD_LOG.follow_compiler()
            FUNCTIONS.enter()
        result = compat.call_module(module, args, kwargs)
    finally:
        if is_followed:
            FUNCTIONS.leave()
            FUNCTIONS.end(call)
        this_thread.calls.pop()
        for listener, end in ends:
            with listener.observer.guard(task), compat.without_modes():
                end(result)
        if was_followed:
            FUNCTIONS.enter()
    return result


compat.skip_frame(_Detour.__get__)
