"""What the rules are given to judge: one optimizer's part of a run, as arrays."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gradsight._core.facts import Facts, LayerFacts, OptimizerFacts, WeightFacts, optimizer_key
from gradsight._core.findings import Finding
from gradsight._core.incident import Cause, Incident
from gradsight._core.measures import Measure
from gradsight._core.roles import LayerRole
from gradsight._core.tensors import KINDS, WEIGHT_KINDS, Array
from gradsight._store import incidents, measures, rollups
from gradsight._store.description import Description
from gradsight._store.reader import Reader
from gradsight._store.rows import SCALAR, STATISTICS, STEP
from gradsight._store.shaping import group_starts

# A long run is read at its start, at its end, and in short stretches between. Stretches and not
# single steps, so that most small files are left unopened. Of a large one its rollup is read.
_FIRST, _LAST, _STRETCHES, _STRETCH = 160, 64, 24, 8
_COLUMNS = [*STATISTICS, "cosine"]
_MOST_INCIDENTS = 3

# What lies before a zero-initialised layer waits a step for each, and a warm-up may start at 0.
STEPS_TO_WAKE = 8


class Curve(NamedTuple):
    steps: Array
    values: Array


@dataclass(frozen=True)
class Series:
    """One tensor's statistics, an entry a step. `cosine` is NaN where it is not known."""

    steps: Array
    count: Array
    mean: Array
    std: Array
    min: Array
    max: Array
    norm: Array
    zeros: Array
    nans: Array
    infs: Array
    cosine: Array

    @property
    def rms(self) -> Array:
        return self.norm / np.sqrt(np.maximum(self.count, 1))

    @property
    def is_finite(self) -> Array:
        return self.nans + self.infs == 0

    @property
    def is_steady(self) -> bool:
        return not np.ptp([self.mean, self.norm, self.min, self.max], axis=1).any()

    def where(self, chosen: Array | slice) -> "Series":
        return Series(*(column[chosen] for column in vars(self).values()))


class History:
    """One optimizer's steps: every scalar, and the tensors' statistics at a sample of steps."""

    def __init__(self, reader: Reader, description: Description, facts: Facts) -> None:
        assert reader.optimizer is not None
        self.reader, self.optimizer, self.description = reader, reader.optimizer, description
        self.facts, self.wording = facts, facts.framework.wording
        self.optimizer_facts = facts.of(optimizer_key(self.optimizer), OptimizerFacts)
        self.unchecked: list[str] = []
        plain = reader.read(["value"], kind=[SCALAR, STEP]).sort_by("step")
        self._scalars = {
            name: Curve(rows["step"].to_numpy(), rows["value"].to_numpy())
            for name, rows in _by_name(plain)
        }
        self.recorded = np.unique(self._scalars.pop("", Curve(np.empty(0, int), np.empty(0))).steps)
        skipped = self.scalar("skipped")
        self.skipped = skipped.steps[skipped.values > 0]
        self.steps = _sampled_steps(reader, np.setdiff1d(self.recorded, self.skipped))
        """The recorded steps that `series` covers. Those that loss scaling skipped are left out."""

    def scalar(self, name: str) -> Curve:
        """At every step. Empty if there is none of that name."""
        return self._scalars.get(name, Curve(np.empty(0, int), np.empty(0)))

    @property
    def scalar_names(self) -> list[str]:
        return list(self._scalars)

    def layer(self, name: str) -> LayerFacts:
        return self.facts.of(name, LayerFacts)

    def weight(self, name: str) -> WeightFacts:
        return self.facts.of(name, WeightFacts)

    def names(self, kind: str) -> list[str]:
        """The names of this kind in this optimizer's steps, in forward order, less the gates."""
        return self._names[kind]

    def series(self, name: str, kind: str) -> Series | None:
        return self._series.get((name, kind))

    def __getitem__(self, name_and_kind: tuple[str, str]) -> Series:
        """A series that is known to be there."""
        return self._series[name_and_kind]

    def measures(self, measure: Measure) -> dict[str, Curve]:
        """By layer, with a row of values for each of `steps` at which it was taken."""
        return {layer: x for (layer, its), x in self._measures.items() if its == measure}

    def has_role(self, *roles: LayerRole) -> bool:
        return any(self.layer(name).role in roles for name in self.names("activation"))

    def trained_in_full(self) -> list[str]:
        """The weights that `restrict` does not limit."""
        return [name for name in self.names("weight") if not self.weight(name).restricted]

    def is_kernel(self, weight: str) -> bool:
        return len(self.shape(weight)) > 1

    def has_gradient(self, weight: str) -> bool:
        """Whether it ever got a gradient other than zeros."""
        gradient = self.series(weight, "weight_grad")
        return gradient is not None and bool(gradient.norm.any())

    def rows(
        self, kind: str, columns: Sequence[str], steps: Array, names: Sequence[str] | None = None
    ) -> dict[str, list[dict[str, Any]]]:
        """Other columns, such as shapes, neurons or time profiles, by name. Ask for few steps."""
        wanted: dict[str, Any] = {} if names is None else {"name": list(names)}
        table = self.reader.read(columns, kind=[kind], step=steps.tolist(), **wanted)
        return {
            name: rows.select(["step", *columns]).to_pandas().to_dict("records")
            for name, rows in _by_name(table.sort_by("step"))
        }

    def shape(self, name: str) -> tuple[int, ...]:
        """At the first recorded step. Empty if it is not known."""
        return self._shapes.get(name, ())

    @cached_property
    def incidents(self) -> list[Incident]:
        return incidents.read(self.reader, with_arrays=False)

    def findings_of_incidents(self, cause: Cause) -> list[Finding]:
        """The first few. `Run.incidents` has them all."""
        return [each.finding for each in self.incidents if each.cause == cause][:_MOST_INCIDENTS]

    def skip(self, code: str, reason: str) -> None:
        """Say what a rule could not judge, and why."""
        self.unchecked.append(f"{code}: {reason}")

    @cached_property
    def _series(self) -> dict[tuple[str, str], Series]:
        table = self.reader.read(_COLUMNS, kind=KINDS, step=self.steps.tolist())
        table = table.sort_by([(key, "ascending") for key in ("kind", "name", "step")])
        columns = [table[column].to_numpy() for column in ("step", *_COLUMNS)]
        return {
            (table["name"][first].as_py(), table["kind"][first].as_py()): Series(
                *(column[first:end] for column in columns)
            )
            for first, end in _runs(table, "kind", "name")
        }

    @cached_property
    def _measures(self) -> dict[tuple[str, Measure], Curve]:
        found = measures.curves(self.reader, self.steps.tolist())
        return {key: Curve(*curve) for key, curve in found.items()}

    @cached_property
    def _names(self) -> dict[str, list[str]]:
        def is_own(name: str, kind: str) -> bool:
            is_gate = kind in WEIGHT_KINDS and (name.rpartition(":")[0], kind) in self._series
            return (name, kind) in self._series and not is_gate

        return {k: [n for n in self.description.names(k) if is_own(n, k)] for k in KINDS}

    @cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        table = self.reader.read(
            ["shape"], kind=["weight", "activation"], step=self.steps[:1].tolist()
        )
        return {row["name"]: tuple(row["shape"] or ()) for row in table.to_pylist()}


def _sampled_steps(reader: Reader, steps: Array) -> Array:
    if len(steps) <= _FIRST + _LAST + _STRETCHES * _STRETCH:
        return steps
    starts = np.searchsorted(steps, np.linspace(steps[_FIRST], steps[-_LAST], _STRETCHES))
    between = steps[(starts[:, None] + np.arange(_STRETCH)).ravel()].tolist()
    quick = np.intersect1d(rollups.nearest_sampled(reader.run, between), steps)
    return np.unique(np.concatenate([steps[:_FIRST], quick, steps[-_LAST:]]))


def _by_name(table: pa.Table) -> Iterator[tuple[str, pa.Table]]:
    table = table.sort_by("name")  # stable, so each name's rows keep their order
    for first, end in _runs(table, "name"):
        yield table["name"][first].as_py(), table.slice(first, end - first)


def _runs(table: pa.Table, *keys: str) -> Iterator[tuple[int, int]]:
    """Where each stretch of rows with equal keys starts and ends."""
    return pairwise([*group_starts(table, keys).tolist(), len(table)] if len(table) else [])
