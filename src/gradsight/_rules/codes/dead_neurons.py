"""dead-neurons: rectified neurons that give 0 for every example, over many steps."""

from collections.abc import Iterator

import numpy as np

from gradsight._core.findings import Finding
from gradsight._core.tensors import Array
from gradsight._rules.evidence.run.history import History, Series
from gradsight._rules.evidence.run.neurons import (
    FEWEST_STEPS,
    MANY,
    MOST,
    RECTIFIERS,
    WINDOW,
    StuckLayer,
    candidates_for,
    finding_for,
    first_of_worst,
    is_input_of,
    last_steps,
    onset_of,
)
from gradsight._rules.evidence.run.wiring import Wiring, by_neuron
from gradsight._rules.registry import Rule

RULE = Rule("dead-neurons", symptom="stuck", explains=["fading"], is_damage=True)


@RULE.on_run(150)
def in_run(history: History) -> Iterator[Finding]:
    if not (layers := _dead(history, last_steps(history, "dead-neurons"))):
        return
    worst = first_of_worst(layers)
    cure = "Lower the learning rate: a large step pushed their inputs below 0 for good."
    if worst.onset == history.steps[0]:
        cure = "Start the biases at 0 and the weights around 0, and centre the inputs."
    yield finding_for(
        history,
        layers,
        "dead-neurons",
        "gave 0 for every example, and so passed no gradient",
        f"{cure} With {history.wording.leaky_activation} a neuron can come back. "
        "A model's last layer seldom needs a relu.",
    )


def _dead(history: History, steps: Array) -> list[StuckLayer]:
    candidates = candidates_for(history, Wiring(history), RECTIFIERS)
    # Of a relu's input, only the gradient tells which elements were cut off.
    kinds = {
        name: "activation_grad" if is_input_of(history, name, RECTIFIERS) else "activation"
        for name in candidates
    }
    suspects = [name for name, kind in kinds.items() if _is_mostly_zero(history.series(name, kind))]
    if not len(steps):
        return []
    earlier = history.steps[history.steps < steps[0]]
    read = np.union1d(earlier[:: len(earlier) // WINDOW + 1], steps)
    neurons = {
        kind: by_neuron(history, kind, ["rms", "mean"], read, suspects)
        for kind in {"activation", *kinds.values()}
    }
    layers = []
    for name in suspects:
        sizes, series = neurons[kinds[name]].get(name), history.series(name, kinds[name])
        if sizes is None or series is None:
            continue
        its_steps = np.intersect1d(read, series.steps)
        is_late, is_off = its_steps >= steps[0], sizes[0] == 0
        is_dead = is_off[is_late].all(axis=0) & (is_late.sum() >= FEWEST_STEPS)
        if kinds[name] != "activation":  # it may get no gradient because of what follows
            is_dead &= neurons["activation"][name][1, -1] <= 0
            if not series.norm[-1] and _may_be_on(history, name):
                continue
        if is_dead.mean() >= MANY:
            onset = onset_of(its_steps, is_off[:, is_dead].mean(axis=1) >= MOST)
            layers.append(
                StuckLayer(name, candidates[name], int(is_dead.sum()), len(is_dead), onset)
            )
    return layers


def _is_mostly_zero(series: Series | None) -> bool:
    return bool(series and series.zeros[-1] >= MANY * series.count[-1])


def _may_be_on(history: History, name: str) -> bool:
    values = history.series(name, "activation")
    return bool(values and values.max[-1] > 0 and values.mean[-1] + values.std[-1] > 0)
