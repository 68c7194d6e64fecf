"""The fast way for a step's usual tensors: dense, finite, and exact in float32.

As little as possible is done while training waits. A large tensor is read once, and a small one is
copied. The step's small tensors are then summed in one call, and whoever writes the rows makes all
histograms and cosines in one call each. The results are columns already.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gradsight._core.tensors import STATE_KINDS, Array, Change, Kind, Tensor, dense
from . import kernels
from .cosines import cosine_each, fingerprint_each
from .histogram import SAMPLE, bin_each, sample_of
from .kernels import Measured, flat
from .summary import Summary, around_axis, neuron_axis, summarize, summary_of

_FLOAT32 = np.dtype(np.float32)
_WHOLE_IN_FLOAT32 = 2**24


class Scan(NamedTuple):
    """What must be taken from a tensor before it changes."""

    shape: tuple[int, ...]
    sample: Array  # flat. All of a small tensor
    layout: tuple[int, int, int]  # as `kernels.measure_each` takes it
    has_neurons: bool
    scale: float
    measured: Measured | None = None  # None for a small tensor, which may still prove not finite

    def summary(self) -> Summary:
        if self.measured:
            return summary_of(self.measured, self.sample, self.scale, self.has_neurons)
        block = self.sample.reshape(-1, *self.layout[1:])
        kind: Kind = "activation" if self.has_neurons else "weight"
        return summarize(Tensor("", kind, block, 1, self.scale))


def scan(tensor: Tensor) -> Scan | None:
    """Copy a small tensor, or measure a large one. None for a tensor that needs `summarize`."""
    values: Any = tensor.values
    before = None
    if type(values) is Change:
        is_narrow = values.before.dtype == values.after.dtype == _FLOAT32
        if is_narrow and not SAMPLE < values.after.size < kernels.LARGE:
            values, before = values.after, flat(values.before)
        else:
            values = dense(values)
    if type(values) is not np.ndarray or not values.size or tensor.kind in STATE_KINDS:
        return None
    if values.dtype != _FLOAT32:
        is_whole = values.dtype.kind in "iub" and values.size <= SAMPLE
        fits = is_whole and values.min() > -_WHOLE_IN_FLOAT32 and values.max() < _WHOLE_IN_FLOAT32
        if not (fits or values.itemsize <= 2):
            return None
        values = values.astype(_FLOAT32)
    axis, scale = neuron_axis(tensor), float(tensor.scale)
    width, inner = around_axis(values.shape, axis)
    shape, layout = values.shape, (values.size, width, inner)
    if values.size <= SAMPLE:
        whole = values.flatten() if before is None else sample_of(flat(values), before)
        return Scan(shape, whole, layout, axis is not None, scale)
    values = flat(values)
    found = kernels.measure(values, before, width, inner, scale)
    return found and Scan(shape, sample_of(values, before), layout, axis is not None, scale, found)


class Scans:
    """Many tensors' statistics as columns. The small ones must come first."""

    def __init__(self, scans: Sequence[Scan]) -> None:
        self.shapes, samples, layouts, has_neurons, scales, measured = zip(*scans, strict=True)
        large = list(filter(None, measured))
        small, layout = len(scans) - len(large), np.array(layouts)
        self.samples, self.scales = np.concatenate(samples), np.array(scales)
        self.lengths, self.widths = layout[:, 0].clip(max=SAMPLE), layout[:, 1]
        self.has_neurons = np.array(has_neurons)
        parts = kernels.measure_each(self.samples, layout[:small], self.scales), *large
        self.moments = np.concatenate([each.moments for each in parts])
        self.neurons = np.concatenate([each.neurons for each in parts], axis=1)

    @property
    def nbytes(self) -> int:
        return self.samples.nbytes + self.neurons.nbytes + self.moments.nbytes

    def inexact(self) -> list[int]:
        """The places of the small tensors that need `Scan.summary` after all."""
        return np.flatnonzero(np.isnan(self.moments[:, 0])).tolist()

    def histograms(self) -> tuple[Array, Array, Array, Array]:
        known = np.column_stack([self.moments[:, [0, 3, 4]], self.scales])
        return bin_each(self.samples, self.lengths, np.ascontiguousarray(known))

    def cosines(self, partners: Array, is_centred: Array) -> Array:
        """Of each tensor with the one at that place. NaN where that is -1, or of another size."""
        starts, sizes = self.lengths.cumsum() - self.lengths, self.moments[:, 0]
        lengths = self.lengths * ((partners >= 0) & (sizes == sizes[partners]))
        return cosine_each(
            self.samples, np.column_stack([starts, starts[partners], lengths, is_centred])
        )

    def fingerprints(self) -> Array:
        return fingerprint_each(self.samples, self.lengths)


@cache
def load_kernels() -> None:
    """Load kernels on the training thread: a child forked while Numba works inherits its lock."""
    scans = Scans([Scan((), np.ones(1, _FLOAT32), (1, 1, 1), False, 1.0)])
    scans.histograms()
    scans.cosines(np.array([0]), np.array([False]))
