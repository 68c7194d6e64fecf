"""stopped-early: a run that ended while it was still learning."""

from ..evidence.run.progress import is_cut_short, last_fall, progress
from ..registry import CannotJudge, Findings, History, Rule

RULE = Rule("stopped-early", symptom="fading")


@RULE.on_run(220)
def in_run(history: History) -> Findings:
    went = progress(history)
    steps, losses = went.curve
    if not history.description.closed:
        raise CannotJudge("the run has not ended")
    if went.began_trained or (went.has_rivals and went.outcome != "improving"):
        return
    if fall := last_fall(went):
        message = (
            f"The loss was still falling when the run ended: from {fall[0]:.4g} in the third "
            f"quarter of its {len(losses)} steps to {fall[1]:.4g} in the last."
        )
    elif is_cut_short(history):
        message = f"The run ended after {len(losses)} steps, before it could learn much. {went}"
    else:
        return
    fix = f"Train for longer{history.wording.with_more_epochs}."
    yield RULE.finding("note", None, message, fix, int(steps[-1]))
