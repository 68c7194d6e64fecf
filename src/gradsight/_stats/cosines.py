"""How two tensors of one name line up, measured on the sample that their histograms come from."""

import math

import numpy as np

from gradsight._core.tensors import Array
from .compiling import compiled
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
    _cosine_each(flat(samples), pairs, cosines)
    return cosines


@compiled(fastmath={"reassoc"})
def _cosine_each(samples: Array, pairs: Array, cosines: Array) -> None:
    for pair in range(len(pairs)):
        first, second, length = pairs[pair, 0], pairs[pair, 1], pairs[pair, 2]
        first_mean = second_mean = both = first_squares = second_squares = 0.0
        for i in range(length * pairs[pair, 3]):
            first_mean += samples[np.uint64(first + i)]
            second_mean += samples[np.uint64(second + i)]
        first_mean, second_mean = first_mean / length, second_mean / length
        for i in range(length):
            one = samples[np.uint64(first + i)] - first_mean
            other = samples[np.uint64(second + i)] - second_mean
            both += one * other
            first_squares += one * one
            second_squares += other * other
        cosines[pair] = both / math.sqrt(first_squares) / math.sqrt(second_squares)
