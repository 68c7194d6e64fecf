"""Decides which of the backward passes before an update went into the gradient that it applied."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

import numpy as np

from gradsight._capture import provenance
from gradsight._core.tensors import Array
from .passes import Differentiation, Samples


@dataclass
class Attribution:
    """Reading `passes` may wait for a device, unless `samples` have arrived or there are none."""

    candidates: list[Differentiation]  # all that reached the weights, in order
    stored: list[Differentiation]  # those that went into `.grad` since it was last None
    applied: Samples = field(default_factory=dict)  # empty if it is as `stored` left it
    rounding: float = 0
    trusts_stored: bool = True  # where the samples fit nothing
    is_by_hand: bool = False  # `applied` are the weights after the update
    is_edited: bool = False  # `.grad` was changed between two passes, as by clipping
    fitted: provenance.Match | None = None  # if `.grad` was put together by the program

    def samples(self) -> list[object]:
        if len(self.candidates) < 2:
            return []
        own = (x for each in self.candidates for x in (each.before, each.after, each.weights))
        return [sample for samples in (self.applied, *own) for sample in samples.values()]

    @cached_property
    def passes(self) -> list[Differentiation] | None:
        """The candidates that the update applied. None if that cannot be told."""
        if len(self.candidates) < 2:
            return self.candidates
        stored, self.is_edited = since_zeroed(self.stored)
        if not self.applied:
            return stored
        applied, rounding = self._applied()
        likely = [self.candidates.index(each) for each in stored]
        samples = list(map(_own, self.candidates))
        try:
            found = provenance.match(samples, applied, rounding, likely)
        except provenance.Mismatch:
            return stored if stored and (self.trusts_stored or self._is_clipped(applied)) else None
        if found is None:
            return stored or (self.candidates if provenance.are_non_finite(samples) else None)
        if found.passes != likely:
            self.fitted = found
        return [self.candidates[place] for place in found.passes]

    def _applied(self) -> tuple[provenance.Sample, float]:
        values = _read(self.applied)
        if not self.is_by_hand:
            return values, self.rounding
        before = _read(self.candidates[-1].weights)
        changes = {key: before[key] - values[key] for key in values.keys() & before.keys()}
        # A small change is rounded to the weights' last digit.
        size, moved = (np.linalg.norm(_joined(x.values())) for x in (values, changes))
        return changes, min(self.rounding * (1 + 1e-2 * size / (moved or 1)), 0.1)

    def _is_clipped(self, applied: provenance.Sample) -> bool:
        """Whether `applied` is a multiple of `.grad` as the last stored pass left it."""
        try:
            return bool(provenance.match([_read(self.stored[-1].after)], applied, self.rounding))
        except provenance.Mismatch:
            return False


def since_zeroed(stored: Sequence[Differentiation]) -> tuple[list[Differentiation], bool]:
    """The passes since `.grad` was zeroed in place, and whether it was edited between them."""
    kept, is_edited = list(stored[:1]), False
    for earlier, later in pairwise(stored):
        shared = earlier.after.keys() & later.before.keys()
        left, found = (_joined(x[key]() for key in shared) for x in (earlier.after, later.before))
        if left.any() and not found.any():
            kept, is_edited = [], False
        else:
            is_edited |= not np.array_equal(left, found, equal_nan=True)
        kept.append(later)
    return kept, is_edited


def _own(backward: Differentiation) -> dict[object, Array]:
    """What the pass itself added."""
    before, scale = _read(backward.before), float(backward.scale)
    with np.errstate(invalid="ignore"):
        return {key: (x - before.get(key, 0)) / scale for key, x in _read(backward.after).items()}


def _read(samples: Samples) -> dict[object, Array]:
    return {key: np.asarray(sample(), float) for key, sample in samples.items()}


def _joined(parts: Iterable[Array]) -> Array:
    return np.concatenate([np.empty(0), *parts])
