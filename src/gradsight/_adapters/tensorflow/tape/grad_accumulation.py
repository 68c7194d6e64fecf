"""Pairs backward passes with the update that they lead to."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from gradsight._capture.assembler import StepAssembler
from gradsight._capture.events import BackwardPass
from gradsight._core.tensors import Values


@dataclass
class TapeGradients:
    """One `tape.gradient`, or several micro-batches' worth."""

    origin: object
    events: list[BackwardPass]  # one for each local replica
    scale: float
    # By the weight's id. None are kept once it stands for several micro-batches.
    gradients: dict[int, Values] = field(default_factory=dict)


@dataclass
class _Waiting:
    """The passes over one set of weights. The latest stays apart, in case it alone is applied."""

    weights: frozenset[int]
    latest: TapeGradients
    enclosed: bool
    earlier: TapeGradients | None = None
    applied: set[int] = field(default_factory=set)


class WaitingPasses:
    """The backward passes that no update has used yet."""

    def __init__(self, steps: StepAssembler) -> None:
        self._steps = steps
        self._waiting: dict[frozenset[int], _Waiting] = {}

    def add(self, weights: Sequence[Any], new: TapeGradients, enclosed: bool) -> None:
        key = frozenset(map(id, weights))
        old = self._waiting.pop(key, None)
        accumulates = old and not old.applied and (enclosed or not old.enclosed)
        earlier = self._all_in_one(old) if old and accumulates else None
        self._waiting[key] = _Waiting(key, new, enclosed, earlier)

    def awaits(self, weight: Any) -> bool:
        return any(id(weight) in w.weights - w.applied for w in self._waiting.values())

    def take(self, weights: Sequence[Any], origin: object) -> list[TapeGradients]:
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
        return list(map(self._all_in_one, found))

    def _all_in_one(self, waiting: _Waiting) -> TapeGradients:
        if earlier := waiting.earlier:
            whole = self._steps.combine([*earlier.events, *waiting.latest.events])
            waiting.latest, waiting.earlier = TapeGradients(earlier.origin, [whole], 1.0), None
        return waiting.latest
