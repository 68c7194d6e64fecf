"""stalled: a loss that stays at its first level, where no other rule says why."""

import math

from gradsight._core.tensors import INPUT
from ..evidence.run.motion import is_warming_up
from ..evidence.run.progress import (
    FEWEST_STEPS,
    LITTLE,
    LONG,
    is_cut_short,
    last_fall,
    noise,
    progress,
)
from ..evidence.run.wiring import Wiring
from ..registry import CannotJudge, Findings, History, Rule, Severity

RULE = Rule("stalled", symptom="any", misleads=True)

_FEWEST_EXAMPLES = 256  # over all steps


@RULE.on_run(210)
def in_run(history: History) -> Findings:
    went = progress(history)
    if went.outcome == "unknown":
        raise CannotJudge(f"it takes {FEWEST_STEPS} losses")
    examples = len(went.curve.steps) * (history.shape(INPUT) or (_FEWEST_EXAMPLES,))[0]
    if is_cut_short(history) or examples < _FEWEST_EXAMPLES:
        raise CannotJudge("the run is too short to tell")
    is_stuck = went.gain < LITTLE and not last_fall(went) and not went.arrived_trained
    if not (went.has_failed or is_stuck) or not math.isfinite(went.last):
        return
    if went.no_yardstick:
        raise CannotJudge(went.no_yardstick)
    if went.outcome == "flat" and is_warming_up(history):
        raise CannotJudge("the rate is still warming up")
    losses = went.curve.values
    is_plain = noise(losses) / math.sqrt(len(losses) / 4) < LITTLE / 2 * abs(went.first)
    message = f"In {len(losses)} steps the model has learnt next to nothing"
    if has_sunk := went.is_guessing and went.gain >= LITTLE:
        message = f"In {len(losses)} steps the model has learnt no more than a constant"
    fix = (
        "See that inputs and targets are still paired after shuffling, and that the inputs hold "
        "what predicts the targets. Then try to fit one small batch, and run gs.check."
    )
    if _is_one_layer(history):
        message += ". It has no hidden layer, so it may be too simple for its task."
        fix = f"Add a hidden layer with a non-linear activation. If that is no help: {fix}"
    else:
        message += ", and no other rule says why."
    severity: Severity = "note"  # with no guess to compare it with, it may have converged before
    if went.has_failed and went.guess and is_plain:
        # Some models rest for a while at a guess's loss, most of all one that they have sunk to.
        has_waited = len(losses) >= LONG * (10 if has_sunk else 1)
        severity = "error" if has_waited or went.outcome == "diverged" else "warning"
    yield RULE.finding(severity, None, f"{message} {went}", fix, int(went.curve.steps[0]))


def _is_one_layer(history: History) -> bool:
    kernels = [name for name in history.names("weight") if history.is_kernel(name)]
    wiring, is_frozen = Wiring(history), progress(history).has_trained_weights
    layers = [name for name in wiring.names if wiring.role(name) in ("convolution", "recurrent")]
    return len(kernels) == 1 and not layers and not is_frozen
