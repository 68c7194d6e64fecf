"""dead-neurons and saturated-neurons: neurons that no example moves, over many steps."""

from collections.abc import Iterator, Set
from typing import NamedTuple

import numpy as np

from gradsight._core.errors import listing
from gradsight._core.findings import Code, Finding, Severity
from gradsight._core.tensors import OUTPUT, TARGET, Array
from gradsight._diagnosis.history import History, Series
from gradsight._diagnosis.progress import progress
from gradsight._diagnosis.wiring import Wiring, by_neuron, role_of

# Neurons are judged on the last recorded steps. With fewer, a rarely active one looks dead.
_FEWEST_STEPS, _WINDOW = 8, 24
# Healthy layers lose up to half their neurons, most of all on inputs of few dimensions. Beyond
# _MANY it is worth knowing, and beyond _MOST little of the layer is left.
_MANY, _MOST = 0.6, 0.85
# A neuron is saturated if its slope, averaged over examples, is below this share of the steepest.
# Inputs with a deviation of 5 bring a tanh there; those of 1 leave it 0.6.
_FLAT = 0.15
# A good classifier is sure of its answers. One that is sure and wrong loses more than this.
_SURE_AND_RIGHT = 0.2

_RECTIFIERS = frozenset({"relu", "relu6"})
_SQUASHES = frozenset({"sigmoid", "tanh"})
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(64)

_LEAKY = {"torch": "nn.LeakyReLU or nn.GELU", "keras": "'leaky_relu' or 'gelu'"}


class _Layer(NamedTuple):
    name: str
    function: str
    stuck: int
    width: int
    onset: int

    @property
    def share(self) -> float:
        return self.stuck / self.width


def dead_neurons(history: History) -> Iterator[Finding]:
    if not (layers := _dead(history, _window(history, "dead-neurons"))):
        return
    worst = _first_of_worst(layers)
    cure = "Lower the learning rate: a large step pushed their inputs below 0 for good."
    if worst.onset == history.steps[0]:
        cure = "Start the biases at 0 and the weights around 0, and centre the inputs."
    yield _finding(
        history,
        layers,
        "dead-neurons",
        "gave 0 for every example, and so passed no gradient",
        f"{cure} With {_LEAKY.get(history.framework, 'tf.nn.leaky_relu')} a neuron can come back. "
        "A model's last layer seldom needs a relu.",
    )


def starts_dead(history: History) -> bool:
    """Whether a whole layer is off from the first step, which leaves others no gradient."""
    wiring = Wiring(history)
    for name in _candidates(history, wiring, _RECTIFIERS):
        values = wiring.values(name)
        if values.max.max() <= 0 and values.count[0] > 1:
            return True
    return False


def saturated_neurons(history: History) -> Iterator[Finding]:
    steps, wiring = _window(history, "saturated-neurons"), Wiring(history)
    candidates = _candidates(history, wiring, _SQUASHES)
    went = progress(history)
    if not (went.has_failed and went.last > _SURE_AND_RIGHT) or _is_game(history):
        candidates = {n: f for n, f in candidates.items() if not _is_head(wiring, n)}
    neurons = by_neuron(history, "activation", ["mean", "rms"], steps, list(candidates))
    layers = []
    for name in filter(neurons.__contains__, candidates):
        function, is_input = candidates[name], _is_input(history, name, _SQUASHES)
        means, sizes = neurons[name]
        pooled = means.mean(axis=0), np.sqrt(np.square(sizes).mean(axis=0))
        is_flat = _slope(function, is_input, *pooled) < _FLAT
        if is_flat.mean() >= _MANY:
            values = wiring.values(name)
            slopes = _slope(function, is_input, values.mean, values.rms)
            onset = _onset(values.steps, slopes < max(2 * _FLAT, slopes[-1]))
            layers.append(_Layer(name, function, int(is_flat.sum()), len(is_flat), onset))
    if not layers:
        return
    worst = _first_of_worst(layers)
    cure = "Lower the learning rate, or add weight decay: the weights before them grew too large."
    if worst.onset == history.steps[0]:
        cure = "Draw the weights with a deviation of about 1 / sqrt(inputs), and scale the inputs."
    yield _finding(
        history,
        layers,
        "saturated-neurons",
        f"sat at the flat ends, with under {_FLAT:.0%} of the full slope",
        f"{cure} Normalising before the {worst.function}, or a relu in its place, also helps.",
    )


def _window(history: History, code: str) -> Array:
    """The last steps before anything went non-finite."""
    loss = history.scalar("loss")
    steps = np.setdiff1d(history.steps, loss.steps[~np.isfinite(loss.values)])
    if not history.names("activation"):
        history.skip(code, "no activation is recorded")
    elif len(steps) < _FEWEST_STEPS:
        history.skip(code, f"needs {_FEWEST_STEPS} recorded steps")
        return steps[:0]
    return steps[-min(_WINDOW, max(len(steps) // 2, _FEWEST_STEPS)) :]


def _candidates(history: History, wiring: Wiring, functions: Set[str]) -> dict[str, str]:
    """Each such function's output, or its input where PyTorch applies it outside a module."""
    found: dict[str, str] = {}
    seen = set()
    in_loss = set(wiring.ends(TARGET))
    for name in wiring.names:
        if in_loss.intersection(wiring.sources(name)):
            in_loss.add(name)
        function = "tanh" if _is_bounded_rnn(wiring, name) else wiring.function(name)
        if _is_input(history, name, functions):
            function = history.facts(name)["then"]
            if any(wiring.function(user) == function for user in wiring.users[name]):
                continue
        if function and function in functions and name not in in_loss:
            values = wiring.values(name)
            mark = values.count.tobytes(), values.norm.tobytes()  # a container repeats its last
            if mark not in seen or (wiring.weights[name] and not values.norm.any()):
                found[name] = function
            seen.add(mark)
    return found


def _is_input(history: History, name: str, functions: Set[str]) -> bool:
    facts = history.facts(name)
    return facts.get("then") in functions and facts.get("activation") not in functions


def _is_bounded_rnn(wiring: Wiring, name: str) -> bool:
    """PyTorch's recurrent modules do not name their function."""
    if wiring.type(name) not in ("RNN", "GRU", "RNNCell", "GRUCell") or wiring.function(name):
        return False
    values = wiring.values(name)
    return bool(-1 <= values.min.min() < 0 and values.max.max() <= 1)


def _is_head(wiring: Wiring, name: str) -> bool:
    if role_of(name) == OUTPUT or any(role_of(user) == TARGET for user in wiring.users[name]):
        return True
    later = wiring.names[wiring.names.index(name) + 1 :]
    norms = wiring.values(name).norm
    is_output = any(np.array_equal(norms, wiring.values(end).norm) for end in wiring.ends(OUTPUT))
    return is_output or not any(wiring.weights[each] for each in later)


def _dead(history: History, steps: Array) -> list[_Layer]:
    candidates = _candidates(history, Wiring(history), _RECTIFIERS)
    # Of a relu's input, only the gradient tells which elements were cut off.
    kinds = {
        name: "activation_grad" if _is_input(history, name, _RECTIFIERS) else "activation"
        for name in candidates
    }
    suspects = [name for name, kind in kinds.items() if _is_mostly_zero(history.series(name, kind))]
    if not len(steps):
        return []
    earlier = history.steps[history.steps < steps[0]]
    read = np.union1d(earlier[:: len(earlier) // _WINDOW + 1], steps)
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
        is_dead = is_off[is_late].all(axis=0) & (is_late.sum() >= _FEWEST_STEPS)
        if kinds[name] != "activation":  # it may get no gradient because of what follows
            is_dead &= neurons["activation"][name][1, -1] <= 0
            if not series.norm[-1] and _may_be_on(history, name):
                continue
        if is_dead.mean() >= _MANY:
            onset = _onset(its_steps, is_off[:, is_dead].mean(axis=1) >= _MOST)
            layers.append(_Layer(name, candidates[name], int(is_dead.sum()), len(is_dead), onset))
    return layers


def _is_mostly_zero(series: Series | None) -> bool:
    return bool(series and series.zeros[-1] >= _MANY * series.count[-1])


def _may_be_on(history: History, name: str) -> bool:
    values = history.series(name, "activation")
    return bool(values and values.max[-1] > 0 and values.mean[-1] + values.std[-1] > 0)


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


def _onset(steps: Array, is_stuck: Array) -> int:
    """The step since which it has been so."""
    free = np.flatnonzero(~is_stuck)
    return int(steps[min(free[-1] + 1, len(steps) - 1)] if len(free) else steps[0])


def _first_of_worst(layers: list[_Layer]) -> _Layer:
    return next((layer for layer in layers if layer.share >= _MOST), layers[0])


def _is_game(history: History) -> bool:
    return len(history.description.first_steps) > 1


def _finding(history: History, layers: list[_Layer], code: Code, state: str, fix: str) -> Finding:
    worst, went = _first_of_worst(layers), progress(history)
    # Healthy training also ends with idle neurons, but does not begin with them.
    is_born_so = worst.onset == history.steps[0]
    severity: Severity = "note"
    if worst.share == 1 and code == "dead-neurons" and not went.trains_well:
        severity = went.severity
    elif _is_game(history) or (went.began_trained and not went.has_failed):
        severity = "note"  # a flat loss says nothing against them
    elif worst.share >= _MOST:
        severity = went.severity if is_born_so else went.symptom_severity
    elif went.is_guessing or went.outcome == "diverged":
        severity = "warning"
    elif is_born_so and not went.trains_well and worst.share > 0.5 + worst.width**-0.5:
        severity = "warning"  # more than chance, which may switch off half
    others = [layer.name for layer in layers if layer is not worst]
    return Finding(
        code,
        severity,
        worst.name,
        f"In the last recorded steps, {worst.stuck} of the {worst.width} {worst.function} neurons "
        f"of {worst.name!r} {state}."
        + f" So did most of {listing(others)}." * bool(others)
        + f" {went}",
        fix,
        worst.onset,
    )
