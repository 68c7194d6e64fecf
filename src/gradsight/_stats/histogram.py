"""Histograms whose bins are cut from the bits of the float.

A bin holds the numbers that agree in all but their last `shift` bits. Values that span decades get
bins on a log scale, values within one octave get even bins, and any two histograms can be added
exactly, since a coarse bin is made of whole finer ones.
"""

from functools import lru_cache
from typing import NamedTuple

import numba
import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros

from gradsight._core.tensors import Array
from gradsight._stats.moments import Moments

MOST_BINS = 128
SAMPLE = 4096  # a larger tensor's histogram comes from this many elements
_FINEST_SHIFT = 20  # keeps 32 bits of mantissa
_INFINITY = 0x7FF << 52  # its bits, where the outermost bins end


class Histogram(NamedTuple):
    """The occupied bins in rising order."""

    starts: Array  # each bin's lower edge
    counts: Array
    shift: int

    @classmethod
    def of_sample(cls, sample: Array, moments: Moments, scale: float) -> "Histogram":
        """From some or all finite elements, over `scale`. The counts add up to the finite size."""
        values = np.divide(np.sort(sample), scale, dtype=np.float64)
        if sample.size < moments.finite:
            return cls(*_bin_sample(values, moments.min, moments.max, moments.finite))
        return cls(*_bin(values, np.ones(values.size, np.int64), _FINEST_SHIFT))

    @classmethod
    def of_zeros(cls, size: int) -> "Histogram":
        bins = min(size, 1)
        return cls(np.zeros(bins), np.full(bins, size), _FINEST_SHIFT)

    def with_edges(self, low: float, high: float) -> tuple[Array, Array]:
        """Edges from `low` to `high` and counts, as `np.histogram` gives them."""
        if not self.starts.size:
            return np.empty(0), np.empty(0, np.int64)
        keys = np.abs(self.starts).view(np.int64) * np.sign(self.starts).astype(np.int64)
        width = 1 << self.shift
        following = np.minimum(keys // width * width, _INFINITY - width) + width
        bounds = np.union1d(keys, following)  # a stretch with no values becomes one empty bin
        counts = np.zeros(bounds.size - 1, np.int64)
        counts[np.searchsorted(bounds, keys)] = self.counts
        edges = np.abs(bounds).view(np.float64) * np.sign(bounds)
        return edges.clip(low, high), counts

    def pooled(self, other: "Histogram") -> "Histogram":
        starts = np.concatenate([self.starts, other.starts])
        counts = np.concatenate([self.counts, other.counts])
        order = np.argsort(starts)
        return Histogram(*_bin(starts[order], counts[order], max(self.shift, other.shift)))


def sample_of(flat: Array) -> Array:
    return flat.take(sample_places(flat.size)) if flat.size > SAMPLE else flat.copy()


@lru_cache(maxsize=256)
def sample_places(size: int) -> Array:
    """A fixed place in each of SAMPLE equal stretches, so that no row length can hide a column."""
    jitter = np.random.default_rng(0).random(SAMPLE)
    bounds = np.arange(SAMPLE + 1) * size // SAMPLE
    return bounds[:-1] + (jitter * np.diff(bounds)).astype(np.int64)


@numba.njit(nogil=True, cache=True)
def _bin_sample(sample: Array, low: float, high: float, size: int) -> tuple[Array, Array, int]:
    """Let the sample stand for `size` elements, of which the two extremes are known."""
    values = np.empty(sample.size + 2)
    values[0], values[1:-1], values[-1] = low, sample, high
    counts = np.ones(values.size, np.int64)
    rest = max(size - 2, 0)
    for i in range(sample.size):
        counts[i + 1] = (i + 1) * rest // sample.size - i * rest // sample.size
    counts[-1] += size - counts.sum()
    return _bin(values, counts, _FINEST_SHIFT)


@numba.njit(nogil=True, cache=True)
def _bin(values: Array, counts: Array, shift: int) -> tuple[Array, Array, int]:
    """Put sorted values into the finest bins, from `shift` up, of which few enough are occupied."""
    keys = np.abs(values).view(np.int64)
    splits = np.zeros(65, np.int64)  # neighbours whose keys first differ at each bit
    for i in range(keys.size):
        if values[i] < 0:
            keys[i] = -keys[i]
        if i:
            splits[64 - leading_zeros(keys[i] ^ keys[i - 1])] += 1
    while splits[shift + 1 :].sum() >= MOST_BINS:
        shift += 1

    floors, totals = np.empty(MOST_BINS, np.int64), np.zeros(MOST_BINS, np.int64)
    used = 0
    for i in range(keys.size):
        floor = max(keys[i] >> shift << shift, -_INFINITY)
        if used == 0 or floor != floors[used - 1]:
            floors[used] = floor
            used += 1
        totals[used - 1] += counts[i]
    return np.abs(floors[:used]).view(np.float64) * np.sign(floors[:used]), totals[:used], shift
