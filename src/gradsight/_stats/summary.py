"""Everything that is kept of one tensor at one step."""

import math
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from gradsight._core.errors import GradsightError
from gradsight._core.tensors import (
    STATE_KINDS,
    WEIGHT_KINDS,
    Array,
    Change,
    Kind,
    Sparse,
    Tensor,
    dense,
    widened,
)
from . import kernels
from .histogram import SAMPLE, Histogram, sample_of
from .moments import Moments
from .neurons import Neurons
from .profile import Profile

_NO_NEURONS = np.empty((3, 0))


@dataclass(frozen=True, slots=True)
class Summary:
    moments: Moments
    histogram: Histogram
    neurons: Neurons | None = None
    profile: Profile | None = None
    sample: Array | None = None  # at the same places in any tensor of this size, in any unit

    def pooled(self, other: "Summary") -> "Summary":
        """The summary of both tensors, joined along the batch."""
        return Summary(
            self.moments.pooled(other.moments),
            self.histogram.pooled(other.histogram),
            self.neurons and other.neurons and self.neurons.pooled(other.neurons),
            self.profile and other.profile and self.profile.pooled(other.profile),
            None
            if self.sample is None or other.sample is None
            else _both(self.sample, other.sample),
        )


def _both(first: Array, second: Array) -> Array:
    return np.concatenate([first, second])[:SAMPLE]


def summarize(tensor: Tensor) -> Summary:
    values, scale = tensor.values, float(tensor.scale)
    if tensor.kind in STATE_KINDS:
        states, mask = np.ascontiguousarray(dense(values)), tensor.mask
        summary = _of_array(states if mask is None else states[mask], -1, scale)
        return replace(summary, profile=Profile.of(states, mask).divided(scale))
    axis = tensor.feature_axis if tensor.kind not in WEIGHT_KINDS and values.shape else None
    if isinstance(values, np.ndarray):
        return _of_array(widened(values), axis, scale)
    if isinstance(values, Sparse):
        return _of_sparse(values, axis is not None, scale)
    found = _of_change(values, scale) if isinstance(values, Change) and axis is None else None
    return found or _of_array(dense(values), axis, scale)


def summarize_kept(values: Array | Summary, kind: str, feature_axis: int) -> Summary:
    """Of a snapshot's tensor."""
    if isinstance(values, Summary):
        return values
    if values.dtype.kind in "OSUc":
        raise GradsightError(f"Only real numbers have statistics, and this holds {values.dtype}.")
    is_flattened = kind in STATE_KINDS and values.ndim < 3
    return summarize(
        Tensor("", "weight" if is_flattened else cast(Kind, kind), values, feature_axis)
    )


def _of_change(change: Change, scale: float) -> Summary | None:
    """Without writing out the difference. None if that cannot be done."""
    if not change.before.dtype == change.after.dtype == np.float32:
        return None
    after, before = kernels.flat(change.after), kernels.flat(change.before)
    if not (found := kernels.measure(after, before, 1, 1, scale, _NO_NEURONS)):
        return None
    moments, sample = Moments(*found), sample_of(after) - sample_of(before)
    return Summary(moments, Histogram.of_sample(sample, moments, scale), sample=sample)


def _of_array(array: Array, feature_axis: int | None, scale: float) -> Summary:
    flat, neurons = kernels.flat(array), None
    outer, width, inner = array.size, 1, 1
    if feature_axis is not None:
        axis, shape = feature_axis % array.ndim, array.shape
        outer, width, inner = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    out = _NO_NEURONS if feature_axis is None else np.empty((3, width))
    if found := kernels.measure(flat, None, width, inner, scale, out):
        moments = Moments(*found)
        if feature_axis is not None:
            finite = np.full(width, outer * inner)
            neurons = Neurons(out[0], out[1], out[2].astype(np.int64), finite)
    else:
        moments = Moments.of(flat).divided(scale)
        if feature_axis is not None:
            neurons = Neurons.of(flat.reshape(outer, width, inner)).divided(scale)
    if not moments.is_finite:
        finite = sample_of(flat[np.isfinite(flat)])
        return Summary(moments, Histogram.of_sample(finite, moments, scale), neurons)
    sample = sample_of(flat)
    return Summary(moments, Histogram.of_sample(sample, moments, scale), neurons, sample=sample)


def _of_sparse(sparse: Sparse, by_neuron: bool, scale: float) -> Summary:
    stored = _of_array(widened(sparse.values), None, scale)
    absent = math.prod(sparse.shape) - sparse.values.size
    return Summary(
        stored.moments.pooled(Moments.of_zeros(absent)),
        stored.histogram.pooled(Histogram.of_zeros(absent)),
        Neurons.of_sparse(sparse).divided(scale) if by_neuron else None,
    )
