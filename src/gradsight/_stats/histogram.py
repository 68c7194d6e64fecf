"""Histograms whose bins are cut from the bits of the float.

A bin holds the numbers that agree in all but their last `shift` bits. Values that span decades get
bins on a log scale, values within one octave get even bins, and any two histograms can be added
exactly, since a coarse bin is made of whole finer ones.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gradsight._core.tensors import Array
from .compiling import compiled
from .moments import Moments

MOST_BINS = 128
SAMPLE = 4096  # a larger tensor's histogram comes from this many elements
_FINEST_SHIFT = 20  # keeps 32 bits of mantissa
_INFINITY = 0x7FF << 52  # its bits, where the outermost bins end
_CELL_SHIFT = 48  # 16 cells an octave, finer than the bins of most tensors
_CELLS = 1024  # on each side of zero

Bins = tuple[Array, Array, int]


class Histogram(NamedTuple):
    """The occupied bins in rising order."""

    starts: Array  # each bin's lower edge
    counts: Array
    shift: int

    @classmethod
    def of_sample(cls, sample: Array, moments: Moments, scale: float) -> "Histogram":
        """From some or all finite elements, over `scale`. The counts add up to the finite size."""
        known = scale, moments.min, moments.max, moments.finite
        found = _bin_unsorted(sample, *known) if sample.size > _CELLS else None
        return cls(*(found or _bin_sorted(np.sort(sample), *known)))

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
        order, shift = np.argsort(starts), max(self.shift, other.shift)
        return Histogram(*_bin(_keys(starts[order], 1.0), counts[order], shift))


def sample_of(flat: Array) -> Array:
    return _taken(flat, sample_places(flat.size)) if flat.size > SAMPLE else flat.copy()


@lru_cache(maxsize=256)
def sample_places(size: int) -> Array:
    """A fixed place in each of SAMPLE equal stretches, so that no row length can hide a column."""
    jitter = np.random.default_rng(0).random(SAMPLE)
    bounds = np.arange(SAMPLE + 1) * size // SAMPLE
    return bounds[:-1] + (jitter * np.diff(bounds)).astype(np.int64)


@compiled()
def _taken(flat: Array, places: Array) -> Array:
    """Unlike `take`, it waits for many cache misses at once."""
    sample = np.empty(places.size, flat.dtype)
    for i in range(places.size):
        sample[i] = flat[np.uint64(places[i])]
    return sample


@compiled()
def _keys(values: Array, scale: float) -> Array:
    """The bits of each magnitude over `scale`, with its sign."""
    keys = np.empty(values.size, np.int64)
    for i in range(values.size):
        value = np.float64(values[i]) / scale
        bits = np.float64(abs(value)).view(np.int64)
        keys[i] = -bits if value < 0 else bits
    return keys


@compiled()
def _bin_sorted(sample: Array, scale: float, low: float, high: float, size: int) -> Bins:
    keys = _keys(sample, scale)
    counts = np.ones(keys.size, np.int64)
    return _bin_sample(keys, counts, low, high, size, _FINEST_SHIFT)


@compiled()
def _bin_unsorted(sample: Array, scale: float, low: float, high: float, size: int) -> Bins | None:
    """The same bins by counting into cells, or None if those are too coarse or too few."""
    keys = _keys(sample, scale)
    # Cells are numbered outwards from zero, leaving out the `skipped` ones next to it.
    skipped = (np.float64(max(abs(low), abs(high))).view(np.int64) >> _CELL_SHIFT) - _CELLS + 2
    strays = 0
    for i in range(keys.size):
        cell, side = keys[i] >> _CELL_SHIFT, np.int64(keys[i] > 0) - np.int64(keys[i] < 0)
        outwards = abs(cell) - skipped
        strays += (side != 0) & ((outwards <= 0) | (outwards >= _CELLS))
        keys[i] = _CELLS + side * outwards
    if strays or skipped < 0:
        return None
    counts = np.zeros(2 * _CELLS, np.int32)
    for i in range(keys.size):
        counts[np.uint64(keys[i])] += 1
    floors, totals = np.empty(counts.size, np.int64), np.empty(counts.size, np.int64)
    used = 0
    for place in range(counts.size):
        if counts[place]:
            number = place - _CELLS
            floors[used] = (number + np.sign(number) * skipped) << _CELL_SHIFT
            totals[used] = counts[place]
            used += 1
    if used <= MOST_BINS:
        return None
    return _bin_sample(floors[:used], totals[:used], low, high, size, _CELL_SHIFT)


@compiled()
def _bin_sample(keys: Array, counts: Array, low: float, high: float, size: int, shift: int) -> Bins:
    """Let the sample stand for `size` elements, of which the two extremes are known."""
    sampled = counts.sum()
    if sampled >= size:
        return _bin(keys, counts, shift)
    all_keys, all_counts = np.empty(keys.size + 2, np.int64), np.ones(keys.size + 2, np.int64)
    all_keys[0], all_keys[-1] = _keys(np.array([low, high]), 1.0)
    rest, seen, given = max(size - 2, 0), 0, 0
    for i in range(keys.size):
        seen += counts[i]
        due = int(seen * rest // sampled)
        # A cell's floor may lie below the minimum.
        all_keys[i + 1], all_counts[i + 1] = max(keys[i], all_keys[0]), due - given
        given = due
    all_counts[-1] = size - 1 - given
    return _bin(all_keys, all_counts, shift)


@compiled()
def _bin(keys: Array, counts: Array, shift: int) -> Bins:
    """Put sorted keys into the finest bins, from `shift` up, of which few enough are occupied."""
    enough = 63
    while shift < enough:
        middle, splits = (shift + enough) // 2, 0
        for i in range(keys.size - 1):
            splits += (keys[i] ^ keys[i + 1]) & (-1 << middle) != 0
        shift, enough = (middle + 1, enough) if splits >= MOST_BINS else (shift, middle)

    starts, totals = np.empty(MOST_BINS), np.zeros(MOST_BINS, np.int64)
    used = last = 0
    for i in range(keys.size):
        floor = max(keys[i] >> shift << shift, -_INFINITY)
        if used == 0 or floor != last:
            starts[used] = np.int64(abs(floor)).view(np.float64) * np.sign(floor)
            used, last = used + 1, floor
        totals[used - 1] += counts[i]
    return starts[:used], totals[:used], shift
