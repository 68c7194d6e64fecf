"""Tells which backward passes an applied gradient was made of, from a few elements of each.

A loop may add gradients up, average them and clip them where no hook sees it. The result is then
proportional to the sum of the passes that went into it, and to no other sum.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gradsight._core.tensors import Array

T = TypeVar("T")
Sample = Mapping[Any, Array]  # by weight. A pass has none for a weight that it did not reach

_ELEMENTS = 128  # of each sampled gradient, or up to twice as many
_FEWEST_ELEMENTS = 16  # in a weight whose gradient says much
# How far a sum may be off, as a share of its size, by the bytes that a number takes.
_ROUNDING = {2: 4e-2, 4: 1e-4, 8: 1e-4}


class Match(NamedTuple):
    passes: list[int]  # by their places
    is_plain: bool  # their sum or their mean was applied as it is


class Mismatch(Exception):
    """The applied gradient is no weighted sum of the passes' gradients."""


def stride_for(size: int) -> int:
    """The stride at which to sample a gradient. Odd, so that it does not keep to a few columns."""
    if size < 2 * _ELEMENTS:
        return 1
    return (size // _ELEMENTS - 1) | 1


def choose_probes(weights: Sequence[T], sizes: Sequence[int]) -> list[T]:
    """The weights to sample: two small ones, and the last, which nearly always has a gradient."""
    places = sorted(range(len(sizes)), key=lambda i: (sizes[i] < _FEWEST_ELEMENTS, sizes[i]))
    return [weights[i] for i in sorted({*places[:2], len(sizes) - 1})] if sizes else []


def rounding_of(item_size: int) -> float:
    return _ROUNDING.get(item_size, _ROUNDING[2])


def match(
    passes: Sequence[Sample],
    applied: Sample,
    rounding: float,
    likely: Sequence[int] = (),
    counts: Sequence[int] = (),
) -> Match | None:
    """The passes that the applied gradient was made of. Raises `Mismatch` if no sum of them fits.

    None if the samples say nothing, as when they are zeros or NaN.
    `likely` are the passes to try first. `counts` are other numbers that a mean may divide by.
    """
    if not applied:
        return None
    parts = {key: np.asarray(values, float) for key, values in applied.items()}
    target = np.concatenate(list(parts.values()))
    terms = np.array(
        [
            np.concatenate([each.get(key, 0 * part) for key, part in parts.items()])
            for each in passes
        ]
    )
    if not (np.isfinite(target).all() and target.any()):
        return None
    weight_of = np.repeat(np.arange(len(parts)), [len(part) for part in parts.values()])

    def plain_error(total: Array, count: int) -> float:
        return min(_error(total / n, target) for n in {1, count, *counts})

    with np.errstate(all="ignore"):
        sums = [(chosen, terms[chosen].sum(axis=0)) for chosen in _usual(len(passes), likely)]
        if solved := _solve(terms, target, rounding):
            sums.append((solved, terms[solved].sum(axis=0)))
        if chosen := _best([(x, plain_error(total, len(x))) for x, total in sums], rounding):
            return Match(chosen, True)
        # Clipped by norm: all together, or weight by weight.
        for groups in (np.zeros_like(weight_of), weight_of):
            errors = [(x, _error_but_for_factors(total, target, groups)) for x, total in sums]
            if chosen := _best(errors, rounding):
                return Match(chosen, False)
        clamped = [chosen for chosen, total in sums if _is_clamped(total, target, rounding)]
    if len(set(map(tuple, clamped))) == 1 or list(likely) in clamped:
        return Match(clamped[0], False)
    if solved:
        return Match(solved, False)
    raise Mismatch


def are_non_finite(passes: Sequence[Sample]) -> bool:
    """Whether none is finite, so that all of them explain a gradient that is not."""
    return all(not all(np.isfinite(x).all() for x in each.values()) for each in passes)


def _usual(count: int, likely: Sequence[int]) -> list[list[int]]:
    """The usual choices of passes: one alone, or all since some were thrown away."""
    alone = [[place] for place in reversed(range(count))]
    since = [list(range(first, count)) for first in range(count - 1)]
    return [list(likely), *alone, *since] if likely else [*alone, *since]


def _best(errors: Sequence[tuple[list[int], float]], rounding: float) -> list[int]:
    """The first that fits about as well as any. A pass may be too small to spoil a fit."""
    fitting = [(chosen, error) for chosen, error in errors if error <= rounding]
    least = min((error for _, error in fitting), default=0)
    return next((chosen for chosen, error in fitting if error <= 4 * least + rounding / 100), [])


def _error(found: Array, target: Array) -> float:
    return float(np.linalg.norm(found - target) / np.linalg.norm(target))


def _error_but_for_factors(total: Array, target: Array, groups: Array) -> float:
    """The error that is left once each group of elements is scaled by its best factor."""
    if np.count_nonzero(target) <= len(np.unique(groups)):
        return np.inf  # anything would fit
    factors = np.bincount(groups, total * target) / np.bincount(groups, total * total)
    return _error(np.nan_to_num(factors)[groups] * total, target)


def _is_clamped(total: Array, target: Array, rounding: float) -> bool:
    """Clipping by value leaves the largest elements at one bound, and the others as they were."""
    free = abs(target) < abs(target).max()
    if free.sum() > len(free) - 2 or (np.sign(total) != np.sign(target))[~free].any():
        return False
    if abs(total[free]).max(initial=0) > (1 + rounding) * abs(total[~free]).min():
        return False
    if np.count_nonzero(target[free]) < 2:
        return True
    one_group = np.zeros(free.sum(), int)
    return _error_but_for_factors(total[free], target[free], one_group) <= rounding


def _solve(terms: Array, target: Array, rounding: float) -> list[int]:
    """The passes with a share in the weighted sum that fits, if only one does."""
    sizes = np.linalg.norm(terms, axis=1)
    [usable] = np.nonzero(np.isfinite(sizes) & (sizes > 0))
    if not 0 < len(usable) < np.count_nonzero(target) - 2:
        return []
    directions = (terms[usable] / sizes[usable, None]).T
    shares, _, rank, _ = np.linalg.lstsq(directions, target, rcond=rounding)
    if rank < len(usable) or _error(directions @ shares, target) > rounding:
        return []
    return usable[abs(shares) > 10 * rounding * abs(shares).max()].tolist()
