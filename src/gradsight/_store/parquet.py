"""Reads only the wanted part of a Parquet file, and checks what it reads."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from . import layout
from .remote import is_remote

Wanted = Mapping[str, Sequence[str] | Sequence[int]]  # the values allowed in some columns

DAMAGE = (*layout.DAMAGE, pa.ArrowException)


def native(path: Path, mode: str) -> pa.NativeFile:
    """Open a file for pyarrow, which by itself would refuse a path that is not UTF-8."""
    if is_remote(path):
        return pa.PythonFile(path.open("rb"), "r")
    return pa.OSFile(os.fsencode(path), mode)


@contextmanager
def opened(path: Path, footer: pq.FileMetaData | None = None) -> Iterator[pq.ParquetFile]:
    # With a buffer and no reading ahead, a page of each column is in memory, not a row group.
    with native(path, "rb") as file:
        yield pq.ParquetFile(
            file,
            metadata=footer,
            buffer_size=2**16,
            pre_buffer=False,
            page_checksum_verification=True,
        )


def groups_with(file: pq.ParquetFile, wanted: Wanted) -> list[int]:
    """The row groups whose statistics allow a wanted row."""
    footer, leaves = file.metadata, file.schema.names
    allowed = {leaves.index(column): values for column, values in wanted.items()}
    return [i for i in range(footer.num_row_groups) if _may_hold(footer.row_group(i), allowed)]


def pieces(
    file: pq.ParquetFile, groups: Sequence[int], columns: Sequence[str], wanted: Wanted
) -> Iterator[pa.Table]:
    """The wanted rows of each of these row groups."""
    needed = list(dict.fromkeys([*columns, *wanted]))
    for group in groups:
        table = file.read_row_group(group, needed, use_threads=False)
        keep = pa.repeat(True, len(table))
        for column, values in wanted.items():
            keep = pc.and_(keep, _is_in(table[column], values))
        table = table.select(columns)
        yield table if pc.all(keep).as_py() else table.filter(keep)


def read(file: pq.ParquetFile, columns: Sequence[str], wanted: Wanted) -> pa.Table:
    found = list(pieces(file, groups_with(file, wanted), columns, wanted))
    return pa.concat_tables(found or [file.schema_arrow.empty_table().select(columns)])


def _is_in(column: pa.ChunkedArray, values: Sequence[str] | Sequence[int]) -> pa.ChunkedArray:
    if isinstance(values, range):
        return pc.and_(pc.greater_equal(column, values.start), pc.less(column, values.stop))
    return pc.is_in(column, pa.array(values, column.type))


def _may_hold(
    group: pq.RowGroupMetaData, allowed: Mapping[int, Sequence[str] | Sequence[int]]
) -> bool:
    for place, values in allowed.items():
        bounds = group.column(place).statistics
        if bounds is not None and bounds.has_min_max:
            low, high = bounds.min, bounds.max
            if isinstance(values, range):
                values = range(max(values.start, low), values.stop)[:1]
            if not any(low <= value <= high for value in values):
                return False
    return True
