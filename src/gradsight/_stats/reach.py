"""How far the gradient reaches through time."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from .profile import Profile

FALL = 100
GROWTH = 10  # a loss at every step, or sequences of unequal lengths, often give a few-fold rise

Outcome = Literal["falls", "stops", "grows", "lasts", "zero", "not-finite"]


@dataclass(frozen=True, slots=True)
class Reach:
    """What becomes of the gradient on its way from its peak to where the layer began to read.

    falls: it is a hundredth of the peak or less after `steps`.
    stops: it is exactly 0 after `steps`, by underflow or a cut, before such a fall was seen.
    grows, lasts: neither, in all the `steps` beyond the peak. It grows if `growth` >= GROWTH.
    zero, not-finite: it is 0 throughout, or NaN or Inf somewhere, so nothing is measured.
    """

    outcome: Outcome
    start: int | None = None  # the time of the peak, or of the first NaN or Inf on the way
    steps: int | None = None
    growth: float | None = None  # the peak over the first gradient on the way that is not 0
    returns: bool = False  # it rises above a hundredth again, as where a shorter sequence ends


def reach(profile: Profile, backwards: bool = False) -> Reach:
    """The gradient travels to earlier times, or to later ones if the layer reads `backwards`.

    A time that the profile leaves out is not a step: padding hands the gradient on unchanged.
    """
    way = slice(None, None, 1 if backwards else -1)
    time, norm = profile.time[way], profile.norm[way]
    if not (finite := np.isfinite(norm)).all():
        return Reach("not-finite", int(time[finite.argmin()]))
    if not norm.any():
        return Reach("zero")
    peak = int(norm.argmax())
    start, growth = int(time[peak]), float(norm[peak]) / float(norm[norm > 0][0])
    faint = norm[peak:] / norm[peak] <= 1 / FALL
    if not faint.any():
        return Reach("grows" if growth >= GROWTH else "lasts", start, len(faint) - 1, growth)
    steps = int(faint.argmax())
    outcome: Outcome = "falls" if norm[peak + steps] else "stops"
    return Reach(outcome, start, steps, growth, returns=not faint[steps:].all())
