"""exploding-gradients: a gradient that grows on its way back, through layers or through time."""

import numpy as np

from ..evidence.run.motion import grid, over, stride, typical
from ..evidence.run.progress import progress
from ..evidence.run.propagation import GROWN, OPENING, reaches_in_time, require_gradients, slope_of
from ..registry import Findings, History, Rule

RULE = Rule("exploding-gradients", symptom="runaway", explains=["runaway"])

_HUGE_OUTPUT = 30  # no sound initialisation gives outputs of this size from scaled inputs
_GROWN_IN_TIME = 100  # a loss at every time step alone gives up to the sequence's length
_CALM = 0.05  # an update's share of its weights, below which the rate did not start the trouble


@RULE.on_run(110)
def in_run(history: History) -> Findings:
    """Only what large updates did not bring about: that is the rate's fault."""
    require_gradients(history)
    went, slope, first = progress(history), slope_of(history, slice(1)), int(history.steps[0])
    clip = history.wording.clip_gradients
    steps, sizes = stride(history, np.nanmedian)
    is_calm = typical(sizes[:OPENING]) < _CALM
    suspects = history.steps[:1]
    if is_calm and len(steps):
        norms = over(np.nanmax, grid(history, history.names("state_grad"), "state_grad", "norm"))
        suspects = np.union1d(suspects, history.steps[np.argsort(-norms)[:3]])
    for name, reaches in reaches_in_time(history, suspects).items():
        for step, found, length in reaches:
            if (growth := found.growth or 0) > max(_GROWN_IN_TIME, 2 * length):
                # From a wild start the loss falls a long way, and still is no good.
                is_harmless = went.trains_well and went.last < (went.guess or np.inf) / 2
                yield RULE.finding(
                    "note" if is_harmless else went.severity,
                    name,
                    f"The gradient grows {growth:.3g}-fold on its way back through time in "
                    f"{name!r}, and peaks at time {found.start}. {went}",
                    "Initialise the recurrent weights as an orthogonal matrix, use an LSTM or a "
                    f"GRU with tanh, and {clip}.",
                    step,
                )
                return
    if slope.factor > GROWN:
        output = grid(history, slope.names[:2], "activation", "rms")[:, 0].max()
        is_huge = output > _HUGE_OUTPUT
        outputs = f" The last layers' outputs are of size {output:.2g}." if is_huge else ""
        yield RULE.finding(
            went.severity if is_huge else went.symptom_severity,
            slope.names[-1],
            f"Before any update, the gradient grows {slope.factor:.3g}-fold on its way back "
            f"through {len(slope.names)} layers. {slope}{outputs} {went}",
            f"Start from smaller weights, {history.wording.he_initializer}, or add normalisation "
            f"layers. Also {clip}.",
            first,
        )
