"""Says what kind of difference two tensors have, where their numbers show it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gradsight._core.errors import listing
from gradsight._core.tensors import Array
from ..wording import factor_words
from .layouts import error_between, norm

_EXPLAINED = 0.05  # the share of the difference that a description may leave over
_MOST_SORTED = 2**24  # elements that are sorted to find a permutation
_FITTED = 4096  # elements that a line is fitted to


class Axes(NamedTuple):
    """The roles of the axes of a's tensor. A weight has neither."""

    batch: int | None = None
    feature: int | None = None


def describe(a: Array, b: Array, axes: Axes, batch_size: int | None) -> str:
    """A sentence, or "" if the difference has no plain form."""
    if a.shape != b.shape:
        return f"The shapes differ: {a.shape} and {b.shape}."
    counts = [int((~np.isfinite(x)).sum()) for x in (a, b)]
    if any(counts):
        return f"NaN or Inf is in {counts[0]} elements of a, and in {counts[1]} of b."
    if not (a.any() and b.any()):
        return f"It is all zeros in {'b' if a.any() else 'a'}."
    a, b = a.astype(np.float64), b.astype(np.float64)
    return next(_descriptions(a, b, axes, batch_size), "")


def _descriptions(a: Array, b: Array, axes: Axes, batch_size: int | None) -> Iterator[str]:
    """Each sentence that explains nearly all of the difference, the plainest first."""
    difference = b - a
    slack = _EXPLAINED * norm(difference)
    factor = float((a * b).sum() / (a * a).sum())
    if norm(b - factor * a) <= min(slack, _EXPLAINED * norm(b)):
        yield factor_words(factor, batch_size)
    if norm(difference - difference.mean()) <= slack:
        yield f"b is a plus a constant offset, {difference.mean():.4g}."
    if a.size <= _MOST_SORTED and norm(np.sort(a, None) - np.sort(b, None)) <= slack / 10:
        yield _permutation(a, b, axes, slack)
    both = (a != 0) & (b != 0)
    is_masked = min(((a == 0) & (b != 0)).mean(), ((b == 0) & (a != 0)).mean()) > 0.005
    if is_masked and both.any() and norm(difference[both]) <= slack:
        yield "They agree where neither is zero, so these are different random draws of a mask."
    if (inside := _inside(difference, axes)) is not None and norm(inside) <= slack:
        yield "Only the border differs, as it does with another padding."
    for axis, word in ((axes.batch, "example"), (axes.feature, "neuron")):
        if axis is not None and a.ndim and a.shape[axis] > 1:
            yield from _by_slices(a, b, axis % a.ndim, word, slack)
    if a.size > 1 and min(a.std(), b.std()) > 0:
        yield from _by_correlation(a, b, difference, slack)


def _by_correlation(a: Array, b: Array, difference: Array, slack: float) -> Iterator[str]:
    """For tensors that are not constant: b lies on a line through a, or is unrelated to it."""
    correlation, noise = np.corrcoef(a.ravel(), b.ravel())[0, 1], 3 / np.sqrt(a.size)
    if correlation > 0 and norm(difference - difference.mean()) > slack:
        own, other = a.flat[:_FITTED], b.flat[:_FITTED]
        slope, offset = np.polyfit(own, other, 1) if own.std() else (0, 0)
        if norm(b - slope * a - offset) <= slack:
            yield f"b is a times {slope:.4g}, plus an offset of {offset:.4g}."
    is_alike = abs(np.log(a.std() / b.std())) < 0.1 + noise
    if a.size >= 16 and abs(correlation) < 0.1 + noise and is_alike:
        yield "They are alike in size and otherwise unrelated, as different random draws are."


def _permutation(a: Array, b: Array, axes: Axes, slack: float) -> str:
    words = "The same numbers are in another order, a permutation"
    if a.ndim == 2 and a.shape[0] == a.shape[1] and norm(a - b.T) <= slack:
        return f"{words}: one is the other transposed."
    for axis in range(a.ndim):
        if a.ndim > 1 and norm(np.sort(a, axis) - np.sort(b, axis)) <= slack:
            named = {axes.batch: "the examples"}
            if axes.feature is not None:
                named[axes.feature % a.ndim] = "the neurons"
            return f"{words} of {named.get(axis, f'axis {axis}')}."
    return f"{words}."


def _inside(difference: Array, axes: Axes) -> Array | None:
    """An image without its border: the outer quarter, or at least 1, of each spatial axis."""
    if axes.feature is None or difference.ndim < 3:
        return None
    others = (axes.batch or 0, axes.feature % difference.ndim)
    margins = [0 if axis in others else max(n // 4, 1) for axis, n in enumerate(difference.shape)]
    inside = difference[tuple(slice(x, -x or None) for x in margins)]
    return inside if inside.size else None


def _by_slices(a: Array, b: Array, axis: int, word: str, slack: float) -> Iterator[str]:
    others = tuple(each for each in range(a.ndim) if each != axis)
    difference = b - a
    sizes = np.sqrt((difference**2).sum(others))
    apart = sizes > _EXPLAINED * sizes.max() / 5
    if apart.mean() <= 0.75 and norm(sizes[~apart]) <= slack / 5:
        yield f"Only some {word}s differ: {listing(np.flatnonzero(apart).tolist())}."
    if a.size < 3 * a.shape[axis]:
        return
    if norm(difference - difference.mean(others, keepdims=True)) <= slack:
        yield f"Each {word} has an offset of its own."
    squares = (a * a).sum(others, keepdims=True)
    factors = (a * b).sum(others, keepdims=True) / np.where(squares, squares, 1)
    if error_between(b, factors * a) * norm(b) <= min(slack, _EXPLAINED * norm(b)):
        low, high = factors[squares > 0].min(), factors[squares > 0].max()
        yield f"Each {word} has a factor of its own, from {low:.6g} to {high:.6g}."
