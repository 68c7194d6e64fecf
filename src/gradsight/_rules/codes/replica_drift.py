"""replica-drift: weights that every rank should hold alike, and does not."""

import numpy as np

from gradsight._core.errors import listing
from gradsight._core.facts import ShardFacts
from ..registry import CannotJudge, Findings, History, Rule

RULE = Rule("replica-drift")

# Replicas apply the same sums to the same numbers. This leaves room for float32's rounding on
# unlike hardware, as a share of the tensor's root mean square.
_ALIKE = 1e-5
_COLUMNS = ["mean", "std", "min", "max"]
_STEPS = 32  # read at each end of the run


@RULE.on_run(40)
def in_run(history: History) -> Findings:
    if history.description.world_size == 1:
        return
    gaps = _gaps(history)
    if gaps is None:
        raise CannotJudge("no step of two ranks is in view")
    # Ranks that average their weights now and then do meet again.
    apart = {name: by for name, by in gaps.items() if _stays_apart(list(by.values()))}
    if not apart:
        return
    name, by_step = next(iter(apart.items()))
    step = next(step for step, gap in by_step.items() if gap > _ALIKE)
    is_from_start = step == next(iter(by_step))
    yield RULE.finding(
        "error",
        name,
        f"The ranks hold different values of {listing(apart)}. The statistics of {name!r} end "
        f"{list(by_step.values())[-1]:.2g} times its size apart, so each rank trains a model of "
        "its own. " + ("They differ from the start." if is_from_start else "They began equal."),
        history.wording.sync_replicas
        + " Whatever else changes weights must do the same on every rank.",
        step,
    )


def _stays_apart(gaps: list[float]) -> bool:
    is_apart = np.array(gaps) > _ALIKE
    return bool(is_apart.any() and is_apart[is_apart.argmax() :].all())


def _gaps(history: History) -> dict[str, dict[int, float]] | None:
    """For each replicated weight and step, how far the ranks' statistics lie apart."""
    names = [
        name for name in history.names("weight") if not history.facts.of(name, ShardFacts).sharded
    ]
    steps = np.union1d(history.steps[:_STEPS], history.steps[-_STEPS:]).tolist()
    rows = history.reader.read_ranks(_COLUMNS, kind=["weight"], step=steps).to_pandas()
    if rows["rank"].nunique() < 2:
        return None
    groups = rows.groupby(["name", "step"])[_COLUMNS]
    high, is_shared = groups.max(), groups.size() > 1
    gaps = ((high - groups.min()).max(axis=1) / np.hypot(high["mean"], high["std"]))[is_shared]
    found: dict[str, dict[int, float]] = {name: {} for name in names}
    for (name, step), gap in gaps.fillna(0).items():
        if name in found:
            found[name][int(step)] = gap
    return {name: by_step for name, by_step in found.items() if by_step}
