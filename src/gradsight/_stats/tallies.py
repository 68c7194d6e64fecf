"""The statistics of a tensor that stays on its device, from the tallies of its parts."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gradsight._core.tensors import (
    FINITE,
    MAX,
    MEAN,
    MIN,
    NANS,
    STATE_KINDS,
    STD,
    TALLIES,
    ZEROS,
    Array,
    OnDevice,
    Reduction,
    Tensor,
)
from .compiling import compiled
from .histogram import SAMPLE, Histogram
from .kernels import Measured, flat
from .moments import NAN, Moments
from .neurons import Neurons
from .profile import Profile
from .scans import Scan, scan
from .summary import Summary, neuron_axis, summarize

SMALL = SAMPLE  # up to this size the histogram needs every element, so there is nothing to reduce
_RMS = len(TALLIES)  # a further field, once they are pooled
_HUGE, _UNIT = 2.0**350, 2.0**700  # beyond the first or its inverse, squares need the second


def summarize_later(tensor: Tensor, values: OnDevice) -> Callable[[], Summary]:
    """What `summarize` gives, once the device is done. It does not keep the values alive."""
    read = scan_later(tensor, values)
    return lambda: found.summary() if isinstance(found := read(), Scan) else found


def scan_later(tensor: Tensor, values: OnDevice) -> Callable[[], Scan | Summary]:
    """The same, but as a `Scan` wherever the host would make one."""
    label, shape = replace(tensor, values=np.empty(0)), values.shape
    is_state, axis, size = tensor.kind in STATE_KINDS, neuron_axis(tensor), math.prod(shape)
    kept = values.stored() if axis is None else values
    if is_state:
        kept, axis = values if tensor.mask is None else values.rows(tensor.mask), -1
        size = math.prod(kept.shape)
    stored = math.prod(kept.shape)
    if not stored or (stored <= SMALL and not kept.shares_launches):
        copy = values.copy()
        return lambda: scan(whole := replace(label, values=copy())) or summarize(whole)
    reduction = kept.reduce(axis)
    profile = _profile_later(values, tensor.mask) if is_state else None

    def read() -> Scan | Summary:
        scale, (tallies, sample) = float(label.scale), reduction()
        each = _pooled(tallies)
        moments = _moments(_pooled(tallies.reshape(-1, 1, len(TALLIES)))[:, 0], stored, scale)
        if moments.is_finite and sample.dtype == np.float32 and stored == size and not profile:
            found = Measured(np.array([moments], np.float64), each[[MEAN, _RMS, ZEROS]])
            found.neurons[:2] /= scale
            return Scan(shape, sample, (size, each.shape[1], 1), axis is not None, scale, found)
        histogram, neurons = _histogram(sample, moments, scale), None
        if absent := size - stored:
            moments = moments.pooled(Moments.of_zeros(absent))
            histogram = histogram.pooled(Histogram.of_zeros(absent))
        if axis is not None:
            counts = each[[ZEROS, FINITE]].astype(np.int64)
            neurons = Neurons(each[MEAN], each[_RMS], *counts).divided(scale)
        through_time = profile().divided(scale) if profile else None
        return Summary(moments, histogram, neurons, through_time, None if absent else sample)

    return read


def _pooled(tallies: Array) -> Array:
    """A row for each field, and a column for each neuron. Floats are NaN where none is finite."""
    pooled = np.empty((_RMS + 1, tallies.shape[1]))
    _pool(flat(tallies).reshape(tallies.shape), pooled)
    return pooled


@compiled()
def _pool(tallies: Array, pooled: Array) -> None:
    for neuron in range(tallies.shape[1]):
        finite = zeros = nans = mean = variance = 0.0
        low, high = math.inf, -math.inf
        for part in range(len(tallies)):
            finite += tallies[part, neuron, FINITE]
            zeros += tallies[part, neuron, ZEROS]
            nans += tallies[part, neuron, NANS]
            if tallies[part, neuron, FINITE]:
                least, most = tallies[part, neuron, MIN], tallies[part, neuron, MAX]
                low, high = least if least < low else low, most if most > high else high
        size = -low if -low > high else high
        factor = 1 / _UNIT if size > _HUGE else _UNIT if size < 1 / _HUGE else 1.0
        for part in range(len(tallies)):
            if tallies[part, neuron, FINITE]:
                mean += tallies[part, neuron, FINITE] * (tallies[part, neuron, MEAN] * factor)
        mean /= finite
        for part in range(len(tallies)):
            if tallies[part, neuron, FINITE]:
                offset = tallies[part, neuron, MEAN] * factor - mean
                std = tallies[part, neuron, STD] * factor
                variance += tallies[part, neuron, FINITE] * (std * std + offset * offset)
        variance /= finite
        if low == high:  # which the sums' rounding would hide
            mean, variance = low * factor, 0.0
        pooled[FINITE, neuron], pooled[ZEROS, neuron], pooled[NANS, neuron] = finite, zeros, nans
        pooled[MIN, neuron], pooled[MAX, neuron], pooled[MEAN, neuron] = low, high, mean / factor
        pooled[STD, neuron] = math.sqrt(variance) / factor
        pooled[_RMS, neuron] = math.sqrt(variance + mean * mean) / factor


def _moments(pooled: Array, size: int, scale: float) -> Moments:
    finite, zeros, nans, low, high, mean, std, rms = pooled.tolist()
    counts = int(zeros), int(nans), size - int(finite) - int(nans)
    if not finite:
        return Moments(size, NAN, NAN, NAN, NAN, 0.0, *counts)
    return Moments(size, mean, std, low, high, rms * math.sqrt(finite), *counts).divided(scale)


def _histogram(sample: Array, moments: Moments, scale: float) -> Histogram:
    """The sample was taken before anyone knew which elements are finite."""
    sample = sample[np.isfinite(sample)]
    if moments.finite and not sample.size:
        extremes = np.array([moments.min, moments.max])[: moments.finite]
        return Histogram.of_sample(extremes, moments, 1)
    return Histogram.of_sample(sample, moments, scale)


def _profile_later(states: OnDevice, mask: Array | None) -> Callable[[], Profile]:
    reduction = (states if mask is None else states.padded(mask)).reduce(1)
    time = np.arange(states.shape[1]) if mask is None else np.flatnonzero(mask.any(axis=0))
    at_each_time = math.prod(states.shape) // states.shape[1]

    def profile() -> Profile:
        each = _pooled(reduction().tallies)
        with np.errstate(over="ignore"):
            norm = each[_RMS] * math.sqrt(at_each_time)
        norm[each[FINITE] < at_each_time] = math.inf
        norm[each[NANS] > 0] = NAN
        return Profile(time, norm[time])

    return profile


def agree(first: Reduction, second: Reduction) -> bool:
    """Whether two ways to reduce one tensor gave the same."""
    ours, theirs = (_pooled(each.tallies) for each in (first, second))
    is_close = np.allclose(ours, theirs, rtol=1e-9, atol=1e-12, equal_nan=True)
    return is_close and np.array_equal(first.sample, second.sample, equal_nan=True)
