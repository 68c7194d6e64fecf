"""Records as rows of an Arrow table, and the table as a Parquet file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from gradsight._core.tensors import Array
from gradsight._stats.summary import Summary
from gradsight._store import parquet
from gradsight._store.layout import Chunk

SCALAR = "scalar"  # the kind of a row that holds one value
STEP = "step"  # the kind of the row that marks a recorded step

KEYS = ["optimizer", "step", "name", "kind"]
STATISTICS = ["count", "mean", "std", "min", "max", "norm", "zeros", "nans", "infs"]
HISTOGRAM = ["bin_starts", "bin_counts", "bin_shift"]
NEURONS = ["neuron_mean", "neuron_rms", "neuron_zeros", "neuron_finite"]
PROFILE = ["time_index", "time_norm"]
NEURON_VALUES = {"mean": "neuron_mean", "rms": "neuron_rms", "zeros": "neuron_zeros"}  # as shown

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
    }
)
ORDER = ["kind", "name", "step"]  # of a file's rows, so that a reader can skip other series
# Of a row group. Smaller ones would make the footers slower to read than the rows.
GROUP_ROWS, GROUP_BYTES = 2**15, 32 * 2**20
_SMALL_GROUP = 1024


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

    @property
    def nbytes(self) -> int:
        """Roughly, for bounding the queue."""
        arrays = (*(self.summary.neurons or ()), self.element_value, self.whole)
        return 3000 + sum(array.nbytes for array in arrays if array is not None)


@dataclass(slots=True)
class Entry:
    """All that one step adds to a run. It is written whole or not at all."""

    optimizer: str
    step: int
    scalars: Mapping[str, float]
    records: Sequence[Record] = field(default=())


def is_ours(schema: pa.Schema) -> bool:
    types = dict(zip(schema.names, schema.types, strict=True))
    return all(types.get(column.name) == column.type for column in SCHEMA)


def to_table(chunk: Chunk, entries: Sequence[Entry]) -> pa.Table:
    scalars = [
        (entry.optimizer, entry.step, name, SCALAR, value)
        for entry in entries
        for name, value in entry.scalars.items()
    ]
    scalars += [(e.optimizer, e.step, "", STEP, len(e.records)) for e in entries if e.records]
    parts = [_table(chunk, _columns([*KEYS, "value"], scalars))] if scalars else []
    if any(entry.records for entry in entries):
        parts.append(_table(chunk, _record_columns(entries)))
    return pa.concat_tables(parts) if parts else SCHEMA.empty_table()


def _record_columns(entries: Sequence[Entry]) -> dict[str, Sequence[Any]]:
    keys = [(e.optimizer, e.step, r.name, r.kind) for e in entries for r in e.records]
    records = [record for entry in entries for record in entry.records]
    summaries = [record.summary for record in records]
    columns = {
        **_columns(KEYS, keys),
        **_columns(STATISTICS, [summary.moments for summary in summaries]),
        **_columns(HISTOGRAM, [summary.histogram for summary in summaries]),
        **_columns(NEURONS, [summary.neurons or (None,) * 4 for summary in summaries]),
        **_columns(PROFILE, [summary.profile or (None, None) for summary in summaries]),
    }
    for name in ("cosine", "shape", "element_index", "element_value", "tensor_file"):
        columns[name] = [getattr(record, name) for record in records]
    for name in ("neuron_mean", "neuron_rms"):
        columns[name] = [None if values is None else _rounded(values) for values in columns[name]]
    return columns


def _rounded(values: Array) -> Array:
    """Keep 21 bits of precision and float64's range. The zeroed bytes compress to nothing."""
    return ((values.view(np.uint64) + (1 << 31)) >> 32 << 32).view(np.float64)


def _columns(names: Sequence[str], rows: Sequence[Sequence[Any]]) -> dict[str, Sequence[Any]]:
    return dict(zip(names, zip(*rows, strict=True), strict=True))


def _table(chunk: Chunk, columns: Mapping[str, Sequence[Any]]) -> pa.Table:
    size = len(columns["step"])
    origin = {**chunk.source._asdict(), "batch": chunk.first}
    columns = {**{name: [value] * size for name, value in origin.items()}, **columns}
    arrays = [
        pa.array(columns[column.name], column.type)
        if column.name in columns
        else pa.nulls(size, column.type)
        for column in SCHEMA
    ]
    return pa.Table.from_arrays(arrays, schema=SCHEMA)


def in_series_order(table: pa.Table) -> pa.Table:
    return table.sort_by([(column, "ascending") for column in ORDER])


def write_table(table: pa.Table, path: Path) -> None:
    with SortedWriter(path) as writer:
        writer.write(in_series_order(table))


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
    floats = {c.name for c in SCHEMA if c.type in (pa.float64(), _FLOATS)}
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
