"""The size of a recurrent state, or of its gradient, at each time step."""

import math
from typing import NamedTuple

import numpy as np

from gradsight._core.tensors import Array
from gradsight._stats import kernels


class Profile(NamedTuple):
    """The L2 norm over batch and units. Times at which every example is padded are left out."""

    time: Array
    norm: Array

    @classmethod
    def of(cls, states: Array, mask: Array | None) -> "Profile":
        """A time step with a NaN or Inf has that as its norm."""
        block = states.reshape(*states.shape[:2], math.prod(states.shape[2:]))
        if mask is not None:
            block = np.where(mask[..., None], block, 0)
        if block.dtype == np.float32 and block.size:  # whose squares float64 always holds
            norm = np.sqrt(kernels.channel_sums(kernels.readable(block))[1])
        else:
            norm = np.hypot.reduce(block.astype(np.float64), axis=(0, 2), initial=0)
        time = np.arange(len(norm)) if mask is None else np.flatnonzero(mask.any(axis=0))
        return cls(time, norm[time])

    def divided(self, scale: float) -> "Profile":
        return self._replace(norm=self.norm / scale)

    def pooled(self, other: "Profile") -> "Profile":
        time = np.union1d(self.time, other.time)
        norm = np.zeros(len(time))
        for part in (self, other):
            places = np.searchsorted(time, part.time)
            norm[places] = np.hypot(norm[places], part.norm)
        return Profile(time, norm)
