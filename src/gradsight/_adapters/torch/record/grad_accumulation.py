"""Follows which backward passes each `.grad` holds, until a step applies it or it is zeroed."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch

from gradsight._capture.assembler import StepAssembler
from gradsight._capture.events import (
    BackwardPass,
    ForwardPass,
    LayerCall,
    NamedWeight,
    Update,
    next_turn,
)
from gradsight._core.facts import LayerFacts
from gradsight._core.identity import IdentityMap
from gradsight._core.observer import Draft, Observer
from .. import compat
from ..rnn.side_pass import Loop
from ..tensors import sharding
from ..tensors.values import as_number, values_of
from . import running, targets
from .running import Backward

_PASSES_TO_SEE_THE_STRUCTURE = 12  # by then each model of a GAN has had its turn

Mark = tuple[int, ...] | None  # tells one state of a parameter's `.grad` from another


class Forward(ForwardPass):
    """An outermost call of a module, and all that it made."""

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self.makers: IdentityMap[tuple[LayerCall, str]] = IdentityMap()  # of its tensors
        self.feature_axes = {4: 1, 5: 1}  # the latest, by rank
        self.loops: dict[LayerCall, tuple[Loop, list[str]]] = {}  # with their outputs' parts
        self.is_hooked = False  # a gradient can reach it
        self.was_differentiated = False


class TorchBackwardPass(BackwardPass):
    def __init__(self, observer: Observer, backward: Backward, is_recorded: bool) -> None:
        terms, loss = [sharding.local(root.detach()) for root in backward.roots], None
        is_partial = any(map(sharding.is_partial, backward.roots))
        if terms and not (backward.is_weighted or is_partial or terms[0].numel() != 1):
            loss = as_number(sum(terms[1:], terms[0]))
        super().__init__(observer, loss, as_number(backward.scale), is_recorded)
        self.is_scaled = isinstance(backward.scale, torch.Tensor)
        self.turn = next_turn()
        # Whole gradients, where another pass may add to them, or a recurrent layer needs them.
        self.kept: dict[LayerCall, dict[str, Any]] = {}
        # The norms of gradients that it found as a step had left them, by the parameters' ids.
        self.leftovers: dict[int, Any] = {}


@dataclass
class GradHistory:
    """The passes whose sum is one parameter's gradient."""

    passes: list[TorchBackwardPass] = field(default_factory=list)
    mark: Mark = None
    gradient: Draft | None = None  # taken after the last of them, and so before any clipping
    leftover: Any | None = None  # the norm of what the first of them was added to


class GradAccumulation:
    def __init__(self, steps: StepAssembler, wanted: Callable[[Any], NamedWeight | None]) -> None:
        self._steps, self._wanted = steps, wanted
        self._recorded = count()
        self._histories: IdentityMap[GradHistory] = IdentityMap()
        self._applied: IdentityMap[Mark] = IdentityMap()  # each `.grad` as its last step left it
        self._running: IdentityMap[tuple[TorchBackwardPass, list[tuple[Any, Mark]]]] = IdentityMap()

    def begin(self, backward: Backward, parameters: Iterable[Any], loose: list[Forward]) -> None:
        """`loose` are forward passes that no gradient can reach, and that count all the same."""
        new = TorchBackwardPass(self._steps.observer, backward, self._steps.is_due)
        new.forwards |= dict.fromkeys(loose)
        marks = [(each, _mark(each)) for each in parameters]
        self._running[backward] = new, marks
        if not new.is_recorded:
            return
        if next(self._recorded) < _PASSES_TO_SEE_THE_STRUCTURE:
            for name, function in targets.applied_next(backward.roots):
                self._steps.describe(name, LayerFacts(then=function))
        new.forwards[targets.of_losses(backward.roots, self._steps.observer)] = None
        if backward.inputs is None:
            for parameter, mark in marks:
                # Zeroing through `.data` leaves the mark as it was, so the values must tell.
                if mark is not None and mark == self._applied.get(parameter):
                    new.leftovers[id(parameter)] = sharding.local(parameter.grad.detach()).norm()

    def note_gradient(self, forward: Forward, call: LayerCall, part: str, gradient: Any) -> None:
        backward = running.backward_pass()
        if gradient is None or backward is None or backward not in self._running:
            return  # a gradient of something else than the loss
        current, _ = self._running[backward]
        current.forwards[forward] = None
        is_loop = call in forward.loops
        if not (current.is_recorded and (is_loop or part in call.axes)):
            return
        with self._steps.observer.guard(f"reading the gradient of {call.layer!r}"):
            if backward.keeps_graph or forward.was_differentiated or is_loop:
                current.kept.setdefault(call, {})[part] = gradient.detach() / backward.scale
            else:
                current.add_gradient(call, values_of(gradient), part)

    def end(self, backward: Backward, results: Any, withheld: Sequence[Any]) -> list[Any]:
        """Returns the parameters that it reached. The `withheld` get their gradients later."""
        if backward not in self._running:
            return []
        current, marks = self._running.pop(backward)
        given = dict(zip(map(id, backward.inputs or ()), results or (), strict=False))
        reached, waiting = [], set(map(id, withheld))
        for parameter, before in marks:
            after, gradient = _mark(parameter), given.get(id(parameter))
            if gradient is None and after == before and id(parameter) not in waiting:
                continue
            history = self._histories.get(parameter)
            if history is None or history.mark != before:
                history = self._histories[parameter] = GradHistory()  # it has been zeroed since
                history.leftover = current.leftovers.get(id(parameter))
            history.passes.append(current)
            history.mark, history.gradient = after, None
            gradient = parameter.grad if gradient is None else gradient
            if current.is_recorded and gradient is not None and (weight := self._wanted(parameter)):
                values = values_of(gradient)
                history.gradient = self._steps.reduce_gradient(weight, values, current.scale)
            reached.append(parameter)
        for forward in [each for each in current.forwards if isinstance(each, Forward)]:
            forward.was_differentiated = True
            for call in current.kept.keys() & forward.loops.keys():
                self._through_time(current, call, *forward.loops[call])
        return reached

    def leftover(self, parameters: Sequence[Any]) -> Any | None:
        """The norm of one gradient that an earlier step applied, and this step's was added to."""
        histories = (self._histories[each] for each in parameters if each in self._histories)
        return next((each.leftover for each in histories if each.leftover is not None), None)

    def take(self, parameters: Sequence[Any]) -> tuple[list[TorchBackwardPass], dict[int, Draft]]:
        """The passes behind these parameters' gradients, and those gradients by parameter."""
        histories = {id(x): self._histories.pop(x) for x in parameters if x in self._histories}
        for each in parameters:
            self._applied[each] = _mark(each)
        passes = {each for history in histories.values() for each in history.passes}
        gradients = {key: each.gradient for key, each in histories.items() if each.gradient}
        return sorted(passes, key=lambda each: each.turn), gradients

    def add_sums(self, update: Update, passes: Sequence[TorchBackwardPass]) -> None:
        """Several losses of one forward pass may each have had a backward pass."""
        terms = defaultdict(list)
        for call, gradients in (item for each in passes for item in each.kept.items()):
            for part in filter(gradients.__contains__, call.axes):
                terms[call, part].append(gradients[part])
        if terms:
            update.passes = [sums := BackwardPass(self._steps.observer, None), *passes]
            for (call, part), (first, *rest) in terms.items():
                sums.add_gradient(call, values_of(sum(rest, first)), part)

    def _through_time(
        self, current: TorchBackwardPass, call: LayerCall, loop: Loop, parts: list[str]
    ) -> None:
        with self._steps.observer.guard(f"following {call.layer!r} through time"):
            arriving = [current.kept[call].get(part) for part in parts]
            for tensor in loop.tensors(call.name, arriving, self._steps):
                current.draft_of(call).add(tensor)


def _mark(parameter: Any) -> Mark:
    gradient = parameter.grad
    if gradient is None:
        return None
    # `fully_shard` adds to the local tensor, which counts its versions apart.
    return id(gradient), compat.version(gradient), compat.version(sharding.local(gradient))
