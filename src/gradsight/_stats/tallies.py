"""The summary of a tensor that stays on its device, put together from the tallies of its parts."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gradsight._core.tensors import STATE_KINDS, WEIGHT_KINDS, Array, OnDevice, Tallies, Tensor
from .histogram import SAMPLE, Histogram
from .moments import NAN, Moments, power_of_two
from .neurons import Neurons
from .profile import Profile
from .summary import Summary, summarize

SMALL = SAMPLE  # up to this size the histogram needs every element, so there is nothing to reduce


def summarize_later(tensor: Tensor, values: OnDevice) -> Callable[[], Summary]:
    """What `summarize` gives, once the device is done. It does not keep the values alive."""
    label, size = replace(tensor, values=np.empty(0)), math.prod(values.shape)
    is_state, axis, profile = tensor.kind in STATE_KINDS, None, None
    if is_state:
        kept, axis = values if tensor.mask is None else values.rows(tensor.mask), -1
        size = math.prod(kept.shape)
    elif tensor.kind in WEIGHT_KINDS or not values.shape:
        kept = values.stored()
    else:
        kept, axis = values, tensor.feature_axis

    shape = kept.shape
    if math.prod(shape) <= SMALL:
        copy = values.copy()
        return lambda: summarize(replace(label, values=copy()))
    tallies, sample = kept.tallies(axis), kept.sample()
    if is_state:
        profile = _profile_later(values, tensor.mask)

    def summary() -> Summary:
        scale, parts = float(label.scale), tallies()
        moments = _moments(parts, math.prod(shape)).divided(scale)
        histogram = _histogram(sample(), moments, scale)
        if absent := size - moments.size:
            moments = moments.pooled(Moments.of_zeros(absent))
            histogram = histogram.pooled(Histogram.of_zeros(absent))
        neurons = None if axis is None else _neurons(parts).divided(scale)
        through_time = profile().divided(scale) if profile else None
        return Summary(moments, histogram, neurons, through_time, None if absent else sample())

    return summary


def _pooled(parts: Tallies) -> Tallies:
    """Along the first axis. Where nothing is finite the mean and the std are NaN."""
    finite, known = parts.finite.sum(axis=0), parts.finite > 0
    low, high = parts.min.min(axis=0), parts.max.max(axis=0)
    unit = power_of_two(np.where(finite, np.maximum(-low, high), 0))
    means, stds = (np.where(known, each, 0) / unit for each in (parts.mean, parts.std))
    with np.errstate(invalid="ignore"):
        mean = (parts.finite * means).sum(axis=0) / finite
        std = np.sqrt((parts.finite * (stds**2 + (means - mean) ** 2)).sum(axis=0) / finite)
    # Rounding would hide that all are equal.
    mean, std = np.where(low == high, low, mean * unit), np.where(low == high, 0, std * unit)
    return Tallies(finite, parts.zeros.sum(axis=0), parts.nans.sum(axis=0), low, high, mean, std)


def _moments(parts: Tallies, size: int) -> Moments:
    pooled = _pooled(Tallies(*(each.ravel() for each in parts)))
    finite, zeros, nans, low, high, mean, std = (each.item() for each in pooled)
    if not finite:
        return Moments(size, NAN, NAN, NAN, NAN, 0.0, 0, nans, size - nans)
    norm = math.hypot(mean * math.sqrt(finite), std * math.sqrt(finite))
    return Moments(size, mean, std, low, high, norm, zeros, nans, size - finite - nans)


def _neurons(parts: Tallies) -> Neurons:
    each = _pooled(parts)
    return Neurons(each.mean, np.hypot(each.mean, each.std), each.zeros, each.finite)


def _histogram(sample: Array, moments: Moments, scale: float) -> Histogram:
    """The sample was taken before anyone knew which elements are finite."""
    sample = sample[np.isfinite(sample)]
    if moments.finite and not sample.size:
        return Histogram.of_sample(
            np.array([moments.min, moments.max])[: moments.finite], moments, 1
        )
    return Histogram.of_sample(sample, moments, scale)


def _profile_later(states: OnDevice, mask: Array | None) -> Callable[[], Profile]:
    tallies = (states if mask is None else states.padded(mask)).tallies(1)
    time = np.arange(states.shape[1]) if mask is None else np.flatnonzero(mask.any(axis=0))
    at_each_time = math.prod(states.shape) // states.shape[1]

    def profile() -> Profile:
        each = _pooled(tallies())
        with np.errstate(over="ignore"):
            norm = np.hypot(each.mean, each.std) * math.sqrt(at_each_time)
        norm[each.finite < at_each_time] = math.inf
        norm[each.nans > 0] = NAN
        return Profile(time, norm[time])

    return profile
