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


@dataclass(frozen=True, slots=True)
class Summary:
    moments: Moments
    histogram: Histogram
    neurons: Neurons | None = None
    profile: Profile | None = None
    sample: Array | None = None  # at the same places in any tensor of this size, in any unit

    def pooled(self, other: "Summary") -> "Summary":
        """The summary of both tensors, joined along the batch."""
        sample = None
        if self.sample is not None and other.sample is not None:
            sample = np.concatenate([self.sample, other.sample])[:SAMPLE]
        return Summary(
            self.moments.pooled(other.moments),
            self.histogram.pooled(other.histogram),
            self.neurons and other.neurons and self.neurons.pooled(other.neurons),
            self.profile and other.profile and self.profile.pooled(other.profile),
            sample,
        )


def summarize(tensor: Tensor) -> Summary:
    values, scale = tensor.values, float(tensor.scale)
    if tensor.kind in STATE_KINDS:
        states, mask = np.ascontiguousarray(dense(values)), tensor.mask
        summary = _of_array(states if mask is None else states[mask], -1, scale)
        return replace(summary, profile=Profile.of(states, mask).divided(scale))
    axis = neuron_axis(tensor)
    if isinstance(values, np.ndarray):
        return _of_array(widened(values), axis, scale)
    if isinstance(values, Sparse):
        return _of_sparse(values, axis is not None, scale)
    found = _of_change(values, scale) if isinstance(values, Change) and axis is None else None
    return found or _of_array(dense(values), axis, scale)


def neuron_axis(tensor: Tensor) -> int | None:
    return tensor.feature_axis if tensor.kind not in WEIGHT_KINDS and tensor.values.shape else None


def around_axis(shape: tuple[int, ...], axis: int | None) -> tuple[int, int]:
    """The length of the axis, and the elements after it. With no axis there is one neuron."""
    if axis is None:
        return 1, math.prod(shape)
    return shape[axis], 1 if axis == -1 else math.prod(shape[axis % len(shape) + 1 :])


def summary_of(found: kernels.Measured, sample: Array, scale: float, has_neurons: bool) -> Summary:
    """The summary of one finite tensor that a kernel has measured."""
    moments, neurons = Moments.of_row(found.moments[0]), None
    if has_neurons:
        mean, rms, zeros = found.neurons
        finite = np.full(len(mean), moments.size // len(mean))
        neurons = Neurons(mean, rms, zeros.astype(np.int64), finite)
    return Summary(moments, Histogram.of_sample(sample, moments, scale), neurons, sample=sample)


def summarize_kept(values: Array | Summary, kind: str, feature_axis: int) -> Summary:
    """The summary of a snapshot's tensor, which may be a summary already."""
    if isinstance(values, Summary):
        return values
    if values.dtype.kind in "OSUc":
        raise GradsightError(f"Only real numbers have statistics, and this holds {values.dtype}.")
    is_flattened = kind in STATE_KINDS and values.ndim < 3
    return summarize(
        Tensor("", "weight" if is_flattened else cast(Kind, kind), values, feature_axis)
    )


def _of_change(change: Change, scale: float) -> Summary | None:
    """Summarise `after - before` without writing it out. None if that cannot be done."""
    if not change.before.dtype == change.after.dtype == np.float32:
        return None
    after, before = kernels.flat(change.after), kernels.flat(change.before)
    found = kernels.measure(after, before, 1, after.size, scale)
    return found and summary_of(found, sample_of(after, before), scale, has_neurons=False)


def _of_array(array: Array, feature_axis: int | None, scale: float) -> Summary:
    flat, neurons = kernels.flat(array), None
    width, inner = around_axis(array.shape, feature_axis)
    if found := kernels.measure(flat, None, width, inner, scale):
        return summary_of(found, sample_of(flat), scale, feature_axis is not None)
    moments = Moments.of(flat).divided(scale)
    if feature_axis is not None:
        outer = math.prod(array.shape[: feature_axis % array.ndim])
        neurons = Neurons.of(flat.reshape(outer, width, inner)).divided(scale)
    sample = sample_of(flat if moments.is_finite else kernels.flat(flat[np.isfinite(flat)]))
    histogram = Histogram.of_sample(sample, moments, scale)
    return Summary(moments, histogram, neurons, sample=sample if moments.is_finite else None)


def _of_sparse(sparse: Sparse, by_neuron: bool, scale: float) -> Summary:
    stored = _of_array(widened(sparse.values), None, scale)
    absent = math.prod(sparse.shape) - sparse.values.size
    return Summary(
        stored.moments.pooled(Moments.of_zeros(absent)),
        stored.histogram.pooled(Histogram.of_zeros(absent)),
        Neurons.of_sparse(sparse).divided(scale) if by_neuron else None,
    )
