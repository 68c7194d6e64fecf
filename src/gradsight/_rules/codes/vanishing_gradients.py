"""vanishing-gradients: a gradient that fades on its way back, through layers or through time."""

import numpy as np

from gradsight._stats.reach import FALL
from ..evidence.run.progress import is_cut_short, progress
from ..evidence.run.propagation import (
    FADED,
    GROWN,
    SLOPE_STEPS,
    is_gated,
    reaches_in_time,
    require_gradients,
    slope_of,
)
from ..registry import Findings, History, Rule, Severity

RULE = Rule("vanishing-gradients", symptom="fading", explains=["fading"])

_SHORTEST_SEQUENCE = 16


@RULE.on_run(170)
def in_depth(history: History) -> Findings:
    require_gradients(history)
    went, slope = progress(history), slope_of(history, slice(SLOPE_STEPS))
    if slope.factor < 1 / FADED and not went.arrived_trained:
        # Adam, which rescales each weight's gradient, often grows out of a faint start.
        lasts = slope_of(history, slice(-SLOPE_STEPS, None)).factor < 1 / GROWN
        yield RULE.finding(
            went.symptom_severity if lasts or went.has_failed else "note",
            slope.names[-1],
            f"The gradient shrinks {1 / slope.factor:.3g}-fold on its way back through "
            f"{len(slope.names)} layers. {slope} {went}",
            _cures(history),
            int(history.steps[0]),
        )


def _cures(history: History) -> str:
    """The fixes that the model does not have yet."""
    layers = map(history.layer, history.names("activation"))
    has_sigmoids = sum("sigmoid" in (each.activation, each.then) for each in layers) > 1
    is_normalised = history.has_role("batch_norm", "normalization")
    return (
        ("Use ReLU or GELU in place of sigmoids, initialise" if has_sigmoids else "Initialise")
        + f" {history.wording.he_initializer}, or add "
        + ("skip connections." if is_normalised else "normalisation layers or skip connections.")
    )


@RULE.on_run(200)
def in_time(history: History) -> Findings:
    """Forgetting is no fault where the task needs no memory, so the loss must stick too."""
    went = progress(history)
    if went.is_fine or went.outcome in ("unknown", "diverged"):
        return
    steps = np.union1d(history.steps[:2], history.steps[len(history.steps) // 2 :: 8])
    for name, reaches in reaches_in_time(history, steps).items():
        short = [
            (step, found.steps, length)
            for step, found, length in reaches
            if found.outcome in ("falls", "stops") and not found.returns
            if length >= _SHORTEST_SEQUENCE and (found.steps or 0) < length * 3 / 4
        ]
        if len(short) > len(reaches) / 2:
            severity: Severity = (
                "error" if went.has_failed and not is_cut_short(history) else "note"
            )
            gate = (
                "Use an LSTM or a GRU, or start the recurrent weights orthogonal, as the "
                "identity is."
            )
            if is_gated(history, name):
                gate = "Start the gate that keeps the state open, with a bias of 1 or more."
            yield RULE.finding(
                severity,
                name,
                f"In {name!r} the gradient falls {FALL}-fold within {short[-1][1]} of "
                f"{short[-1][2]} time steps, so what came earlier teaches it nothing. {went}",
                f"{gate} Or shorten the sequences, or "
                "pool or attend over all times. If sequences end in padding, mask it.",
                short[0][0],
            )
            return
