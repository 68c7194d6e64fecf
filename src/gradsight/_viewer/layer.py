"""The numbers of a layer's page. Histograms and neurons are read only at the steps shown."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from gradsight._core.measures import Measure
from gradsight._core.patterns import element_labels
from gradsight._core.tensors import Array
from gradsight._export.outline.tree import measured_as
from gradsight._export.text import spelled_out
from gradsight._stats.histogram import edges_of
from gradsight._store import measures
from gradsight._store.layers import Members
from gradsight._store.reader import Reader
from gradsight._store.rows import HISTOGRAM, NEURON_VALUES, PROFILE, STATISTICS
from .fates import Fates
from .points import Answer, Detail, curve, evenly, listed, outline, sample
from .series import Rows, Series, read

_NEURON_DIGITS = 6  # all that a run keeps of them
_ELEMENTS = ["element_index", "element_value"]
_LISTS = ["count", "min", "max", "shape", *HISTOGRAM, *NEURON_VALUES.values(), *PROFILE]
_MEASURES: tuple[Measure, ...] = "max_logit", "entropy", "load"


class Layers:
    """Some layers' rows, read together, since each reading opens every file."""

    def __init__(
        self,
        reader: Reader,
        layers: Mapping[str, Members],
        steps: range,
        detail: Detail,
        fates: Fates,
    ) -> None:
        self._layers, self._detail, self._fates = layers, detail, fates
        own = [each for members in layers.values() for each in members.series]
        gates = [each for members in layers.values() for each in members.gates]
        self._stats = read(reader, STATISTICS, dict.fromkeys([*own, *gates]), steps)
        shown = {each: self._shown(self._stats[each]) for each in own if each in self._stats}
        self._lists = read(reader, [*_LISTS, "element_index"], shown, steps)
        chosen = [each for each, rows in self._lists.items() if rows.filled("element_index")]
        self._elements = read(reader, _ELEMENTS, dict.fromkeys(chosen), steps)
        names = [f"{measured_as(layer)}:{measure}" for layer in layers for measure in _MEASURES]
        few = np.unique(np.concatenate([np.empty(0, np.int64), *shown.values()])).tolist()
        self._measures = measures.curves(reader, few, names)
        self._facts = reader.description().facts

    def answer(self, name: str, detail: Detail | None = None) -> Answer:
        """A lower `detail` than was read may lack a few of its steps."""
        members, detail = self._layers[name], detail or self._detail
        found = {x: self._measures.get((measured_as(name), x)) for x in _MEASURES}
        return {
            "name": name,
            "facts": spelled_out(self._facts.get(name, {})),
            "tensors": [self._tensor(x, detail) for x in members.series if x in self._lists],
            "gates": [self._gate(x, detail) for x in members.gates if x in self._stats],
            "measures": {x: _measure(*its, detail) for x, its in found.items() if its},
            **self._fates.of_layer(name),
        }

    def _tensor(self, series: Series, detail: Detail) -> Answer:
        stats, lists = self._stats[series], self._lists[series]
        steps, sizes = stats["step"], _rms(stats)
        shape = lists["shape"][-1].tolist()
        profiles = lists.at(steps[sample(sizes, detail.profiles)])
        neurons = lists.at(steps[sample(sizes, detail.neuron_steps)]).filled("neuron_rms")
        elements, time = self._elements.get(series), profiles.filled("time_norm")
        return {
            "name": series[0],
            "kind": series[1],
            "shape": shape,
            "stats": _statistics(stats.where(outline(sizes, detail.points)), detail),
            "first_non_finite": self._fates.first_non_finite(series),
            "histograms": _histograms(profiles, detail),
            "neurons": neurons and _neurons(neurons, detail),
            "time": time and _time(time, detail),
            "elements": elements and _elements(elements, shape, detail),
        }

    def _gate(self, series: Series, detail: Detail) -> Answer:
        (weight, _, gate), rows = series[0].rpartition(":"), self._stats[series]
        sizes = curve(rows["step"], _rms(rows), detail)
        return {"name": weight, "gate": gate, "kind": series[1], **sizes}

    def _shown(self, stats: Rows) -> Array:
        steps, counts = stats["step"], (self._detail.profiles, self._detail.neuron_steps)
        if len(steps) <= max(counts):
            return steps
        return steps[np.union1d(*(sample(_rms(stats), count) for count in counts))]


def _measure(steps: Array, values: Array, detail: Detail) -> Answer:
    """`values` has a row for each head or expert."""
    kept = sample(values.max(axis=1), detail.neuron_steps)
    return {"step": steps[kept].tolist(), "values": listed(values[kept].T, _NEURON_DIGITS)}


def _rms(rows: Rows) -> Array:
    """NaN or Inf if any element is, as in the layer table."""
    rms = rows["norm"] / np.sqrt(np.maximum(rows["count"], 1))
    return np.where(rows["nans"] > 0, np.nan, np.where(rows["infs"] > 0, np.inf, rms))


def _statistics(rows: Rows, detail: Detail) -> Answer:
    floats = {
        "rms": _rms(rows),
        **{name: rows[name] for name in ("mean", "std", "min", "max")},
        "zeros": rows["zeros"] / np.maximum(rows["count"], 1),
    }
    return {
        **{name: rows[name].tolist() for name in ("step", "nans", "infs")},
        **dict(zip(floats, listed(np.stack([*floats.values()]), detail.digits), strict=True)),
    }


def _histograms(rows: Rows, detail: Detail) -> Answer:
    rows = rows.where(np.isfinite(rows["bin_shift"]))
    if not rows:
        return {"step": [], "edges": [], "counts": []}
    known = rows.lengths("bin_starts"), rows["bin_shift"].astype(np.int64), rows["min"], rows["max"]
    starts, counts = (np.concatenate(rows[column].tolist()) for column in HISTOGRAM[:2])
    edges, counts, bins = edges_of(starts, counts, *known)
    return {
        "step": rows["step"].tolist(),
        "edges": _in_parts(listed(edges, detail.digits), bins + (bins > 0)),
        "counts": _in_parts(counts.tolist(), bins),
    }


def _in_parts(items: list[Any], lengths: Array) -> list[list[Any]]:
    return [items[start:end] for start, end in pairwise([0, *lengths.cumsum().tolist()])]


def _per_neuron(rows: Rows) -> tuple[Rows, dict[str, Array]]:
    """Neurons by steps, over the steps that have as many neurons as the last."""
    sizes = rows.lengths("neuron_rms")
    rows = rows.where(sizes == sizes[-1])
    grids = {name: np.array(rows[column].tolist()).T for name, column in NEURON_VALUES.items()}
    return rows, grids | {"zeros": grids["zeros"] / np.maximum(rows["count"] // sizes[-1], 1)}


def _neurons(rows: Rows, detail: Detail) -> Answer:
    rows, grids = _per_neuron(rows)
    total = len(grids["rms"])
    index = evenly(total, detail.neurons)
    shown = listed(np.stack([grid[index] for grid in grids.values()]), _NEURON_DIGITS)
    return {
        "step": rows["step"].tolist(),
        "index": index.tolist(),
        "total": total,
        **dict(zip(grids, shown, strict=True)),
    }


def _time(rows: Rows, detail: Detail) -> Answer:
    return {
        "step": rows["step"].tolist(),
        "time": [times.tolist() for times in rows["time_index"]],
        "norm": [listed(norms, detail.digits) for norms in rows["time_norm"]],
    }


def _elements(rows: Rows, shape: list[int], detail: Detail) -> Answer:
    steps = rows["step"].repeat(rows.lengths("element_index"))
    places, values = (np.concatenate([x for x in rows[c] if x is not None]) for c in _ELEMENTS)
    chosen = np.unique(places)
    return {
        label: curve(steps[places == place], values[places == place], detail)
        for place, label in zip(chosen, element_labels(chosen, tuple(shape)), strict=True)
    }
