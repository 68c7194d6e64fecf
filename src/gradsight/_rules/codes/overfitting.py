"""overfitting: a validation loss that has turned up."""

import numpy as np

from gradsight._core.observer import VALIDATION_LOSS
from ..evidence.run.progress import levels, noise, progress
from ..registry import CannotJudge, Findings, History, Rule

RULE = Rule("overfitting")

# Validation must end this much above its best, for this many evaluations, to be more than noise.
_TURNED_UP, _EVALUATIONS = 0.1, 3


@RULE.on_run(140)
def in_run(history: History) -> Findings:
    names = list(filter(VALIDATION_LOSS.fullmatch, history.scalar_names))
    if not names:
        raise CannotJudge("no validation loss was recorded; log one as 'val_loss'")
    steps, values = history.scalar(names[0])
    if len(values) <= _EVALUATIONS or not np.isfinite(values).all():
        raise CannotJudge(f"it takes {_EVALUATIONS + 1} finite values of {names[0]!r}")
    best, trained = int(values.argmin()), progress(history).curve
    since = trained.values[trained.steps >= steps[best]]
    bar = values[best] + max(_TURNED_UP * abs(values[best]), noise(values[best:]))
    if len(since) > 1 and values[-_EVALUATIONS:].min() > bar:
        then, *_, now = levels(since, 4)
        if now < then and now < values[-1]:
            yield RULE.finding(
                "note",
                names[0],
                f"{names[0]} rose from its best, {values[best]:.4g}, to {values[-1]:.4g}, while "
                f"the mean training loss fell from {then:.4g} to {now:.4g}.",
                f"Stop near step {steps[best]}{history.wording.as_early_stopping_does}. "
                "Or add data, dropout or weight decay.",
                int(steps[best]),
            )
