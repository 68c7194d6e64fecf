"""loss-spike: the loss or the gradient's norm leapt far out of its recent range."""

from ..registry import Findings, History, Rule

RULE = Rule("loss-spike")


@RULE.on_run(135)
def in_run(history: History) -> Findings:
    """Spikes are caught as they happen, when their step can still be taken again."""
    return history.findings_of_incidents("spike")
