"""Records as rows of an Arrow table, and the table as a Parquet file."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from gradsight._core.measures import Measure
from gradsight._core.tensors import Array
from gradsight._stats.cosines import CENTRED, PARTNERS
from gradsight._stats.scans import Scans
from gradsight._stats.summary import Summary
from . import parquet
from .layout import Chunk
from .shaping import taken

SCALAR = "scalar"  # the kind of a row that holds one value
STEP = "step"  # the kind of the row that marks a recorded step
MEASURE = "measure"  # the kind of a row that holds one of a layer's measures, as `element_value`

KEYS = ["optimizer", "step", "name", "kind"]
STATISTICS = ["count", "mean", "std", "min", "max", "norm", "zeros", "nans", "infs"]
HISTOGRAM = ["bin_starts", "bin_counts", "bin_shift"]
NEURONS = ["neuron_mean", "neuron_rms", "neuron_zeros", "neuron_finite"]
PROFILE = ["time_index", "time_norm"]
NEURON_VALUES = {"mean": "neuron_mean", "rms": "neuron_rms", "zeros": "neuron_zeros"}  # as shown
PROFILE_VALUES = {"time": "time_index", "norm": "time_norm"}

_FLOATS, _INTEGERS = pa.list_(pa.float64()), pa.list_(pa.int64())
SCHEMA = pa.schema(
    {
        "attempt": pa.int32(),
        "rank": pa.int32(),
        "batch": pa.int64(),
        "optimizer": pa.string(),
        "step": pa.int64(),
        "name": pa.string(),
        "kind": pa.string(),
        "value": pa.float64(),
        "count": pa.int64(),
        **dict.fromkeys(["mean", "std", "min", "max", "norm"], pa.float64()),
        **dict.fromkeys(["zeros", "nans", "infs"], pa.int64()),
        "cosine": pa.float64(),
        "shape": _INTEGERS,
        "bin_starts": _FLOATS,
        "bin_counts": _INTEGERS,
        "bin_shift": pa.int64(),
        "neuron_mean": _FLOATS,
        "neuron_rms": _FLOATS,
        "neuron_zeros": _INTEGERS,
        "neuron_finite": _INTEGERS,
        "time_index": _INTEGERS,
        "time_norm": _FLOATS,
        "element_index": _INTEGERS,
        "element_value": _FLOATS,
        "tensor_file": pa.string(),
        "fingerprint": pa.float32(),
    }
)
OPTIONAL = {"fingerprint": pa.float32()}  # the first release's files lack these
ORDER = ["kind", "name", "step"]  # of a file's rows, so that a reader can skip other series
# Of a row group. Smaller ones would make the footers slower to read than the rows.
GROUP_ROWS, GROUP_BYTES = 2**15, 32 * 2**20
_SMALL_GROUP = 1024
_BEFORE_ELEMENT_VALUE = [None] * (SCHEMA.names.index("element_value") - SCHEMA.names.index("value"))


@dataclass(slots=True)
class Record:
    """What is kept of one tensor at one step."""

    name: str
    kind: str
    shape: tuple[int, ...]
    summary: Summary
    element_index: Array | None = None  # places in the flattened tensor
    element_value: Array | None = None
    whole: Array | None = None
    tensor_file: str | None = None
    cosine: float | None = None
    fingerprint: float | None = None

    @property
    def nbytes(self) -> int:
        arrays = (*(self.summary.neurons or ()), self.element_value, self.whole)
        return 3000 + sum(array.nbytes for array in arrays if array is not None)


@dataclass(slots=True)
class Scanned:
    """The step's other tensors, of which only the statistics are kept, as columns."""

    series: Sequence[tuple[str, str]]  # each one's name and kind
    scans: Scans

    def columns(self) -> dict[str, Any]:
        scans, places = self.scans, {series: i for i, series in enumerate(self.series)}
        names, kinds = zip(*self.series, strict=True)
        partners = [places.get((name, PARTNERS.get(kind, "")), -1) for name, kind in self.series]
        centred = np.array(list(map(CENTRED.__eq__, kinds)))
        starts, counts, bins, shifts = scans.histograms()
        widths = np.where(scans.has_neurons, scans.widths, -1)
        is_neuron = scans.has_neurons.repeat(scans.widths)
        neurons = (row[is_neuron] for row in scans.neurons)
        return {
            "name": names,
            "kind": kinds,
            "shape": scans.shapes,
            **dict(zip(STATISTICS, scans.moments.T, strict=True)),
            "cosine": scans.cosines(np.array(partners), centred),
            "fingerprint": scans.fingerprints(),
            "bin_starts": _Lists(starts, bins),
            "bin_counts": _Lists(counts, bins),
            "bin_shift": shifts,
            **{name: _Lists(row, widths) for name, row in zip(NEURONS, neurons, strict=False)},
        }


class _Lists(NamedTuple):
    items: Array  # of all rows, end to end
    lengths: Array  # -1 for null


@dataclass(slots=True)
class Entry:
    """All that one step adds to a run. It is written whole or not at all."""

    optimizer: str
    step: int
    scalars: Mapping[str, float]
    records: Sequence[Record] = field(default=())
    measures: Mapping[tuple[str, Measure], Array] = field(default_factory=dict)
    scanned: Scanned | None = None

    @property
    def tensors(self) -> int:
        return len(self.records) + (len(self.scanned.series) if self.scanned else 0)

    @property
    def nbytes(self) -> int:
        """Roughly, for bounding the queue."""
        scanned = self.scanned.scans.nbytes + 300 * self.tensors if self.scanned else 0
        return 500 + scanned + sum(record.nbytes for record in self.records)


def is_ours(schema: pa.Schema) -> bool:
    types = OPTIONAL | dict(zip(schema.names, schema.types, strict=True))
    return all(types.get(column.name) == column.type for column in SCHEMA)


def to_table(chunk: Chunk, entries: Sequence[Entry]) -> pa.Table:
    """The entries' rows, in `ORDER`."""
    rows = zip_longest(*chain.from_iterable(map(_rows, entries)))
    fields = list(SCHEMA)[SCHEMA.names.index("optimizer") :]
    columns = zip(fields, rows, strict=False)
    parts = [{field.name: pa.array(values, field.type) for field, values in columns}]
    parts.append(_scanned_columns(entries))
    tables = [_completed(chunk, part) for part in parts if part]
    return in_series_order(pa.concat_tables(tables)) if tables else SCHEMA.empty_table()


def _completed(chunk: Chunk, arrays: dict[str, pa.Array]) -> pa.Table:
    """A table of `SCHEMA`: with the chunk's attempt, rank and batch, and nulls for the rest."""
    length = len(arrays["step"])
    for name, value in zip(SCHEMA.names, (*chunk.source, chunk.first), strict=False):
        arrays[name] = pa.repeat(pa.scalar(value, SCHEMA.field(name).type), length)
    for name in arrays.keys() & {"neuron_mean", "neuron_rms"}:
        arrays[name] = _rounded(arrays[name])
    absent = {c.name: pa.nulls(length, c.type) for c in SCHEMA if c.name not in arrays}
    return pa.table(arrays | absent, SCHEMA)


def _scanned_columns(entries: Sequence[Entry]) -> dict[str, pa.Array]:
    steps = [
        {"optimizer": [entry.optimizer] * length, "step": np.full(length, entry.step)}
        | entry.scanned.columns()
        for entry in entries
        if entry.scanned and (length := len(entry.scanned.series))
    ]
    fields = map(SCHEMA.field, steps[0] if steps else ())
    return {x.name: _joined([step[x.name] for step in steps], x) for x in fields}


def _joined(parts: list[Any], column: pa.Field) -> pa.Array:
    if isinstance(parts[0], _Lists):
        items, lengths = map(np.concatenate, zip(*parts, strict=True))
        offsets = np.append(0, lengths.clip(0).cumsum())
        values = pa.array(items.astype(column.type.value_type.to_pandas_dtype(), copy=False))
        return pa.ListArray.from_arrays(offsets, values, mask=pa.array(lengths < 0))
    if isinstance(parts[0], np.ndarray):
        values = np.concatenate(parts)
        unknown = ~np.isfinite(values) if column.name in ("cosine", "fingerprint") else None
        return pa.array(values, mask=unknown).cast(column.type)
    return pa.array(list(chain.from_iterable(parts)), column.type)


def _rows(entry: Entry) -> Iterator[tuple[Any, ...]]:
    """The columns of `SCHEMA` from `optimizer` on, as far as each row has any."""
    step = entry.optimizer, entry.step
    for name, value in entry.scalars.items():
        yield *step, name, SCALAR, value
    if entry.tensors:
        yield *step, "", STEP, entry.tensors
    for (layer, measure), values in entry.measures.items():
        yield *step, f"{layer}:{measure}", MEASURE, *_BEFORE_ELEMENT_VALUE, values
    for record in entry.records:
        summary = record.summary
        mean, rms, zeros, finite = summary.neurons or (None,) * 4
        yield (
            *(*step, record.name, record.kind, None),
            *(*summary.moments, record.cosine, record.shape),
            *summary.histogram,
            *(mean, rms, zeros, None if summary.moments.is_finite else finite),
            *(summary.profile or (None, None)),
            *(record.element_index, record.element_value, record.tensor_file, record.fingerprint),
        )


def _rounded(lists: pa.ListArray) -> pa.ListArray:
    """Keep 21 bits of precision and float64's range. The zeroed bytes compress to nothing."""
    bits = lists.values.to_numpy().view(np.uint64) + (1 << 31)
    bits &= 0xFFFFFFFF << 32
    return pa.ListArray.from_arrays(lists.offsets, bits.view(np.float64), mask=lists.is_null())


def in_series_order(table: pa.Table) -> pa.Table:
    order = pc.sort_indices(table, [(column, "ascending") for column in ORDER])
    return taken(table, order.to_numpy().astype(np.int64)) if len(table) else table


def write_table(table: pa.Table, path: Path) -> None:
    """Write rows that are in `ORDER` already."""
    with SortedWriter(path) as writer:
        writer.write(table)


class SortedWriter:
    """Takes rows in `ORDER`. In a large file each kind has row groups of its own."""

    def __init__(self, path: Path) -> None:
        self._sink = parquet.native(path, "wb")
        self._file = _parquet_writer(self._sink)
        self._group: list[pa.Table] = []
        self._length, self._nbytes, self._kind = 0, 0.0, ""

    def __enter__(self) -> "SortedWriter":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        with self._sink, self._file:
            if failure is None:
                self._end_group()

    def write(self, table: pa.Table) -> None:
        start, row_bytes = 0, table.nbytes / max(len(table), 1)
        for kind, count in zip(*pc.value_counts(table["kind"]).flatten(), strict=True):
            end = start + count.as_py()
            if kind.as_py() != self._kind and self._length >= _SMALL_GROUP:
                self._end_group()
            self._kind = kind.as_py()
            while start < end:
                length = min(end - start, GROUP_ROWS - self._length)
                self._group.append(table.slice(start, length))
                self._length += length
                self._nbytes += length * row_bytes
                start += length
                if self._length == GROUP_ROWS or self._nbytes >= GROUP_BYTES:
                    self._end_group()

    def _end_group(self) -> None:
        if self._group:
            self._file.write_table(pa.concat_tables(self._group))
        self._group, self._length, self._nbytes = [], 0, 0.0


def _parquet_writer(sink: pa.NativeFile) -> pq.ParquetWriter:
    text = [column.name for column in SCHEMA if column.type == pa.string()]
    numbers = [
        f"{column.name}.list.element" if pa.types.is_list(column.type) else column.name
        for column in SCHEMA
        if column.name not in text
    ]
    floats = {c.name for c in SCHEMA if c.type in (pa.float64(), pa.float32(), _FLOATS)}
    return pq.ParquetWriter(
        sink,
        SCHEMA,
        compression="zstd",
        data_page_size=2**17,  # a merge holds one for each column of each source
        use_dictionary=text,
        column_encoding={
            name: "BYTE_STREAM_SPLIT" if name.split(".")[0] in floats else "DELTA_BINARY_PACKED"
            for name in numbers
        },
        write_statistics=[*KEYS, "nans", "infs"],
        write_page_checksum=True,
        store_schema=False,
    )
