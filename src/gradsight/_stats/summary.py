"""Everything that is kept of one tensor at one step."""

import math
from dataclasses import dataclass, replace

import numpy as np

from gradsight._core.tensors import STATE_KINDS, WEIGHT_KINDS, Array, Change, Sparse, Tensor, dense
from gradsight._stats import kernels
from gradsight._stats.histogram import SAMPLE, Histogram, sample_of
from gradsight._stats.moments import SAFE, Moments
from gradsight._stats.neurons import Neurons
from gradsight._stats.profile import Profile

LARGE = 2**15  # from this size on, a float32 tensor is summed mostly in float32
_LEAST_NARROW_SQUARE = 1e-28  # above this mean square, those that underflow float32 do not matter
_MOST_NARROW_MEAN = 2  # in standard deviations. Beyond it the variance would lose digits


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
    scale = float(tensor.scale)
    if tensor.kind in STATE_KINDS:
        states, mask = dense(tensor.values), tensor.mask
        summary = _of_array(states if mask is None else states[mask], -1, scale)
        return replace(summary, profile=Profile.of(states, mask).divided(scale))
    by_neuron = tensor.kind not in WEIGHT_KINDS and len(tensor.values.shape) > 0
    if isinstance(tensor.values, Sparse):
        return _of_sparse(tensor.values, by_neuron, scale)
    if isinstance(tensor.values, Change) and not by_neuron:
        return _of_change(tensor.values, scale)
    return _of_array(dense(tensor.values), tensor.feature_axis if by_neuron else None, scale)


def _of_change(change: Change, scale: float) -> Summary:
    after, before = (kernels.readable(each).ravel() for each in (change.after, change.before))
    if before.dtype == after.dtype and (found := _in_float32(after, before, 1)):
        moments, sample = found[0].divided(scale), sample_of(after) - sample_of(before)
        return Summary(moments, Histogram.of_sample(sample, moments, scale), sample=sample)
    return _of_array(dense(change), None, scale)


def _of_array(array: Array, feature_axis: int | None, scale: float) -> Summary:
    flat = kernels.readable(array).ravel()
    if feature_axis is None:
        moments, neurons = _moments(flat), None
    else:
        axis = feature_axis % array.ndim
        outer, inner = math.prod(array.shape[:axis]), math.prod(array.shape[axis + 1 :])
        moments, neurons = _moments_and_neurons(flat.reshape(outer, array.shape[axis], inner))
    if scale != 1:
        moments, neurons = moments.divided(scale), neurons and neurons.divided(scale)
    if moments.finite < flat.size:
        finite = sample_of(flat[np.isfinite(flat)])
        return Summary(moments, Histogram.of_sample(finite, moments, scale), neurons)
    sample = sample_of(flat)
    return Summary(moments, Histogram.of_sample(sample, moments, scale), neurons, sample=sample)


def _in_float32(flat: Array, before: Array | None, width: int) -> tuple[Moments, Neurons] | None:
    """The fastest way, where it is good to six digits."""
    if flat.size < LARGE or flat.dtype != np.float32:
        return None
    found = _from_columns(flat.size, kernels.narrow_sums(flat, before, width), _LEAST_NARROW_SQUARE)
    return found if found and abs(found[0].mean) <= _MOST_NARROW_MEAN * found[0].std else None


def _from_columns(
    size: int, sums: kernels.ColumnSums, least_square: float
) -> tuple[Moments, Neurons] | None:
    """One neuron's squares can vanish while the tensor's do not."""
    (total, squares, zeros), least, neurons = kernels.gathered(*sums[:3], size // len(sums[0]))
    moments = Moments.from_sums(size, total, squares, *sums[3:], zeros)
    return (moments, Neurons(*neurons)) if moments and least >= least_square else None


def _moments(flat: Array) -> Moments:
    if found := _in_float32(flat, None, 1):
        return found[0]
    quick = Moments.from_sums(flat.size, *kernels.sums(flat)) if flat.size else None
    return quick or Moments.of(flat)


def _moments_and_neurons(block: Array) -> tuple[Moments, Neurons]:
    outer, width, inner = block.shape
    found = _in_float32(block.ravel(), None, width) if inner == 1 else None
    if block.size and not found:
        sums = (
            kernels.column_sums(block.reshape(outer, width))
            if inner == 1
            else kernels.channel_sums(block)
        )
        found = _from_columns(block.size, sums, SAFE[0] ** 2)
    return found or (Moments.of(block), Neurons.of(block))


def _of_sparse(sparse: Sparse, by_neuron: bool, scale: float) -> Summary:
    stored = _of_array(sparse.values, None, scale)
    absent = math.prod(sparse.shape) - sparse.values.size
    return Summary(
        stored.moments.pooled(Moments.of_zeros(absent)),
        stored.histogram.pooled(Histogram.of_zeros(absent)),
        Neurons.of_sparse(sparse).divided(scale) if by_neuron else None,
    )
