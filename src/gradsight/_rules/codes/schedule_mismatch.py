"""schedule-mismatch: a learning rate that has run out long before the run has."""

import numpy as np

from gradsight._core.observer import VALIDATION_LOSS
from gradsight._core.tensors import Array
from ..evidence.run.progress import FEWEST_STEPS, LITTLE, is_falling, levels, progress
from ..registry import Findings, History, Rule

RULE = Rule("schedule-mismatch", explains=["fading", "not-updated"])

# Shares of the highest rate. Two cuts by ten, which are usual, leave twice _NOTHING.
_WORKING, _NOTHING = 0.1, 0.005
_EARLY = 0.6  # of the run's steps
_SOLVED = 0.95  # having shed this share of the loss, a run has lost little


@RULE.on_run(55)
def in_run(history: History) -> Findings:
    (steps, rates), went = history.scalar("learning_rate"), progress(history)
    if not rates.any() or went.outcome in ("unknown", "diverged"):
        return
    groups = (name for name in history.scalar_names if name.startswith("learning_rate:"))
    if any(history.scalar(name).values[-1] > _NOTHING * rates.max() for name in groups):
        return
    waned, spent = (np.flatnonzero(rates >= x * rates.max())[-1] + 1 for x in (_WORKING, _NOTHING))
    if spent > min(_EARLY * len(rates), len(rates) - FEWEST_STEPS):
        return
    losses = went.curve.values[went.curve.steps < steps[waned]]
    if not _was_cut_off(losses) or _validation_had_settled(history, steps[waned]):
        return
    yield RULE.finding(
        "note" if went.gain > _SOLVED or went.no_yardstick else went.severity,
        None,
        f"The learning rate fell from {rates.max():.3g} to {rates[spent]:.3g} by step "
        f"{steps[spent]}, before the loss had settled. It stayed that low for the last "
        f"{len(rates) - spent} of {len(rates)} steps. {went}",
        "Stretch the schedule over the whole run. If it counts epochs, advance it once an epoch, "
        "and not at each batch.",
        int(steps[spent]),
    )


def _was_cut_off(losses: Array) -> bool:
    """Whether the loss still fell when the rate waned, or had not had time to."""
    if len(losses) < 2 * FEWEST_STEPS:
        return True
    first, _, before, last = levels(losses, 4)
    return is_falling(losses) and bool(before - last > LITTLE / 3 * (first - last))


def _validation_had_settled(history: History, step: int) -> bool:
    """Whether validation was past its best by this step. Then the rate was cut on purpose."""
    for name in filter(VALIDATION_LOSS.fullmatch, history.scalar_names):
        steps, values = history.scalar(name)
        if len(seen := values[steps < step]) > 2 and seen.argmin() < len(seen) - 1:
            return True
    return False
