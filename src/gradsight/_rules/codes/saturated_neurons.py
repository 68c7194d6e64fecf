"""saturated-neurons: sigmoids and tanhs that sit where they are flat, over many steps."""

import numpy as np

from gradsight._core.tensors import OUTPUT, TARGET, Array
from ..evidence.run import neurons
from ..evidence.run.progress import progress
from ..evidence.run.wiring import Wiring, by_neuron, end_of
from ..registry import Findings, History, Rule

RULE = Rule("saturated-neurons", symptom="stuck", explains=["fading"], is_damage=True)

# A neuron is saturated if its slope, averaged over examples, is below this share of the steepest.
# Inputs with a deviation of 5 bring a tanh there; those of 1 leave it 0.6.
_FLAT = 0.15
# A good classifier is sure of its answers. One that is sure and wrong loses more than this.
_SURE_AND_RIGHT = 0.2
_SQUASHES = frozenset({"sigmoid", "tanh"})
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(64)
_FIXES = neurons.Fixes(
    "Draw the weights with a deviation of about 1 / sqrt(inputs), and scale the inputs.",
    "Lower the learning rate, or add weight decay: the weights before them grew too large.",
    "Normalising before the {function}, or a relu in its place, also helps.",
)


@RULE.on_run(160)
def in_run(history: History) -> Findings:
    steps, wiring = neurons.last_steps(history), Wiring(history)
    candidates = neurons.candidates_for(history, wiring, _SQUASHES)
    went = progress(history)
    if not (went.has_failed and went.last > _SURE_AND_RIGHT) or went.no_yardstick:
        candidates = {n: f for n, f in candidates.items() if not _is_head(wiring, n)}
    by_name = by_neuron(history, "activation", ["mean", "rms"], steps, list(candidates))
    layers = []
    for name in filter(by_name.__contains__, candidates):
        function, is_input = candidates[name], neurons.is_input_of(history, name, _SQUASHES)
        means, sizes = by_name[name].values
        pooled = means.mean(axis=0), np.sqrt(np.square(sizes).mean(axis=0))
        is_flat = _slope(function, is_input, *pooled) < _FLAT
        if is_flat.mean() >= neurons.MANY:
            values = wiring.values(name)
            slopes = _slope(function, is_input, values.mean, values.rms)
            onset = neurons.onset_of(values.steps, slopes < max(2 * _FLAT, slopes[-1]))
            layers.append(
                neurons.StuckLayer(name, function, int(is_flat.sum()), len(is_flat), onset)
            )
    if layers:
        state = f"sat at the flat ends, with under {_FLAT:.0%} of the full slope"
        yield neurons.finding_for(history, layers, RULE, state, _FIXES)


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
        return neurons.mean_slope(function, mean, rms)
    # Integrated over the output, where the slope is the measure.
    stretch = 1 if function == "tanh" else 2
    spread = np.sqrt(np.maximum(rms**2 - mean**2, (stretch / 4) ** 2))[:, None]
    distance = (stretch * np.arctanh(_NODES) - mean[:, None]) / spread
    density = np.exp(-(distance**2) / 2) / (spread * np.sqrt(2 * np.pi))
    return np.asarray(stretch * density @ _WEIGHTS)
