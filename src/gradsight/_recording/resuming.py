"""Finds the step at which a job goes on, where its optimizer has not kept count."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gradsight._core.observer import StepHint
from gradsight._core.tensors import Array, Tensor
from gradsight._stats.moments import Moments
from gradsight._stats.summary import summarize
from gradsight._store.layout import Source
from gradsight._store.reader import Reader

_STATISTICS = ["min", "max", "norm"]
_COMPARED = 8  # weights
_SAME = 1e-6  # a norm is good to six digits

Sizes = Mapping[str, list[float]]  # the `_STATISTICS` of some weights


def last_weights(step: int, readers: Mapping[str, Callable[[], Array]]) -> dict[str, Any]:
    """The fact by which a later attempt knows the weights that `step` would have begun with."""
    found = {x: summarize(Tensor(x, "weight", read())).moments for x, read in readers.items()}
    return {"step": step, "weights": _sizes({x: m for x, m in found.items() if m.is_finite})}


def resumed_at(
    run: Path, source: Source, optimizer: str, weights: Mapping[str, Moments], hint: StepHint | None
) -> StepHint | None:
    """The step at which an earlier attempt had these `weights`, or else the framework's `hint`."""
    if hint and hint.is_certain:
        return hint
    sizes = _sizes(weights)
    for attempt in reversed(range(source.attempt)):
        reader = Reader(run, attempt=attempt)
        if optimizer not in (description := reader.description()).first_steps:
            continue
        facts = description.facts.get("", {})
        candidates = list(_recorded(reader, optimizer, source.rank, sizes))
        if last := facts.get("last_weights", {}).get(optimizer):
            candidates.append((last["step"], last["weights"]))
        # Of equal weights the earliest count, so that a rerun from the same seed starts over.
        gaps = [(_gap(sizes, theirs), step) for step, theirs in candidates]
        if gaps and min(gaps)[0] <= _SAME:
            return StepHint(min(gaps)[1], "its weights equal those that the run had then")
        if facts.get("scheduler_counts_steps") is False:
            hint = None
    return hint


def _sizes(weights: Mapping[str, Moments]) -> Sizes:
    """Constant weights are left out, as any new model may have the same."""
    varied = {name: x for name, x in weights.items() if x.min < x.max or x.size == 1}
    return {x: [float(getattr(each, key)) for key in _STATISTICS] for x, each in varied.items()}


def _recorded(reader: Reader, optimizer: str, rank: int, own: Sizes) -> Iterator[tuple[int, Sizes]]:
    names = list(own)[:: len(own) // _COMPARED + 1]
    rows = reader.read_ranks(_STATISTICS, kind=["weight"], name=names).to_pandas()
    rows = rows[(rows["optimizer"] == optimizer) & (rows["rank"] == rank)]
    for step, found in rows.groupby("step"):
        yield int(step), dict(zip(found["name"], found[_STATISTICS].values.tolist(), strict=True))


def _gap(ours: Sizes, theirs: Sizes) -> float:
    """The largest difference relative to the norm. Inf unless all minima and maxima are equal."""
    if not theirs or not theirs.keys() <= ours.keys():
        return np.inf
    a, b = np.array([ours[name] for name in theirs]), np.array(list(theirs.values()))
    gap = abs(a - b).max(axis=1) / np.maximum(b[:, -1], np.finfo(float).tiny)
    return float(gap.max()) if (a[:, :2] == b[:, :2]).all() else np.inf
