"""Updates that are too large, or too small, for the loss to fall."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gradsight._core.findings import Finding, Severity
from gradsight._core.observer import MANUAL
from gradsight._diagnosis.history import Curve, History
from gradsight._diagnosis.motion import (
    is_warming_up,
    matrices,
    over,
    stride,
    strides,
    typical,
)
from gradsight._diagnosis.progress import FEWEST_STEPS, Progress, levels, noise, progress

# Sizes are an update's share of its weights. Working rates give about 0.001 to 0.03, but healthy
# runs stray far outside that, so a size counts only together with what the loss did.
_LARGE = 0.05  # kept up, this replaces the weights every few dozen steps
_VIOLENT, _OPENING = 0.25, 5  # a few such steps wipe out the initialisation
_SMALL = 5e-4
_SHORT_PATH = 0.3  # all updates laid end to end, as a share of the weights
# A loss this many times its first level, or its best, was thrown there. Batches vary less.
_THROWN = 3.0
# Having shed this much of the loss, a run has got over a rough start.
_RECOVERED = 0.8


class _Sign(NamedTuple):
    step: int
    evidence: str
    is_harmful: bool


def too_high(history: History) -> Iterator[Finding]:
    went = progress(history)
    largest, usual = stride(history, np.nanmax), stride(history, np.nanmedian)
    if not len(largest.steps) or not len(went.curve.steps):
        history.skip("learning-rate-high", "it takes the loss and the updates")
        return
    if (sign := _overshoot(went, largest, usual)) is None:
        return
    began, peak = sign.step, largest.values.max()
    severity: Severity = went.severity if went.has_failed or sign.is_harmful else "note"
    upto = strides(history)[:, : np.searchsorted(history.steps, began) + 1]
    yield Finding(
        "learning-rate-high",
        severity,
        matrices(history)[int(np.nan_to_num(over(np.nanmax, upto, axis=1)).argmax())],
        f"{sign.evidence} One update was {peak:.2g} times the size of its weights, and the typical "
        f"one {typical(usual.values):.2g} times{_at_rate(history)}. {went}",
        f"Divide {_argument(history)} by 10 until the loss falls steadily. A warm-up or clipping "
        "the gradients may let you keep more of it.",
        began,
    )


def too_low(history: History) -> Iterator[Finding]:
    went, (steps, sizes) = progress(history), stride(history, np.nanmax)
    if went.outcome == "unknown" or not len(steps):
        history.skip("learning-rate-low", f"it takes the updates and {FEWEST_STEPS} losses")
        return
    if went.outcome == "diverged" or went.began_trained or not sizes.any():
        return
    taken = max(int(went.curve.steps[-1]), int(steps[-1])) + 1
    path = float(np.dot(sizes, np.diff(steps, append=taken)))
    mean = path / (taken - steps[0])
    if mean > _SMALL or path > _SHORT_PATH or went.trains_well:
        return
    rates = history.scalar("learning_rate").values
    if is_warming_up(history):
        history.skip("learning-rate-low", "the rate is still warming up")
        return
    has_decayed = len(rates) > 0 and rates[-1] < rates.max() / 100
    yield Finding(
        "learning-rate-low",
        went.severity if went.guess else "note",  # or else it may have been trained before
        None,
        f"Even the fastest weights change by only {mean:.2g} of their size a step"
        f"{_at_rate(history)}, and by at most {path:.2g} in the whole run. {went}",
        f"The schedule took the rate down to {rates[-1]:.3g}. Let it decay more slowly, and see "
        "whether it counts steps where you meant epochs."
        if has_decayed
        else f"Multiply {_argument(history)} by 10 until the loss falls briskly. If you clip the "
        "gradients, see that the limit is not tiny.",
        int(steps[0]),
    )


def _overshoot(went: Progress, largest: Curve, usual: Curve) -> _Sign | None:
    steps, losses = went.curve
    if largest.values.max() < _LARGE:
        return None
    # Where single batches are wild, as with one example each, a peak must stand out from them too.
    jitter = _THROWN * noise(losses[len(losses) // 2 :])
    is_high = losses > went.first + (_THROWN - 1) * abs(went.first)
    stands_out = losses.max() > max(losses[0], went.first) + 2 * jitter
    # A loss also rises when its targets move. Then no large update comes just before.
    leap, top = np.searchsorted(largest.steps, steps[[is_high.argmax(), losses.argmax()]])
    is_pushed = (largest.values[max(leap - _OPENING, 0) : top + 1] > _LARGE).any()
    if is_high.any() and is_pushed and (went.outcome == "diverged" or stands_out):
        evidence = f"The loss leapt to {losses.max():.4g} by step {steps[losses.argmax()]}."
        return _Sign(int(steps[is_high.argmax()]), evidence, went.gain < _RECOVERED)
    if went.outcome == "unknown":
        return None
    if not np.isfinite(went.last):  # it may have overflowed before it could be seen to rise
        is_blown = usual.values[-1] > _THROWN and usual.steps[-1] >= steps[-1]
        return (
            _Sign(int(usual.steps[-1]), "An update blew the weights up.", True)
            if is_blown
            else None
        )
    if usual.values[:_OPENING].max() > _VIOLENT:
        has_risen = losses[: 2 * _OPENING].max() > max(losses[0], went.first) + jitter
        if has_risen or not went.trains_well:
            evidence = "The first updates overwrote the initial weights."
            return _Sign(int(usual.steps[0]), evidence, has_risen and not went.trains_well)
    if typical(usual.values[len(usual.values) // 2 :]) > _LARGE and went.gain < _RECOVERED:
        began = int(usual.steps[(usual.values > _LARGE).argmax()])
        return _Sign(began, "The weights never settle.", not went.trains_well)
    if went.has_failed and largest.values.max() > _VIOLENT and stands_out:
        evidence = f"The loss rose to {losses.max():.4g}, and never came down."
        return _Sign(int(largest.steps[(largest.values > _VIOLENT).argmax()]), evidence, True)
    best = levels(losses, 10).min()
    if went.last - best > max(abs(went.first) / 4, jitter):
        evidence = f"The loss had been down to {best:.4g}, and rose again."
        return _Sign(int(largest.steps[largest.values.argmax()]), evidence, not went.trains_well)
    return None


def _at_rate(history: History) -> str:
    rates = history.scalar("learning_rate").values
    return f", at a learning rate of up to {rates.max():.3g}" if len(rates) else ""


def _argument(history: History) -> str:
    name = history.by_framework("learning_rate=", torch="lr=", graph="learning_rate=")
    return f"the optimizer's {name}" if history.optimizer != MANUAL else "the step size"
