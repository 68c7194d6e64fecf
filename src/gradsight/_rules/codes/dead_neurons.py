"""dead-neurons: rectified neurons that give 0 for every example, over many steps."""

import numpy as np

from gradsight._core.tensors import Array
from ..evidence.run import neurons
from ..evidence.run.history import Series
from ..evidence.run.wiring import Wiring, by_neuron
from ..registry import Findings, History, Rule

RULE = Rule("dead-neurons", symptom="stuck", explains=["fading"], is_damage=True)

_FEWEST_VALUES = 256  # of each neuron, that can stand for many steps
_FIXES = neurons.Fixes(
    "Start the biases at 0 and the weights around 0, and centre the inputs.",
    "Lower the learning rate: a large step pushed their inputs below 0 for good.",
    "With {leaky} a neuron can come back. A model's last layer seldom needs a relu.",
)


@RULE.on_run(150)
def in_run(history: History) -> Findings:
    if layers := _dead(history, neurons.last_steps(history)):
        state = "gave 0 for every example, and so passed no gradient"
        yield neurons.finding_for(history, layers, RULE, state, _FIXES)


def _dead(history: History, steps: Array) -> list[neurons.StuckLayer]:
    candidates = neurons.candidates_for(history, Wiring(history), neurons.RECTIFIERS)
    # Of a relu's input, only the gradient tells which elements were cut off.
    kinds = {
        name: "activation_grad"
        if neurons.is_input_of(history, name, neurons.RECTIFIERS)
        else "activation"
        for name in candidates
    }
    suspects = [name for name, kind in kinds.items() if _is_mostly_zero(history.series(name, kind))]
    earlier = history.steps[history.steps < steps[0]]
    read = np.union1d(earlier[:: len(earlier) // neurons.WINDOW + 1], steps)
    by_name = {
        kind: by_neuron(history, kind, ["rms", "mean"], read, suspects)
        for kind in {"activation", *kinds.values()}
    }
    layers = []
    for name in suspects:
        found, series = by_name[kinds[name]].get(name), history.series(name, kinds[name])
        if found is None or series is None:
            continue
        its_steps, is_off = found.steps, found.values[0] == 0
        is_late, late = its_steps >= steps[0], series.where(np.isin(series.steps, steps))
        is_dead = is_off[is_late].all(axis=0) & (len(late.steps) >= neurons.FEWEST_STEPS)
        is_thinned = is_late.sum() < min(len(late.steps), neurons.FEWEST_STEPS)
        if is_thinned:  # a wide layer's neurons are stored at fewer steps
            zeros = (late.zeros / late.count).min()
            if zeros < 1 and is_late.sum() * late.count[-1] < _FEWEST_VALUES * len(is_dead):
                why = "wide layers have their neurons at too few steps. Record with every=N."
                history.skip(RULE.code, why)
                continue
            is_dead &= zeros >= neurons.MANY
        if kinds[name] != "activation":  # it may get no gradient because of what follows
            is_dead &= by_name["activation"][name].values[1, -1] <= 0
            if not series.norm[-1] and _may_be_on(history, name):
                continue
        if is_dead.mean() >= neurons.MANY:
            onset = neurons.onset_of(its_steps, is_off[:, is_dead].mean(axis=1) >= neurons.MOST)
            layers.append(
                neurons.StuckLayer(name, candidates[name], int(is_dead.sum()), len(is_dead), onset)
            )
    return layers


def _is_mostly_zero(series: Series | None) -> bool:
    return bool(series and series.zeros[-1] >= neurons.MANY * series.count[-1])


def _may_be_on(history: History, name: str) -> bool:
    values = history.series(name, "activation")
    return bool(values and values.max[-1] > 0 and values.mean[-1] + values.std[-1] > 0)
