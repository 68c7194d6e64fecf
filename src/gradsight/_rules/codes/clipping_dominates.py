"""clipping-dominates: a limit on the gradient that sets the pace, and sets it too slow."""

import numpy as np

from ..evidence.run.motion import typical, update_ratio
from ..evidence.run.progress import FEWEST_STEPS, progress
from ..registry import CannotJudge, Findings, History, Rule

RULE = Rule("clipping-dominates", explains=["fading"])

_NEARLY_ALL, _HARD = 0.9, 0.1  # a share of the steps, and of the gradient that is left
# With updates above this share of the weights, the limit and the rate were chosen together.
_BRISK = 5e-3


@RULE.on_run(175)
def in_run(history: History) -> Findings:
    steps, factors = history.scalar("clip_factor")
    taken, went = len(history.scalar("grad_norm").steps), progress(history)
    if not len(steps) or history.optimizer_facts.is_adaptive:
        return
    if taken < FEWEST_STEPS or history.optimizer_facts.is_adaptive is None:
        raise CannotJudge(f"it takes {FEWEST_STEPS} steps of an optimizer that gradsight knows")
    is_hard = len(steps) >= _NEARLY_ALL * taken and np.median(factors) < _HARD
    if (
        is_hard
        and typical(update_ratio(history, np.nanmax).values) < _BRISK
        and not went.trains_well
    ):
        is_scaled = len(history.scalar("loss_scale").steps) > 0
        yield RULE.finding(
            went.symptom_severity,
            None,
            f"{len(steps)} of {taken} steps were clipped, typically to {np.median(factors):.2g} of "
            f"the gradient's norm. So the limit sets the pace, and not the rate. {went}",
            "Unscale the gradients before you clip them, or raise the limit."
            if is_scaled
            else "Raise the limit until few steps reach it. The gradient's median norm is "
            f"{typical(history.scalar('grad_norm').values):.3g}.",
            int(steps[0]),
        )
