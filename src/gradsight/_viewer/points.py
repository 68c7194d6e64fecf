"""Chooses the points that a chart shows, and writes them as JSON can hold them."""

import json
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from gradsight._core.tensors import Array

Answer = dict[str, Any]
EVERY_STEP = range(-(2**62), 2**62)
_EXACT_POWERS = 22  # of ten, that a float holds


@dataclass(frozen=True)
class Detail:
    """The most that an answer holds of each thing."""

    columns: int = 400
    points: int = 1500
    profiles: int = 120  # steps with a histogram, or with a gradient through time
    neuron_steps: int = 200
    neurons: int = 512
    digits: int | None = None


def outline(values: Array, most: int) -> Array:
    """The places of both ends, and of each stretch's least, greatest and first non-finite value."""
    if len(values) <= most:
        return np.arange(len(values))
    finite = np.isfinite(values)
    lows, highs = np.where(finite, values, np.inf), np.where(finite, values, -np.inf)
    stretches = max((most - 2) // (2 if finite.all() else 3), 1)
    places: list[Any] = [0, len(values) - 1]
    for start, end in pairwise(np.arange(stretches + 1) * len(values) // stretches):
        places += [start + lows[start:end].argmin(), start + highs[start:end].argmax()]
        if not finite[start:end].all():
            places.append(start + finite[start:end].argmin())
    return np.unique(places)


def sample(sizes: Array, most: int) -> Array:
    """Mostly round places, which are the same for all tensors, and the spikes of `sizes` too."""
    if len(sizes) <= most:
        return np.arange(len(sizes))
    spikes = max(most // 8, 5)
    return np.union1d(outline(sizes, spikes), _roundest(len(sizes))[: max(most - spikes, 0)])


@lru_cache(maxsize=8)
def _roundest(size: int) -> Array:
    """All places, the multiples of the highest powers of two first, so that any few are spread.

    Those are also the steps at which a wide tensor has its neurons.
    """
    places, bits = np.arange(size), size.bit_length()
    return np.argsort(sum((places >> bit & 1) << (bits - bit) for bit in range(bits)))


def evenly(size: int, most: int) -> Array:
    return np.linspace(0, size - 1, min(size, most)).round().astype(np.int64)


def listed(values: Array, digits: int | None = None, missing: Array | None = None) -> list[Any]:
    """Nested lists, in which a number that is not finite is its name, and a missing one is None."""
    if digits is not None:
        values = _rounded(values, digits)
    if missing is None and np.isfinite(values).all():
        return values.tolist()
    cells = values.astype(object)
    cells[np.isnan(values)] = "NaN"
    cells[values == np.inf] = "Infinity"
    cells[values == -np.inf] = "-Infinity"
    if missing is not None:
        cells[missing] = None
    return cells.tolist()


def _rounded(values: Array, digits: int) -> Array:
    """To the floats that are written with so few digits."""
    with np.errstate(all="ignore"):
        places = digits - 1 - np.floor(np.log10(np.abs(values)))
    is_plain = np.abs(places) <= _EXACT_POWERS
    power = 10.0 ** np.abs(places := np.where(is_plain, places, 0))
    up, down = np.where(places > 0, power, 1), np.where(places > 0, 1, power)
    rounded = np.rint(values * up / down) * down / up
    rare = ~is_plain & (values != 0)
    rounded[rare] = [float(f"{value:.{digits}g}") for value in values[rare].tolist()]
    return rounded


def curve(steps: Array, values: Array, detail: Detail) -> Answer:
    kept = outline(values, detail.points)
    return {"step": steps[kept].tolist(), "value": listed(values[kept], detail.digits)}


def as_json(answer: Any) -> str:
    """In ASCII, and safe inside a script element whatever a name holds."""
    return json.dumps(answer, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
