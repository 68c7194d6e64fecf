"""A recorded run, as tables."""

from collections.abc import Callable, Sequence
from functools import reduce
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from gradsight._core import patterns
from gradsight._core.errors import GradsightError, listing
from gradsight._core.incident import Incident
from gradsight._core.patterns import ElementPattern, Patterns
from gradsight._core.tensors import (
    KINDS,
    STATE_KINDS,
    WEIGHT_KINDS,
    Array,
    joined_batches,
    require_kind,
)
from gradsight._stats.histogram import Histogram
from . import incidents, layout, measures
from .model_parallel import NEURON_SHARDS
from .reader import Reader
from .rows import HISTOGRAM, NEURON_VALUES, PROFILE, PROFILE_VALUES, SCALAR, STATISTICS, STEP
from .shaping import in_forward_order, in_step_order, long


class Run:
    """What `gs.load` returns. Every call reads what is on disk at that moment.

    Tables are pandas DataFrames in step order, with an `optimizer` column.

    >>> run = gs.load("runs/a")
    >>> run.names("activation_grad")
    ['0', '1', '2', ':output']
    >>> run.neurons("1").query("step == 29").shape
    (8, 6)
    """

    def __init__(self, reader: Reader, as_html: Callable[[Reader], str]) -> None:
        self._reader, self._as_html = reader, as_html

    @property
    def dir(self) -> Path:
        return self._reader.run

    def __repr__(self) -> str:
        return f"<Run '{self.dir}': {len(self.steps())} recorded steps, {len(self.names())} names>"

    def _repr_html_(self) -> str:
        return self._as_html(self._reader)

    def steps(self) -> list[int]:
        """The steps whose tensors were recorded."""
        return sorted(self._reader.read([], kind=[STEP])["step"].unique().to_pylist())

    def names(self, kind: str | None = None) -> list[str]:
        """The names that have this kind, or any, in forward order."""
        if kind is not None:
            require_kind(kind)
        return self._reader.description().names(kind)

    def stats(self, name: Patterns | None = None, kind: str | None = None) -> pd.DataFrame:
        """`step, name, kind, count, mean, std, min, max, norm, zeros, nans, infs`.

        Exact over all elements. `count, zeros, nans, infs` are counts, and the rest cover the
        finite elements. `std` divides by n, and `norm` is L2.
        """
        kinds = KINDS if kind is None else [kind]
        if name is None:
            table = self._reader.read(STATISTICS, kind=kinds)
        else:
            names = patterns.select(name, self._names_for(name, kind))
            table = self._reader.read(STATISTICS, kind=kinds, name=names)
        # The names are read after the rows, so that none of a live run is missing.
        table = in_forward_order(table, self.names(kind))
        return table.select(["step", "name", "kind", *STATISTICS, "optimizer"]).to_pandas()

    def histograms(self, name: str, kind: str) -> pd.DataFrame:
        """`step, edges, counts`, as `np.histogram` gives them. Bins differ in width."""
        frame = self._series(name, kind, [*HISTOGRAM, "min", "max"]).to_pandas()
        bins = [
            Histogram(row.bin_starts, row.bin_counts, row.bin_shift).with_edges(row.min, row.max)
            for row in frame.itertuples()
        ]
        frame["edges"] = pd.Series([edges for edges, _ in bins], dtype=object)
        frame["counts"] = pd.Series([counts for _, counts in bins], dtype=object)
        return frame[["step", "edges", "counts", "optimizer"]]

    def neurons(self, name: str, kind: str = "activation_grad") -> pd.DataFrame:
        """`step, neuron, mean, rms, zeros`, over the batch and every axis but the feature axis."""
        table = self._series(name, kind, list(NEURON_VALUES.values()))
        _require_filled(
            table["neuron_mean"],
            f"The {kind} of {name!r} has no neurons: weights and scalars have none. "
            "For single weights, record with elements= and read with elements().",
        )
        return long(table, ["step"], "neuron", NEURON_VALUES).to_pandas()

    def timesteps(self, name: str, kind: str = "state_grad") -> pd.DataFrame:
        """`step, time, norm` of a recurrent layer: L2 over batch and units, in input order.

        Padded steps are left out, and so is a time at which every example is padded.
        """
        if kind not in STATE_KINDS:
            raise GradsightError(f"Only {listing(STATE_KINDS)} have time steps, and not {kind!r}.")
        table = long(self._series(name, kind, PROFILE), ["step"], "place", PROFILE_VALUES)
        return table.drop_columns("place").to_pandas()

    def elements(self, name: str, kind: str = "weight") -> pd.DataFrame:
        """`step, element, value` for the weights chosen with `elements=`. An index narrows them."""
        patterns.require_name(name)
        exact = name in self.names()
        pattern = ElementPattern(name, name, (...,)) if exact else ElementPattern.parse(name)
        table = self._series(pattern.name, kind, ["shape", "element_index", "element_value"])
        advice = f"No such element of {name!r} was recorded. Pass elements={name!r} to watch."
        _require_filled(table["element_index"], advice)
        lists = {"place": "element_index", "value": "element_value"}
        frame = long(table, ["step"], "element", lists).to_pandas()
        if len(frame):
            shape = tuple(table["shape"][-1].as_py())
            if pattern.index != (...,):
                frame = frame[frame["place"].isin(pattern.places(shape))].reset_index(drop=True)
            if frame.empty:
                raise GradsightError(advice)
            places = frame["place"].unique()
            labels = dict(zip(places, patterns.element_labels(places, shape), strict=True))
            frame["element"] = frame["place"].map(labels)
        return frame.drop(columns="place")

    def scalars(self, name: Patterns | None = None) -> pd.DataFrame:
        """`step, name, value`: the loss, the learning rate, metrics, and whatever was logged."""
        table = self._reader.read(["value"], kind=[SCALAR])
        if name is not None and table.num_rows:
            names = patterns.select(name, table["name"].unique().to_pylist())
            table = table.filter(pc.field("name").isin(names))
        return in_step_order(table).select(["step", "name", "value", "optimizer"]).to_pandas()

    def attention(self, name: Patterns | None = None) -> pd.DataFrame:
        """`step, name, head, max_logit, entropy`, from a sample of the queries, in nats."""
        return _of_layers(measures.attention(self._reader), name)

    def experts(self, name: Patterns | None = None) -> pd.DataFrame:
        """`step, name, expert, tokens, load` of each router. An expert's load is its share."""
        return _of_layers(measures.experts(self._reader), name)

    def incidents(self) -> list[Incident]:
        """The steps that were not finite, or that spiked, each with its cause and its batch."""
        return incidents.read(self._reader)

    def tensor(self, name: str, kind: str, step: int) -> Array:
        """A whole tensor, where `tensors=` asked for it."""
        table = self._series(name, kind, ["tensor_file"])
        table = table.filter(pc.field("tensor_file").is_valid())
        if not table.num_rows:
            raise GradsightError(f"{name!r} was not stored whole. Pass tensors={name!r} to watch.")
        found = table.filter(pc.field("step") == step).to_pylist()
        if not found:
            steps = sorted(set(table["step"].to_pylist()), key=lambda other: abs(other - step))
            raise GradsightError(
                f"{name!r} was not recorded at step {step}. The nearest are {listing(steps[:3])}."
            )
        if len(found) > 1:
            raise GradsightError(
                f"At step {step}, {listing(row['optimizer'] for row in found)} each recorded "
                f"{name!r}. Choose one with gs.load(dir, optimizer=...)."
            )
        files = found[0]["tensor_file"].split(" ")  # one for each rank that has a part
        parts = [self._read_shards(each.split(NEURON_SHARDS)) for each in files]
        if kind not in WEIGHT_KINDS or len(parts) == 1:
            return reduce(joined_batches, parts)
        axis = self._reader.description().facts[found[0]["name"]].get("shard_axis", 0)
        if axis is None:
            raise GradsightError(
                f"The shards of {name!r} do not lie along one axis. "
                "Read each with gs.load(dir, rank=...)."
            )
        return np.concatenate(parts, axis)

    def _read_shards(self, files: Sequence[str]) -> Array:
        arrays = [_read_array(self.dir / layout.TENSORS / Path(file).name) for file in files]
        return np.concatenate(arrays, -1) if len(arrays) > 1 else arrays[0]

    def _names_for(self, name: Patterns, kind: str | None) -> list[str]:
        """The names to match against, unless the name is right and only its kind is wrong."""
        names, kinds = self.names(kind), self._reader.description().kinds
        if isinstance(name, str) and name in kinds and name not in names:
            raise GradsightError(f"{name!r} has no {kind}. It has {listing(kinds[name])}.")
        return names

    def _series(self, name: str, kind: str, columns: Sequence[str]) -> pa.Table:
        require_kind(kind)
        exact = patterns.select_one(name, self._names_for(name, kind))
        return in_step_order(self._reader.read(columns, name=[exact], kind=[kind]))


def _of_layers(frame: pd.DataFrame, name: Patterns | None) -> pd.DataFrame:
    if name is None or frame.empty:
        return frame
    chosen = patterns.select(name, list(frame["name"].unique()))
    return frame[frame["name"].isin(chosen)].reset_index(drop=True)


def _read_array(path: Path) -> Array:
    try:
        with path.open("rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except layout.DAMAGE as error:
        raise GradsightError(
            f"Cannot read '{path}' ({error}). Restore the file from a copy."
        ) from None


def _require_filled(column: pa.ChunkedArray, message: str) -> None:
    if len(column) and column.null_count == len(column):
        raise GradsightError(message)
