"""Summarises what modules and taps give, and hooks the gradients that will reach it.

That is done at once, since an in-place op may follow. Only the hooks keep the result alive, so a
forward pass that is never differentiated, as in evaluation, is forgotten by itself.
"""

import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any

import torch

from gradsight._adapters.torch import compat
from gradsight._adapters.torch.record import backward, hook_set, layers, targets
from gradsight._adapters.torch.rnn import side_pass
from gradsight._adapters.torch.tensors.values import values_of
from gradsight._core.errors import listing
from gradsight._core.identity import IdentityMap
from gradsight._core.observer import Draft
from gradsight._core.tensors import INPUT, OUTPUT, Tensor

if TYPE_CHECKING:
    from gradsight._adapters.torch.record.listener import Listener


@dataclass(eq=False)
class Call:
    """One call of a module or of `tap`. Its draft numbers it within its own forward pass."""

    stem: str
    repeat: str
    turn: int
    draft: Draft
    axes: dict[str, int] = field(default_factory=dict)  # of each part's neurons
    loop: Any = None


@dataclass(eq=False)
class Forward:
    """An outermost call, and all that it made."""

    calls: list[Call] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    makers: IdentityMap[str] = field(default_factory=IdentityMap)  # of its tensors
    axes: dict[int, int] = field(default_factory=lambda: {4: 1, 5: 1})  # the latest, by rank
    is_hooked: bool = False
    passes: int = 0  # how often it has been differentiated


class _Thread(threading.local):
    def __init__(self) -> None:
        self.forward: Forward | None = None
        self.names: list[str] = []


class Calls:
    def __init__(self, listener: "Listener") -> None:
        self._listener, self._observer = listener, listener.observer
        self._this_thread = _Thread()
        self._turns = count()
        self._postponed: IdentityMap[int] = IdentityMap()  # modules that will be recomputed
        self._taps: dict[str, bool] = {}  # whether each was seen in a step
        self.loose: dict[str, Forward] = {}  # the latest of each that no gradient can reach

    def begin(self, module: Any, args: Any, kwargs: Any) -> Callable[[Any], None] | None:
        """Returns what to call with the module's result."""
        thread, names = self._this_thread, self._listener.names
        if compat.is_in_custom_function():
            return lambda _: self._postponed.__setitem__(module, next(self._turns))
        if not (thread.forward or self._begins(module)):
            return None
        name = names.of(module)
        if name is None or thread.names[-1:] == [name]:  # a wrapper has spoken for it
            return None
        is_outermost, forward = thread.forward is None, thread.forward or Forward()
        given = layers.parts([*args, *kwargs.values()] if len(args) + len(kwargs) == 1 else {})
        given = given or layers.parts(args) | layers.parts(kwargs)
        inputs = [forward.makers[x] for x in given.values() if x in forward.makers]
        if is_root := names.is_root(module):
            self._note(forward, name + INPUT, given, None, next(self._turns))
        is_recurrent = isinstance(module, torch.nn.RNNBase) and self._observer.wants_layer(name)
        loop = side_pass.begin(module, args, kwargs) if is_recurrent else None
        thread.forward = forward
        thread.names.append(name)

        def end(result: Any) -> None:
            thread.names.pop()
            thread.forward = None if is_outermost else forward
            turn = self._postponed.pop(module, None) or next(self._turns)
            stem, facts = name + OUTPUT * is_root, {**layers.facts(module), "inputs": inputs}
            call = self._note(forward, stem, layers.parts(result), module, turn, facts)
            if loop and result is not None:
                loop.end(result)
                call.loop = loop
            if is_outermost:
                self._close(forward, name)

        return end

    def expect_tap(self, name: str) -> None:
        self._taps.setdefault(name, False)

    def tap(self, value: Any, name: str) -> None:
        self.expect_tap(name)
        forward = self._this_thread.forward
        if compat.is_in_custom_function():
            return
        if forward or self._begins(None):
            own = forward or Forward()
            self._note(own, name, {"": value}, self, next(self._turns))
            if not forward:
                self._close(own, name)

    def mark_seen(self, stems: set[str]) -> None:
        self._taps |= dict.fromkeys(stems.intersection(self._taps), True)

    def report_unused_taps(self) -> None:
        unused = [name for name, seen in self._taps.items() if not seen]
        if self._observer.clocks and (unused := list(filter(self._observer.wants_name, unused))):
            self._observer.warn(
                "taps",
                f"{listing(unused)} was tapped, but not in a recorded step, so it is not recorded. "
                "Call gs.tap on the way to the loss, outside no_grad and compiled code.",
            )

    def _begins(self, module: Any | None) -> bool:
        return torch.is_grad_enabled() and self._listener.begin_forward(module)

    def _close(self, forward: Forward, name: str) -> None:
        if not (forward.is_hooked or backward.under_way):  # a recomputation may be cut short
            self.loose[name] = forward

    def _note(
        self,
        forward: Forward,
        stem: str,
        parts: dict[str, Any],
        maker: Any | None,
        turn: int,
        facts: dict[str, Any] | None = None,
    ) -> Call:
        """`maker` is None for a model's inputs, whose gradients are not followed."""
        forward.counts[stem] += 1
        call = Call(stem, repeat_mark(forward.counts[stem]), turn, self._observer.draft())
        forward.calls.append(call)
        for part, tensor in parts.items():
            name = stem + call.repeat + part
            axis = layers.feature_axis(maker, tensor.ndim, forward.axes.get(tensor.ndim, -1))
            forward.axes[tensor.ndim] = call.axes[part] = axis
            forward.makers[tensor] = name
            if wanted := self._observer.wants_name(name):
                call.draft.add(Tensor(name, "activation", values_of(tensor), axis))
                function = targets.activation_of(tensor.grad_fn) if facts else None
                last = {"activation": function} if function else {}
                self._observer.describe(name, **(last | (facts or {})))
                targets.label(tensor, name)
            follows = wanted or isinstance(maker, torch.nn.RNNBase)
            if tensor.requires_grad and maker is not None:
                forward.is_hooked = True
                _hook(tensor, partial(self._on_gradient, forward, call, part if follows else None))
        return call

    def _on_gradient(self, forward: Forward, call: Call, part: str | None, gradient: Any) -> None:
        if self._listener in hook_set.listeners and gradient is not None:
            with hook_set.work(self._listener, f"reading the gradient of {call.stem!r}"):
                self._listener.passes.note_gradient(forward, call, part, gradient)


def repeat_mark(number: int) -> str:
    return f"#{number}" if number > 1 else ""


def _hook(tensor: Any, receive: Callable[[Any], None]) -> None:
    """Changing a view in place cuts its own hook out of the graph, so its base stands by."""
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
