"""updates-rounded-away: updates that are smaller than half precision's last digit."""

import numpy as np

from gradsight._core.errors import listing
from gradsight._core.facts import WeightFacts
from gradsight._core.snapshot import Snapshot
from ..evidence.run.motion import FEWEST, grid, typical
from ..evidence.run.progress import progress
from ..registry import CannotJudge, Case, Finding, Findings, History, Rule

RULE = Rule("updates-rounded-away", explains=["fading"])

_MANY, _MOST = 0.25, 0.5  # of the elements that have a gradient


@RULE.on_step(85)
def in_step(case: Case) -> Findings:
    names = [x for x in case.trained_and_kept() if case.facts.of(x, WeightFacts).half_precision]
    names = [x for x in names if not case.ops.weights[x].is_restricted]
    if not names or not (share := _lost_share(case.first, names)) > _MANY:
        return
    rate, later = case.first.scalars.get("learning_rate", 1), case.step(1)
    if not rate or (later and later.scalars.get("learning_rate", 0) > rate):
        raise CannotJudge("the rate is still warming up")
    yield _finding(case, names, share)


def _lost_share(step: Snapshot, names: list[str]) -> float:
    lost = pulled = 0
    for name in (each for each in names if (each, "update") in step):
        has_gradient = step[name, "weight_grad"] != 0
        pulled += int(has_gradient.sum())
        lost += int((step[name, "update"][has_gradient] == 0).sum())
    return lost / max(pulled, 1)


@RULE.on_run(58)
def in_run(history: History) -> Findings:
    names = [x for x in history.trained_in_full() if history.weight(x).half_precision]
    names = [x for x in names if history.weight(x).held is not False]
    if not names:
        return
    counts, idle = (grid(history, names, "weight_grad", each) for each in ("count", "zeros"))
    lost = np.nansum(grid(history, names, "update", "zeros") - idle, axis=0)
    shares = lost / np.nansum(counts - idle, axis=0)
    steps, rates = history.scalar("learning_rate")
    if len(rates):  # at the ends of a schedule, small updates are meant
        shares = shares[np.isin(history.steps, steps[rates > rates.max() / 2])]
    if len(shares) < FEWEST:
        raise CannotJudge(f"it takes {FEWEST} recorded steps near the highest rate")
    if (share := typical(shares)) > _MANY:
        yield progress(history).added_to(_finding(history, names, share), int(history.steps[0]))


def _finding(subject: Case | History, names: list[str], share: float) -> Finding:
    return RULE.finding(
        "warning" if share > _MOST else "note",
        names[0],
        f"{listing(names)} are kept in {subject.facts.of(names[0], WeightFacts).half_precision}. "
        f"In a step, {share:.0%} of the elements that have a gradient do not change, since their "
        "update is smaller than their last digit.",
        subject.wording.keep_float32,
    )
