"""The ways in which two frameworks may lay out the same numbers."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate, permutations
from operator import mul

import numpy as np

from gradsight._core.tensors import Array
from ..precision import FLOAT32, bits_of, rounded

Shape = tuple[int, ...]
_PROBES = 512  # elements by which a layout is tried
_MOST_AXES = 5  # whose permutations are all tried


@dataclass(frozen=True, eq=False)
class Layout:
    """Turns b's tensor into a's: its axes are transposed, regrouped, and each perhaps reordered."""

    axes: Shape
    shape: Shape
    orders: tuple[tuple[int, Array], ...] = ()

    @classmethod
    def plain(cls, values: Array, shape: Shape) -> "Layout":
        return cls(tuple(range(values.ndim)), shape)

    def __call__(self, values: Array) -> Array:
        values = values.transpose(self.axes).reshape(self.shape)
        for axis, order in self.orders:
            values = values.take(order, axis)
        return values


def norm(values: Array) -> float:
    """The L2 norm, summed in float64 without a copy."""
    flat = values.reshape(-1)
    return math.sqrt(np.einsum("i,i", flat, flat, dtype=np.float64))


def error_between(a: Array, b: Array, least_norm: float = 0.0) -> float:
    """The norm of the difference over the larger norm. Equal NaNs and Infs count as equal."""
    if a.shape != b.shape:
        return math.inf
    if not math.isfinite(size := norm(a) + norm(b)):
        finite = np.isfinite(a)
        if not np.array_equal(a[~finite], b[~np.isfinite(b)], equal_nan=True):
            return math.inf
        if not np.isfinite(b[finite]).all():
            return math.inf
        unit = max(np.abs(a[finite]).max(initial=1), np.abs(b[finite]).max(initial=1))
        return error_between(a[finite] / unit, b[finite] / unit, least_norm / unit)
    return norm(a - b) / max(norm(a), norm(b), least_norm) if size else 0.0


@lru_cache(maxsize=1024)
def layouts(own: Shape, other: Shape) -> list[Layout]:
    """Each transposition of `other` that splitting or joining axes can give the shape `own`."""
    if math.prod(own) != math.prod(other):
        return []
    long = [axis for axis, length in enumerate(other) if length != 1]
    short = tuple(axis for axis, length in enumerate(other) if length == 1)
    orders = permutations(long) if len(long) <= _MOST_AXES else [tuple(long)]
    # Axes can be split or joined where one shape's running products are all among the other's.
    found, cuts = [], {1, *accumulate(own, mul)}
    for order in orders:
        its_cuts = {1, *accumulate((other[axis] for axis in order), mul)}
        if cuts <= its_cuts or its_cuts <= cuts:
            found.append((cuts != its_cuts, Layout((*order, *short), own)))
    return [layout for _, layout in sorted(found, key=lambda each: each[0])]


def _probed_errors(a: Array, b: Array) -> Iterator[tuple[float, Layout]]:
    """The error under each layout, from a few elements."""
    places = _probe_places(a.size)
    own = a.flat[places]
    for layout in layouts(a.shape, b.shape):
        yield error_between(own, b.transpose(layout.axes).flat[places]), layout


def best_layout(tensors: Sequence[tuple[Array, Array]]) -> tuple[float, Layout | None]:
    """The layout with the least error in the first pair of tensors, and that error.

    Further pairs, of the same shapes, break ties.
    """
    errors = zip(*(_probed_errors(a, b) for a, b in tensors), strict=True)
    best = min(errors, key=lambda each: [error for error, _ in each], default=None)
    return best[0] if best else (math.inf, None)


def reordered(a: Array, b: Array, limit: float) -> Layout | None:
    """A layout that also moves slices: gates in another order, or features after a flatten."""
    if (bits := min(bits_of(a), bits_of(b))) < FLOAT32:
        a, b = rounded(a, bits), rounded(b, bits)
    ranks = [np.argsort(np.argsort(x, kind="stable")) for x in _slice_sums(a)]
    for layout in layouts(a.shape, b.shape):
        sums = _slice_sums(layout(b))
        orders = (np.argsort(x, kind="stable")[rank] for x, rank in zip(sums, ranks, strict=True))
        moved = tuple((axis, x) for axis, x in enumerate(orders) if (np.diff(x) != 1).any())
        if error_between(a, (found := replace(layout, orders=moved))(b)) <= limit:
            return found
    return None


def sums_along(values: Array, axis: int) -> Array:
    """The sum of each slice along the axis."""
    return values.sum(tuple(x for x in range(values.ndim) if x != axis), dtype=np.float64)


def _slice_sums(values: Array) -> list[Array]:
    return [sums_along(values, axis) for axis in range(values.ndim)]


@lru_cache(maxsize=256)
def _probe_places(size: int) -> Array:
    return np.arange(size) if size <= _PROBES else np.random.default_rng(0).choice(size, _PROBES)
