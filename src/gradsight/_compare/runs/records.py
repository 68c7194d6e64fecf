"""Two runs' rows, paired as grids of steps by series."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from gradsight._core.tensors import INPUT, KINDS, OUTPUT, TARGET, WEIGHT_KINDS, Array, is_data
from gradsight._store.layers import is_gate, layer_of
from gradsight._store.reader import Reader
from gradsight._store.rows import SCALAR
from .. import precision

Series = tuple[str, str]  # a name and a kind
_NUMBERS = ["count", "mean", "std", "min", "max", "norm", "nans", "infs", "fingerprint"]
_SAME_VALUES, _SAME_IN_HALF = 1e-4, 2e-2  # relative differences at which tensors pair by value


class Record:
    """One optimizer's part of a run. Each grid is steps by series, with NaN where it has no row."""

    def __init__(self, reader: Reader) -> None:
        table = reader.read([*_NUMBERS, "shape"], kind=KINDS)
        self.description = description = reader.description()
        self.optimizer, self.framework = reader.optimizer or "", self.fact("", "framework")
        names = pa.array(list(description.kinds), pa.string())
        table = table.filter(pc.is_in(table["name"], names))
        # One number for each name and kind, so that series sort in forward order.
        codes = pc.index_in(table["name"], names).to_numpy() * len(KINDS)
        codes = codes + pc.index_in(table["kind"], pa.array(KINDS)).to_numpy()
        distinct, firsts, columns = np.unique(codes, return_index=True, return_inverse=True)
        self.steps, rows = np.unique(table["step"].to_numpy(), return_inverse=True)
        labels = names.to_pylist()
        self.series = {
            (labels[code // len(KINDS)], KINDS[code % len(KINDS)]): place
            for place, code in enumerate(distinct.tolist())
        }
        self.shapes = [tuple(x or ()) for x in table["shape"].take(firsts).to_pylist()]
        self.grids: dict[str, Array] = {}
        for name in _NUMBERS:
            self.grids[name] = np.full((len(self.steps), len(distinct)), np.nan)
            self.grids[name][rows, columns] = table[name].to_numpy()
        self._first_rows = rows[firsts]
        scalars = reader.read(["value"], kind=[SCALAR]).to_pandas()
        self.scalars: dict[str, pd.Series] = {
            str(name): its.drop_duplicates("step", keep="last").set_index("step")["value"]
            for name, its in scalars.groupby("name")
        }

    def fact(self, name: str, key: str) -> object:
        return self.description.facts.get(name, {}).get(key)

    @cached_property
    def weights(self) -> list[str]:
        named = (name for name, kind in self.series if kind == "weight")
        return [name for name in named if not self.is_gate((name, "weight"))]

    def is_gate(self, series: Series) -> bool:
        """Whether the series is of one gate of a recurrent weight."""
        return series[1] in WEIGHT_KINDS and is_gate(*series, self.description)

    def at_first(self, series: Series, *numbers: str) -> Array:
        """Some statistics of a series, at the first step that has it."""
        column = self.series[series]
        return np.array([self.grids[name][self._first_rows[column], column] for name in numbers])

    def parts(self, series: Series) -> int:
        """How many micro-batches and ranks were pooled into the series."""
        size = math.prod(self.shapes[self.series[series]])
        return round(self.at_first(series, "count")[0] / size) if size else 1

    def gradient_factor(self, series: Series) -> float:
        """What to divide a series by, to make it a gradient of the whole step's loss.

        An activation's gradient is of its own part's loss, and the step's is their mean.
        """
        if series[1] not in ("activation_grad", "state_grad"):
            return 1
        ranks = self.description.world_size
        if self.fact("", "tensor_parallel") or self.fact("", "pipeline_stage") is not None:
            return 1
        is_mean = self.fact("", "micro_batch_losses") == "mean"
        micro_batches = max(self.parts(series) // ranks, 1) if is_mean else 1
        return micro_batches * (1 if self.fact("", "rank_losses") == "sum" else ranks)

    def bits(self, *kinds: str) -> int:
        """The precision that a good share of these tensors have, told from their extremes."""
        columns = [
            x for series, x in self.series.items() if series[1] in kinds and not is_data(*series)
        ]
        ends = np.concatenate([self.grids[x][:4, columns].ravel() for x in ("min", "max")])
        return precision.bits_of_some(ends)


@dataclass(frozen=True)
class Pairs:
    """The series that both have, in the order of cause, at the steps that both recorded."""

    a: Record
    b: Record
    own: list[Series]
    other: list[Series]

    @cached_property
    def steps(self) -> Array:
        return np.intersect1d(self.a.steps, self.b.steps)

    @cached_property
    def columns(self) -> dict[Series, int]:
        """The column of each of a's series in the grids."""
        return {series: column for column, series in enumerate(self.own)}

    @cached_property
    def grids(self) -> tuple[dict[str, Array], dict[str, Array]]:
        return self._grids(self.a, self.own), self._grids(self.b, self.other)

    def _grids(self, record: Record, series: list[Series]) -> dict[str, Array]:
        places = np.ix_(
            record.steps.searchsorted(self.steps), np.array([record.series[x] for x in series], int)
        )
        grids = {name: grid[places] for name, grid in record.grids.items()}
        factors = np.array([record.gradient_factor(each) for each in series])
        grids["rms"] = grids["norm"] / np.sqrt(grids["count"])
        return grids | {x: grids[x] / factors for x in ("mean", "std", "min", "max", "norm", "rms")}

    @cached_property
    def errors(self) -> Array:
        """Estimates of the relative error. NaN where a row is missing or cannot be compared."""
        a, b = self.grids
        size = np.maximum(a["rms"], b["rms"])
        apart = np.fmax.reduce([np.abs(a[x] - b[x]) for x in ("rms", "mean", "std")])
        errors = np.where(size > 0, apart / size, 0)
        moved = np.abs(a["fingerprint"] - b["fingerprint"]).clip(max=math.sqrt(2))
        errors = np.fmax(errors, np.where(self.has_order, moved, 0))
        errors[(a["nans"] + a["infs"] > 0) != (b["nans"] + b["infs"] > 0)] = np.inf
        # What each part computes for itself, such as its loss, is counted once for each.
        is_split = ~self._is_split_alike & [not is_data(*each) for each in self.own]
        errors = np.where(a["count"] == b["count"], errors, np.where(is_split, np.nan, np.inf))
        errors[np.isnan(a["count"] + b["count"])] = np.nan
        return errors

    @cached_property
    def has_order(self) -> Array:
        """For each series, whether its elements are meant to be in the same order in both."""
        return self._is_split_alike & (self.a.framework == self.b.framework)

    @cached_property
    def _is_split_alike(self) -> Array:
        def split(record: Record, series: Series) -> object:
            if series[1] in WEIGHT_KINDS:
                return record.fact(series[0], "sharded") and record.description.world_size
            return record.description.world_size, record.parts(series)

        pairs = zip(self.own, self.other, strict=True)
        return np.array([split(self.a, x) == split(self.b, y) for x, y in pairs], bool)


def paired(a: Record, b: Record, names: Mapping[str, str]) -> Pairs:
    partners = _partners(a, b, names)
    shared = [x for x in a.series if x[0] in partners and (partners[x[0]], x[1]) in b.series]
    shared = [x for x in shared if not a.is_gate(x)]
    data = [x for x in shared if is_data(*x)]
    own = [
        *data,
        *(x for x in shared if x[1] == "weight"),
        *(x for x in shared if x[1] in ("activation", "state") and x not in data),
        *(x for x in reversed(shared) if x[1].endswith("_grad")),
        *(x for x in shared if x[1] == "update"),
    ]
    return Pairs(a, b, own, [(partners[name], kind) for name, kind in own])


def _partners(a: Record, b: Record, given: Mapping[str, str]) -> dict[str, str]:
    """b's name for each of a's: the same, if most weights share theirs, or else found by value."""
    own, other = ([name for name, _ in record.series] for record in (a, b))
    partners = dict(given)
    for name in own:  # a layer's name stands for all below it
        for stem in (x for x in given if name.startswith((f"{x}.", f"{x}/", f"{x}:", f"{x}#"))):
            if (below := given[stem] + name.removeprefix(stem)) in other:
                partners.setdefault(name, below)
    free = set(other) - set(partners.values())
    same = {name: name for name in own if name in free and name not in partners}
    named = [name for name in a.weights if name in same or name in partners]
    if a.framework == b.framework and 2 * len(named) >= min(len(a.weights), len(b.weights)):
        return same | partners
    partners = {name: name for name in same if name.startswith((INPUT, TARGET))} | partners
    _pair_by_value(a, b, a.weights, b.weights, "weight", partners)
    _pair_weights_in_order(a, b, partners)
    own, other = ([name for name, kind in x.series if kind == "activation"] for x in (a, b))
    _pair_by_value(a, b, own, other, "activation", partners)
    _pair_layers_by_weights(a, b, partners)
    if a.framework == b.framework and OUTPUT in same and OUTPUT not in partners.values():
        partners.setdefault(OUTPUT, OUTPUT)
    return partners


def _pair_weights_in_order(a: Record, b: Record, partners: dict[str, str]) -> None:
    """Add the weights that are left to `partners`, if their sizes match one for one."""

    def sizes(record: Record, names: list[str]) -> list[float]:
        return [record.at_first((name, "weight"), "count")[0] for name in names]

    own = [name for name in a.weights if name not in partners]
    other = [name for name in b.weights if name not in partners.values()]
    if sizes(a, own) == sizes(b, other):
        partners.update(zip(own, other, strict=True))


def _pair_layers_by_weights(a: Record, b: Record, partners: dict[str, str]) -> None:
    """Add the layers of paired weights to `partners`, if they have one role and activation."""
    for weight in (name for name in a.weights if name in partners):
        own, other = layer_of(weight, a.description), layer_of(partners[weight], b.description)
        is_free = own not in partners and other not in partners.values()
        if is_free and all(a.fact(own, x) == b.fact(other, x) for x in ("activation", "role")):
            partners[own] = other


def _pair_by_value(
    a: Record, b: Record, own: list[str], other: list[str], kind: str, partners: dict[str, str]
) -> None:
    """Add to `partners` the tensors whose statistics agree at their first step.

    Equal tensors, such as biases of zeros, go in order, after those whose gradients agree too.
    """
    limit = _SAME_VALUES if min(a.bits(kind), b.bits(kind)) == precision.FLOAT32 else _SAME_IN_HALF

    def statistics(record: Record, name: str) -> Array:
        gradient = name, f"{kind}_grad"
        size = record.at_first(gradient, "norm") if gradient in record.series else [np.nan]
        return np.append(record.at_first((name, kind), "count", "norm", "min", "max"), size)

    others = np.array([statistics(b, name) for name in other]).reshape(-1, 5)
    is_free = np.array([name not in partners.values() for name in other], bool)
    for compared in (5, 4):  # with the gradient's norm, and then without
        for name in (name for name in own if name not in partners):
            its = statistics(a, name)
            _, norm, low, high, gradient_norm = its
            extreme = np.abs([low, high]).max()
            scales = np.array([0, norm, extreme, extreme, gradient_norm])
            is_near = (np.abs(others - its) <= limit * scales)[:, :compared].all(axis=1)
            if len(found := np.flatnonzero(is_near & is_free)):
                partners[name], is_free[found[0]] = other[found[0]], False
