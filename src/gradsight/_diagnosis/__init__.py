"""The rules that judge a recorded run. One family a file."""

from collections.abc import Set
from dataclasses import replace

from gradsight._core import rules
from gradsight._core.findings import SEVERITIES, Code, Finding
from gradsight._diagnosis import (
    broadcasts,
    direction,
    drift,
    heads,
    inputs,
    linearity,
    neurons,
    non_finite,
    outcomes,
    propagation,
    rates,
    symmetry,
    untrained,
)
from gradsight._diagnosis.history import History, Rule
from gradsight._diagnosis.progress import FEWEST_STEPS

# Each may cause those below it.
_RULES: list[tuple[Code, Rule]] = [
    ("shape-broadcast", broadcasts.shape_broadcast),
    ("output-loss-mismatch", heads.output_loss_mismatch),
    ("wrong-direction", direction.wrong_direction),
    ("replica-drift", drift.replica_drift),
    ("identical-neurons", symmetry.identical_neurons),
    ("not-updated", untrained.not_updated),
    ("stale-gradients", direction.stale_gradients),
    ("no-gradient", untrained.no_gradient),
    ("unscaled-inputs", inputs.unscaled_inputs),
    ("penalty-dominates", direction.penalty_dominates),
    ("exploding-gradients", propagation.exploding),
    ("learning-rate-high", rates.too_high),
    ("non-finite", non_finite.non_finite),
    ("overfitting", outcomes.overfitting),
    ("dead-neurons", neurons.dead_neurons),
    ("saturated-neurons", neurons.saturated_neurons),
    ("vanishing-gradients", propagation.vanishing_in_depth),
    ("learning-rate-low", rates.too_low),
    ("linear-stack", linearity.linear_stack),
    ("vanishing-gradients", propagation.vanishing_in_time),
    ("stalled", outcomes.stalled),
    ("stopped-early", outcomes.stopped_early),
]
_FADING: set[Code] = {"vanishing-gradients", "learning-rate-low", "stopped-early"}
_STUCK: set[Code] = {"dead-neurons", "saturated-neurons", *_FADING}
_RUNAWAY: set[Code] = {"exploding-gradients", "learning-rate-high", "non-finite", *_STUCK}
# What an error or a warning of each code explains. Any of them explains `stalled`.
_SYMPTOMS: dict[Code, set[Code]] = {
    "shape-broadcast": {"penalty-dominates", *_STUCK},
    "output-loss-mismatch": {"wrong-direction", "no-gradient", "penalty-dominates", *_RUNAWAY},
    "wrong-direction": _RUNAWAY,
    "stale-gradients": _RUNAWAY,
    "identical-neurons": {"no-gradient", "not-updated", *_STUCK},
    "no-gradient": {"penalty-dominates", *_FADING},
    "not-updated": _FADING,
    "unscaled-inputs": _RUNAWAY,
    "penalty-dominates": {"learning-rate-high", *_STUCK},
    "exploding-gradients": _RUNAWAY,
    "learning-rate-high": _RUNAWAY,
    "non-finite": _STUCK,
    "dead-neurons": _FADING,
    "saturated-neurons": _FADING,
    "vanishing-gradients": _FADING,
    "learning-rate-low": _FADING,
}


def judge(history: History, ignore: Set[str]) -> list[Finding]:
    """Every rule's findings, causes first. What could not be judged is added to the history."""
    if (steps := max(len(history.scalar("loss").steps), len(history.recorded))) < FEWEST_STEPS:
        history.skip("all", f"{steps} steps are too few to call a run healthy")
    found = [
        f for code, rule in _RULES if code not in ignore for f in rules.apply(rule, code, history)
    ]
    findings: list[Finding] = []
    # Nothing in the model can be the cause of bad data.
    for finding in sorted(found, key=lambda finding: not non_finite.is_in_data(finding)):
        if finding.code not in ignore:
            _add(findings, finding)
    return findings


def _add(findings: list[Finding], new: Finding) -> None:
    for index, cause in enumerate(findings):
        if _explains(cause, new):
            findings[index] = _absorbed(cause, new)
            return
    findings.append(new)


def _explains(cause: Finding, symptom: Finding) -> bool:
    is_symptom = symptom.code in _SYMPTOMS.get(cause.code, ())
    if cause.severity != "note":
        return is_symptom or symptom.code == "stalled"
    # What looked harmless was not, if its typical damage followed it.
    is_damage = symptom.code in ("dead-neurons", "saturated-neurons", "non-finite")
    return is_symptom and is_damage and (symptom.step or 0) > (cause.step or 0)


def _absorbed(cause: Finding, symptom: Finding) -> Finding:
    severity = min(cause.severity, symptom.severity, key=SEVERITIES.index)
    if symptom.severity == "note" or symptom.code in ("stalled", "learning-rate-low", cause.code):
        return replace(cause, severity=severity)  # these would only point away from the cause
    place = f" in {symptom.name!r}" * bool(symptom.name)
    when = f" from step {symptom.step}" * (symptom.step is not None)
    message = f"{cause.message} It also explains {symptom.code}{place}{when}."
    return replace(cause, severity=severity, message=message)
