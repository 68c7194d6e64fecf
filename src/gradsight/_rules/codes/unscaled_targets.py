"""unscaled-targets: targets so large that the outputs spend the run on their way there."""

import math

import numpy as np

from gradsight._core.tensors import OUTPUT, TARGET
from ..evidence.run.progress import progress
from ..evidence.run.task import target_moments
from ..evidence.run.wiring import Wiring
from ..evidence.spread import spread_of
from ..evidence.step.pairings import pairings
from ..registry import Case, Finding, Findings, History, Rule, Severity

RULE = Rule("unscaled-targets", explains=["runaway"])

# Root mean squares. Outputs start near 1, and reach the tens in a few hundred steps.
_LARGE, _HUGE = 100.0, 1000.0
_SHORT = 0.5  # outputs under this share of the targets' size have not arrived
_CREEPING = 1e-3  # at this share of the loss a step, it takes a thousand steps


@RULE.on_step(125)
def in_step(case: Case) -> Findings:
    flow = case.flow
    for pairing in pairings(flow):
        if pairing.loss != "distance" or not pairing.target:
            continue
        target, output = (spread_of(flow.value(x)) for x in (pairing.target, pairing.prediction))
        if target and output and target.rms > _HUGE and output.rms < _SHORT * target.rms:
            before, after = case.first.loss, (case.step(1) or case.first).loss
            if not (before and after and after < (1 - _CREEPING) * before):
                yield _finding(
                    "warning", flow.title(flow.original(pairing.target)), target.rms, output.rms
                )
                return


@RULE.on_run(95)
def in_run(history: History) -> Findings:
    prediction = next(iter(Wiring(history).sources(TARGET)), OUTPUT)
    moments, output = target_moments(history), history.series(prediction, "activation")
    if moments is None or output is None or not len(moments[0]):
        return
    size, went = math.sqrt(np.mean(np.square(moments).sum(axis=0))), progress(history)
    target = history.series(TARGET, "activation")
    is_paired = target is None or target.count[0] == output.count[0]
    if size < _LARGE or not is_paired or output.rms[0] > _SHORT * size or went.no_yardstick:
        return
    severity: Severity = "note" if went.outcome == "unknown" and size < _HUGE else "warning"
    if went.outcome == "diverged":  # their gradients are as large as they are
        reached = output.rms[0] if size > _HUGE else math.inf
    else:
        reached = output.rms[-1]
    if reached < _SHORT * size:
        yield went.added_to(_finding(severity, TARGET, size, reached), int(history.steps[0]))


def _finding(severity: Severity, name: str, size: float, reached: float) -> Finding:
    return RULE.finding(
        severity,
        name,
        f"The targets have a root mean square of {size:.3g}, and the outputs of {reached:.3g}. "
        "Initial weights and learning rates are made for outputs of about 1.",
        "Standardise the targets to mean 0 and deviation 1, and scale the predictions back.",
    )
