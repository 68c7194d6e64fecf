"""The numbers of a layer's page. Histograms and neurons are read only at the steps shown."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gradsight._core.patterns import element_labels
from gradsight._core.tensors import KINDS, Array
from gradsight._export.text import spelled_out
from gradsight._stats.histogram import Histogram
from gradsight._store.layers import Members
from gradsight._store.reader import Reader
from gradsight._store.rows import HISTOGRAM, NEURON_VALUES, PROFILE, STATISTICS
from .points import Answer, Detail, curve, evenly, listed, outline, sample

DEAD_STEPS = 8  # a neuron is dead if it was silent at this many last recorded steps
_NEURON_DIGITS = 6  # all that a run keeps of them
_ELEMENTS = ["element_index", "element_value"]
_LISTS = ["shape", *HISTOGRAM, *NEURON_VALUES.values(), *PROFILE, "element_index"]

_Series = tuple[str, str]  # a name and a kind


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
        chosen = [s for s, rows in self._lists.items() if _filled(rows, "element_index").num_rows]
        self._elements = self._read(_ELEMENTS, dict.fromkeys(chosen))
        self._facts = reader.description().facts

    def answer(self, name: str) -> Answer:
        present = [series for series in self._layers[name].series if series in self._lists]
        outputs = [(name, kind) for kind in ("activation", "activation_grad")]
        dead = (_dead(self._lists[series], series[1]) for series in outputs if series in present)
        return {
            "name": name,
            "facts": spelled_out(self._facts.get(name, {})),
            "tensors": [self._tensor(series) for series in present],
            "dead": sorted(set().union(*dead)),
        }

    def _tensor(self, series: _Series) -> Answer:
        stats, lists, detail = self._stats[series], self._lists[series], self._detail
        steps, sizes = stats["step"].to_numpy(), _rms(stats)

        def at(most: int) -> pa.Table:
            return lists.filter(np.isin(lists["step"].to_numpy(), steps[sample(sizes, most)]))

        shape, profiles = lists["shape"][-1].as_py(), at(detail.profiles)
        elements = self._elements.get(series)
        return {
            "name": series[0],
            "kind": series[1],
            "shape": shape,
            "stats": _statistics(stats.take(outline(sizes, detail.points)), detail),
            "histograms": _histograms(profiles, detail),
            "neurons": _neurons(_filled(at(detail.neuron_steps), "neuron_rms"), detail),
            "time": _time(_filled(profiles, "time_norm"), detail),
            "elements": None if elements is None else _elements(elements, shape, detail),
        }

    def _shown(self, stats: pa.Table) -> Array:
        steps, sizes = stats["step"].to_numpy(), _rms(stats)
        samples = (sample(sizes, n) for n in (self._detail.profiles, self._detail.neuron_steps))
        return np.union1d(steps[np.union1d(*samples)], steps[-DEAD_STEPS:])

    def _read(
        self, columns: Sequence[str], steps: Mapping[_Series, Array | None]
    ) -> dict[_Series, pa.Table]:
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
            for series, rows in _by_series(table):
                if series in steps:
                    its = steps[series]
                    kept = rows if its is None else rows.filter(np.isin(rows["step"], its))
                    parts[series].append(kept)
        joined = {series: pa.concat_tables(its).sort_by("step") for series, its in parts.items()}
        return {series: rows for series, rows in joined.items() if rows.num_rows}


def _by_series(table: pa.Table) -> Iterator[tuple[_Series, pa.Table]]:
    names = table["name"].unique()
    keys = pc.index_in(table["name"], names).to_numpy() * len(KINDS)
    keys = keys + pc.index_in(table["kind"], pa.array(KINDS)).to_numpy()
    order = np.argsort(keys, kind="stable")
    table = table.drop_columns(["optimizer", "name", "kind"]).take(order)
    for key, start, size in zip(
        *np.unique(keys[order], return_index=True, return_counts=True), strict=True
    ):
        name, kind = divmod(int(key), len(KINDS))
        yield (names[name].as_py(), KINDS[kind]), table.slice(start, size)


def _filled(rows: pa.Table, column: str) -> pa.Table:
    return rows.filter(pc.greater(pc.list_value_length(rows[column]), 0))


def _rms(rows: pa.Table) -> Array:
    """NaN or Inf if any element is, as in the layer table."""
    rms = rows["norm"].to_numpy() / np.sqrt(np.maximum(rows["count"].to_numpy(), 1))
    rms = np.where(rows["infs"].to_numpy() > 0, np.inf, rms)
    return np.where(rows["nans"].to_numpy() > 0, np.nan, rms)


def _statistics(rows: pa.Table, detail: Detail) -> Answer:
    floats = {
        "rms": _rms(rows),
        **{name: rows[name].to_numpy() for name in ("mean", "std", "min", "max")},
        "zeros": rows["zeros"].to_numpy() / np.maximum(rows["count"].to_numpy(), 1),
    }
    return {
        **rows.select(["step", "nans", "infs"]).to_pydict(),
        **{name: listed(values, detail.digits) for name, values in floats.items()},
    }


def _arrays(rows: pa.Table, column: str) -> list[Array]:
    return list(rows[column].to_numpy())


def _histograms(rows: pa.Table, detail: Detail) -> Answer:
    rows = rows.filter(rows["bin_starts"].is_valid())
    columns = (_arrays(rows, column) for column in (*HISTOGRAM, "min", "max"))
    bins = [
        Histogram(starts, counts, int(shift)).with_edges(float(low), float(high))
        for starts, counts, shift, low, high in zip(*columns, strict=True)
    ]
    return {
        "step": rows["step"].to_pylist(),
        "edges": [listed(edges, detail.digits) for edges, _ in bins],
        "counts": [counts.tolist() for _, counts in bins],
    }


def _per_neuron(rows: pa.Table) -> tuple[pa.Table, dict[str, Array]]:
    """Neurons by steps, over the steps that have as many neurons as the last."""
    sizes = pc.list_value_length(rows["neuron_rms"]).to_numpy()
    rows = rows.filter(sizes == sizes[-1])
    grids = {name: np.stack(_arrays(rows, column), 1) for name, column in NEURON_VALUES.items()}
    examples = np.maximum(rows["count"].to_numpy() // sizes[-1], 1)
    return rows, grids | {"zeros": grids["zeros"] / examples}


def _neurons(rows: pa.Table, detail: Detail) -> Answer | None:
    if not rows.num_rows:
        return None
    rows, grids = _per_neuron(rows)
    total = len(grids["rms"])
    index = evenly(total, detail.neurons)
    return {
        "step": rows["step"].to_pylist(),
        "index": index.tolist(),
        "total": total,
        **{name: listed(grid[index], _NEURON_DIGITS) for name, grid in grids.items()},
    }


def _dead(rows: pa.Table, kind: str) -> list[int]:
    rows = _filled(rows.slice(max(rows.num_rows - DEAD_STEPS, 0)), "neuron_rms")
    if not rows.num_rows:
        return []
    silent = (_per_neuron(rows)[1]["zeros"] == 1).all(axis=1)
    is_cut_off = kind == "activation_grad" and silent.all()  # by something later, which is at fault
    return [] if is_cut_off else np.flatnonzero(silent).tolist()


def _time(rows: pa.Table, detail: Detail) -> Answer | None:
    if not rows.num_rows:
        return None
    return {
        "step": rows["step"].to_pylist(),
        "time": rows["time_index"].to_pylist(),
        "norm": [listed(norms, detail.digits) for norms in _arrays(rows, "time_norm")],
    }


def _elements(rows: pa.Table, shape: list[int], detail: Detail) -> Answer:
    sizes = pc.list_value_length(rows["element_index"]).fill_null(0).to_numpy()
    steps = np.repeat(rows["step"].to_numpy(), sizes)
    places, values = (pc.list_flatten(rows[column]).to_numpy() for column in _ELEMENTS)
    chosen = np.unique(places)
    return {
        label: curve(steps[places == place], values[places == place], detail)
        for place, label in zip(chosen, element_labels(chosen, tuple(shape)), strict=True)
    }
