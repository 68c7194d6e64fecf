"""Pairs each update with the backward passes whose gradients it applied.

A gradient that comes straight from a tape, or through TensorFlow's clipping, is known by identity.
Whatever else the loop has made of several passes is told by a few of its values.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import NamedTuple

from gradsight._capture import provenance
from gradsight._capture.assembler import StepAssembler
from gradsight._capture.events import BackwardPass, NamedWeight
from gradsight._core.observer import Draft
from gradsight._core.tensors import Values
from . import norms
from .examining import Kept
from .samples import Samples
from .step_outputs import BackwardNote

_MOST_APART = 32  # waiting passes. Older ones are pooled, so that their memory is bounded
_MOST_KEPT = 224  # pooled micro-batches that can still be taken again
_OLDEST = 256  # updates, after which a pass is forgotten. It would keep a finished model alive


@dataclass(eq=False)
class TapeGradients:
    """One `tape.gradient`, or several micro-batches' worth. Weights go by their ids."""

    note: BackwardNote
    events: list[BackwardPass]  # one for each local replica
    samples: Samples
    kept: list[Kept]  # of each micro-batch
    squares: dict[int, float]  # each gradient's squared norm, without the scale
    gradients: dict[int, tuple[NamedWeight, Values]] = field(default_factory=dict)
    reduced: dict[int, Draft] = field(default_factory=dict)  # replaces `gradients` while it waits
    applied: set[int] = field(default_factory=set)  # the weights whose gradient has been applied
    is_passed_over: bool = False  # an update of its weights did not apply it
    count: int = 1  # of the passes that are pooled in it
    age: int = 0  # in updates of any weights

    @property
    def scale(self) -> float:
        return float(self.events[0].scale)

    @property
    def numbers(self) -> dict[str, float]:
        return {"loss": sum(x.loss or 0 for x in self.kept), "grad_norm": norms.total(self.squares)}


class Taken(NamedTuple):
    """The backward passes that one update applied."""

    passes: list[TapeGradients] | None  # None if they cannot be told
    is_plain: bool = True  # what was applied is their sum or their mean, as far as is known


class WaitingPasses:
    """The backward passes that an update may yet apply."""

    def __init__(self, steps: StepAssembler) -> None:
        self._steps = steps
        # Passes that were not finite, and were not applied. The caller empties the list.
        self.dropped: list[TapeGradients] = []
        self._waiting: list[TapeGradients] = []
        # By the number of candidates: the places of those that were last applied.
        self._last_choices: dict[int, list[int]] = {}
        self._most_taken = 1

    def add(self, new: TapeGradients) -> None:
        for old in self._overlapping(new.note.reached):
            if old.applied:
                self._waiting.remove(old)
            else:
                old.is_passed_over |= old.note.enclosed and not new.note.enclosed
                self._reduce(old)
                if not old.is_passed_over:
                    old.kept[-1].share_weights_of(new.kept[-1])
        self._waiting.append(new)
        if len(self._waiting) > _MOST_APART:
            self._pool_oldest()

    def awaits(self, weight: object) -> bool:
        return any(id(weight) in each.note.reached - each.applied for each in self._waiting)

    def is_descent(self, moves: Samples) -> bool:
        """Whether these assignments go down the latest pass's gradient."""
        own = self._waiting[-1].samples.read(moves.keys()) if self._waiting else {}
        return bool(sum(values @ own[key] for key, values in moves.read(own).items()) > 0)

    def take(self, weights: set[int], sources: Sequence[BackwardNote], given: Samples) -> Taken:
        """The passes that an update of these weights applied. `given` samples what it was handed.

        `sources` are the passes that gave all of its gradients, if that is known.
        """
        for each in self._waiting:
            each.age += 1
        self._waiting = [each for each in self._waiting if each.age <= _OLDEST]
        found = self._overlapping(weights)
        latest = {id(each.note): each for each in found}  # a traced one may have run many times
        if sources and all(id(note) in latest for note in sources):
            taken = Taken([latest[id(note)] for note in sources])
        else:
            taken = self._match_by_values(found, weights, given)
        for each in found:
            if each in (taken.passes or ()):
                each.applied |= weights
                if each.applied >= each.note.reached:
                    self._waiting.remove(each)
            elif each.is_passed_over or each.applied:
                self._waiting.remove(each)
            else:
                each.is_passed_over = True
                self._reduce(each)
                if taken.passes is not None and weights <= each.note.reached:
                    self._note_if_dropped(each)
        return taken

    def give_up(self) -> None:
        """Drop every waiting pass, since no update is to come."""
        for each in self._waiting:
            if not (each.applied or each.is_passed_over):
                self._note_if_dropped(each)
        self._waiting = []

    def _note_if_dropped(self, unused: TapeGradients) -> None:
        if not (unused.note.enclosed or all(map(math.isfinite, unused.numbers.values()))):
            self.dropped.append(unused)

    def _match_by_values(
        self, found: list[TapeGradients], weights: set[int], given: Samples
    ) -> Taken:
        unused = [each for each in found if not weights <= each.applied] or found
        fresh = [each for each in unused if not each.is_passed_over] or unused
        shares = [each.note.reached & weights for each in fresh]
        are_disjoint = sum(map(len, shares)) == len(set[int]().union(*shares))
        if are_disjoint and len(fresh) == len(unused):
            return Taken(fresh)
        # A pass says nothing of a weight that became a probe after it.
        lacking = (each.note.reached - each.samples.keys() for each in unused)
        applied = given.read(given.keys() - set[int]().union(*lacking))
        samples = [each.samples.read(applied) for each in unused]
        counts = sum(each.count for each in fresh), self._most_taken
        try:
            match = provenance.match(samples, applied, given.rounding, counts=counts)
        except provenance.Mismatch:
            return Taken(fresh if are_disjoint else None)
        if match is None:  # zeros, or the NaN of a step that loss scaling skips
            last_choice = self._last_choices.get(len(fresh))
            if last_choice is not None:
                return Taken([fresh[place] for place in last_choice])
            return Taken(fresh if are_disjoint or provenance.are_non_finite(samples) else None)
        chosen = [unused[place] for place in match.passes]
        self._last_choices[len(fresh)] = [
            place for place, each in enumerate(fresh) if each in chosen
        ]
        self._most_taken = max(self._most_taken, sum(each.count for each in chosen))
        return Taken(chosen, match.is_plain)

    def events_of(self, passes: Sequence[TapeGradients]) -> list[BackwardPass]:
        """The events of the passes that an update applied.

        Losses of one tape add up, as do those of other weights. The rest are micro-batches.
        """
        runs: Counter[int] = Counter()
        by_tape: dict[object, list[TapeGradients]] = defaultdict(list)
        for each in passes:
            runs[id(each.note)] += 1
            by_tape[each.note.tape, runs[id(each.note)]].append(each)
        by_weights: dict[frozenset[int], list[list[BackwardPass]]] = defaultdict(list)
        for alike in by_tape.values():
            weights = frozenset(id(weight) for each in alike for weight in each.note.weights)
            by_weights[weights].append(self._of_one_tape(alike))
        events = []
        for first, *others in by_weights.values():
            if others:
                every = [event for batch in (first, *others) for event in batch]
                events.append(self._steps.combine(every))
            else:
                events += first
        return events

    def _of_one_tape(self, passes: list[TapeGradients]) -> list[BackwardPass]:
        # A tape may be asked for one loss's gradients in several parts.
        *earlier, last = {each.note.target: each for each in passes}.values()
        if not earlier:
            return last.events
        events = list(map(copy, last.events))
        for event in events:
            if event.gradients:
                self._steps.observer.warn(
                    "sums",
                    "activation_grad is not recorded where a step adds up the gradients of several "
                    "losses of one tape. Add the losses, and call tape.gradient once.",
                )
            event.gradients = {}
        terms = [(each.events[0].loss, each.scale) for each in (*earlier, last)]
        losses = [float(loss) / scale for loss, scale in terms if loss is not None]
        events[0].loss = sum(losses) * last.scale if len(losses) == len(terms) else None
        return events

    def _overlapping(self, weights: frozenset[int] | set[int]) -> list[TapeGradients]:
        return [each for each in self._waiting if not weights.isdisjoint(each.note.reached)]

    def _reduce(self, old: TapeGradients) -> None:
        """Reduce a waiting pass's gradients to statistics, and let go of the tensors."""
        gradients, old.gradients = old.gradients, {}
        old.samples.shrink()
        for key, (weight, values) in gradients.items():
            old.reduced[key] = self._steps.reduce_gradient(weight, values, old.scale)

    def _pool_oldest(self) -> None:
        first, second = self._waiting[:2]
        is_alike = first.note.reached == second.note.reached
        if is_alike and not (first.is_passed_over or first.applied):
            second.kept = [*first.kept, *second.kept]
            for kept in second.kept[-_MOST_KEPT - 1 : -_MOST_KEPT]:
                kept.forget()
            second.events = self.events_of([first, second])
            second.samples.add(first.samples)
            second.count, second.reduced = first.count + 1, {}
        del self._waiting[0]
