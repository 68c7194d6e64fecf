"""loss-scale-mismatch: a loss scale that only the loss, or only the optimizer, knows of."""

import numpy as np

from ..registry import Case, Finding, Findings, History, Rule, Severity

RULE = Rule("loss-scale-mismatch", explains=["runaway", "not-updated"])


@RULE.on_step(40, despite_non_finite=True)
def in_step(case: Case) -> Findings:
    if factor := case.first.scalars.get("applied_scale"):
        yield _finding(case, factor)


@RULE.on_run(25)
def in_run(history: History) -> Findings:
    steps, factors = history.scalar("applied_scale")
    if len(steps):
        yield _finding(history, float(np.median(factors[:8])), int(steps[0]))


def _finding(subject: Case | History, factor: float, step: int | None = None) -> Finding:
    message = (
        f"The loss is multiplied by {factor:.6g}, and the optimizer never divides that out."
        if factor > 1
        else f"The gradients are divided by a loss scale of {1 / factor:.6g} that the loss never "
        "got."
    )
    if is_adaptive := subject.optimizer_facts.is_adaptive:
        message += " An adaptive optimizer hides most of that, but not from clipping or epsilon."
    severity: Severity = "warning" if is_adaptive else "error"
    return RULE.finding(severity, None, message, subject.wording.match_loss_scale, step)
