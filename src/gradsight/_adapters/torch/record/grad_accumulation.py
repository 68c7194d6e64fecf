"""Follows the backward passes that reach each parameter, until a step applies its gradient."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from gradsight._capture import provenance
from gradsight._capture.assembler import StepAssembler
from gradsight._capture.events import LayerCall, NamedWeight
from gradsight._core.identity import IdentityMap
from .. import compat
from ..tensors import fused, sharding
from ..tensors.norms import Norms
from ..tensors.values import at_least_float32, sample_of, size_in_bytes, values_of
from . import autograd_graph, running
from .applied import Applied, GradHistory, Habits, Mark, mark_of
from .attribution import Attribution, since_zeroed
from .passes import Differentiation, Forward, in_order

_EARLY = 12  # recorded passes, after which a loop has shown its habits
_MOST_WAITING = 256  # passes that are in no `.grad`, and that a step may yet turn out to apply
_COSTLY_COPY = 2**19  # elements of a gradient, not copied where the last step had one pass
_LEAST_ROOM = 2**20  # bytes for gradients that may have to be added up


@dataclass
class _Running:
    """The bookkeeping of a backward pass that is under way."""

    backward: Differentiation
    marks: dict[int, tuple[Any, Mark]]  # each parameter and its `.grad`, by its id
    own: set[int]  # the ids of its leaves, where there are several threads
    leftovers: dict[int, Any] = field(default_factory=dict)
    reached: list[Any] = field(default_factory=list)
    early_norms: list[Norms] = field(default_factory=list)  # of gradients applied inside the pass
    room: int = 0  # bytes left for outputs' gradients that are kept to be added up


class GradAccumulation:
    """Keeps a `GradHistory` for each parameter. `owners` has the id of each one's optimizer."""

    def __init__(
        self,
        steps: StepAssembler,
        wanted: Callable[[Any], NamedWeight | None],
        owners: IdentityMap[int],
    ) -> None:
        self._steps, self._observer = steps, steps.observer
        self._wanted, self._owners = wanted, owners
        self._recorded = self._passes = 0
        self._is_edited = False  # the loop changes `.grad` between micro-batches
        self._habits = Habits()
        self._threads: set[int] = set()
        self._thread_of: dict[int, int] = {}  # the thread that trains each parameter, by its id
        self.histories: IdentityMap[GradHistory] = IdentityMap()
        self.probes: IdentityMap[None] = IdentityMap()  # parameters whose gradients are sampled
        self.applied: IdentityMap[Mark] = IdentityMap()  # each `.grad` as its last step left it
        self._running: IdentityMap[_Running] = IdentityMap()

    @property
    def is_early(self) -> bool:
        return self._recorded <= _EARLY

    @property
    def has_threads(self) -> bool:
        return len(self._threads) > 1

    def clear(self) -> None:
        for known in (self.histories, self.probes, self.applied):
            known.clear()

    def begin(self, backward: running.Backward, new: Differentiation, parameters: Any) -> None:
        self._threads.add(threading.get_ident())
        self._recorded, self._passes = self._recorded + new.is_recorded, self._passes + 1
        # The first pass says whose its weights are too, since a second thread may begin during it.
        is_claiming = self.has_threads or self._passes == 1
        own = set(map(id, autograd_graph.leaves(backward.roots) if is_claiming else ()))
        self._thread_of |= dict.fromkeys(own, threading.get_ident())
        marks = {id(x): (x, mark_of(x)) for x in parameters if self._is_ours(id(x), own)}
        current = self._running[backward] = _Running(new, marks, own)
        if new.is_recorded:
            weights = sum(size_in_bytes(x) for x, _ in marks.values() if x.requires_grad)
            current.room = max(weights // 10, _LEAST_ROOM)
        if not new.is_returned:
            self._note_existing_gradients(current)

    def _note_existing_gradients(self, current: _Running) -> None:
        """Read what each `.grad` holds before the pass adds to it."""
        new = current.backward
        for key, (parameter, mark) in current.marks.items():
            if mark is not None:
                if parameter in self.probes:
                    new.before[key] = sample_of(parameter.grad)
                if new.is_recorded and mark == self.applied.get(parameter):
                    # Zeroing through `.data` leaves the mark as it was, so the values must tell.
                    current.leftovers[key] = sharding.local(parameter.grad.detach()).norm()
                if (history := self.histories.get(parameter)) and history.total is not None:
                    held = sharding.local(parameter.grad.detach())  # `end` adds it again
                    history.total.sub_(held).nan_to_num_(0, 0, 0).mul_(held.any())

    def _is_ours(self, key: int, own: set[int]) -> bool:
        """Whether this thread may read the parameter's `.grad`.

        To read it while another thread sets it to None can crash the process.
        """
        return key in own or self._thread_of.get(key) in (None, threading.get_ident())

    def pass_of(self, backward: running.Backward) -> Differentiation | None:
        current = self._running.get(backward)
        return current.backward if current else None

    def is_reached(self, forward: Forward) -> bool:
        current = self._running.get(running.backward_pass())
        return current is not None and forward in current.backward.forwards

    def note_gradient(self, forward: Forward, call: LayerCall, part: str, gradient: Any) -> None:
        backward = running.backward_pass()
        if gradient is None or backward is None or backward not in self._running:
            return  # a gradient of something else than a loss
        current = self._running[backward]
        new, is_loop = current.backward, call in forward.loops
        new.forwards[forward] = None
        if not (new.is_recorded and (is_loop or part in call.axes)):
            return
        with (
            self._observer.guard(f"reading the gradient of {call.layer!r}"),
            compat.without_modes(),
        ):
            may_add_up = backward.keeps_graph or forward.was_differentiated
            if may_add_up:
                current.room -= size_in_bytes(gradient)
            if is_loop or (may_add_up and current.room >= 0):
                new.kept[call, part] = at_least_float32(gradient.detach()) / new.scale_as_given
            else:
                new.add_gradient(call, values_of(gradient), part)

    def note_applied(self, backward: running.Backward, parameters: Sequence[Any]) -> None:
        """An optimizer is about to step inside the pass, and will take these gradients away."""
        if current := self._running.get(backward):
            for parameter in parameters:
                if (found := current.marks.pop(id(parameter), None)) and parameter.grad is not None:
                    self._store(current, parameter, found[1])
                    self._reduce(current.backward, parameter, parameter.grad)
                    current.early_norms.append(Norms({id(parameter): parameter.grad}))

    def end(self, backward: running.Backward, results: Any, withheld: Sequence[Any]) -> list[Any]:
        """Returns the parameters that the pass reached. The `withheld` get a `.grad` later."""
        if (current := self._running.pop(backward, None)) is None:
            return []
        new = current.backward
        if new.is_returned:
            gradients = self._collect_returned(current, backward.inputs or (), results)
        else:
            gradients = self._collect_stored(current, withheld)
        reached = [each for each in current.reached if gradients.get(id(each)) is not None]
        with self._observer.guard("sampling the gradients"):
            self._sample(new, reached, gradients)
        if not new.is_returned:
            for parameter in reached:
                with self._observer.guard("adding up the gradients"):
                    gradients[id(parameter)] = self._summed(new, parameter)
        if new.is_recorded:
            with self._observer.guard("reading the gradients"), fused.gathering():
                self._reduce_all(new, reached, gradients)
        with self._observer.guard("taking the gradient's norm"):
            new.norms = Norms({id(x): gradients[id(x)] for x in reached}, current.early_norms)
        self._end_forwards(new)
        return current.reached

    def _collect_returned(
        self, current: _Running, inputs: Sequence[Any], results: Any
    ) -> dict[int, Any]:
        """The gradients that `autograd.grad` returned, by their parameters' ids."""
        gradients = {}
        for source, gradient in zip(inputs, results, strict=True):
            if gradient is not None and id(source) in current.marks:
                history = self.histories.setdefault(source, GradHistory())
                history.others = [*history.others[1 - _MOST_WAITING :], current.backward]
                current.reached.append(source)
                gradients[id(source)] = gradient
        return gradients

    def _collect_stored(self, current: _Running, withheld: Sequence[Any]) -> dict[int, Any]:
        """Each `.grad` that `backward` added to, by its parameter's id."""
        gradients, waiting = {}, set(map(id, withheld))
        for key, (parameter, before) in current.marks.items():
            if not self._is_ours(key, current.own):
                continue
            if key in waiting or mark_of(parameter) not in (None, before):
                self._store(current, parameter, before)
                gradients[key] = parameter.grad
            elif (history := self.histories.get(parameter)) and history.total is not None:
                history.total = _with_gradient(history.total, parameter) if before else None
        return gradients

    def _store(self, current: _Running, parameter: Any, before: Mark) -> None:
        """Add the pass to the parameter's history. `before` is its `.grad` as the pass found it."""
        if (history := self.histories.get(parameter)) is None:
            history = self.histories[parameter] = GradHistory()
        if history.stored and before is None and history.mark is not None:
            history.others = [*history.others, *history.stored][-_MOST_WAITING:]
            history.stored, history.total = [], None
        if not history.stored:
            history.leftover = current.leftovers.get(id(parameter))
            history.is_whole = before is None or before == self.applied.get(parameter)
        elif before != history.mark:
            self._is_edited = True
        if len(history.stored) % _MOST_WAITING == _MOST_WAITING - 1:  # none may pile up for good
            history.stored = since_zeroed(history.stored)[0]
        if history.stored:
            history.stored[-1].reduced.pop(id(parameter), None)
        history.stored.append(current.backward)
        history.mark = mark_of(parameter)
        current.reached.append(parameter)

    def _sample(self, new: Differentiation, reached: list[Any], gradients: dict[int, Any]) -> None:
        """Sample the gradients of the probes: a few parameters that stand for their optimizer's."""
        by_owner = defaultdict(list)
        for parameter in reached:
            by_owner[self._owners.get(parameter)].append(parameter)
        for owner, parameters in by_owner.items():
            probes = [each for each in parameters if each in self.probes]
            if len(probes) < min(len(parameters), 2):
                chosen = provenance.choose_probes(parameters, list(map(torch.numel, parameters)))
                self.probes.update((each, None) for each in chosen)
                probes += chosen
            for probe in probes:
                new.after[id(probe)] = sample_of(gradients[id(probe)])
                if owner is None:
                    new.weights[id(probe)] = sample_of(probe)

    def _summed(self, new: Differentiation, parameter: Any) -> Any:
        """The gradient so far. Where the loop may clip between passes, we keep a sum of our own."""
        history, gradient = self.histories[parameter], parameter.grad
        total, history.total = history.total, None
        if gradient.is_sparse:
            return gradient
        if total is not None:
            history.total = _with_gradient(total, parameter)
            return history.total
        is_large = parameter.numel() > _COSTLY_COPY
        if is_large and self._habits.passes.get(self._owners.get(parameter)) == 1:
            return gradient
        may_be_edited = self._is_edited or self._passes <= _EARLY
        if len(history.stored) == 1 and (may_be_edited or (new.is_recorded and self.is_early)):
            history.total = sharding.readable(gradient.detach()).clone()
        return gradient

    def _reduce_all(
        self, new: Differentiation, reached: list[Any], gradients: dict[int, Any]
    ) -> None:
        new.is_postponed = not new.is_returned and self._expects_more(reached)
        if new.is_postponed:
            return
        for parameter in reached:
            self._reduce(new, parameter, gradients[id(parameter)])
        if self._habits.accumulates and not new.is_returned:
            # Also the weights that only earlier micro-batches reached, such as an expert's.
            for parameter in [each for each in self.histories if id(each) not in gradients]:
                history = self.histories[parameter]
                is_owed = history.stored and history.stored[-1].is_postponed
                if is_owed and not self.has_threads and history.mark == mark_of(parameter):
                    self._reduce(history.stored[-1], parameter, parameter.grad)

    def _expects_more(self, reached: list[Any]) -> bool:
        """Whether each optimizer had more passes in its last step than it has had so far."""
        if not (self._habits.accumulates and self._habits.only_scales) or self._is_edited:
            return False
        counts: Counter[int | None] = Counter()
        for parameter in reached:
            owner = self._owners.get(parameter)
            counts[owner] = max(counts[owner], len(self.histories[parameter].stored))
        if len(counts) > 1:
            del counts[None]  # those that no optimizer holds go with its step
        return all(count < self._habits.passes.get(owner, 0) for owner, count in counts.items())

    def _reduce(self, new: Differentiation, parameter: Any, gradient: Any) -> None:
        if new.is_recorded and (weight := self._wanted(parameter)):
            with self._observer.guard(f"reading the gradient of {weight.name!r}"):
                values = values_of(gradient)
                new.reduced[id(parameter)] = self._steps.reduce_gradient(weight, values, new.scale)

    def _end_forwards(self, new: Differentiation) -> None:
        """Carry the kept gradients back through time, in each recurrent layer that got one."""
        for forward in [each for each in new.forwards if isinstance(each, Forward)]:
            forward.was_differentiated = True
            for call, (loop, parts) in forward.loops.items():
                arriving = [new.kept.get((call, part)) for part in parts]
                if any(each is not None for each in arriving):
                    with self._observer.guard(f"following {call.layer!r} through time"):
                        for tensor in loop.tensors(call.name, arriving, self._steps):
                            new.draft_of(call).add(tensor)
        new.kept = {(call, part): x for (call, part), x in new.kept.items() if part in call.axes}

    def attribute(self, parameters: Sequence[Any], is_by_hand: bool = False) -> Applied:
        """Take these parameters' histories, and find the passes behind their gradients.

        Call it just before an optimizer's update, or after one by hand.
        """
        histories = {id(x): self.histories.pop(x) for x in parameters if x in self.histories}
        stored = {each for history in histories.values() for each in history.stored}
        others = {each for history in histories.values() for each in history.others} - stored
        found = Attribution(in_order(stored | others), in_order(stored), is_by_hand=is_by_hand)
        probes = [each for each in parameters if each in self.probes and id(each) in histories]
        # A pass says nothing of a parameter that became a probe after it.
        probes = [x for x in probes if histories[id(x)].has_samples_of(x)] or probes
        marks = [(histories[id(each)], mark_of(each)) for each in probes]
        is_as_left = all(x.stored and x.is_whole and x.mark == mark for x, mark in marks)
        is_returned = any(each.is_returned for each in others)
        applies_stored = stored and is_as_left and not (is_by_hand and is_returned)
        if others and not applies_stored:
            with self._observer.guard("sampling the gradients"):
                taken = {id(x): x if is_by_hand else x.grad for x in probes}
                found.applied = {key: sample_of(x) for key, x in taken.items() if x is not None}
                found.rounding = provenance.rounding_of(min(x.element_size() for x in probes))
            is_in_place = all(x.mark and mark and x.mark[0] == mark[0] for x, mark in marks)
            found.trusts_stored = is_by_hand or (is_in_place and not is_returned)
        is_summed = {key for key, history in histories.items() if history.total is not None}
        for history in histories.values():
            history.total = None
        narrowest = min((each.element_size() for each in probes), default=4)
        return Applied(found, histories, is_summed, self._habits, 1e-6 if narrowest > 2 else 1e-2)

    def note_step(self, parameters: Sequence[Any], applied: Applied) -> None:
        self._is_edited |= applied.attribution.is_edited
        owner = self._owners.get(parameters[0]) if parameters else None
        if owner is not None:
            counts = (len(history.stored) for history in applied.histories.values())
            self._habits.passes[owner] = max(counts, default=0)
        for parameter in parameters:
            self.applied[parameter] = mark_of(parameter)


def _with_gradient(total: Any, parameter: Any) -> Any | None:
    return None if parameter.grad is None else total.add_(sharding.local(parameter.grad.detach()))
