"""identical-neurons: neurons that start equal, and that nothing ever tells apart."""

from functools import partial

import numpy as np

from gradsight._core.errors import listing
from gradsight._core.facts import WeightFacts
from gradsight._core.snapshot import Snapshot
from ..evidence.run.progress import progress
from ..evidence.run.wiring import Wiring, by_neuron
from ..evidence.step.case import span
from ..evidence.step.routes import users
from ..registry import CannotJudge, Case, Findings, History, Rule

RULE = Rule("identical-neurons", explains=["no-gradient", "not-updated", "stuck"])

# Relative to the largest element. Equal neurons differ by float32's rounding at most, since a
# kernel may add up its columns in different orders.
_EQUAL = 1e-5

_MIXING = ("product", "convolution", "lookup", "call")

# As a share of the layer's size. Neurons' statistics are stored to six digits.
_EQUAL_STATISTICS = 1e-4
# Zero-initialised layers in a row wake one a step, so a few equal steps mean nothing.
_FEWEST_STEPS = 8
# Rounding may part the neurons in the end. Equal for this many recorded steps, they have lost time.
_LONG = 48


@RULE.on_step(70)
def in_step(case: Case) -> Findings:
    kernels = [
        name
        for name in case.trained_and_kept()
        if case.first[name, "weight"].ndim > 1
        and not case.ops.weights[name].is_restricted
        and any(op.role in _MIXING for op in users(case.ops, name, ("copy", "move")))
    ]

    def is_symmetric(step: Snapshot, name: str) -> bool:
        axis = case.facts.of(name, WeightFacts).unit_axis
        return any(
            _all_have_twins(step, name, each) for each in ((0, -1) if axis is None else [axis])
        )

    names, steps = case.lasting(kernels, is_symmetric)
    if names:
        yield RULE.finding(
            "error",
            names[0],
            f"The neurons of {listing(names)} have equal weights and get equal gradients "
            f"{span(steps)}. So they stay equal, and the layer acts as a single neuron.",
            "Initialise the weights at random, as Glorot or He do, not with zeros or a constant.",
            source=case.ops.producers[names[0]].source,
        )


def _all_have_twins(step: Snapshot, name: str, axis: int) -> bool:
    """Whether each neuron equals one beside it. A recurrent kernel's gates are such groups."""
    count = step[name, "weight"].shape[axis]
    if count < 2 or (name, "weight_grad") not in step:
        return False
    equal = np.ones(count - 1, bool)
    for kind in ("weight", "weight_grad"):
        neurons = np.moveaxis(step[name, kind], axis, 0).reshape(count, -1)
        gaps = np.abs(np.diff(neurons, axis=0)).max(axis=1, initial=0)
        equal &= gaps <= _EQUAL * np.abs(neurons).max(initial=0)
    return bool((np.append(equal, False) | np.append(False, equal)).all())


@RULE.on_run(50)
def in_run(history: History) -> Findings:
    kernels = _kernels(history)
    constant = [name for name in kernels if _starts_constant(history, name)]
    if not constant or len(kernels) < 2:  # a lone layer's neurons each have a target of their own
        return
    if len(history.steps) < _FEWEST_STEPS:
        raise CannotJudge(f"needs {_FEWEST_STEPS} recorded steps")
    wiring, steps = Wiring(history), history.steps[:_LONG]
    layers = {(history.weight(name).layer or ""): name for name in reversed(constant)}
    read = partial(by_neuron, history, "activation", ["mean", "rms"])
    found = read(history.steps[-1:], list(layers)) | read(steps[-2:], list(layers))  # for wide ones
    neurons = {name: each.values for name, each in found.items()}
    equal = [
        name
        for name in wiring.names
        if name in neurons
        and neurons[name].shape[-1] > 1
        and np.ptp(neurons[name], axis=-1).max() <= _EQUAL_STATISTICS * neurons[name][1].max()
        and not _is_held_still(history, layers[name])
    ]
    if equal:
        first = layers[equal[0]]
        evidence = (
            f"At step {steps[-1]} all {neurons[equal[0]].shape[-1]} neurons of {equal[0]!r} still "
            "give the same outputs, so they act as a single one."
        )
        if equal[1:]:
            evidence += f" So do those of {listing(equal[1:])}."
    elif not neurons and len(constant) == len(kernels) > 1 and not progress(history).trains_well:
        first = constant[0]
        evidence = "Every other kernel is constant too, so all neurons of a layer learn the same."
    else:
        return
    weight, went = history[first, "weight"], progress(history)
    yield RULE.finding(
        "error",
        first,
        f"Every element of {first!r} starts at {weight.min[0]:.3g}. {evidence} {went}",
        "Initialise the weights at random, not with zeros or a constant. "
        + history.wording.initialise_at_random,
        int(weight.steps[0]),
    )


def _kernels(history: History) -> list[str]:
    """A bias may be kept as a row."""
    shapes = {name: history.shape(name) for name in history.names("weight")}
    rows = {(1, shape[-1]) for shape in shapes.values() if len(shape) == 2 and shape[0] > 1}
    biases = {name for name in shapes if shapes[name] in rows and not history.weight(name).layer}
    return [name for name in shapes if history.is_kernel(name) and name not in biases]


def _starts_constant(history: History, name: str) -> bool:
    weight = history.series(name, "weight")
    if weight is None or history.weight(name).restricted:
        return False
    return bool(weight.count[0] > 1 and weight.min[0] == weight.max[0])


def _is_held_still(history: History, name: str) -> bool:
    """Its gradient might part the neurons, if only it were applied."""
    gradient, update = history.series(name, "weight_grad"), history.series(name, "update")
    return bool(gradient and update and gradient.norm.any() and not update.norm.any())
