"""Two runs' rows, paired as grids of steps by series."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from gradsight._core.tensors import INPUT, KINDS, OUTPUT, TARGET, WEIGHT_KINDS, Array
from gradsight._store.layers import is_gate, layer_of
from gradsight._store.reader import Reader
from gradsight._store.rows import SCALAR
from .. import precision
from ..wording import is_data

Series = tuple[str, str]  # a name and a kind
_NUMBERS = ["count", "mean", "std", "min", "max", "norm", "nans", "infs", "fingerprint"]
_SAME_VALUES, _SAME_IN_HALF = 1e-4, 2e-2


class Record:
    """One optimizer's part of a run. Each grid is steps by series, with NaN where it has no row."""

    def __init__(self, reader: Reader) -> None:
        table = reader.read([*_NUMBERS, "shape"], kind=KINDS)
        self.description = description = reader.description()
        self.optimizer, self.framework = reader.optimizer or "", self.fact("", "framework")
        names = pa.array(list(description.kinds), pa.string())
        table = table.filter(pc.is_in(table["name"], names))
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
        self._firsts = rows[firsts]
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
        return [name for name in named if not is_gate(name, "weight", self.description)]

    def at_first(self, series: Series, *numbers: str) -> Array:
        column = self.series[series]
        return np.array([self.grids[name][self._firsts[column], column] for name in numbers])

    def parts(self, series: Series) -> int:
        """How many micro-batches and ranks were pooled into it."""
        size = math.prod(self.shapes[self.series[series]])
        return round(self.at_first(series, "count")[0] / size) if size else 1

    def gradient_factor(self, series: Series) -> float:
        """An activation's gradient is of its own part's loss, and the step's is their mean."""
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
    shared = [x for x in shared if x[1] not in WEIGHT_KINDS or not is_gate(*x, a.description)]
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
    """By name where most weights share theirs. Else by the first values, and then by order."""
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
    left = (
        [x for x in a.weights if x not in partners],
        [x for x in b.weights if x not in partners.values()],
    )
    sizes = [
        [x.at_first((name, "weight"), "count")[0] for name in y]
        for x, y in zip((a, b), left, strict=True)
    ]
    if sizes[0] == sizes[1]:
        partners |= dict(zip(*left, strict=True))
    outputs = ([name for name, kind in x.series if kind == "activation"] for x in (a, b))
    _pair_by_value(a, b, next(outputs), next(outputs), "activation", partners)
    for weight in (name for name in a.weights if name in partners):
        layers = layer_of(weight, a.description), layer_of(partners[weight], b.description)
        is_free = layers[0] not in partners and layers[1] not in partners.values()
        is_alike = a.fact(layers[0], "activation") == b.fact(layers[1], "activation")
        if is_free and is_alike and a.fact(layers[0], "role") == b.fact(layers[1], "role"):
            partners[layers[0]] = layers[1]
    if a.framework == b.framework and OUTPUT in same and OUTPUT not in partners.values():
        partners.setdefault(OUTPUT, OUTPUT)
    return partners


def _pair_by_value(
    a: Record, b: Record, own: list[str], other: list[str], kind: str, partners: dict[str, str]
) -> None:
    """Equal ones, such as biases of zeros, go in order, after those whose gradients agree too."""
    limit = _SAME_VALUES if min(a.bits(kind), b.bits(kind)) == precision.FLOAT32 else _SAME_IN_HALF

    def marks(record: Record, name: str) -> Array:
        gradient = name, f"{kind}_grad"
        size = record.at_first(gradient, "norm") if gradient in record.series else [np.nan]
        return np.append(record.at_first((name, kind), "count", "norm", "min", "max"), size)

    others = np.array([marks(b, name) for name in other]).reshape(-1, 5)
    is_free = np.array([name not in partners.values() for name in other], bool)
    for compared in (5, 4):
        for name in (name for name in own if name not in partners):
            its = marks(a, name)
            scales = np.array([0, its[1], *[np.abs(its[2:4]).max()] * 2, its[4]])
            is_near = (np.abs(others - its) <= limit * scales)[:, :compared].all(axis=1)
            if len(found := np.flatnonzero(is_near & is_free)):
                partners[name], is_free[found[0]] = other[found[0]], False
