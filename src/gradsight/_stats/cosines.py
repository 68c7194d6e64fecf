"""Cosines of the sample that a histogram comes from: with another tensor, or a fixed pattern."""

import math
from functools import cache

import numpy as np

from gradsight._core.tensors import Array
from .compiling import compiled
from .histogram import SAMPLE
from .kernels import flat
from .summary import Summary

# What each kind is compared with. A gradient along its weight is a penalty's, an update along its
# gradient climbs, and a gradient that follows the output alone has not seen the targets.
PARTNERS = {"weight_grad": "weight", "update": "weight_grad", "activation_grad": "activation"}
CENTRED = "activation_grad"  # which has its mean and its partner's taken out


def cosine(kind: str, own: Summary, partner: Summary) -> float | None:
    """None if either is zero, sparse or not finite."""
    if own.sample is None or partner.sample is None or own.moments.size != partner.moments.size:
        return None
    if own.sample.size != partner.sample.size or not own.sample.size:
        return None
    length = own.sample.size
    pair = np.array([[0, length, length, kind == CENTRED]])
    [value] = cosine_each(np.concatenate([own.sample, partner.sample]), pair).tolist()
    return value if math.isfinite(value) else None


def cosine_each(samples: Array, pairs: Array) -> Array:
    """A row of `pairs` has where two samples start, their length, and whether to centre them."""
    cosines = np.empty(len(pairs))
    _cosine_each(flat(samples), flat(samples), pairs, cosines)
    return cosines


def fingerprint(summary: Summary) -> float | None:
    """None if the tensor is zero, sparse or not finite."""
    if summary.sample is None or not summary.sample.size:
        return None
    [value] = fingerprint_each(summary.sample, np.array([summary.sample.size])).tolist()
    return value if math.isfinite(value) else None


def fingerprint_each(samples: Array, lengths: Array) -> Array:
    """Of samples that lie end to end. Unlike a statistic, it depends on the elements' order.

    It is about 1 in size, and a relative error in the elements moves it by about that error.
    """
    zeros, cosines = np.zeros_like(lengths), np.empty(len(lengths))
    pairs = np.column_stack([lengths.cumsum() - lengths, zeros, lengths, zeros])
    _cosine_each(flat(samples), _pattern(samples.dtype), pairs, cosines)
    return cosines * np.sqrt(lengths)


@cache
def _pattern(dtype: np.dtype[np.floating]) -> Array:
    """Part of the run format. NumPy keeps its legacy generator's numbers the same for good."""
    return flat(np.random.RandomState(0).standard_normal(SAMPLE).astype(np.float32).astype(dtype))


@compiled(fastmath={"reassoc"})
def _cosine_each(samples: Array, others: Array, pairs: Array, cosines: Array) -> None:
    for pair in range(len(pairs)):
        first, second, length = pairs[pair, 0], pairs[pair, 1], pairs[pair, 2]
        first_mean = second_mean = both = first_squares = second_squares = 0.0
        for i in range(length * pairs[pair, 3]):
            first_mean += samples[np.uint64(first + i)]
            second_mean += others[np.uint64(second + i)]
        first_mean, second_mean = first_mean / length, second_mean / length
        for i in range(length):
            one = samples[np.uint64(first + i)] - first_mean
            other = others[np.uint64(second + i)] - second_mean
            both += one * other
            first_squares += one * one
            second_squares += other * other
        cosines[pair] = both / math.sqrt(first_squares) / math.sqrt(second_squares)
