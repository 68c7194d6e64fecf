"""Follows a suspicion over further steps, since many healthy models look ill at their first."""

from collections.abc import Callable, Iterable

import numpy as np

from gradsight._core.snapshot import Snapshot
from gradsight._core.tensors import Array

from .case import Case

# A warm-up from 0 costs one step and each zero-initialised layer in a row another. Old momentum
# loses half its speed in seven. Only a suspicion that lasts makes us take so many.
PATIENCE = 8

ONE_STEP = "the step cannot be run again"


def lasting(
    case: Case, names: Iterable[str], holds: Callable[[Snapshot, str], bool]
) -> tuple[list[str], list[Snapshot]]:
    """The weights of which something holds at every step, and the steps that were looked at."""
    left, steps = list(names), list[Snapshot]()
    while left and len(steps) < PATIENCE and (step := case.step(len(steps))):
        left = [name for name in left if holds(step, name)]
        steps.append(step)
    return left, steps


def trained(case: Case) -> list[str]:
    """The weights that this step has a gradient for and is meant to train, in forward order."""
    weights = case.ops.weights
    names = (name for name in case.first.names("weight_grad") if name in weights)
    return [name for name in names if weights[name].is_held and name not in case.frozen]


def span(steps: list[Snapshot]) -> str:
    return f"in each of {len(steps)} steps" if len(steps) > 1 else "in the one step that was seen"


def is_zero(step: Snapshot, name: str, kind: str) -> bool:
    return (name, kind) in step and not step[name, kind].any()


def l2_norm(values: Array) -> float:
    return float(np.linalg.norm(values.astype(np.float64, copy=False).ravel()))
