"""Applies every rule to each optimizer's step, and makes one report."""

from collections.abc import Iterable, Set
from dataclasses import replace

from gradsight._core.errors import listing
from gradsight._core.findings import Finding, Report
from .evidence.step.case import Case, is_kept
from .registry import RULES, Form, in_order

# The rules for which the weights, the loss, the gradients and the updates are enough.
_WITHOUT_OPS = "non-finite", "wrong-gradient", "not-updated", "wrong-direction", "no-gradient"


def judge_all(cases: Iterable[Case], ignore: Set[str]) -> Report:
    findings: dict[object, Finding] = {}
    unchecked: list[str] = []
    cleared: set[tuple[str, str | None]] = set()  # a code and an argument, under some optimizer
    for case in cases:
        with case:
            found = _judge(case, ignore)
        for finding in found:
            # Two optimizers may share a forward pass, and so a fault.
            severity = None if RULES[finding.code].names_an_argument else finding.severity
            at_its_step = replace(finding, step=finding.step or case.first.step)
            findings.setdefault((finding.code, finding.name, severity), at_its_step)
        codes = [code for code, rule in RULES.items() if rule.names_an_argument]
        possible = {(code, name) for code in codes for name in case.ops.arguments}
        cleared |= possible - {(finding.code, finding.name) for finding in found}
        unchecked += case.unchecked
    return Report((f for f in findings.values() if (f.code, f.name) not in cleared), unchecked)


def _judge(case: Case, ignore: Set[str]) -> list[Finding]:
    """Causes first. What could not be checked is added to the case."""
    findings: list[Finding] = []
    _note_what_was_left_out(case)
    for form in in_order(lambda rule: rule.for_step, ignore):
        code, lacking = form.rule.code, form.rule.without_loss
        is_poisoned = any(f.code == "non-finite" and f.step == case.first.step for f in findings)
        if not case.ops.traits.captures_ops and code not in _WITHOUT_OPS:
            case.skip(code, "it needs the step's ops, which are not captured in this framework")
        elif is_poisoned and not form.despite_non_finite:
            case.skip(code, "the step holds NaN or Inf; fix that first")
        elif case.first.scalars.get("skipped") and not form.despite_non_finite:
            case.skip(code, "loss scaling skipped the step, as its gradients overflowed")
        else:
            if lacking and not case.ops.losses:
                case.skip(code, f"the loss was not found among the ops, so {lacking}")
            case.budget.task = f"checking {code}"
            case.budget.show_progress()
            with case.budget.half_of_the_time():
                found = form.apply(case)
            for finding in found:
                _add(findings, finding, form)
    return findings


def _note_what_was_left_out(case: Case) -> None:
    ops, lack = case.ops, case.budget.lack_of_memory
    if ops.passes_left_out:
        which = (
            f"the last {ops.passes_left_out} of its backward passes" if ops.losses else "the step"
        )
        case.skip("all", f"the ops of {which}, as {lack}")
    if ops.summaries:
        case.skip("all", f"what only the values of {listing(ops.summaries)} show, as {lack}")
    if unkept := [name for name in case.trained() if not is_kept(case.first, name)]:
        case.skip("all", f"the updates of {listing(unkept)}, but for NaN and Inf, as {lack}")


def _add(findings: list[Finding], new: Finding, form: Form) -> None:
    """Append a finding, or join its message to an earlier error that caused it."""
    for index, cause in enumerate(findings):
        if cause.code in form.caused_by and cause.severity == "error":
            findings[index] = replace(cause, message=f"{cause.message} As a result: {new.message}")
            return
    findings.append(new)
