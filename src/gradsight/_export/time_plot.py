"""A recurrent layer's gradient against time, as plain text: a plot, and its reach in words."""

import math

import numpy as np

from gradsight._core.tensors import Array
from gradsight._stats.profile import Profile
from gradsight._stats.reach import FALL, GROWTH, Reach

BLOCKS, ASCII_BLOCKS = "▁▂▃▄▅▆▇█", "__..::##"
_ROWS, _COLUMNS, _MARGIN = 4, 60, 11
_WIDEST_BAR = 6


def plot(profile: Profile, width: int = 80, blocks: str = BLOCKS) -> list[str]:
    """The lines of a bar plot. Its log scale spans 100-fold or more, so that noise looks flat."""
    if not len(profile.time):
        return []
    sizes = _columns(profile, max(min(width - _MARGIN, _COLUMNS), 1))
    drawn = profile.norm[np.isfinite(profile.norm) & (profile.norm > 0)]
    labels = [""] * _ROWS
    top = bottom = 0.0
    if drawn.size:
        top = math.log10(drawn.max())
        bottom = min(math.log10(drawn.min()), top - math.log10(FALL))
        labels[0], labels[-1] = f"{drawn.max():.1e}", f"{10**bottom:.1e}"
    bars = [_bar(size, bottom, top, blocks) for size in sizes]
    lines = [
        f"{label:>{_MARGIN - 2}} |{''.join(bar[row] for bar in bars)}".rstrip()
        for row, label in enumerate(labels)
    ]
    first, last = str(profile.time[0]), str(profile.time[-1])
    ticks = first if first == last else first + f" {last}".rjust(len(sizes) - len(first))
    return [*lines, f"{'time':>{_MARGIN - 2}}  {ticks}"]


def _columns(profile: Profile, room: int) -> list[float | None]:
    """The largest norm of each column's times, so that no spike or NaN is lost. None if padded."""
    offsets = profile.time.astype(np.int64) - profile.time[0]
    span = int(offsets[-1]) + 1
    count = min(span, room)
    places: Array = offsets * count // span
    groups = (profile.norm[places == column] for column in range(count))
    sizes = [float(group.max()) if group.size else None for group in groups]
    return [size for size in sizes for _ in range(min(room // count, _WIDEST_BAR))]


def _bar(size: float | None, bottom: float, top: float, blocks: str) -> str:
    """One column, from the top down."""
    if size is None:
        return " " * _ROWS
    if not math.isfinite(size):
        return "!" * _ROWS
    if size == 0:
        return "0".rjust(_ROWS)
    height = (math.log10(size) - bottom) / (top - bottom)
    full, part = divmod(round(height * (_ROWS * len(blocks) - 1)), len(blocks))
    return (blocks[part] + blocks[-1] * full).rjust(_ROWS)


def in_words(reach: Reach) -> str:
    """What follows "the gradient"."""
    if reach.outcome == "not-finite":
        return f"is NaN or Inf, first at time {reach.start}"
    if reach.growth is None:
        return "is exactly 0 at every time"
    steps = "1 step" if reach.steps == 1 else f"{reach.steps} steps"
    peak = f"its peak at time {reach.start}"
    rise = f"grows {reach.growth:.3g}-fold on the way to {peak}"
    if reach.outcome == "grows":
        return rise
    if reach.outcome == "lasts":
        span = f"in the {steps} from" if reach.steps else "on the way to"
        return f"lasts: it does not fall {FALL}-fold {span} {peak}"
    if reach.outcome == "falls":
        fall = f"falls {FALL}-fold in {steps}"
    else:
        fall = f"drops to exactly 0 (underflow, or a cut) in {steps}"
    words = f"{rise}, then {fall}" if reach.growth >= GROWTH else f"{fall} from {peak}"
    return words + (", and rises again further on" if reach.returns else "")
