"""stopped-early: a run that ended while it was still learning, or before it had begun to."""

from ..evidence.run.motion import is_warming_up, rate_argument
from ..evidence.run.progress import (
    FLAT,
    LITTLE,
    PATIENCE,
    Progress,
    is_cut_short,
    is_falling,
    last_fall,
    progress,
)
from ..registry import CannotJudge, Findings, History, Rule, Severity

RULE = Rule("stopped-early", symptom="fading")


@RULE.on_run(220)
def in_run(history: History) -> Findings:
    went = progress(history)
    steps, losses = went.curve
    if not history.description.closed:
        raise CannotJudge("the run has not ended")
    if went.began_low or went.no_yardstick:
        return
    if fall := last_fall(went):
        message = (
            f"The loss was still falling when the run ended: from a mean of {fall[0]:.4g} in the "
            f"third quarter of its {len(losses)} steps to {fall[1]:.4g} in the last."
        )
    elif is_cut_short(history) and not (went.arrived_trained and went.gain >= LITTLE):
        before = "it could learn much" if went.gain < LITTLE else "its weights had moved far"
        message = f"The run ended after {len(losses)} steps, before {before}. {went}"
    else:
        return
    fix = f"Train for longer{history.wording.with_more_epochs}."
    if went.gain < -FLAT:
        fix = f"The loss has risen. Try a lower value for {rate_argument(history)}."
    elif went.last > min(went.first, losses[0]):
        fix = f"The loss has not fallen. Try other values for {rate_argument(history)}."
        if is_cut_short(history):
            fix = (
                f"The weights have not moved far. Raise {rate_argument(history)}, or take many "
                "more steps."
            )
    has_excuse = went.outcome == "unknown" or went.arrived_trained or is_warming_up(history)
    severity: Severity = "note"
    if _is_at_chance(went) and not has_excuse:
        if fall or not went.is_guessing:
            message += f" A constant guess scores {went.guess:.4g}."
        severity = "warning"
    yield RULE.finding(severity, None, message, fix, int(steps[-1]))


def _is_at_chance(went: Progress) -> bool:
    """Just under a guess's loss, a short run has begun to learn, and a long one memorises."""
    if went.guess is None or went.beats_guessing:
        return False
    if len(went.curve.steps) >= PATIENCE:
        return went.gain < FLAT
    most = FLAT if is_falling(went.curve.values) else LITTLE
    return went.gain < most and went.last > went.guess - 2 * went.doubt
