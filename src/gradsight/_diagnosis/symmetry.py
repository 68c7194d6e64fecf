"""identical-neurons: layers that start as one number, and whose neurons nothing tells apart."""

from collections.abc import Iterator

import numpy as np

from gradsight._core.errors import listing
from gradsight._core.findings import Finding
from gradsight._diagnosis.history import History
from gradsight._diagnosis.progress import progress
from gradsight._diagnosis.wiring import Wiring, by_neuron, is_kernel

# As a share of the layer's size. Neurons' statistics are stored to six digits.
_EQUAL = 1e-4
# Zero-initialised layers in a row wake one a step, so a few equal steps mean nothing.
_FEWEST_STEPS = 8
# Rounding may part the neurons in the end. Equal for this many recorded steps, they have lost time.
_LONG = 48

_RANDOM = {
    "keras": "Leave kernel_initializer at its default, or use 'he_normal'.",
    "torch": "Keep the modules' own initialisation, or use nn.init.kaiming_normal_.",
}


def identical_neurons(history: History) -> Iterator[Finding]:
    kernels = [name for name in history.names("weight") if is_kernel(history, name)]
    constant = [name for name in kernels if _starts_constant(history, name)]
    if not constant:
        return
    if len(history.steps) < _FEWEST_STEPS:
        history.skip("identical-neurons", f"needs {_FEWEST_STEPS} recorded steps")
        return
    wiring, steps = Wiring(history), history.steps[:_LONG]
    layers = {history.facts(name).get("layer", ""): name for name in reversed(constant)}
    neurons = by_neuron(history, "activation", ["mean", "rms"], steps[-2:], list(layers))
    equal = [
        name
        for name in wiring.names
        if name in neurons
        and neurons[name].shape[-1] > 1
        and np.ptp(neurons[name], axis=-1).max() <= _EQUAL * neurons[name][1].max()
        and not _is_held_still(history, layers[name])
    ]
    if equal:
        first = layers[equal[0]]
        evidence = (
            f"At step {steps[-1]} all {neurons[equal[0]].shape[-1]} neurons of {equal[0]!r} still "
            "give the same outputs, so they act as a single one."
            + f" So do those of {listing(equal[1:])}."
            * (len(equal) > 1)
        )
    elif not neurons and len(constant) == len(kernels) > 1 and not progress(history).trains_well:
        first = constant[0]
        evidence = "Every other kernel is constant too, so all neurons of a layer learn the same."
    else:
        return
    weight = history.series(first, "weight")
    assert weight is not None
    yield Finding(
        "identical-neurons",
        "error" if not progress(history).trains_well else "warning",
        first,
        f"Every element of {first!r} starts at {weight.min[0]:.3g}. {evidence} {progress(history)}",
        "Initialise the weights at random, not with zeros or a constant. "
        + _RANDOM.get(history.framework, "Draw them with a deviation of about 1 / sqrt(inputs)."),
        int(weight.steps[0]),
    )


def _starts_constant(history: History, name: str) -> bool:
    weight = history.series(name, "weight")
    if weight is None or history.facts(name).get("restricted"):
        return False
    return bool(weight.count[0] > 1 and weight.min[0] == weight.max[0])


def _is_held_still(history: History, name: str) -> bool:
    """Its gradient might part the neurons, if only it were applied."""
    gradient, update = history.series(name, "weight_grad"), history.series(name, "update")
    return bool(gradient and update and gradient.norm.any() and not update.norm.any())
