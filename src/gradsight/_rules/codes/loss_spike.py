"""loss-spike: the loss or the gradient's norm leapt far out of its recent range."""

from dataclasses import replace

from ..evidence.run.progress import progress
from ..registry import Findings, History, Rule

RULE = Rule("loss-spike")


@RULE.on_run(135)
def in_run(history: History) -> Findings:
    """Spikes are caught as they happen, when their step can still be taken again."""
    went = progress(history)
    for finding in history.findings_of_incidents("spike"):
        # Where targets move or a rival answers, leaps are part of healthy training.
        is_usual = went.no_yardstick and not went.has_failed
        yield replace(finding, severity="note") if is_usual else finding
