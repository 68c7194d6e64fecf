"""stalled: a loss that stays at its first level, where no other rule says why."""

import math

from ..evidence.run.motion import is_warming_up
from ..evidence.run.progress import FEWEST_STEPS, LITTLE, is_cut_short, last_fall, noise, progress
from ..registry import CannotJudge, Findings, History, Rule

RULE = Rule("stalled", symptom="any", misleads=True)


@RULE.on_run(210)
def in_run(history: History) -> Findings:
    went = progress(history)
    if went.outcome == "unknown":
        raise CannotJudge(f"it takes {FEWEST_STEPS} losses")
    if is_cut_short(history):
        raise CannotJudge("the run is too short to tell")
    is_stuck = went.gain < LITTLE and not last_fall(went)
    if not (went.has_failed or is_stuck) or went.began_trained or not math.isfinite(went.last):
        return
    if went.has_rivals:
        raise CannotJudge("optimizers that work against each other rightly have flat losses")
    if went.outcome == "flat" and is_warming_up(history):
        raise CannotJudge("the rate is still warming up")
    losses = went.curve.values
    is_plain = noise(losses) / math.sqrt(len(losses) / 4) < LITTLE / 2 * abs(went.first)
    yield RULE.finding(  # With no guess to compare it with, it may have converged before.
        "error" if went.has_failed and went.guess and is_plain else "note",
        None,
        f"In {len(went.curve.steps)} steps the model has learnt next to nothing, and no other "
        f"rule says why. {went}",
        "See that inputs and targets are still paired after shuffling, and that the inputs "
        "hold what predicts the targets. Then try to fit one small batch, and run gs.check.",
        int(went.curve.steps[0]),
    )
