"""Whether the loss was still falling at the end, or had too few steps to."""

import math

import numpy as np

from .history import History
from .motion import stride, typical
from .progress import Progress, is_falling, levels, noise, progress

LITTLE = 0.15  # a share of the loss that fitting the mean and memorising a little can take off
# A loss may lie flat for this many steps, until the updates add up to this share of the weights.
_PATIENCE, _FAR = 100, 0.5
# Still fast: the last quarter of the run shed this share of the loss, and of all that was shed.
_STILL_FALLING, _OF_THE_FALL = 0.03, 0.08


def is_cut_short(history: History) -> bool:
    went, sizes = progress(history), stride(history, np.nanmedian).values
    steps = len(went.curve.steps)
    if not steps or went.outcome == "diverged" or went.trains_well:
        return False
    return steps < _PATIENCE and 0 < typical(sizes) * steps < _FAR


def last_fall(went: Progress) -> tuple[float, float] | None:
    """The loss in the last two quarters, if it still falls fast between them."""
    losses = went.curve.values
    if len(losses) < 4 or went.outcome == "diverged":
        return None
    *_, before, last = levels(losses, 4)
    doubt = 2 * noise(losses[len(losses) // 2 :]) * math.sqrt(8 / len(losses))
    least = max(doubt, _STILL_FALLING * abs(before), _OF_THE_FALL * (went.first - last))
    # A start is often slow, so a loss that has barely moved counts if its fall is steady.
    is_setting_out = went.outcome == "improving" and went.gain < LITTLE and is_falling(losses)
    return (before, last) if before - last > (0 if is_setting_out else least) else None
