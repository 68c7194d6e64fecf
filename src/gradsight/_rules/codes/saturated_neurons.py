"""saturated-neurons: sigmoids and tanhs that sit where they are flat, over many steps."""

from collections.abc import Iterator

import numpy as np

from gradsight._core.findings import Finding
from gradsight._core.tensors import OUTPUT, TARGET, Array
from gradsight._rules.evidence.run.history import History
from gradsight._rules.evidence.run.neurons import (
    MANY,
    StuckLayer,
    candidates_for,
    finding_for,
    first_of_worst,
    is_input_of,
    last_steps,
    onset_of,
)
from gradsight._rules.evidence.run.progress import progress
from gradsight._rules.evidence.run.wiring import Wiring, by_neuron, end_of
from gradsight._rules.registry import Rule

RULE = Rule("saturated-neurons", symptom="stuck", explains=["fading"], is_damage=True)

# A neuron is saturated if its slope, averaged over examples, is below this share of the steepest.
# Inputs with a deviation of 5 bring a tanh there; those of 1 leave it 0.6.
_FLAT = 0.15
# A good classifier is sure of its answers. One that is sure and wrong loses more than this.
_SURE_AND_RIGHT = 0.2
_SQUASHES = frozenset({"sigmoid", "tanh"})
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(64)


@RULE.on_run(160)
def in_run(history: History) -> Iterator[Finding]:
    steps, wiring = last_steps(history, "saturated-neurons"), Wiring(history)
    candidates = candidates_for(history, wiring, _SQUASHES)
    went = progress(history)
    if not (went.has_failed and went.last > _SURE_AND_RIGHT) or went.has_rivals:
        candidates = {n: f for n, f in candidates.items() if not _is_head(wiring, n)}
    neurons = by_neuron(history, "activation", ["mean", "rms"], steps, list(candidates))
    layers = []
    for name in filter(neurons.__contains__, candidates):
        function, is_input = candidates[name], is_input_of(history, name, _SQUASHES)
        means, sizes = neurons[name]
        pooled = means.mean(axis=0), np.sqrt(np.square(sizes).mean(axis=0))
        is_flat = _slope(function, is_input, *pooled) < _FLAT
        if is_flat.mean() >= MANY:
            values = wiring.values(name)
            slopes = _slope(function, is_input, values.mean, values.rms)
            onset = onset_of(values.steps, slopes < max(2 * _FLAT, slopes[-1]))
            layers.append(StuckLayer(name, function, int(is_flat.sum()), len(is_flat), onset))
    if not layers:
        return
    worst = first_of_worst(layers)
    cure = "Lower the learning rate, or add weight decay: the weights before them grew too large."
    if worst.onset == history.steps[0]:
        cure = "Draw the weights with a deviation of about 1 / sqrt(inputs), and scale the inputs."
    yield finding_for(
        history,
        layers,
        "saturated-neurons",
        f"sat at the flat ends, with under {_FLAT:.0%} of the full slope",
        f"{cure} Normalising before the {worst.function}, or a relu in its place, also helps.",
    )


def _is_head(wiring: Wiring, name: str) -> bool:
    if end_of(name) == OUTPUT or any(end_of(user) == TARGET for user in wiring.users[name]):
        return True
    later = wiring.names[wiring.names.index(name) + 1 :]
    norms = wiring.values(name).norm
    is_output = any(np.array_equal(norms, wiring.values(end).norm) for end in wiring.ends(OUTPUT))
    return is_output or not any(wiring.weights[each] for each in later)


def _slope(function: str, is_input: bool, mean: Array, rms: Array) -> Array:
    """The mean slope over the steepest. It is exact from outputs; inputs are taken as normal."""
    if not is_input:
        return 1 - rms**2 if function == "tanh" else 4 * (mean - rms**2)
    # Integrated over the output, where the slope is the measure.
    stretch = 1 if function == "tanh" else 2
    spread = np.sqrt(np.maximum(rms**2 - mean**2, (stretch / 4) ** 2))[:, None]
    distance = (stretch * np.arctanh(_NODES) - mean[:, None]) / spread
    density = np.exp(-(distance**2) / 2) / (spread * np.sqrt(2 * np.pi))
    return np.asarray(stretch * density @ _WEIGHTS)
