"""Reduces what modules and taps give, and hooks the gradients that will reach it.

That is done at once, since an in-place op may follow. Only the hooks keep the result alive, so a
forward pass that is never differentiated, as in evaluation, is forgotten by itself.
"""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from gradsight._capture.assembler import StepAssembler
from gradsight._capture.events import Axes, LayerCall, next_turn
from gradsight._capture.patches import temporarily
from gradsight._core.facts import LayerFacts, TensorFacts
from gradsight._core.identity import IdentityMap
from gradsight._core.tensors import INPUT, OUTPUT
from .. import compat
from ..rnn import side_pass
from ..tensors import sharding
from ..tensors.values import values_of
from . import autograd_graph, layers, running
from .causes import Causes
from .grad_accumulation import GradAccumulation
from .inside_compiled import InsideCompiled
from .names import Names
from .passes import Forward
from .running import ModuleCall


class _Thread(threading.local):
    def __init__(self) -> None:
        self.forward: Forward | None = None
        self.names: list[str] = []  # of the calls under way
        self.loose: dict[str, Forward] = {}  # by name, the latest that no gradient can reach


class Calls:
    """`begin_forward` is given an outermost module, or None for a tap, and says if to record it."""

    def __init__(
        self,
        steps: StepAssembler,
        names: Names,
        causes: Causes,
        gradients: GradAccumulation,
        begin_forward: Callable[[Any | None], bool],
    ) -> None:
        self._steps, self._observer, self._names = steps, steps.observer, names
        self._gradients, self._begin_forward = gradients, begin_forward
        self._causes, self._this_thread = causes, _Thread()
        self._data_parallel_calls: set[object] = set()  # the turns of those under way
        self._postponed: IdentityMap[int] = IdentityMap()  # modules that will be recomputed
        self._ran_unseen: set[object] = set()  # ids of such modules, and names of such taps
        self.inside_compiled = InsideCompiled(steps, self._within)

    def begin(self, under_way: ModuleCall, args: Any, kwargs: Any) -> Callable[[Any], None] | None:
        """Start to record a module's call. Returns what to call with its result, or None."""
        thread, module = self._this_thread, under_way.module
        if running.this_thread.side_pass not in (None, self):
            return None
        if compat.is_in_custom_function():  # reentrant checkpointing will call it again
            self._ran_unseen.add(id(module))
            return lambda _: self._postponed.__setitem__(module, next_turn())
        if not thread.forward and self._is_recomputed(id(module)):
            return None
        original = self._names.original(module)
        outer = thread.forward
        if original is not module and not (outer and outer.is_replica):
            outer = None  # a replica makes a forward pass of its own, on any thread
        if not (outer or (torch.is_grad_enabled() and self._begin_forward(original))):
            return None
        name = self._names.of(original)
        if name is None:
            return None
        looks_inside = False
        if compat.is_compiled(module):
            self._causes.compiled.add(name)
            if not running.this_thread.side_pass:
                looks_inside = self._observer.wants_inside_compiled
        if outer and thread.names[-1:] == [name]:  # its wrapper is being recorded, under this name
            if looks_inside:
                return self.inside_compiled.begin(outer, name, module, args, kwargs)
            return None
        forward = outer or Forward(self._observer)
        forward.is_replica |= original is not module
        # nn.DataParallel has the whole batch, of which each replica has a part.
        is_silent = not outer and forward.is_replica and bool(self._data_parallel_calls)
        given = layers.arguments(args, kwargs)
        stem = name
        if self._names.is_root(original) and not is_silent:
            self._add_outputs(forward, forward.add_call(name + INPUT), given, None, follows=False)
            stem += OUTPUT
        inputs = tuple(filter(None, map(forward.makers.get, given.values())))
        is_recurrent = isinstance(module, torch.nn.RNNBase) and self._observer.wants_layer(name)
        loop = side_pass.begin(module, args, kwargs) if is_recurrent else None
        end_inside = None
        if looks_inside:
            end_inside = self.inside_compiled.begin(forward, name, module, args, kwargs)
        earlier, thread.forward, began = thread.forward, forward, next_turn()
        if isinstance(module, torch.nn.DataParallel):
            self._data_parallel_calls.add(began)
        thread.names.append(name)

        def end(result: Any) -> None:
            thread.names.pop()
            thread.forward = earlier
            self._data_parallel_calls.discard(began)
            if is_silent:
                return
            if end_inside:
                end_inside(result)
            turn, parts = self._postponed.pop(module, None), layers.parts(result)
            call = forward.add_call(stem, facts := layers.facts(module), inputs, turn)
            self._add_outputs(forward, call, parts, module, began)
            if self._observer.wants_layer(stem):
                self._observer.describe_settings(stem, layers.settings, module)
                call.measures += (*under_way.measures, *layers.inference_mode(module))
            if facts.role == "lookup":
                call.ids = layers.ids_among(given.values())
            if loop and result is not None:
                loop.end(result)
                forward.loops[call] = loop, list(parts)
            if not outer:
                self._close(forward, name)

        return end

    def tap(self, value: Any, name: str) -> None:
        self._steps.expect_tap(name)
        if running.this_thread.side_pass not in (None, self):
            return
        outer = self._this_thread.forward
        if compat.is_in_custom_function():
            self._ran_unseen.add(name)
            return
        if not outer and self._is_recomputed(name):
            return
        if outer or (torch.is_grad_enabled() and self._begin_forward(None)):
            forward = outer or Forward(self._observer)
            self._add_outputs(forward, forward.add_call(name), {"": value}, None)
            if not outer:
                self._close(forward, name)

    def loose(self) -> list[Forward]:
        """The forward passes that no gradient can reach, and that count all the same."""
        return list(self._this_thread.loose.values())

    def forget_loose(self) -> None:
        self._this_thread.loose = {}

    @contextmanager
    def _within(self, forward: Forward, name: str) -> Iterator[None]:
        with (
            temporarily(self._this_thread, forward=forward, names=[name]),
            temporarily(running.this_thread, side_pass=self),
        ):
            yield

    def _is_recomputed(self, subject: object) -> bool:
        """Whether checkpointing is repeating a module or a tap whose first call was seen."""
        return subject not in self._ran_unseen and compat.is_recomputing()

    def _close(self, forward: Forward, name: str) -> None:
        forward.makers.clear()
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
                with self._observer.guard(f"recording the activation of {name!r}"):
                    self._add_output(forward, call, part, tensor, module, axes)
            if follows and tensor.requires_grad:
                if tensor.grad_fn is None:
                    self._hook_leaf(tensor, weakref.ref(forward), call, part)
                else:
                    forward.is_hooked = True
                    _hook(tensor, _Receiver(self._gradients, forward, call, part))

    def _add_output(
        self, forward: Forward, call: LayerCall, part: str, tensor: Any, module: Any, axes: Axes
    ) -> None:
        call.add_output(values_of(tensor), part, axes.of_pairs() if tensor.is_complex() else axes)
        if not self._observer.wants_name(call.name + part):
            return  # it has turned out to be past a limit
        autograd_graph.label(tensor, call, part)
        if isinstance(call.facts, LayerFacts) and call.facts.role is None:
            last = autograd_graph.activation_of(tensor.grad_fn)
            self._steps.describe(call.name + part, LayerFacts(activation=last))
        if sharding.may_be_used():
            weight = compat.own_weight(module) if module is not None else None
            if place := sharding.tensor_parallel_place(weight):
                self._observer.describe("", tensor_parallel=place)
            if sharding.splits_neurons(module, weight, tensor, forward.shard_widths):
                self._steps.describe(call.name + part, TensorFacts(neuron_shards=True))

    def _hook_leaf(
        self, leaf: Any, alive: "weakref.ref[Forward]", call: LayerCall, part: str
    ) -> None:
        """Hook an output that is a leaf. Other forward passes' gradients fire its hook too."""

        def receive(gradient: Any) -> None:
            if (forward := alive()) and self._gradients.is_reached(forward):
                self._gradients.note_gradient(forward, call, part, gradient)

        weakref.finalize(alive(), leaf.register_hook(receive).remove)


@dataclass(slots=True)
class _Receiver:
    """A tensor's hook. One object, where a partial would be three."""

    gradients: GradAccumulation
    forward: Forward
    call: LayerCall
    part: str

    def __call__(self, gradient: Any) -> None:
        self.gradients.note_gradient(self.forward, self.call, self.part, gradient)


def _hook(tensor: Any, receive: Callable[[Any], None]) -> None:
    """An in-place op on a view drops the view's hook, so we also hook the base tensor."""
    tensor.register_hook(receive)
    base = compat.base_of(tensor)
    if base is None or base.grad_fn is None or not base.is_contiguous():
        return
    fired: list[bool] = []
    alias, version = tensor.detach(), compat.version(tensor)
    alias.data = alias.new_empty(0)  # it still counts versions, and keeps no memory alive
    layout = tensor.shape, tensor.stride(), tensor.storage_offset() - base.storage_offset()

    def through_base(gradient: Any) -> None:
        if not fired and compat.version(alias) != version and gradient is not None:
            whole = gradient.contiguous()
            receive(whole.as_strided(*layout[:2], layout[2] + whole.storage_offset()))

    tensor.register_hook(lambda _: fired.append(True))
    base.register_hook(through_base)
