"""The nine exact statistics of a tensor."""

import math
from typing import NamedTuple

import numpy as np

from gradsight._core.tensors import Array

NAN = math.nan


class Moments(NamedTuple):
    """`size`, `zeros`, `nans` and `infs` are counts. The rest cover the finite elements."""

    size: int
    mean: float
    std: float
    min: float
    max: float
    norm: float
    zeros: int
    nans: int
    infs: int

    @property
    def finite(self) -> int:
        return self.size - self.nans - self.infs

    @property
    def is_finite(self) -> bool:
        return not (self.nans or self.infs)

    @classmethod
    def of_row(cls, row: Array) -> "Moments":
        size, mean, std, low, high, norm, zeros, nans, infs = row.tolist()
        return cls(int(size), mean, std, low, high, norm, int(zeros), int(nans), int(infs))

    @classmethod
    def of_zeros(cls, size: int) -> "Moments":
        return cls(size, 0.0, 0.0, 0.0, 0.0, 0.0, size, 0, 0) if size else cls.of(np.empty(0))

    @classmethod
    def of(cls, values: Array) -> "Moments":
        """The careful path: any magnitude, any mean, NaN and Inf."""
        kept = values[np.isfinite(values)].astype(np.float64)
        nans = int(np.isnan(values).sum())
        infs = values.size - kept.size - nans
        if not kept.size:
            return cls(values.size, NAN, NAN, NAN, NAN, 0.0, 0, nans, infs)
        low, high, zeros = float(kept.min()), float(kept.max()), int((kept == 0).sum())
        unit = float(power_of_two(max(-low, high)))
        kept /= unit
        mean, std, norm = (float(x) * unit for x in (kept.mean(), kept.std(), np.linalg.norm(kept)))
        if low == high:  # which the sums' rounding would hide
            mean, std = low, 0.0
        return cls(values.size, mean, std, low, high, norm, zeros, nans, infs)

    def divided(self, scale: float) -> "Moments":
        mean, std, low, high, norm = (value / scale for value in self[1:6])
        return Moments(self.size, mean, std, low, high, norm, *self[6:])

    def pooled(self, other: "Moments") -> "Moments":
        """The statistics of both tensors' elements together."""
        size, zeros = self.size + other.size, self.zeros + other.zeros
        nans, infs = self.nans + other.nans, self.infs + other.infs
        if not (self.finite and other.finite):
            only = self if self.finite else other
            return only._replace(size=size, zeros=zeros, nans=nans, infs=infs)
        ours, theirs = (part.finite / (size - nans - infs) for part in (self, other))
        std = math.hypot(
            math.sqrt(ours) * self.std,
            math.sqrt(theirs) * other.std,
            math.sqrt(ours * theirs) * (self.mean - other.mean),
        )
        mean = ours * self.mean + theirs * other.mean
        low, high = min(self.min, other.min), max(self.max, other.max)
        return Moments(
            size, mean, std, low, high, math.hypot(self.norm, other.norm), zeros, nans, infs
        )


def power_of_two(magnitude: float | Array) -> Array:
    """A unit near the magnitude that can be divided out without rounding."""
    return np.ldexp(0.5, np.frexp(magnitude)[1])
