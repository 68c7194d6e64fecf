"""The rules that judge one training step. One family a file."""

from collections.abc import Set
from dataclasses import replace

from gradsight._checks import (
    flow,
    heads,
    inputs,
    linearity,
    mixing,
    non_finite,
    numerics,
    penalties,
    symmetry,
    updates,
    zeros,
)
from gradsight._checks.case import Case, Rule
from gradsight._core import rules
from gradsight._core.findings import CODES, Code, Finding

_RULES: list[tuple[Code, Rule]] = [
    ("non-finite", non_finite.non_finite),
    ("wrong-gradient", numerics.wrong_gradients),
    ("wrong-direction", updates.wrong_direction),
    ("stale-gradients", updates.stale_gradients),
    ("identical-neurons", symmetry.identical_neurons),
    ("no-gradient", flow.missing_gradients),
    ("no-gradient", zeros.zero_gradients),
    ("no-gradient", flow.idle_models),
    ("not-updated", flow.left_out),
    ("not-updated", updates.never_moving),
    ("penalty-dominates", penalties.penalty_dominates),
    ("shape-broadcast", heads.shape_broadcast),
    ("output-loss-mismatch", heads.output_loss_mismatch),
    ("unused-input", inputs.unused_input),
    ("batch-mixing", mixing.batch_mixing),
    ("unscaled-inputs", inputs.unscaled_inputs),
    ("linear-stack", linearity.linear_stack),
]
# What such a rule finds is a symptom, if an error with one of these codes came before it.
_CAUSES: dict[Rule, tuple[Code, ...]] = {
    updates.wrong_direction: ("wrong-gradient",),
    zeros.zero_gradients: ("identical-neurons", "output-loss-mismatch"),
}
# These may be why a step is not finite. All other rules need its numbers.
_DESPITE_NON_FINITE = ("shape-broadcast", "output-loss-mismatch", "unscaled-inputs")
_NEED_THE_LOSS = {
    "no-gradient": "its cause, and a gradient that is a penalty's alone, cannot be told",
    "not-updated": "weights that the optimizer was not given cannot be told",
    "penalty-dominates": "it cannot be split into terms",
}


def judge(case: Case, ignore: Set[str]) -> list[Finding]:
    """Every rule's findings, causes first. What could not be checked is added to the case."""
    findings: list[Finding] = []
    for code, rule in sorted(_RULES, key=lambda entry: CODES.index(entry[0])):
        if code in ignore:
            continue
        is_poisoned = any(f.code == "non-finite" and f.step == case.first.step for f in findings)
        if is_poisoned and code not in _DESPITE_NON_FINITE:
            case.skip(code, "the step holds NaN or Inf; fix that first")
            continue
        if case.first.scalars.get("skipped") and code not in ("non-finite", *_DESPITE_NON_FINITE):
            case.skip(code, "loss scaling skipped the step, as its gradients overflowed")
            continue
        if not case.ops.losses and code in _NEED_THE_LOSS:
            case.skip(code, f"the loss was not found among the ops, so {_NEED_THE_LOSS[code]}")
        for finding in rules.apply(rule, code, case):
            if finding.code not in ignore:
                _add(findings, finding, _CAUSES.get(rule, ()))
    return findings


def _add(findings: list[Finding], new: Finding, causes: tuple[Code, ...]) -> None:
    for index, cause in enumerate(findings):
        if cause.code in causes and cause.severity == "error":
            findings[index] = replace(cause, message=f"{cause.message} As a result: {new.message}")
            return
    findings.append(new)
