"""Judges each optimizer of a run, and makes one report."""

from collections.abc import Set
from dataclasses import replace

from gradsight._core.findings import Finding, Report
from gradsight._diagnosis import judge
from gradsight._diagnosis.history import History
from gradsight._store.reader import Reader


def report_on(reader: Reader, ignore: Set[str] = frozenset()) -> Report:
    description = reader.description()
    optimizers = [reader.optimizer] if reader.optimizer else list(description.first_steps)
    findings: dict[tuple[str, str | None], Finding] = {}
    unchecked = [] if optimizers else ["all: the run has no training step yet"]
    for optimizer in optimizers:
        history = History(reader.of(optimizer), description)
        whose = f"Under {optimizer}: " * (len(optimizers) > 1)
        for finding in judge(history, ignore):
            # Two optimizers may share a forward pass, and so a fault.
            labelled = replace(finding, message=whose + finding.message)
            findings.setdefault((finding.code, finding.name), labelled)
        unchecked += [reason + f" ({optimizer})" * bool(whose) for reason in history.unchecked]
    return Report(findings.values(), unchecked)
