"""Pairs backward passes with the update that they lead to."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from gradsight._core.observer import Draft
from gradsight._core.tensors import Values


@dataclass
class Pass:
    """One backward pass, or several micro-batches' worth. Weights are known by their ids."""

    origin: object
    loss: float | None
    draft: Draft | None  # None on a step that is not recorded
    gradients: dict[int, Values] | None = None  # None once it stands for several passes
    count: int = 1

    def absorb(self, later: "Pass") -> None:
        if self.loss is not None and later.loss is not None:
            self.loss = (self.loss * self.count + later.loss * later.count) / (
                self.count + later.count
            )
        if self.draft and later.draft:
            self.draft.absorb(later.draft)
        else:
            self.draft = None
        self.count += later.count
        self.gradients = None


@dataclass
class _Waiting:
    """The passes over one set of weights. The latest stays apart, in case it alone is applied."""

    weights: frozenset[int]
    latest: Pass
    enclosed: bool
    earlier: Pass | None = None
    applied: set[int] = field(default_factory=set)

    def all_in_one(self) -> Pass:
        if self.earlier:
            self.earlier.absorb(self.latest)
            self.latest, self.earlier = self.earlier, None
        return self.latest


class Passes:
    """The backward passes that no update has used yet."""

    def __init__(self) -> None:
        self._waiting: dict[frozenset[int], _Waiting] = {}

    def add(self, weights: Sequence[Any], new: Pass, enclosed: bool) -> None:
        key = frozenset(map(id, weights))
        old = self._waiting.pop(key, None)
        accumulates = old and not old.applied and (enclosed or not old.enclosed)
        earlier = old.all_in_one() if old and accumulates else None
        self._waiting[key] = _Waiting(key, new, enclosed, earlier)

    def awaits(self, weight: Any) -> bool:
        return any(id(weight) in w.weights - w.applied for w in self._waiting.values())

    def take(self, weights: Sequence[Any], origin: object) -> list[Pass]:
        """The passes behind an update of these weights, whose gradients came from `origin`."""
        ids = set(map(id, weights))
        found = [w for w in self._waiting.values() if not ids.isdisjoint(w.weights - w.applied)]
        for waiting in found:
            waiting.applied |= ids
            if waiting.weights <= waiting.applied:
                del self._waiting[waiting.weights]
        if direct := [w.latest for w in found if origin is not None and w.latest.origin is origin]:
            return direct
        if found and ids <= found[-1].weights:
            found = found[-1:]  # the others were asked for out of interest
        return [waiting.all_in_one() for waiting in found]


def distinct(passes: Sequence[Pass]) -> list[Pass]:
    """One pass for each loss: a tape may be asked for one loss's gradients in several parts."""
    return list({id(each.origin): each for each in passes}.values())


def total_loss(passes: Sequence[Pass]) -> float | None:
    losses = [each.loss for each in distinct(passes) if each.loss is not None]
    return sum(losses) if losses else None
