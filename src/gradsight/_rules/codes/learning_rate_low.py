"""learning-rate-low: updates that are too small to matter."""

import numpy as np

from ..evidence.run.motion import (
    LEAST_WORKING_RATE,
    at_rate,
    is_warming_up,
    rate_argument,
    update_ratio,
)
from ..evidence.run.progress import FEWEST_STEPS, progress
from ..registry import CannotJudge, Findings, History, Rule

RULE = Rule("learning-rate-low", symptom="fading", explains=["fading"], misleads=True)

_SMALL = 5e-4
_SHORT_PATH = 0.3  # all updates laid end to end, as a share of the weights


@RULE.on_run(180)
def in_run(history: History) -> Findings:
    went, (steps, sizes) = progress(history), update_ratio(history, np.nanmax)
    if went.outcome == "unknown" or not len(steps):
        raise CannotJudge(f"it takes the updates and {FEWEST_STEPS} losses")
    if went.outcome == "diverged" or went.arrived_trained or went.no_yardstick:
        return
    rate = history.scalar("learning_rate").values.max(initial=0)
    if not (sizes.any() or 0 < rate < LEAST_WORKING_RATE):
        return  # something else holds the weights still
    taken = max(int(went.curve.steps[-1]), int(steps[-1])) + 1
    path = float(np.dot(sizes, np.diff(steps, append=taken)))
    mean = path / (taken - steps[0])
    if mean > _SMALL or path > _SHORT_PATH or went.trains_well:
        return
    if is_warming_up(history):
        raise CannotJudge("the rate is still warming up")
    yield RULE.finding(
        went.symptom_severity if went.guess else "note",  # or else it may have been trained before
        None,
        f"Even the fastest weights change by only {mean:.2g} of their size a step"
        f"{at_rate(history)}, and by at most {path:.2g} in the whole run. {went}",
        f"Multiply {rate_argument(history)} by 10 until the loss falls briskly.",
        int(steps[0]),
    )
