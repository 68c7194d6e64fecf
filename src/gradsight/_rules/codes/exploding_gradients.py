"""exploding-gradients: a gradient that grows on its way back, through layers or through time."""

from itertools import islice

import numpy as np

from ..evidence.run.motion import grid, is_clipped, nan_reduce, typical, update_ratio
from ..evidence.run.progress import progress
from ..evidence.run.propagation import (
    GROWN,
    SLOPE_STEPS,
    is_gated,
    reaches_in_time,
    require_gradients,
    slope_of,
)
from ..registry import Findings, History, Rule

RULE = Rule("exploding-gradients", symptom="runaway", explains=["runaway"])

_HUGE_OUTPUT = 30  # no sound initialisation gives outputs of this size from scaled inputs
_GROWN_IN_TIME = 100  # a loss at every time step alone gives up to the sequence's length
_BEYOND_ARRIVING = 10  # a gradient that is no larger than what reached the layer has not grown
_CALM = 0.05  # an update's share of its weights, below which the rate did not start the trouble


@RULE.on_run(110)
def in_run(history: History) -> Findings:
    """Growth that large updates did not bring about. The rest is the learning rate's fault."""
    require_gradients(history)
    return list(islice(_in_time(history), 1)) or _in_depth(history)


def _in_time(history: History) -> Findings:
    went = progress(history)
    suspects = history.steps[:1]  # the steps to look at
    steps, sizes = update_ratio(history, np.nanmedian)
    if typical(sizes[:SLOPE_STEPS]) < _CALM and len(steps):
        norms = nan_reduce(
            np.nanmax, grid(history, history.names("state_grad"), "state_grad", "norm")
        )
        suspects = np.union1d(suspects, history.steps[np.argsort(-norms)[:3]])
    # From a wild start the loss falls a long way, and still is no good.
    is_harmless = went.is_fine and went.last < (went.guess or np.inf) / 2
    for name, reaches in reaches_in_time(history, suspects).items():
        for step, found, length in reaches:
            growth = found.growth or 0
            if growth > max(_GROWN_IN_TIME, 2 * length) and _has_grown(history, name, step):
                cell = "" if is_gated(history, name) else ", or use an LSTM or a GRU with tanh"
                yield RULE.finding(
                    "note" if is_harmless else went.severity,
                    name,
                    f"The gradient grows {growth:.3g}-fold on its way back through time in "
                    f"{name!r}, and peaks at time {found.start}. {went}",
                    f"Initialise the recurrent weights as an orthogonal matrix{cell}."
                    + _clipping(history),
                    step,
                )


def _has_grown(history: History, state: str, step: int) -> bool:
    layer, at = state.partition(":")[0], np.searchsorted(history.steps, step)
    outputs = [x for x in history.names("activation_grad") if x.partition(":")[0] == layer]
    arriving = nan_reduce(np.nanmax, grid(history, outputs, "activation_grad", "norm"))[at]
    return not grid(history, [state], "state_grad", "norm")[0, at] < _BEYOND_ARRIVING * arriving


def _in_depth(history: History) -> Findings:
    went, slope = progress(history), slope_of(history, slice(1))
    if slope.factor <= GROWN or went.arrived_trained:
        return
    output = grid(history, slope.names[:2], "activation", "rms")[:, 0].max()
    is_huge = output > _HUGE_OUTPUT
    outputs = f" The last layers' outputs are of size {output:.2g}." if is_huge else ""
    fix = (
        f"Start from smaller weights, {history.wording.he_initializer}, or add normalisation "
        "layers."
    )
    if history.has_role("batch_norm", "normalization") and not is_huge:
        fix = (
            "A deep stack of normalised layers does this. Add skip connections, or use fewer "
            "layers."
        )
    yield RULE.finding(
        went.severity if is_huge else went.symptom_severity,
        slope.names[-1],
        f"Before any update, the gradient grows {slope.factor:.3g}-fold on its way back "
        f"through {len(slope.names)} layers. {slope}{outputs} {went}",
        fix + _clipping(history),
        int(history.steps[0]),
    )


def _clipping(history: History) -> str:
    return "" if is_clipped(history) else f" Also {history.wording.clip_gradients}."
