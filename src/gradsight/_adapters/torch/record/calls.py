"""Reduces what modules and taps give, and hooks the gradients that will reach it.

That is done at once, since an in-place op may follow. Only the hooks keep the result alive, so a
forward pass that is never differentiated, as in evaluation, is forgotten by itself.
"""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from gradsight._capture.assembler import StepAssembler
from gradsight._capture.events import LayerCall, next_turn
from gradsight._core.facts import LayerFacts
from gradsight._core.identity import IdentityMap
from gradsight._core.tensors import INPUT, OUTPUT
from .. import compat
from ..rnn import side_pass
from ..tensors.values import values_of
from . import layers, running, targets
from .grad_accumulation import Forward, GradAccumulation
from .names import Names


class _Thread(threading.local):
    def __init__(self) -> None:
        self.forward: Forward | None = None
        self.names: list[str] = []  # of the calls under way
        self.loose: dict[str, Forward] = {}  # the latest of each that no gradient can reach


class Calls:
    """`begin_forward` is given an outermost module, or None for a tap, and says if to record it."""

    def __init__(
        self,
        steps: StepAssembler,
        names: Names,
        gradients: GradAccumulation,
        begin_forward: Callable[[Any | None], bool],
    ) -> None:
        self._steps, self._observer, self._names = steps, steps.observer, names
        self._gradients, self._begin_forward = gradients, begin_forward
        self._this_thread = _Thread()
        self._postponed: IdentityMap[int] = IdentityMap()  # modules that will be recomputed

    def begin(self, module: Any, args: Any, kwargs: Any) -> Callable[[Any], None] | None:
        """Returns what to call with the module's result."""
        thread = self._this_thread
        if compat.is_in_custom_function():
            return lambda _: self._postponed.__setitem__(module, next_turn())
        if not (thread.forward or (torch.is_grad_enabled() and self._begin_forward(module))):
            return None
        name = self._names.of(module)
        if name is None or thread.names[-1:] == [name]:  # a wrapper has spoken for it
            return None
        is_outermost, forward = thread.forward is None, thread.forward or Forward(self._observer)
        given = layers.parts([*args, *kwargs.values()] if len(args) + len(kwargs) == 1 else {})
        given = given or layers.parts(args) | layers.parts(kwargs)
        stem = name
        if self._names.is_root(module):
            self._add_outputs(forward, forward.add_call(name + INPUT), given, None, follows=False)
            stem += OUTPUT
        inputs = [forward.makers[x] for x in given.values() if x in forward.makers]
        is_recurrent = isinstance(module, torch.nn.RNNBase) and self._observer.wants_layer(name)
        loop = side_pass.begin(module, args, kwargs) if is_recurrent else None
        thread.forward, began = forward, next_turn()
        thread.names.append(name)

        def end(result: Any) -> None:
            thread.names.pop()
            thread.forward = None if is_outermost else forward
            turn, parts = self._postponed.pop(module, None), layers.parts(result)
            call = forward.add_call(stem, layers.facts(module), inputs, turn)
            self._add_outputs(forward, call, parts, module, began)
            if loop and result is not None:
                loop.end(result)
                forward.loops[call] = loop, list(parts)
            if is_outermost:
                self._close(forward, name)

        return end

    def tap(self, value: Any, name: str) -> None:
        self._steps.expect_tap(name)
        outer = self._this_thread.forward
        if compat.is_in_custom_function():
            return
        if outer or (torch.is_grad_enabled() and self._begin_forward(None)):
            forward = outer or Forward(self._observer)
            self._add_outputs(forward, forward.add_call(name), {"": value}, None)
            if not outer:
                self._close(forward, name)

    def take_loose(self) -> list[Forward]:
        loose, self._this_thread.loose = self._this_thread.loose, {}
        return list(loose.values())

    def _close(self, forward: Forward, name: str) -> None:
        if not (forward.is_hooked or running.backward_pass()):  # a recomputation may be cut short
            self._this_thread.loose[name] = forward

    def _add_outputs(
        self,
        forward: Forward,
        call: LayerCall,
        parts: dict[str, Any],
        module: Any | None,
        began: float = float("inf"),
        follows: bool = True,
    ) -> None:
        """`began` is the turn at which the module was called. `follows` hooks the gradients."""
        for part, tensor in parts.items():
            name, axes = call.name + part, layers.axes(module, tensor.ndim, forward.feature_axes)
            forward.feature_axes[tensor.ndim] = axes.feature
            maker = forward.makers.get(tensor)
            if maker is None or maker[0].turn < began:  # else it only hands on a sublayer's output
                forward.makers[tensor] = call, part
            if self._observer.wants_name(name):
                call.add_output(values_of(tensor), part, axes)
                targets.label(tensor, call, part)
                if isinstance(call.facts, LayerFacts) and call.facts.role is None:
                    last = targets.activation_of(tensor.grad_fn)
                    self._steps.describe(name, LayerFacts(activation=last))
            if follows and tensor.requires_grad:
                forward.is_hooked = True
                _hook(tensor, partial(self._gradients.note_gradient, forward, call, part))


def _hook(tensor: Any, receive: Callable[[Any], None]) -> None:
    """An in-place op on a view drops the view's hook, so we also hook the base tensor."""
    base, is_leaf, fired = compat.base_of(tensor), tensor.grad_fn is None, False

    def directly(gradient: Any) -> None:
        nonlocal fired
        fired = True
        if is_leaf:  # a parameter that is handed on would gather hooks for good
            handle.remove()
        receive(gradient)

    handle: Any = tensor.register_hook(directly)
    if base is None or base.grad_fn is None or not base.is_contiguous():
        return
    alias, version = tensor.detach(), compat.version(tensor)
    layout = tensor.shape, tensor.stride(), tensor.storage_offset() - base.storage_offset()

    def through_base(gradient: Any) -> None:
        if not fired and compat.version(alias) != version and gradient is not None:
            whole = gradient.contiguous()
            receive(whole.as_strided(*layout[:2], layout[2] + whole.storage_offset()))

    base.register_hook(through_base)
