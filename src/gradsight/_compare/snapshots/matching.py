"""Finds the tensors of two lists that hold the same numbers, in whatever layout."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gradsight._core.tensors import Array
from ..precision import FLOAT32, bits_of
from .layouts import Layout, best_layout, norm, reordered

_NEAR, _NEAR_IN_HALF = 1e-3, 0.1  # errors up to which two tensors are taken for the same
_EXACT = 1e-5  # smaller errors count as ties
_SHORTLIST = 6  # candidates that are tried for each tensor


class Item(NamedTuple):
    values: Array
    gradient: Array | None  # tells apart the tensors that are equal, such as two biases of zeros
    place: float  # in its list, from 0 to 1


def nearness(a: Array, b: Array) -> float:
    return _NEAR if min(bits_of(a), bits_of(b)) == FLOAT32 else _NEAR_IN_HALF


def layout_for(own: Item, other: Item) -> tuple[float, Layout | None]:
    """The layout that fits the values best, and its error. The gradients break ties."""
    tensors = [(own.values, other.values)]
    if gradients := _gradients(own, other):
        tensors.append(gradients)
    return best_layout(tensors)


def matches(
    own: Sequence[Item], other: Sequence[Item], may_reorder: bool = False
) -> Iterator[tuple[int, int, Layout]]:
    """The indices of equal tensors with their layout, one to one and the closest first.

    A constant tensor could be any other, and matches none.
    """
    found = []
    for i, j in _shortlist(own, other):
        a, b = own[i], other[j]
        (error, layout), limit = layout_for(a, b), nearness(a.values, b.values)
        if error > limit and may_reorder and _has_same_sums(a.values, b.values, limit):
            error, layout = 0.0, reordered(a.values, b.values, limit)
        if layout and error <= limit:
            gradients = _gradients(a, b)
            gradients_differ = gradients is not None and best_layout([gradients])[0] > limit
            cost = max(error, _EXACT), gradients_differ, abs(a.place - b.place)
            found.append((cost, i, j, layout))
    taken_own, taken_other = set(), set()
    for _, i, j, layout in sorted(found, key=lambda each: each[:3]):
        if i not in taken_own and j not in taken_other:
            taken_own.add(i)
            taken_other.add(j)
            yield i, j, layout


def _gradients(own: Item, other: Item) -> tuple[Array, Array] | None:
    """Both gradients, if each is there and has the shape of its values."""
    if own.gradient is None or other.gradient is None:
        return None
    if own.gradient.shape != own.values.shape or other.gradient.shape != other.values.shape:
        return None
    return own.gradient, other.gradient


def _shortlist(own: Sequence[Item], other: Sequence[Item]) -> Iterator[tuple[int, int]]:
    """For each of a's, the few of b's of its size whose sum and norm are nearest."""
    others = np.array([_invariants(each.values) for each in other]).reshape(-1, 3)
    places = np.array([each.place for each in other])
    for i, item in enumerate(own):
        size, log_norm, total = _invariants(item.values)
        apart = np.abs(others[:, 1] - log_norm) + np.abs(others[:, 2] - total) / (1 + abs(total))
        fitting = np.flatnonzero((others[:, 0] == size) & (apart < 1))
        order = np.lexsort([np.abs(places[fitting] - item.place), apart[fitting].clip(_EXACT)])
        yield from ((i, int(j)) for j in fitting[order[:_SHORTLIST]])


def _invariants(values: Array) -> tuple[int, float, float]:
    """The size, the log of the norm, and the sum over the norm. No layout changes them.

    The last two are NaN for a tensor that cannot be told by its values.
    """
    length = norm(values)
    if not 0 < length < math.inf or (values.size > 1 and values.min() == values.max()):
        return values.size, math.nan, math.nan
    return values.size, math.log(length), float(values.sum(dtype=np.float64)) / length


def _has_same_sums(a: Array, b: Array, limit: float) -> bool:
    if a.ndim < 2 or b.ndim < 2:
        return False
    return np.allclose(_invariants(a), _invariants(b), rtol=0, atol=limit / 4)
