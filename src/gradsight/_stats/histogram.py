"""Histograms whose bins are cut from the bits of the float.

A bin holds the numbers that agree in all but their last `shift` bits. Values that span decades get
bins on a log scale, values within one octave get even bins, and any two histograms can be added
exactly, since a coarse bin is made of whole finer ones.
"""

from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from gradsight._core.tensors import Array
from .compiling import compiled
from .kernels import flat
from .moments import Moments

MOST_BINS = 128
SAMPLE = 4096  # a larger tensor's histogram comes from this many elements
_FINEST_SHIFT = 20  # keeps 32 bits of mantissa
_INFINITY = 0x7FF << 52  # its bits, where the outermost bins end
_SIGN = -(1 << 63)
_CELLS = 2048  # that one round of counting may use


class Histogram(NamedTuple):
    """The occupied bins in rising order."""

    starts: Array  # each bin's lower edge
    counts: Array
    shift: int

    @classmethod
    def of_sample(cls, sample: Array, moments: Moments, scale: float) -> "Histogram":
        """From some or all finite elements, over `scale`. The counts add up to the finite size."""
        ends = np.array([[moments.finite, moments.min, moments.max, scale]], np.float64)
        starts, counts, _, shifts = bin_each(sample, np.array([sample.size]), ends)
        return cls(starts, counts, int(shifts[0]))

    @classmethod
    def of_zeros(cls, size: int) -> "Histogram":
        bins = min(size, 1)
        return cls(np.zeros(bins), np.full(bins, size), _FINEST_SHIFT)

    def with_edges(self, low: float, high: float) -> tuple[Array, Array]:
        """Edges from `low` to `high` and counts, as `np.histogram` gives them."""
        lengths, ends = np.array([self.starts.size]), np.array([[low], [high]])
        return edges_of(self.starts, self.counts, lengths, np.array([self.shift]), *ends)[:2]

    def pooled(self, other: "Histogram") -> "Histogram":
        starts = np.concatenate([self.starts, other.starts])
        order = np.argsort(starts)
        keys, counts = _keys(starts[order]), np.concatenate([self.counts, other.counts])[order]
        used, shift = _coarsen(keys, counts, keys.size, max(self.shift, other.shift))
        return Histogram(_numbers(keys[:used]), counts[:used], shift)


def bin_each(samples: Array, lengths: Array, known: Array) -> tuple[Array, Array, Array, Array]:
    """Of samples that lie end to end. A row of `known` is a tensor's size, min, max and scale.

    Returns the starts and the counts of all bins, and each histogram's number of bins and shift.
    """
    room = np.minimum(lengths + 2, MOST_BINS).sum()
    floors, counts = np.empty(room, np.int64), np.empty(room, np.int64)
    bins = np.empty((2, len(lengths)), np.int64)
    scratch = tuple(np.empty((5, max(lengths.max(initial=0) + 2, _CELLS)), np.int64))
    used = _bin_each(flat(samples), lengths, known, scratch, floors, counts, bins)
    return _numbers(floors[:used]), counts[:used], bins[0], bins[1]


def edges_of(
    starts: Array, counts: Array, lengths: Array, shifts: Array, lows: Array, highs: Array
) -> tuple[Array, Array, Array]:
    """Of histograms that lie end to end: all edges, all counts, and each one's number of bins."""
    keys, owners = _keys(starts), np.arange(len(lengths)).repeat(lengths)
    widths = 1 << shifts[owners]
    following = np.minimum(keys // widths * widths, _INFINITY - widths) + widths
    is_last = owners != np.append(owners[1:], -1)
    is_gap = ~is_last & (
        following != np.roll(keys, -1)
    )  # a stretch with no values is one empty bin

    def with_gaps(own: Array, next_: Array, has_next: Array) -> Array:
        return np.column_stack([own, next_])[np.column_stack([np.ones_like(has_next), has_next])]

    edges = _numbers(with_gaps(keys, following, is_gap | is_last))
    of_edges = owners.repeat(1 + (is_gap | is_last))
    return (
        edges.clip(lows[of_edges], highs[of_edges]),
        with_gaps(counts, np.zeros_like(counts), is_gap).astype(np.int64),
        lengths + np.bincount(owners[is_gap], minlength=len(lengths)),
    )


def _keys(numbers: Array) -> Array:
    """The bits of each magnitude, with its sign."""
    return np.abs(numbers).view(np.int64) * np.sign(numbers).astype(np.int64)


def _numbers(keys: Array) -> Array:
    return np.copysign(np.abs(keys.clip(-_INFINITY)).view(np.float64), keys)


def sample_of(values: Array, before: Array | None = None) -> Array:
    """Of flat values, less `before`."""
    if values.size <= SAMPLE and before is None:
        return values.copy()
    places, earlier = sample_places(values.size), values if before is None else before
    _take(
        values, earlier, before is not None, places, sample := np.empty(len(places), values.dtype)
    )
    return sample


@lru_cache(maxsize=256)
def sample_places(size: int) -> Array:
    """A fixed place in each of SAMPLE equal stretches, so that no row length can hide a column."""
    if size <= SAMPLE:
        return np.arange(size)
    bounds = np.arange(SAMPLE + 1) * size // SAMPLE
    return bounds[:-1] + (jitter() * np.diff(bounds)).astype(np.int64)


@cache
def jitter() -> Array:
    """How far into its stretch each place of a sample lies."""
    return np.random.default_rng(0).random(SAMPLE)


@compiled()
def _take(values: Array, before: Array, is_change: bool, places: Array, sample: Array) -> None:
    """Unlike `take`, it waits for many cache misses at once."""
    for i in range(places.size):
        place = np.uint64(places[i])
        sample[i] = values[place] - before[place] if is_change else values[place]


@compiled()
def _bin_each(
    samples: Array,
    lengths: Array,
    known: Array,
    scratch: tuple[Array, ...],
    all_floors: Array,
    all_counts: Array,
    bins: Array,
) -> int:
    """Needs no sort: each round splits the occupied cells by their keys' next bits, and counts."""
    keys, cells, table, floors, totals = scratch
    start = filled = 0
    for tensor in range(len(lengths)):
        sampled, size, scale = lengths[tensor], np.int64(known[tensor, 0]), known[tensor, 3]
        for i in range(sampled):
            value = samples[np.uint64(start + i)] / scale
            bits = np.float64(abs(value)).view(np.int64)
            keys[i], cells[i] = -bits if value < 0 else bits, 0
        start, length = start + sampled, sampled
        while sampled < size and length < sampled + 2:  # the sample stands beside the two extremes
            value = known[tensor, 1 + length - sampled]
            bits = np.float64(abs(value)).view(np.int64)
            keys[length], cells[length] = -bits if value < 0 else bits, 0
            length += 1
        used, shift, floors[0], totals[0] = 1 if length else 0, 64, _SIGN, length
        if used and known[tensor, 1] == known[tensor, 2]:
            floors[0], shift = keys[0], _FINEST_SHIFT
        elif length <= MOST_BINS:  # each may have a bin, so they need only be put in order
            for i in range(length):
                rank = 0
                for other in range(length):
                    rank += (keys[other] < keys[i]) | ((keys[other] == keys[i]) & (other < i))
                floors[rank], totals[rank] = keys[i], 1
            used, shift = length, _FINEST_SHIFT
        while used <= MOST_BINS and shift > _FINEST_SHIFT:
            digit = 8
            while used << digit > _CELLS or shift - digit < _FINEST_SHIFT:
                digit -= 1
            shift, mask = shift - digit, (1 << digit) - 1
            for cell in range(used << digit):
                table[cell] = 0
            for i in range(length):
                cells[i] = cells[i] << digit | (keys[i] ^ _SIGN) >> shift & mask
            for i in range(length):
                table[np.uint64(cells[i])] += 1
            for cell in range(used):
                all_floors[filled + cell] = floors[cell]
            occupied = 0
            for cell in range(used << digit):
                if table[cell]:
                    parent = all_floors[filled + (cell >> digit)]
                    floors[occupied] = parent + ((cell & mask) << shift)
                    totals[occupied], table[cell] = table[cell], occupied
                    occupied += 1
            used = occupied
            for i in range(length if used <= MOST_BINS else 0):
                cells[i] = table[np.uint64(cells[i])]
        used, shift = _coarsen(floors, totals, used, shift)
        seen = given = 0
        for cell in range(used):
            seen += totals[cell]
            due = seen
            if sampled < size:
                is_last = cell == used - 1
                due = size if is_last else 1 + (seen - 1) * (size - 2) // sampled
            all_floors[filled + cell], all_counts[filled + cell] = floors[cell], due - given
            given = due
        bins[0, tensor], bins[1, tensor], filled = used, shift, filled + used
    return filled


@compiled()
def _coarsen(keys: Array, counts: Array, length: int, shift: int) -> tuple[int, int]:
    """Join sorted keys, in place, into the finest bins from `shift` up that are few enough.

    Returns their number and their shift.
    """
    while length > MOST_BINS:
        splits = 0
        for i in range(length - 1):
            splits += keys[i] >> shift != keys[i + 1] >> shift
        if splits < MOST_BINS:
            break
        shift += 1
    used = 0
    for i in range(length):
        floor = keys[i] >> shift << shift
        if used and floor == keys[used - 1]:
            counts[used - 1] += counts[i]
        else:
            keys[used], counts[used] = floor, counts[i]
            used += 1
    return used, shift
