"""The neurons that the latest recorded step's rows were written without, in a file of their own.

Rows never change, and it is not known which step is the last until it has long been written.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from . import layout, parquet, rows
from .layout import Source
from .parquet import Wanted


def write(run: Path, source: Source, batches: int, whole_rows: pa.Table) -> None:
    """Write the rows with their neurons, and remove the source's earlier file."""
    path = run / layout.NEURONS / f"{source}_{batches:08}.parquet"
    if len(whole_rows):
        with layout.publishing(path) as temporary:
            rows.write_table(rows.in_series_order(whole_rows), temporary)
    for earlier in _files(run, source):
        if earlier != path:
            earlier.unlink()


def read(run: Path, source: Source, columns: Sequence[str], wanted: Wanted) -> pa.Table | None:
    """The latest neurons' rows. None if there is no file, or no column asked for is a neuron's."""
    if not (neurons := [name for name in columns if name in rows.NEURONS]):
        return None
    while files := _files(run, source):
        with suppress(FileNotFoundError), parquet.opened(files[-1]) as file:  # it may be replaced
            return parquet.read(file, [*rows.KEYS, *neurons], wanted)
        if files == _files(run, source):
            break
    return None


def filled_in(table: pa.Table, latest: pa.Table | None) -> pa.Table:
    if not latest or not pc.any(pc.is_in(table["step"], latest["step"].unique())).as_py():
        return table
    places = pc.index_in(_keys(table), _keys(latest))
    for name in latest.column_names[len(rows.KEYS) :]:
        column = pc.coalesce(table[name], latest[name].take(places))
        table = table.set_column(table.column_names.index(name), name, column)
    return table


def _keys(table: pa.Table) -> pa.ChunkedArray:
    return pc.binary_join_element_wise(*(table[x].cast(pa.string()) for x in rows.KEYS), "\0")


def _files(run: Path, source: Source) -> list[Path]:
    return sorted((run / layout.NEURONS).glob(f"{source}_*.parquet"))
