"""Small vectors about a layer's call that no statistic of its output shows."""

from collections.abc import Callable, Iterable, Mapping
from typing import Literal

import numpy as np

from .tensors import Array

Measure = Literal[
    # Of attention, for each head.
    "max_logit",
    "entropy",
    "lookahead",  # the share that goes to later positions. NaN unless it attends to its own length
    # Of a router.
    "load",  # the tokens that each expert got
    "tokens",
    # Of dropout or batch normalisation in inference mode: whether its statistics are untrained.
    "inference",
    # Of a target.
    "class_counts",
    # The share of the labels that equal the input's ids 0, 1 and 2 positions on. Then the share of
    # such sequences that begin with an ignored label, as a prompt does.
    "shifts",
    "moments",  # the minimum, maximum, mean and variance of what a hand-written loss subtracts
]
Measures = Mapping[Measure, Array]
# A layer's name, and what gives its measures. To call that may be to wait for a device.
Reading = tuple[str, Callable[[], Measures]]

_COUNTS = ("load", "tokens", "class_counts")


def pooled(readings: Iterable[Reading]) -> dict[tuple[str, Measure], Array]:
    """A layer's calls and micro-batches as one. One unlike the first in length is left out."""
    parts: dict[tuple[str, Measure], list[Array]] = {}
    for layer, read in readings:
        for measure, values in read().items():
            known = parts.setdefault((layer, measure), [])
            if not known or known[0].shape == values.shape:
                known.append(values)
    return {key: _pool(key[1], np.array(values, float)) for key, values in parts.items()}


def _pool(measure: Measure, rows: Array) -> Array:
    if measure == "max_logit":
        return np.asarray(rows.max(axis=0))
    return np.asarray(rows.sum(axis=0) if measure in _COUNTS else rows.mean(axis=0))
