"""Statistics for each position on a tensor's feature axis."""

from typing import NamedTuple

import numpy as np

from gradsight._core.tensors import Array, Sparse
from .moments import power_of_two


class Neurons(NamedTuple):
    """One entry a neuron. `mean` and `rms` cover its `finite` elements."""

    mean: Array
    rms: Array
    zeros: Array
    finite: Array

    @classmethod
    def from_sums(cls, total: Array, squares: Array, zeros: Array, finite: Array) -> "Neurons":
        return cls(total / finite, np.sqrt(squares / finite), zeros, finite)

    @classmethod
    def of(cls, block: Array) -> "Neurons":
        """The careful path, for a block of shape (outer, neurons, inner)."""
        good = np.isfinite(block)
        kept = np.where(good, block, 0).astype(np.float64)
        units = power_of_two(np.abs(kept).max(axis=(0, 2), initial=0))
        kept /= units[:, None]
        sums = (part.sum(axis=(0, 2)) for part in (kept, kept * kept, block == 0, good))
        with np.errstate(invalid="ignore"):  # a neuron with nothing finite has no mean
            return cls.from_sums(*sums)._times(units)

    @classmethod
    def of_sparse(cls, sparse: Sparse) -> "Neurons":
        """For the last axis."""
        width, values = sparse.shape[-1], sparse.values.ravel()
        if sparse.values.ndim == 1:
            neuron = sparse.positions[:, -1]
        else:
            neuron = np.arange(values.size) % width
        good = np.isfinite(values)
        kept, largest = np.where(good, values, 0), np.zeros(width)
        np.maximum.at(largest, neuron, np.abs(kept))
        units = power_of_two(largest)
        kept = kept / units[neuron]
        total, squares, nonzero, bad = (
            np.bincount(neuron, weights, width) for weights in (kept, kept**2, values != 0, ~good)
        )
        each = int(np.prod(sparse.shape[:-1]))
        zeros, finite = each - nonzero.astype(int), each - bad.astype(int)
        with np.errstate(invalid="ignore"):
            return cls.from_sums(total, squares, zeros, finite)._times(units)

    def _times(self, units: Array) -> "Neurons":
        return self._replace(mean=self.mean * units, rms=self.rms * units)

    def divided(self, scale: float) -> "Neurons":
        return self._replace(mean=self.mean / scale, rms=self.rms / scale)

    def pooled(self, other: "Neurons") -> "Neurons | None":
        """Both batches together, or None if their widths differ, as a time axis's may."""
        if self.mean.shape != other.mean.shape:
            return None
        finite = self.finite + other.finite
        with np.errstate(invalid="ignore"):
            ours, theirs = self.finite / finite, other.finite / finite
        known = np.nan_to_num
        mean = ours * known(self.mean) + theirs * known(other.mean)
        rms = np.hypot(np.sqrt(ours) * known(self.rms), np.sqrt(theirs) * known(other.rms))
        return Neurons(mean, rms, self.zeros + other.zeros, finite)
