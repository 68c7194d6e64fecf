"""Neurons that start equal and that nothing ever tells apart."""

from collections.abc import Iterator

import numpy as np

from gradsight._checks.case import Case
from gradsight._checks.persistence import lasting, span, trained
from gradsight._checks.routes import users
from gradsight._core.errors import listing
from gradsight._core.findings import Finding
from gradsight._core.snapshot import Snapshot

# Relative to the largest element. Equal neurons differ by float32's rounding at most, since a
# kernel may add up its columns in different orders.
_EQUAL = 1e-5

_MIXING = ("product", "convolution", "lookup", "call")


def identical_neurons(case: Case) -> Iterator[Finding]:
    axis = 0 if case.framework == "torch" else -1
    kernels = [
        name
        for name in trained(case)
        if case.first[name, "weight"].ndim > 1
        and not case.ops.weights[name].is_restricted
        and any(op.role in _MIXING for op in users(case.ops, name, ("copy", "move")))
    ]
    names, steps = lasting(case, kernels, lambda step, name: _all_have_twins(step, name, axis))
    if names:
        yield Finding(
            "identical-neurons",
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
