"""The numbers of a layer's page. Histograms and neurons are read only at the steps shown."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gradsight._core.patterns import element_labels
from gradsight._core.tensors import Array
from gradsight._export.text import spelled_out
from gradsight._stats.histogram import edges_of
from gradsight._store.layers import Members
from gradsight._store.reader import Reader
from gradsight._store.rows import HISTOGRAM, NEURON_VALUES, PROFILE, STATISTICS
from gradsight._store.shaping import group_starts
from .points import Answer, Detail, curve, evenly, listed, outline, sample

DEAD_STEPS = 8  # a neuron is dead if it was silent at this many last recorded steps
_NEURON_DIGITS = 6  # all that a run keeps of them
_ELEMENTS = ["element_index", "element_value"]
_LISTS = ["shape", *HISTOGRAM, *NEURON_VALUES.values(), *PROFILE, "element_index"]

_Series = tuple[str, str]  # a name and a kind


class _Rows:
    """As NumPy columns, since a call of Arrow's costs more than a short series' work.

    A column of lists holds an array or None for each row.
    """

    def __init__(self, columns: dict[str, Array]) -> None:
        self.columns = columns

    def __len__(self) -> int:
        return len(self["step"])

    def __getitem__(self, column: str) -> Array:
        return self.columns[column]

    def where(self, chosen: Array | slice) -> "_Rows":
        return _Rows({name: column[chosen] for name, column in self.columns.items()})

    def at(self, steps: Array) -> "_Rows":
        """`steps` are sorted."""
        is_chosen = steps.take(steps.searchsorted(self["step"]), mode="clip") == self["step"]
        return self if is_chosen.all() else self.where(is_chosen)

    def lengths(self, column: str) -> Array:
        return np.array([0 if each is None else len(each) for each in self[column]], np.int64)

    def filled(self, column: str) -> "_Rows | None":
        is_filled = self.lengths(column) > 0
        return self.where(is_filled) if is_filled.any() else None


class Layers:
    """Some layers' rows, read together, since each reading opens every file."""

    def __init__(
        self, reader: Reader, layers: Mapping[str, Members], steps: range, detail: Detail
    ) -> None:
        self._reader, self._layers, self._steps, self._detail = reader, layers, steps, detail
        series = [series for members in layers.values() for series in members.series]
        self._stats = self._read(STATISTICS, dict.fromkeys(series))
        shown = {series: self._shown(stats) for series, stats in self._stats.items()}
        self._lists = self._read(["count", "min", "max", *_LISTS], shown)
        chosen = [series for series, rows in self._lists.items() if rows.filled("element_index")]
        self._elements = self._read(_ELEMENTS, dict.fromkeys(chosen))
        self._facts = reader.description().facts

    def answer(self, name: str, detail: Detail | None = None) -> Answer:
        """A lower `detail` than was read may lack some of its steps."""
        present = [series for series in self._layers[name].series if series in self._lists]
        outputs = [(name, kind) for kind in ("activation", "activation_grad")]
        dead = (_dead(self._lists[series], series[1]) for series in outputs if series in present)
        return {
            "name": name,
            "facts": spelled_out(self._facts.get(name, {})),
            "tensors": [self._tensor(series, detail or self._detail) for series in present],
            "dead": sorted(set().union(*dead)),
        }

    def _tensor(self, series: _Series, detail: Detail) -> Answer:
        stats, lists = self._stats[series], self._lists[series]
        steps, sizes = stats["step"], _rms(stats)
        shape, profiles = (
            lists["shape"][-1].tolist(),
            lists.at(steps[sample(sizes, detail.profiles)]),
        )
        neurons = lists.at(steps[sample(sizes, detail.neuron_steps)]).filled("neuron_rms")
        elements, time = self._elements.get(series), profiles.filled("time_norm")
        return {
            "name": series[0],
            "kind": series[1],
            "shape": shape,
            "stats": _statistics(stats.where(outline(sizes, detail.points)), detail),
            "histograms": _histograms(profiles, detail),
            "neurons": neurons and _neurons(neurons, detail),
            "time": time and _time(time, detail),
            "elements": elements and _elements(elements, shape, detail),
        }

    def _shown(self, stats: _Rows) -> Array:
        steps, detail = stats["step"], self._detail
        if len(steps) <= max(detail.profiles, detail.neuron_steps):
            return steps
        samples = (sample(_rms(stats), n) for n in (detail.profiles, detail.neuron_steps))
        return np.union1d(steps[np.union1d(*samples)], steps[-DEAD_STEPS:])

    def _read(
        self, columns: Sequence[str], steps: Mapping[_Series, Array | None]
    ) -> dict[_Series, _Rows]:
        """Each series in step order, at its own steps or else at all in the range."""
        if not steps:
            return {}
        few = [its for its in steps.values() if its is not None]
        parts = defaultdict(list)
        for table in self._reader.batches(
            columns,
            name=sorted({name for name, _ in steps}),
            kind=sorted({kind for _, kind in steps}),
            step=np.unique(np.concatenate(few)).tolist() if few else self._steps,
        ):
            for series, rows in _by_series(table, columns).items():
                if series in steps:
                    parts[series].append(rows if (its := steps[series]) is None else rows.at(its))
        joined = {series: _joined(its) for series, its in parts.items()}
        return {series: rows for series, rows in joined.items() if rows}


def _by_series(table: pa.Table, columns: Sequence[str]) -> dict[_Series, _Rows]:
    keys = table.select(["kind", "name", "step"])
    order = pc.sort_indices(keys, [(key, "ascending") for key in keys.column_names])
    rows = _Rows({name: table[name].to_numpy()[order] for name in ("step", *columns)})
    starts = group_starts(keys := keys.take(order), ["kind", "name"])
    series = zip(*(keys[key].take(starts).to_pylist() for key in ("name", "kind")), strict=True)
    spans = pairwise([*starts.tolist(), len(rows)])
    return {each: rows.where(slice(*span)) for each, span in zip(series, spans, strict=True)}


def _joined(parts: list[_Rows]) -> _Rows:
    if len(parts) == 1:
        return parts[0]
    rows = _Rows({name: np.concatenate([x[name] for x in parts]) for name in parts[0].columns})
    return rows.where(rows["step"].argsort(kind="stable"))


def _rms(rows: _Rows) -> Array:
    """NaN or Inf if any element is, as in the layer table."""
    rms = rows["norm"] / np.sqrt(np.maximum(rows["count"], 1))
    return np.where(rows["nans"] > 0, np.nan, np.where(rows["infs"] > 0, np.inf, rms))


def _statistics(rows: _Rows, detail: Detail) -> Answer:
    floats = {
        "rms": _rms(rows),
        **{name: rows[name] for name in ("mean", "std", "min", "max")},
        "zeros": rows["zeros"] / np.maximum(rows["count"], 1),
    }
    return {
        **{name: rows[name].tolist() for name in ("step", "nans", "infs")},
        **dict(zip(floats, listed(np.stack([*floats.values()]), detail.digits), strict=True)),
    }


def _histograms(rows: _Rows, detail: Detail) -> Answer:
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


def _per_neuron(rows: _Rows) -> tuple[_Rows, dict[str, Array]]:
    """Neurons by steps, over the steps that have as many neurons as the last."""
    sizes = rows.lengths("neuron_rms")
    rows = rows.where(sizes == sizes[-1])
    grids = {name: np.array(rows[column].tolist()).T for name, column in NEURON_VALUES.items()}
    return rows, grids | {"zeros": grids["zeros"] / np.maximum(rows["count"] // sizes[-1], 1)}


def _neurons(rows: _Rows, detail: Detail) -> Answer:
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


def _dead(rows: _Rows, kind: str) -> list[int]:
    if not (last := rows.where(slice(-DEAD_STEPS, None)).filled("neuron_rms")):
        return []
    silent = (_per_neuron(last)[1]["zeros"] == 1).all(axis=1)
    is_cut_off = kind == "activation_grad" and silent.all()  # by something later, which is at fault
    return [] if is_cut_off else np.flatnonzero(silent).tolist()


def _time(rows: _Rows, detail: Detail) -> Answer:
    return {
        "step": rows["step"].tolist(),
        "time": [times.tolist() for times in rows["time_index"]],
        "norm": [listed(norms, detail.digits) for norms in rows["time_norm"]],
    }


def _elements(rows: _Rows, shape: list[int], detail: Detail) -> Answer:
    steps = rows["step"].repeat(rows.lengths("element_index"))
    places, values = (np.concatenate([x for x in rows[c] if x is not None]) for c in _ELEMENTS)
    chosen = np.unique(places)
    return {
        label: curve(steps[places == place], values[places == place], detail)
        for place, label in zip(chosen, element_labels(chosen, tuple(shape)), strict=True)
    }
