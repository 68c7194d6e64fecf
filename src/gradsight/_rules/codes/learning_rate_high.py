"""learning-rate-high: updates that are too large for the loss to fall."""

from typing import NamedTuple

import numpy as np

from ..evidence.run.history import Curve
from ..evidence.run.motion import (
    at_rate,
    is_clipped,
    matrices,
    nan_reduce,
    rate_argument,
    typical,
    update_ratio,
    update_ratios,
)
from ..evidence.run.progress import PATIENCE, Progress, last_fall, levels, noise, progress
from ..evidence.run.task import trained_kernels
from ..registry import CannotJudge, Findings, History, Rule, Severity

RULE = Rule("learning-rate-high", symptom="runaway", explains=["runaway"])

# Sizes are an update's share of its weights. Working rates give about 0.001 to 0.03, but healthy
# runs stray far outside that, so a size counts only together with what the loss did.
_LARGE = 0.05  # kept up, this replaces the weights every few dozen steps
_VIOLENT, _OPENING = 0.25, 5  # a few such steps wipe out the initialisation
# A loss this many times its first level, or its best, was thrown there. Batches vary less.
_THROWN = 3.0
# Having shed this much of the loss, a run has got over a rough start.
_RECOVERED = 0.8
_LEARNING = 0.75  # of a constant guess's loss. A run that ends under it has a rate that works
# Fine-tunes take steps of under 0.002. Steps of this size undo what trained weights knew.
_UNDOING = 0.005


class _Sign(NamedTuple):
    step: int
    evidence: str
    is_harmful: bool


@RULE.on_run(120)
def in_run(history: History) -> Findings:
    went = progress(history)
    largest, usual = update_ratio(history, np.nanmax), update_ratio(history, np.nanmedian)
    if not len(largest.steps) or not len(went.curve.steps):
        raise CannotJudge("it takes the loss and the updates")
    if went.no_yardstick and not went.has_failed:
        raise CannotJudge(went.no_yardstick)
    if (sign := _overshoot(went, largest, usual) or _forgetting(history, went)) is None:
        return
    began, peak = sign.step, largest.values.max()
    severity: Severity = went.severity if went.has_failed or sign.is_harmful else "note"
    if went.is_fine and went.guess and went.last < _LEARNING * went.guess:
        severity = "note"
    if severity == "error" and went.outcome == "flat" and len(went.curve.steps) < PATIENCE:
        severity = "warning"  # a rough start may yet settle
    upto = update_ratios(history)[:, : np.searchsorted(history.steps, began) + 1]
    yield RULE.finding(
        severity,
        matrices(history)[int(np.nan_to_num(nan_reduce(np.nanmax, upto, axis=1)).argmax())],
        f"{sign.evidence} One update was {peak:.2g} times the scale of its weights, and the "
        f"typical one {typical(usual.values):.2g} times{at_rate(history)}. {went}",
        f"Divide {rate_argument(history)} by 10 until the loss falls steadily."
        + _other_cures(history),
        began,
    )


def _other_cures(history: History) -> str:
    rates = history.scalar("learning_rate").values
    lacking = []
    if not (len(rates) and rates[0] < rates.max()):
        lacking.append("a warm-up")
    if not is_clipped(history):
        lacking.append("clipping")
    return f" With {' or '.join(lacking)} you may keep more of it." if lacking else ""


def _forgetting(history: History, went: Progress) -> _Sign | None:
    """Trained weights take large steps, and the loss rises or is left at a guess's."""
    is_trained = np.isin(matrices(history), trained_kernels(history))
    sizes = nan_reduce(np.nanmedian, update_ratios(history)[is_trained])
    if went.outcome == "unknown" or not nan_reduce(np.nanmax, sizes) > _UNDOING:
        return None
    if went.is_guessing or went.last > max(went.first, went.curve.values[0]) + 3 * went.doubt:
        evidence = "Weights that arrived trained take steps that undo what they knew."
        return _Sign(int(history.steps[(sizes > _UNDOING).argmax()]), evidence, True)
    return None


def _overshoot(went: Progress, largest: Curve, usual: Curve) -> _Sign | None:
    """The first sign in the loss that updates were too large, if there is one.

    `largest` and `usual` are each step's greatest and median update ratio.
    """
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
        if usual.values[-1] > _THROWN and usual.steps[-1] >= steps[-1]:
            return _Sign(int(usual.steps[-1]), "An update blew the weights up.", True)
        return None
    if usual.values[:_OPENING].max() > _VIOLENT:
        has_risen = losses[: 2 * _OPENING].max() > max(losses[0], went.first) + jitter
        if has_risen or not went.trains_well:
            evidence = "The first updates overwrote the initial weights."
            return _Sign(int(usual.steps[0]), evidence, has_risen and not went.trains_well)
    if typical(usual.values[len(usual.values) // 2 :]) > _LARGE and went.gain < _RECOVERED:
        began = int(usual.steps[(usual.values > _LARGE).argmax()])
        return _Sign(began, "The weights never settle.", not (went.trains_well or last_fall(went)))
    if went.has_failed and largest.values.max() > _VIOLENT and stands_out:
        evidence = f"The loss rose to {losses.max():.4g}, and never came down."
        return _Sign(int(largest.steps[(largest.values > _VIOLENT).argmax()]), evidence, True)
    best = levels(losses, 10).min()
    if went.last - best > max(abs(went.first) / 4, jitter):
        evidence = f"The loss had been down to a mean of {best:.4g}, and rose again."
        return _Sign(int(largest.steps[largest.values.argmax()]), evidence, not went.trains_well)
    return None
