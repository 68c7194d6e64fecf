"""eval-mode: dropout or batch normalisation that runs in inference mode while the model trains."""

from collections.abc import Callable, Collection, Sequence

import numpy as np

from gradsight._core.errors import listing
from gradsight._core.facts import LayerFacts, TensorFacts, WeightFacts
from ..evidence.run.motion import FEWEST
from ..evidence.run.neurons import onset_of
from ..evidence.run.progress import progress
from ..registry import Case, Finding, Findings, History, Rule

RULE = Rule("eval-mode")


@RULE.on_step(135)
def in_step(case: Case) -> Findings:
    step = case.first
    modes, owners = step._measure("inference"), _owners(case, case.trained())

    def zeros(name: str) -> float:
        if (name, "activation") not in step:
            return 0
        moments = step.summary(name, "activation").moments
        return float(moments.zeros / max(moments.finite, 1))

    names = _in_training(step.names("activation_grad"), owners)
    idle = [name for name in names if name in modes]
    if untrained := [name for name in idle if modes[name].any()]:
        yield _never_trained(case, untrained)
    elif idle and not _others_train(case, names, idle, owners, zeros):
        yield _from_the_start(case, idle)


@RULE.on_run(185)
def in_run(history: History) -> Findings:
    modes, owners = history.measures("inference"), _owners(history, history.names("weight_grad"))
    names = _in_training(history.names("activation_grad"), owners)
    idle = [
        x for x in names if x in modes and np.isin(history.steps[-FEWEST:], modes[x].steps).all()
    ]
    if not idle:
        return

    def zeros(name: str) -> float:
        values = history.series(name, "activation")
        return float(values.zeros[-1] / values.count[-1]) if values else 0

    onset, finding = onset_of(history.steps, np.isin(history.steps, modes[idle[0]].steps)), None
    if untrained := [name for name in idle if modes[name].values[-1].any()]:
        finding = _never_trained(history, untrained)
    elif not _others_train(history, names, idle, owners, zeros):
        finding = _from_the_start(history, idle)
        if onset > history.steps[0]:
            message = (
                f"{listing(idle)} began in training mode, and have run in inference mode at every "
                f"recorded step since step {onset}."
            )
            finding = RULE.finding("warning", idle[0], message, history.wording.training_mode)
    if finding:
        yield progress(history).added_to(finding, onset)


def _owners(subject: Case | History, weights: Sequence[str]) -> set[str | None]:
    return {subject.facts.of(name, WeightFacts).layer for name in weights}


def _in_training(layers: Sequence[str], owners: set[str | None]) -> list[str]:
    """The layers up to the last that trains. A critic or a perceptual loss may follow it."""
    last = max((i for i, name in enumerate(layers) if name.partition(":")[0] in owners), default=-1)
    return list(layers[: last + 1])


def _others_train(
    subject: Case | History,
    layers: Sequence[str],
    idle: Collection[str],
    owners: set[str | None],
    zeros: Callable[[str], float],
) -> bool:
    """Whether some such layer is in training mode, so that the idle ones were chosen."""
    for name in (each for each in layers if each not in idle and "#" not in each):
        role, given = subject.facts.of(name, LayerFacts).role, subject.facts.of(name, TensorFacts)
        drops = role == "dropout" and zeros(name) > max(map(zeros, given.inputs or ()), default=0)
        if drops or (role == "batch_norm" and name in owners):
            return True
    return False


def _never_trained(subject: Case | History, names: list[str]) -> Finding:
    message = (
        f"Batch normalisation runs in inference mode in {listing(names)}, with statistics that "
        "were never trained. So it normalises nothing."
    )
    return RULE.finding("warning", names[0], message, subject.wording.training_mode)


def _from_the_start(subject: Case | History, names: list[str]) -> Finding:
    message = f"The model trains with {listing(names)} in inference mode."
    return RULE.finding(
        "note", names[0], message, f"{subject.wording.training_mode} Nothing, if it is meant."
    )
