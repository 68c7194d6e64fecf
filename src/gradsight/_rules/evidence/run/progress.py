"""How the loss went. It decides how serious every other finding is."""

import math
from dataclasses import dataclass, replace
from typing import Literal
from weakref import WeakKeyDictionary

import numpy as np

from gradsight._core.findings import Finding, Severity
from gradsight._core.tensors import INPUT, OUTPUT, Array
from .history import Curve, History
from .motion import FEWEST, typical, update_ratio
from .task import constant_guess, has_trained_weights, why_no_yardstick

# With fewer losses a trend cannot be told from the noise of batches.
FEWEST_STEPS = 20
# The first level is a mean over this many steps, unless the loss moves by _LEAP within them. Then
# it is taken from the first steps that hold _FEWEST_EXAMPLES.
_OPENING, _LEAP, _FEWEST_EXAMPLES = 8, 1.5, 16
_MOTIONLESS = 1e-5  # updates under this share of the weights make no leap, so the batches did
# A loss that ends this many times as high as it began has diverged.
_DIVERGED = 2.0
_RUN_AWAY = 16.0  # beyond what a few noisy batches can do
_BOUNDLESS = 1e3  # beyond what a rival, or a longer episode, can do
# Fitting the targets' mean alone often takes a few percent off. Half takes real learning.
FLAT, _WELL = 0.05, 0.5
LITTLE = 0.15  # a share of the loss that fitting the mean and memorising a little can take off
_SURE = 3.0  # standard errors
_CREEPING = 1e-3  # a smaller share of the loss is no fall, even where there is no noise
# How near the loss of a constant guess a level must be to be taken for it.
_NEAR_GUESSING = 0.06
# A model that begins below this share of a guess's loss was trained before, and may stay flat.
_TRAINED = 0.6
# A loss may lie flat for this many steps, until the updates add up to this share of the weights.
PATIENCE, _FAR = 100, 0.5
LONG = 150  # steps, after which a run at a guess's loss is not just slow to start
# Still fast: the last quarter of the run shed this share of the loss, and of all that was shed.
_STILL_FALLING, _OF_THE_FALL = 0.03, 0.08

Outcome = Literal["unknown", "diverged", "flat", "improving"]


@dataclass(frozen=True)
class Progress:
    """How the loss went, from its `first` level to its `last`. As a string, a sentence on that.

    The outcome is "unknown" with too few losses, and "flat" if the loss stays at its first level or
    settles at a constant guess's.
    """

    outcome: Outcome
    curve: Curve
    """The finite losses."""
    first: float = math.nan
    last: float = math.nan
    is_guessing: bool = False
    guess: float | None = None
    """The loss of a constant guess, if the record shows it."""
    no_yardstick: str | None = None
    """Why the loss does not measure progress, as a GAN's or a policy gradient's does not."""
    has_trained_weights: bool = False

    @property
    def began_low(self) -> bool:
        return self.guess is not None and 0 <= self.first < _TRAINED * self.guess

    @property
    def arrived_trained(self) -> bool:
        """Whether the model was trained before this run: all of it, or all but a new head."""
        return self.began_low or self.has_trained_weights

    @property
    def gain(self) -> float:
        """The share of its first level that the loss has shed. NaN if there is no loss."""
        return (self.first - self.last) / (abs(self.first) or 1)

    @property
    def doubt(self) -> float:
        """The standard error of `last`."""
        losses = self.curve.values
        return noise(losses[len(losses) // 2 :]) / math.sqrt(max(len(_ending(losses)), 1))

    @property
    def beats_guessing(self) -> bool:
        return self.guess is not None and self.last < (1 - _NEAR_GUESSING) * self.guess

    @property
    def has_failed(self) -> bool:
        if self.no_yardstick:
            start = max(abs(self.curve.values[:_OPENING]).max(initial=0), 1)
            return self.outcome == "diverged" and not abs(self.last) <= _BOUNDLESS * start
        if self.outcome != "flat":
            return self.outcome == "diverged"
        if self.has_trained_weights:  # a fine-tune starts slowly, and may barely move at all
            return self.is_guessing and (self.began_low or len(self.curve.steps) >= PATIENCE)
        return not self.beats_guessing

    @property
    def trains_well(self) -> bool:
        if self.began_low:
            return self.outcome in ("flat", "improving") and self.beats_guessing
        return self.outcome == "improving" and self.gain >= _WELL

    @property
    def is_fine(self) -> bool:
        """Whether the loss gives no ground for a warning."""
        if self.no_yardstick or self.has_trained_weights:
            return not self.has_failed
        is_learning = self.guess is not None and self.last < (1 - LITTLE) * self.guess
        return self.trains_well or (self.outcome == "improving" and is_learning)

    @property
    def severity(self) -> Severity:
        """The severity of a cause that is not always an error."""
        return "error" if self.has_failed else "warning"

    @property
    def symptom_severity(self) -> Severity:
        """The severity of something that healthy runs show too."""
        return "note" if self.is_fine or self.outcome == "unknown" else self.severity

    def added_to(self, finding: Finding, step: int) -> Finding:
        """A finding of `check`'s kind as one about this run."""
        return replace(finding, message=f"{finding.message} {self}", step=step)

    def __str__(self) -> str:
        if math.isnan(self.first):
            return "No finite loss was recorded."
        losses, end = self.curve.values, "NaN or Inf"
        if math.isfinite(self.last):
            end = f"{self.last:.4g}"
            if (count := len(_ending(losses))) > 1:
                end += f", the mean of its last {count} steps"
        guess = " That is about what a constant guess scores." if self.is_guessing else ""
        return f"The loss went from {losses[0]:.4g} to {end}.{guess}"


_known: WeakKeyDictionary[History, Progress] = WeakKeyDictionary()


def progress(history: History) -> Progress:
    if history not in _known:
        went = _measure(history)
        if reason := why_no_yardstick(history, went.curve):
            went = replace(went, no_yardstick=reason, guess=None, is_guessing=False)
        _known[history] = replace(went, has_trained_weights=has_trained_weights(history))
    return _known[history]


def levels(values: Array, parts: int) -> Array:
    """The means of equal stretches."""
    return np.array([part.mean() for part in np.array_split(values, min(parts, len(values)))])


def noise(values: Array) -> float:
    """The standard deviation from one batch to the next, whatever the trend."""
    return float(np.sqrt(np.mean(np.diff(values) ** 2) / 2)) if len(values) > 1 else 0.0


def is_falling(values: Array) -> bool:
    """Whether the trend, once the first quarter is over, is beyond what noise makes."""
    late = values[len(values) // 4 :]
    times = np.arange(len(late)) - (len(late) - 1) / 2
    least = _CREEPING * abs(late.mean()) / len(late) * np.dot(times, times)
    return bool(
        -np.dot(times, late - late.mean()) > max(_SURE * noise(late) * np.linalg.norm(times), least)
    )


def _measure(history: History) -> Progress:
    steps, values = history.scalar("loss")
    finite = np.isfinite(values)
    curve = Curve(steps[finite], values[finite])
    is_broken = not finite[~np.isin(steps, history.skipped)][-1:].all()
    values = curve.values
    if not len(values):
        return Progress("diverged" if is_broken else "unknown", curve)
    first = _first_level(history, values)
    if is_broken:
        return Progress("diverged", curve, first, math.inf)
    last, guess = float(_ending(values).mean()), constant_guess(history, first)
    if len(values) < FEWEST_STEPS:
        has_run_away = first > 0 and last > _RUN_AWAY * first
        return Progress("diverged" if has_run_away else "unknown", curve, first, last, guess=guess)
    # A loss of unknown kind may be a surrogate, and one that began low may have met harder data.
    is_plain = guess is not None and last > (1 - _NEAR_GUESSING) * guess
    if first > 0 and np.median(_ending(values)) > (_DIVERGED if is_plain else _RUN_AWAY) * first:
        return Progress("diverged", curve, first, last, guess=guess)
    late = np.append(levels(values, 4)[2:], last)
    is_guessing = guess is not None and bool((abs(late - guess) < _NEAR_GUESSING * guess).all())
    # A loss that has sunk to a guess's is no better for the trend, once it has had time to pass it.
    has_sunk = guess is not None and is_guessing and (last > guess or first > _LEAP * guess)
    is_overdue = has_sunk and len(values) > PATIENCE
    if is_guessing and len(values) >= LONG and first - last < FLAT * abs(first):
        is_overdue |= _path(history, len(values)) >= _FAR  # so slight a fall is memorising
    is_setting_out = last < first and is_falling(values) and not is_overdue
    is_flat = (is_guessing or first - last < FLAT * abs(first)) and not is_setting_out
    return Progress("flat" if is_flat else "improving", curve, first, last, is_guessing, guess)


def _ending(values: Array) -> Array:
    return values[-max(len(values) // 10, min(len(values) // 4, _OPENING), 1) :]


def _first_level(history: History, values: Array) -> float:
    examples = (history.shape(INPUT) or history.shape(OUTPUT) or (_FEWEST_EXAMPLES,))[0]
    few = values[: math.ceil(_FEWEST_EXAMPLES / max(examples, 1))]
    has_left = abs(few[-1]) > _BOUNDLESS * abs(few[0]) and (np.diff(few) > 0).all()
    at_once = float(few[0] if has_left else few.mean())
    opening = float(values[: min(_OPENING, len(values) // 10 + 1)].mean())
    if abs(at_once) / _LEAP <= abs(opening) <= abs(at_once) * _LEAP:
        return opening
    steps, ratios = update_ratio(history, np.nanmax)
    early = ratios[steps < steps[0] + _OPENING] if len(steps) else ratios
    is_noise = len(early) >= FEWEST and early.max() < _MOTIONLESS
    return opening if is_noise else at_once


def _path(history: History, steps: int) -> float:
    """About how far a typical matrix has gone, as a share of its size."""
    return typical(update_ratio(history, np.nanmedian).values) * steps


def is_cut_short(history: History) -> bool:
    """Whether the run is short, and its weights have not moved far enough to judge it."""
    went = progress(history)
    steps = len(went.curve.steps)
    if not steps or went.outcome == "diverged" or went.trains_well:
        return False
    return steps < PATIENCE and 0 < _path(history, steps) < _FAR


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
