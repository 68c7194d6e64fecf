"""What the loss curves say by themselves."""

import math
import re
from collections.abc import Iterator

import numpy as np

from gradsight._core.findings import Finding
from gradsight._diagnosis.history import History
from gradsight._diagnosis.motion import is_warming_up, stride, typical
from gradsight._diagnosis.progress import (
    FEWEST_STEPS,
    Progress,
    is_falling,
    levels,
    noise,
    progress,
)

_LITTLE = 0.15  # a share of the loss that fitting the mean and memorising a little can take off
# A loss may lie flat for this many steps, until the updates add up to this share of the weights.
_PATIENCE, _FAR = 100, 0.5
# Still fast: the last quarter of the run shed this share of the loss, and of all that was shed.
_STILL_FALLING, _OF_THE_FALL = 0.03, 0.08
# Validation must end this much above its best, for this many evaluations, to be more than noise.
_TURNED_UP, _EVALUATIONS = 0.1, 3
_VALIDATION = re.compile(
    r"(val|valid|validation|eval|test|dev)[\W_]?loss|loss[\W_](val|valid|validation|eval|test|dev)",
    re.IGNORECASE,
)


def stalled(history: History) -> Iterator[Finding]:
    went = progress(history)
    if went.outcome == "unknown":
        history.skip("stalled", f"it takes {FEWEST_STEPS} losses")
        return
    if _is_cut_short(history):
        history.skip("stalled", "the run is too short to tell")
        return
    is_stuck = went.gain < _LITTLE and not _last_fall(went)
    if not (went.has_failed or is_stuck) or went.began_trained or not math.isfinite(went.last):
        return
    if went.has_rivals:
        history.skip("stalled", "optimizers that work against each other rightly have flat losses")
    elif went.outcome == "flat" and is_warming_up(history):
        history.skip("stalled", "the rate is still warming up")
    else:
        losses = went.curve.values
        is_plain = noise(losses) / math.sqrt(len(losses) / 4) < _LITTLE / 2 * abs(went.first)
        yield Finding(
            "stalled",
            # With no guess to compare it with, it may have converged before.
            "error" if went.has_failed and went.guess and is_plain else "note",
            None,
            f"In {len(went.curve.steps)} steps the model has learnt next to nothing, and no other "
            f"rule says why. {went}",
            "See that inputs and targets are still paired after shuffling, and that the inputs "
            "hold what predicts the targets. Then try to fit one small batch, and run gs.check.",
            int(went.curve.steps[0]),
        )


def stopped_early(history: History) -> Iterator[Finding]:
    went = progress(history)
    steps, losses = went.curve
    if not history.description.closed:
        history.skip("stopped-early", "the run has not ended")
        return
    if went.began_trained or (went.has_rivals and went.outcome != "improving"):
        return
    if fall := _last_fall(went):
        message = (
            f"The loss was still falling when the run ended: from {fall[0]:.4g} in the third "
            f"quarter of its {len(losses)} steps to {fall[1]:.4g} in the last."
        )
    elif _is_cut_short(history):
        message = f"The run ended after {len(losses)} steps, before it could learn much. {went}"
    else:
        return
    fix = "Train for longer" + history.by_framework(", with more epochs.", ".", ".")
    yield Finding("stopped-early", "note", None, message, fix, int(steps[-1]))


def _is_cut_short(history: History) -> bool:
    went, sizes = progress(history), stride(history, np.nanmedian).values
    steps = len(went.curve.steps)
    if not steps or went.outcome == "diverged" or went.trains_well:
        return False
    return steps < _PATIENCE and 0 < typical(sizes) * steps < _FAR


def _last_fall(went: Progress) -> tuple[float, float] | None:
    """The loss in the last two quarters, if it still falls fast between them."""
    losses = went.curve.values
    if len(losses) < 4 or went.outcome == "diverged":
        return None
    *_, before, last = levels(losses, 4)
    doubt = 2 * noise(losses[len(losses) // 2 :]) * math.sqrt(8 / len(losses))
    least = max(doubt, _STILL_FALLING * abs(before), _OF_THE_FALL * (went.first - last))
    # A start is often slow, so a loss that has barely moved counts if its fall is steady.
    is_setting_out = went.outcome == "improving" and went.gain < _LITTLE and is_falling(losses)
    return (before, last) if before - last > (0 if is_setting_out else least) else None


def overfitting(history: History) -> Iterator[Finding]:
    names = list(filter(_VALIDATION.fullmatch, history.scalar_names))
    if not names:
        history.skip("overfitting", "no validation loss was recorded; log one as 'val_loss'")
        return
    steps, values = history.scalar(names[0])
    if len(values) <= _EVALUATIONS or not np.isfinite(values).all():
        history.skip("overfitting", f"it takes {_EVALUATIONS + 1} finite values of {names[0]!r}")
        return
    best, trained = int(values.argmin()), progress(history).curve
    since = trained.values[trained.steps >= steps[best]]
    bar = values[best] + max(_TURNED_UP * abs(values[best]), noise(values[best:]))
    if len(since) > 1 and values[-_EVALUATIONS:].min() > bar:
        then, *_, now = levels(since, 4)
        if now < then and now < values[-1]:
            yield Finding(
                "overfitting",
                "note",
                names[0],
                f"{names[0]} rose from its best, {values[best]:.4g}, to {values[-1]:.4g}, while "
                f"the training loss fell from {then:.4g} to {now:.4g}.",
                f"Stop near step {steps[best]}"
                + history.by_framework(", as EarlyStopping(restore_best_weights=True) does", "", "")
                + ". Or add data, dropout or weight decay.",
                int(steps[best]),
            )
