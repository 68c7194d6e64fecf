"""The numbers of the layer table: one row a layer, at one step of each optimizer."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import pyarrow.compute as pc

from gradsight._core.errors import GradsightError, listing
from gradsight._core.tensors import KINDS, STATE_KINDS, WEIGHT_KINDS
from gradsight._stats.profile import Profile
from gradsight._stats.reach import Reach, reach
from gradsight._store import rollups
from gradsight._store.description import Description
from gradsight._store.layers import fact, forward_order, is_gate, layer_of
from gradsight._store.reader import Reader
from gradsight._store.rows import PROFILE, SCALAR, STEP
from gradsight._store.shaping import in_forward_order

TREND_STEPS = 12

_Row = dict[str, Any]


@dataclass
class Layer:
    """Sizes are root mean squares: NaN or Inf if any element is, and None if not recorded."""

    name: str
    weights: list[str]  # the names that `weight`, `weight_grad` and `update_ratio` pool
    activation: float | None
    zeros: float | None  # the share of the activation that is exactly 0
    activation_grad: float | None
    weight: float | None
    weight_grad: float | None
    update_ratio: float | None  # the update's size over the weights'; None if those are all 0
    trend: list[float | None]  # of `activation_grad`, or of `weight_grad` where there is none


@dataclass
class Recurrent:
    """The gradient that reaches one state of a recurrent layer, against time in input order."""

    name: str
    backwards: bool
    reach: Reach
    time: list[int]
    norm: list[float]


@dataclass
class Section:
    """One optimizer's part of the table."""

    optimizer: str
    step: int
    trend_steps: list[int]
    scalars: dict[str, float]
    layers: list[Layer]
    recurrent: list[Recurrent]


@dataclass
class LayerTable:
    dir: str
    closed: bool
    optimizers: list[Section]
    warnings: list[str]
    gaps: list[list[int]]
    from_side_pass: list[str]  # the outputs inside compiled code


def layer_table(reader: Reader, step: int | None = None) -> LayerTable:
    """At this step, or at each optimizer's last."""
    return table_and_cells(reader, step)[0]


def table_and_cells(reader: Reader, step: int | None = None) -> tuple[LayerTable, list["Cells"]]:
    """The table, and each section's `Cells`. Only the steps of the trend lines are read."""
    trends = {name: _spread(reader, steps) for name, steps in _steps_up_to(reader, step).items()}
    wanted = sorted({step for steps in trends.values() for step in steps})
    columns = ["value", "count", "norm", "zeros", "nans", "infs", *PROFILE]
    found = reader.read(columns, kind=[*KINDS, SCALAR, STEP], step=wanted)
    description = reader.description()  # after the rows, so that it has every name of a live run
    sections, each_cells = [], []
    for name in (name for name in description.first_steps if name in trends):
        own, steps = found.filter(pc.field("optimizer") == name), trends[name]
        model = description.of_model(name)
        weights = (x for kind in WEIGHT_KINDS for x in model.names(kind))
        order = forward_order(model, {x: layer_of(x, model) for x in weights})
        each_cells.append(cells := Cells(own, steps, model))
        layers = [cells.layer(x, [x], [x]) for x in order if x in cells.present]
        recurrent = _recurrent(own, steps[-1], model)
        sections.append(Section(name, steps[-1], steps, cells.scalars, layers, recurrent))
    aside = [x for x in description.names() if description.facts.get(x, {}).get("side_pass")]
    table = LayerTable(
        str(reader.run), description.closed, sections, description.warnings, description.gaps, aside
    )
    return table, each_cells


def _steps_up_to(reader: Reader, step: int | None) -> dict[str, list[int]]:
    """The recorded steps of each optimizer that has recorded this one."""
    marks = reader.read([], kind=[STEP]).group_by("optimizer").aggregate([("step", "distinct")])
    recorded = {row["optimizer"]: sorted(row["step_distinct"]) for row in marks.to_pylist()}
    if step is None:
        return recorded
    every = sorted({other for steps in recorded.values() for other in steps})
    if step not in every:
        nearest = sorted(sorted(every, key=lambda other: abs(other - step))[:3])
        cure = f"The nearest are {listing(nearest)}." if nearest else "No step has been yet."
        raise GradsightError(f"Step {step} was not recorded. {cure}")
    return {
        name: steps[: steps.index(step) + 1] for name, steps in recorded.items() if step in steps
    }


def _spread(reader: Reader, steps: list[int]) -> list[int]:
    """A few of the steps, evenly spaced in training although early ones are recorded more often."""
    if len(steps) <= TREND_STEPS:
        return steps
    places = np.searchsorted(steps, np.linspace(steps[0], steps[-1], TREND_STEPS))
    even, recorded = [steps[place] for place in places[:-1]], set(steps)
    quick = zip(rollups.nearest_sampled(reader.run, even), even, strict=True)
    return sorted({near if near in recorded else step for near, step in quick} | {steps[-1]})


class Cells:
    """One optimizer's rows at a few steps, by layer."""

    def __init__(self, found: Any, steps: list[int], description: Description) -> None:
        self._steps, self._rows = steps, defaultdict[tuple[str, str, int], list[_Row]](list)
        self.scalars: dict[str, float] = {}
        self.present: set[str] = set()
        home = cache(lambda weight: layer_of(weight, description))
        for row in found.drop_columns(PROFILE).filter(pc.field("step").isin(steps)).to_pylist():
            name, kind = row["name"], row["kind"]
            if kind == SCALAR:
                if row["step"] == steps[-1]:
                    self.scalars[name] = row["value"]
            elif kind not in (STEP, *STATE_KINDS):
                if kind in WEIGHT_KINDS:
                    if is_gate(name, kind, description):
                        continue
                    name = home(name)
                self._rows[name, kind, row["step"]].append(row)
                self.present.add(name)

    def layer(self, name: str, outputs: Sequence[str], members: Sequence[str]) -> Layer:
        """One row for the outputs of some layers, and the weights of `members`.

        NaN or Inf in any member's output or gradient shows in it too.
        """
        steps = self._steps

        def at(kind: str, step: int = steps[-1]) -> list[_Row]:
            rows = [row for each in members for row in self._rows.get((each, kind, step), ())]
            if kind in WEIGHT_KINDS or len(outputs) == len(members):
                return rows
            return [row for row in rows if row["name"] in outputs or row["nans"] or row["infs"]]

        trends = (
            [_rms(at(kind, step)) for step in steps] for kind in ("activation_grad", "weight_grad")
        )
        count = sum(row["count"] for row in at("activation"))
        return Layer(
            name,
            weights=sorted({row["name"] for kind in WEIGHT_KINDS for row in at(kind)}),
            activation=_rms(at("activation")),
            zeros=sum(row["zeros"] for row in at("activation")) / count if count else None,
            activation_grad=_rms(at("activation_grad")),
            weight=_rms(at("weight")),
            weight_grad=_rms(at("weight_grad")),
            update_ratio=_update_ratio(at("update"), at("weight")),
            trend=next((trend for trend in trends if set(trend) != {None}), [None] * len(steps)),
        )


def _recurrent(found: Any, step: int, description: Description) -> list[Recurrent]:
    table = found.filter((pc.field("kind") == "state_grad") & (pc.field("step") == step))
    states = []
    for row in in_forward_order(table, description.names()).to_pylist():
        time, norm = row["time_index"], row["time_norm"]
        if time:
            backwards = bool(fact(row["name"], "backwards", description))
            measured = reach(Profile(np.array(time), np.array(norm)), backwards)
            states.append(Recurrent(row["name"], backwards, measured, time, norm))
    return states


def _norm(rows: Sequence[_Row]) -> float:
    if any(row["nans"] for row in rows):
        return math.nan
    if any(row["infs"] for row in rows):
        return math.inf
    return math.hypot(*(row["norm"] for row in rows))


def _rms(rows: Sequence[_Row]) -> float | None:
    count = sum(row["count"] for row in rows)
    return _norm(rows) / math.sqrt(count) if count else None


def _update_ratio(updates: Sequence[_Row], weights: Sequence[_Row]) -> float | None:
    updated = {row["name"] for row in updates}
    change, size = _norm(updates), _norm([row for row in weights if row["name"] in updated])
    if not math.isfinite(change):
        return change
    return change / size if size else None
