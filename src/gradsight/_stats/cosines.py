"""How two tensors of one name line up, measured on the sample that their histograms come from."""

import math

import numpy as np

from gradsight._core.tensors import Array
from .compiling import compiled
from .summary import Summary

# What each kind is compared with. A gradient along its weight is a penalty's, an update along its
# gradient climbs, and a gradient that follows the output alone has not seen the targets.
PARTNERS = {"weight_grad": "weight", "update": "weight_grad", "activation_grad": "activation"}


def cosine(kind: str, own: Summary, partner: Summary) -> float | None:
    """Activations have their means taken out. None if either is zero, sparse or not finite."""
    if own.sample is None or partner.sample is None or own.moments.size != partner.moments.size:
        return None
    if own.sample.size != partner.sample.size or not own.sample.size:
        return None
    value = _cosine(own.sample, partner.sample, "activation" in kind)
    return value if math.isfinite(value) else None


@compiled(fastmath={"reassoc"})
def _cosine(first: Array, second: Array, centred: bool) -> float:
    first_mean = second_mean = 0.0
    for i in range(first.size if centred else 0):
        first_mean += np.float64(first[i])
        second_mean += np.float64(second[i])
    first_mean, second_mean = first_mean / first.size, second_mean / first.size
    both = first_squares = second_squares = 0.0
    for i in range(first.size):
        one, other = first[i] - first_mean, second[i] - second_mean
        both += one * other
        first_squares += one * one
        second_squares += other * other
    return both / math.sqrt(first_squares) / math.sqrt(second_squares)
