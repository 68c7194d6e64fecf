"""vanishing-gradients: a gradient that fades on its way back, through layers or through time."""

import numpy as np

from gradsight._stats.reach import FALL
from ..evidence.run.progress import progress
from ..evidence.run.propagation import (
    FADED,
    GROWN,
    OPENING,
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
    went, slope = progress(history), slope_of(history, slice(OPENING))
    if slope.factor < 1 / FADED:
        # Adam, which rescales each weight's gradient, often grows out of a faint start.
        lasts = slope_of(history, slice(-OPENING, None)).factor < 1 / GROWN
        yield RULE.finding(
            went.symptom_severity if lasts or went.has_failed else "note",
            slope.names[-1],
            f"The gradient shrinks {1 / slope.factor:.3g}-fold on its way back through "
            f"{len(slope.names)} layers. {slope} {went}",
            f"Use ReLU or GELU in place of sigmoids, initialise {history.wording.he_initializer}, "
            "or add normalisation layers or skip connections.",
            int(history.steps[0]),
        )


@RULE.on_run(200)
def in_time(history: History) -> Findings:
    """Forgetting is no fault where the task needs no memory, so the loss must stick too."""
    went = progress(history)
    if went.trains_well or went.began_trained or went.outcome in ("unknown", "diverged"):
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
            severity: Severity = "error" if went.has_failed else "note"
            yield RULE.finding(
                severity,
                name,
                f"In {name!r} the gradient falls {FALL}-fold within {short[-1][1]} of "
                f"{short[-1][2]} time steps, so what came earlier teaches it nothing. {went}",
                "Use an LSTM or a GRU whose forget gate starts open, shorten the sequences, or "
                "pool or attend over all times. If sequences end in padding, mask it.",
                short[0][0],
            )
            return
