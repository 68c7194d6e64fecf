"""The size of a recurrent state, or of its gradient, at each time step."""

import math
from typing import NamedTuple

import numpy as np

from gradsight._core.tensors import Array
from . import kernels


class Profile(NamedTuple):
    """The L2 norm over batch and units. Times at which every example is padded are left out."""

    time: Array
    norm: Array

    @classmethod
    def of(cls, states: Array, mask: Array | None) -> "Profile":
        """A time step with a NaN or Inf has that as its norm, and NaN if it has both."""
        block = states.reshape(*states.shape[:2], math.prod(states.shape[2:]))
        if mask is not None:
            block = np.where(mask[..., None], block, 0)
        if block.dtype == np.float32 and block.size:  # whose squares float64 always holds
            norm = np.sqrt(_squares_by_time(kernels.flat(block).reshape(block.shape)))
        else:
            norm = _norm(block.astype(np.float64), axis=(0, 2))
        time = np.arange(len(norm)) if mask is None else np.flatnonzero(mask.any(axis=0))
        return cls(time, norm[time])

    def divided(self, scale: float) -> "Profile":
        return self._replace(norm=self.norm / scale)

    def pooled(self, other: "Profile") -> "Profile":
        time = np.union1d(self.time, other.time)
        norms = np.zeros((2, len(time)))
        for row, part in zip(norms, (self, other), strict=True):
            row[np.searchsorted(time, part.time)] = part.norm
        return Profile(time, _norm(norms, axis=(0,)))


def _norm(values: Array, axis: tuple[int, ...]) -> Array:
    """Without squares, which could underflow. `hypot` alone lets an Inf hide a NaN."""
    with np.errstate(over="ignore", invalid="ignore"):
        norm = np.hypot.reduce(values, axis=axis, initial=0)
    return np.where(np.isnan(values).any(axis=axis), np.nan, norm)


@kernels.kernel
def _squares_by_time(states: Array) -> Array:
    squares = np.zeros(states.shape[1])
    for example in range(states.shape[0]):
        for time in range(states.shape[1]):
            part = 0.0
            for unit in range(states.shape[2]):
                part += np.float64(states[example, time, unit]) ** 2
            squares[time] += part
    return squares
