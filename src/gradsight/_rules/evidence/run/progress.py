"""How the loss went. It decides how serious every other finding is."""

import math
from dataclasses import dataclass, replace
from typing import Literal
from weakref import WeakKeyDictionary

import numpy as np

from gradsight._core.findings import Finding, Severity
from gradsight._core.tensors import INPUT, OUTPUT, TARGET, Array
from .history import Curve, History
from .motion import layers, stride, typical

# With fewer losses a trend cannot be told from the noise of batches.
FEWEST_STEPS = 20
# The first level is a mean over this many steps, unless the loss moves by _LEAP within them. Then
# it is taken from the first steps that hold _FEWEST_EXAMPLES.
_OPENING, _LEAP, _FEWEST_EXAMPLES = 8, 1.5, 16
# A loss that ends this many times as high as it began has diverged.
_DIVERGED = 2.0
_RUN_AWAY = 16.0  # beyond what a few noisy batches or a rival can do
# Fitting the targets' mean alone often takes a few percent off. Half takes real learning.
_FLAT, _WELL = 0.05, 0.5
_SURE = 3.0  # standard errors
# How near the loss of a constant guess a level must be to be taken for it.
_NEAR_GUESSING = 0.06
# A model that begins below this share of a guess's loss was trained before, and may stay flat.
_TRAINED = 0.6

Outcome = Literal["unknown", "diverged", "flat", "improving"]


@dataclass(frozen=True)
class Progress:
    """unknown: too few losses. flat: at its first level, or settled at a constant guess's."""

    outcome: Outcome
    curve: Curve
    """The finite losses."""
    first: float = math.nan
    last: float = math.nan
    is_guessing: bool = False
    guess: float | None = None
    """The loss of a constant guess, if the outputs and targets suggest one."""
    has_rivals: bool = False
    """Other optimizers train too, and may hold this loss up, as in a GAN."""

    @property
    def began_trained(self) -> bool:
        return self.guess is not None and 0 <= self.first < _TRAINED * self.guess

    @property
    def gain(self) -> float:
        """The share of its first level that the loss has shed. NaN if there is no loss."""
        return (self.first - self.last) / (abs(self.first) or 1)

    @property
    def has_failed(self) -> bool:
        if self.has_rivals:
            return self.outcome == "diverged" and not self.last <= _RUN_AWAY * abs(self.first)
        beats_guessing = self.guess is not None and self.last < (1 - _NEAR_GUESSING) * self.guess
        return self.outcome == "diverged" or (self.outcome == "flat" and not beats_guessing)

    @property
    def trains_well(self) -> bool:
        if self.began_trained:
            return self.outcome in ("flat", "improving")
        return self.outcome == "improving" and self.gain >= _WELL

    @property
    def severity(self) -> Severity:
        """Of a cause that is not always an error."""
        return "error" if self.has_failed else "warning"

    @property
    def symptom_severity(self) -> Severity:
        """Of something that healthy runs show too."""
        is_fine = self.trains_well or (self.has_rivals and not self.has_failed)
        return "note" if is_fine else self.severity

    def weigh(self, finding: Finding, step: int) -> Finding:
        """A finding of `check`'s kind as one about this run: a warning is an error if it failed."""
        severity = self.severity if finding.severity == "warning" else finding.severity
        return replace(finding, severity=severity, message=f"{finding.message} {self}", step=step)

    def __str__(self) -> str:
        if math.isnan(self.first):
            return "No finite loss was recorded."
        end = f"{self.last:.4g}" if math.isfinite(self.last) else "NaN or Inf"
        guess = ", about what a constant guess scores" if self.is_guessing else ""
        return f"The loss went from {self.first:.4g} to {end}{guess}."


_known: WeakKeyDictionary[History, Progress] = WeakKeyDictionary()


def progress(history: History) -> Progress:
    if history not in _known:
        has_rivals = len(history.description.first_steps) > 1
        _known[history] = replace(_measure(history), has_rivals=has_rivals)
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
    return bool(np.dot(times, late - late.mean()) < -_SURE * noise(late) * np.linalg.norm(times))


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
    ending = values[-max(len(values) // 10, min(len(values) // 4, _OPENING), 1) :]
    last = float(ending.mean())
    if len(values) < FEWEST_STEPS:
        has_run_away = first > 0 and last > _RUN_AWAY * first
        return Progress("diverged" if has_run_away else "unknown", curve, first, last)
    if first > 0 and np.median(ending) > _DIVERGED * first:
        return Progress("diverged", curve, first, last)
    guess = _guess(history, first)
    late = levels(values, 4)[2:]
    is_guessing = guess is not None and bool((abs(late - guess) < _NEAR_GUESSING * guess).all())
    # A loss that has sunk to a guess's is no better for the trend. One that set out from it may be.
    has_sunk = guess is not None and is_guessing and (last > guess or first > _LEAP * guess)
    is_setting_out = last < first and not has_sunk and is_falling(values)
    is_flat = (is_guessing or first - last < _FLAT * abs(first)) and not is_setting_out
    return Progress("flat" if is_flat else "improving", curve, first, last, is_guessing, guess)


def _first_level(history: History, values: Array) -> float:
    examples = (history.shape(INPUT) or history.shape(OUTPUT) or (_FEWEST_EXAMPLES,))[0]
    at_once = float(values[: math.ceil(_FEWEST_EXAMPLES / max(examples, 1))].mean())
    opening = float(values[: min(_OPENING, len(values) // 10 + 1)].mean())
    return opening if abs(at_once) / _LEAP <= abs(opening) <= abs(at_once) * _LEAP else at_once


def _guess(history: History, first: float) -> float | None:
    """The entropy of equal classes, or the targets' variance."""
    head = next((name for name in [OUTPUT, *layers(history)[-1:]] if history.shape(name)), OUTPUT)
    shape, output = history.shape(head), history.series(head, "activation")
    if not shape or output is None:
        return None
    entropy = math.log(max(shape[-1] if len(shape) > 1 else 1, 2))
    target = history.series(TARGET, "activation")
    if target is None or not (target := target.where(target.is_finite)).steps.size:
        return entropy if abs(first - entropy) < 2 * _NEAR_GUESSING * entropy else None
    if target.count[0] != output.count[0]:
        return entropy
    variance = float(np.mean(target.std**2) + np.var(target.mean))
    if not np.allclose(target.norm**2, target.count - target.zeros):
        return variance or None
    # Labels of 0 and 1 are one-hot or independent, under a cross-entropy or a squared error. The
    # first loss tells which, unless the outputs vary as a trained model's do.
    guesses = [entropy, math.log(2)]
    if output.std[0] ** 2 < variance / 2:
        guesses.append(variance)
    nearest = min(guesses, key=lambda guess: abs(first - guess))
    share = float(target.mean.mean())
    if nearest == math.log(2) and 0 < share < 1:  # rare labels are easier to guess
        return -share * math.log(share) - (1 - share) * math.log(1 - share)
    return nearest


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
