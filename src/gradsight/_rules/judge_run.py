"""Applies every rule to each optimizer's part of a run, and makes one report."""

from collections.abc import Callable, Set
from dataclasses import replace
from typing import Any

from gradsight._core.facts import Facts
from gradsight._core.findings import SEVERITIES, Finding, Report
from gradsight._store.reader import Reader
from .evidence.run.history import History
from .evidence.run.progress import FEWEST_STEPS
from .registry import RULES, in_order


def report_on(
    reader: Reader, read_facts: Callable[[Any], Facts], ignore: Set[str] = frozenset()
) -> Report:
    """`read_facts` makes typed facts of the stored ones, which only the adapters know how to do."""
    description = reader.description()
    optimizers = [reader.optimizer] if reader.optimizer else list(description.first_steps)
    findings: dict[object, Finding] = {}
    unchecked = [] if optimizers else ["all: the run has no training step yet"]
    if (refusal := description.facts.get("", {}).get("refusal")) and refusal["code"] not in ignore:
        findings[refusal["code"], refusal["name"]] = Finding(**refusal)
    for optimizer in optimizers:
        own = description.of_model(optimizer)
        history = History(reader.of(optimizer), own, read_facts(own.facts))
        found, reasons = _judge(history, ignore), history.unchecked
        earlier = _said_earlier(history, found, ignore)
        found = [f for f in found if all(f.code != each.code for each in earlier)] + earlier
        caught = [each.finding for each in history.incidents]
        if len(optimizers) > 1:
            found = [f if f in caught else _under(optimizer, f) for f in found]
            reasons = [f"{reason} ({optimizer})" for reason in reasons]
        for finding in found:  # optimizers that take turns may share a forward pass, and so a fault
            is_shared = finding.name and history.optimizer_facts.alternates
            key = finding.code, finding.name, None if is_shared else optimizer
            findings.setdefault(finding if finding in caught else key, finding)
        unchecked += reasons
    return Report(findings.values(), unchecked)


def _said_earlier(history: History, found: list[Finding], ignore: Set[str]) -> list[Finding]:
    """What was told during training stays in the report, even if the run has got over it."""
    standing = {each.code for each in found if each.severity != "note"}
    earlier = []
    for said in history.description.said:
        if said["optimizer"] != history.optimizer:
            continue
        finding = Finding(**said["finding"])
        if finding.code not in standing and finding.code not in ignore:
            standing.add(finding.code)
            message = f"As the run stood at step {said['step']}: {finding.message}"
            earlier.append(replace(finding, severity="warning", message=message))
    return earlier


def _under(optimizer: str, finding: Finding) -> Finding:
    return replace(finding, message=f"Under {optimizer}: {finding.message}")


def _judge(history: History, ignore: Set[str]) -> list[Finding]:
    """Causes first. What could not be judged is added to the history."""
    if (steps := max(len(history.scalar("loss").steps), len(history.recorded))) < FEWEST_STEPS:
        history.skip("all", f"{steps} steps are too few to call a run healthy")
    for code in history.facts.framework.unrecorded_faults:
        if code not in ignore:
            history.skip(code, "its evidence is not recorded in this framework")
    found = [f for form in in_order(lambda rule: rule.for_run, ignore) for f in form.apply(history)]
    findings: list[Finding] = []
    caught = [each.finding for each in history.incidents]  # these stand as `Run.incidents` has them
    for new in sorted(found, key=lambda f: not RULES[f.code].comes_first(f)):
        place = next((i for i, cause in enumerate(findings) if _explains(cause, new)), None)
        if place is None or new in caught:
            findings.append(new)
        elif findings[place] not in caught:
            findings[place] = _absorbed(findings[place], new)
    return findings


def _explains(cause: Finding, symptom: Finding) -> bool:
    rule = RULES[symptom.code]
    is_symptom = rule.is_explained_by(RULES[cause.code])
    if cause.severity != "note":
        return is_symptom or rule.symptom == "any"
    return is_symptom and rule.is_damage and (symptom.step or 0) > (cause.step or 0)


def _absorbed(cause: Finding, symptom: Finding) -> Finding:
    """The cause's finding, with the severity and a mention of a symptom that it explains."""
    # What `check` finds too keeps the severity that it has there, unless it did further damage.
    if not (RULES[cause.code].for_step and RULES[symptom.code].misleads):
        cause = replace(cause, severity=min(cause.severity, symptom.severity, key=SEVERITIES.index))
    if symptom.severity == "note" or symptom.code == cause.code or RULES[symptom.code].misleads:
        return cause
    place = f" in {symptom.name!r}" if symptom.name else ""
    when = "" if symptom.step is None else f" from step {symptom.step}"
    return replace(cause, message=f"{cause.message} It also explains {symptom.code}{place}{when}.")
