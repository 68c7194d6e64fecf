"""The neurons of one kind of activation function, and a finding about those that are stuck."""

from collections.abc import Set
from typing import Any, NamedTuple

import numpy as np

from gradsight._core.errors import listing
from gradsight._core.tensors import TARGET, Array
from ...registry import CannotJudge, Finding, History, Rule, Severity
from .progress import progress
from .wiring import Wiring

# Neurons are judged on the last recorded steps. With fewer, a rarely active one looks dead.
FEWEST_STEPS, WINDOW = 8, 24
# Healthy layers lose up to half their neurons, most of all on inputs of few dimensions. Beyond
# MANY it is worth knowing, and beyond MOST little of the layer is left.
MANY, MOST = 0.6, 0.85

RECTIFIERS = frozenset({"relu", "relu6"})


class Fixes(NamedTuple):
    from_the_start: str
    later: str
    also: str


class StuckLayer(NamedTuple):
    name: str
    function: str
    stuck: int
    width: int
    onset: int

    @property
    def share(self) -> float:
        return self.stuck / self.width


def starts_dead(history: History) -> bool:
    """Whether a whole layer is off from the first step, which leaves others no gradient."""
    wiring = Wiring(history)
    for name in candidates_for(history, wiring, RECTIFIERS):
        values = wiring.values(name)
        if values.max.max() <= 0 and values.count[0] > 1:
            return True
    return False


def last_steps(history: History) -> Array:
    """The last steps before anything went non-finite."""
    loss = history.scalar("loss")
    steps = np.setdiff1d(history.steps, loss.steps[~np.isfinite(loss.values)])
    if not history.names("activation"):
        raise CannotJudge("no activation is recorded")
    if len(steps) < FEWEST_STEPS:
        raise CannotJudge(f"needs {FEWEST_STEPS} recorded steps")
    return steps[-min(WINDOW, max(len(steps) // 2, FEWEST_STEPS)) :]


def candidates_for(history: History, wiring: Wiring, functions: Set[str]) -> dict[str, str]:
    """Each such function's output, or its input where PyTorch applies it outside a module."""
    found: dict[str, str] = {}
    seen = set()
    in_loss = set(wiring.ends(TARGET))
    for name in wiring.names:
        if in_loss.intersection(wiring.sources(name)):
            in_loss.add(name)
        function = wiring.function(name)
        if function == "tanh" and wiring.values(name).max.max() > 1:
            continue  # a run may not say that a recurrent layer was given another function
        if is_input_of(history, name, functions):
            function = history.layer(name).then
            if any(wiring.function(user) == function for user in wiring.users[name]):
                continue
        if function and function in functions and name not in in_loss:
            values = wiring.values(name)
            mark = values.count.tobytes(), values.norm.tobytes()  # a container repeats its last
            if mark not in seen or (wiring.weights[name] and not values.norm.any()):
                found[name] = function
            seen.add(mark)
    return found


def is_input_of(history: History, name: str, functions: Set[str]) -> bool:
    facts = history.layer(name)
    return facts.then in functions and facts.activation not in functions


def mean_slope(function: str, mean: Any, rms: Any) -> Any:
    """A tanh's or a sigmoid's mean slope over its steepest, from the moments of its output."""
    return 1 - rms**2 if function == "tanh" else 4 * (mean - rms**2)


def onset_of(steps: Array, is_stuck: Array) -> int:
    """The step from which `is_stuck` holds to the end, or else the last step."""
    free = np.flatnonzero(~is_stuck)
    return int(steps[min(free[-1] + 1, len(steps) - 1)] if len(free) else steps[0])


def finding_for(
    history: History, layers: list[StuckLayer], rule: Rule, state: str, fixes: Fixes
) -> Finding:
    worst = next((layer for layer in layers if layer.share >= MOST), layers[0])
    # Healthy training also ends with idle neurons, but does not begin with them.
    went, is_born_so = progress(history), worst.onset == history.steps[0]
    severity: Severity = "note"
    if worst.share == 1 and worst.function in RECTIFIERS and not went.trains_well:
        severity = went.severity
    elif went.no_yardstick or went.arrived_trained:
        severity = went.symptom_severity  # a flat loss says nothing against them
    elif worst.share >= MOST:
        severity = went.severity if is_born_so and not went.trains_well else went.symptom_severity
    elif went.is_guessing or went.outcome == "diverged":
        severity = "warning"
    elif is_born_so and not went.trains_well and worst.share > 0.5 + worst.width**-0.5:
        severity = "warning"  # more than chance, which may switch off half
    message = (
        f"In the last recorded steps, {worst.stuck} of the {worst.width} {worst.function} neurons "
        f"of {worst.name!r} {state}."
    )
    if others := [layer.name for layer in layers if layer is not worst]:
        message += f" So did most of {listing(others)}."
    fix = f"{fixes.from_the_start if is_born_so else fixes.later} {fixes.also}"
    fix = fix.format(function=worst.function, leaky=history.wording.leaky_activation)
    return rule.finding(severity, worst.name, f"{message} {went}", fix, worst.onset)
