"""A tensor's values in a few numbers, taken from one step's array or from a run's statistics."""

import math
from typing import NamedTuple

import numpy as np

from gradsight._core.tensors import Array
from .run.history import Series

CLOSE = 1e-3  # a label to a whole number, or a sum of probabilities to 1


class Spread(NamedTuple):
    low: float
    high: float
    mean: float = math.nan
    rms: float = math.nan
    has_fractions: bool = False

    def __str__(self) -> str:
        return f"from {self.low:.3g} to {self.high:.3g}"


def spread_of(values: Array | Series | None) -> Spread | None:
    """None unless all of an array, or some step of a series, is finite."""
    if isinstance(values, Series):
        values = values.where(values.is_finite)
        seen, mean, rms = np.concatenate([values.min, values.max]), values.mean, values.rms
    else:
        seen = mean = rms = np.asarray([] if values is None else values, float)
    if not seen.size or not np.isfinite(seen).all():
        return None
    has_fractions = bool((abs(seen - seen.round()) > CLOSE).any())
    return Spread(seen.min(), seen.max(), mean.mean(), math.sqrt(np.mean(rms**2)), has_fractions)
