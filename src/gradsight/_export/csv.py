"""A run as CSV files, with the columns of `Run`'s tables, written a piece at a time."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.csv import CSVWriter

from gradsight._core.patterns import element_labels
from gradsight._core.tensors import KINDS, STATE_KINDS, WEIGHT_KINDS
from gradsight._store import layout, parquet, shaping
from gradsight._store.reader import Reader
from gradsight._store.rows import NEURON_VALUES, PROFILE, PROFILE_VALUES, SCALAR, SCHEMA, STATISTICS

_SERIES = ["step", "name", "kind"]
_ROWS_AT_ONCE = 1024  # each may become thousands of lines
_FORMULA = r"^(\s*[=+\-@]|[\t\r])"  # how a cell starts that a spreadsheet would run


class _Sheet(NamedTuple):
    kinds: Sequence[str]
    columns: Sequence[str]
    shaped: Callable[[pa.Table], pa.Table]


def _stats(table: pa.Table) -> pa.Table:
    return table.select([*_SERIES, *STATISTICS, "optimizer"])


def _scalars(table: pa.Table) -> pa.Table:
    return table.select(["step", "name", "value", "optimizer"])


def _neurons(table: pa.Table) -> pa.Table:
    return shaping.long(table, _SERIES, "neuron", NEURON_VALUES)


def _timesteps(table: pa.Table) -> pa.Table:
    return shaping.long(table, _SERIES, "position", PROFILE_VALUES).drop_columns("position")


def _elements(table: pa.Table) -> pa.Table:
    table = table.filter(pc.field("element_index").is_valid())
    labels = [
        element_labels(row["element_index"], tuple(row["shape"]))
        for row in table.select(["element_index", "shape"]).to_pylist()
    ]
    table = table.append_column("label", pa.array(labels, pa.list_(pa.string())))
    lists = {"element": "label", "value": "element_value"}
    return shaping.long(table, _SERIES, "position", lists).drop_columns("position")


_SHEETS = {
    "stats": _Sheet(KINDS, STATISTICS, _stats),
    "scalars": _Sheet([SCALAR], ["value"], _scalars),
    "elements": _Sheet(WEIGHT_KINDS, ["shape", "element_index", "element_value"], _elements),
    "neurons": _Sheet(
        [kind for kind in KINDS if kind not in WEIGHT_KINDS], [*NEURON_VALUES.values()], _neurons
    ),
    "timesteps": _Sheet(STATE_KINDS, PROFILE, _timesteps),
}


def export(reader: Reader, output: Path) -> list[Path]:
    """Write every sheet into a folder, or the statistics alone to a name that ends in .csv."""
    alone = output.suffix.lower() == ".csv"
    paths = {"stats": output} if alone else {name: output / f"{name}.csv" for name in _SHEETS}
    for name, path in paths.items():
        _write(reader, _SHEETS[name], path)
    return list(paths.values())


def _write(reader: Reader, sheet: _Sheet, path: Path) -> None:
    names = reader.description().names()
    schema = sheet.shaped(SCHEMA.empty_table()).schema
    with (
        layout.publishing(path) as temporary,
        parquet.native(temporary, "wb") as sink,
        CSVWriter(sink, schema) as file,
    ):
        for table in reader.batches(sheet.columns, kind=sheet.kinds):
            table = shaping.in_forward_order(table, names)
            for start in range(0, table.num_rows, _ROWS_AT_ONCE):
                file.write(sheet.shaped(_as_text(table.slice(start, _ROWS_AT_ONCE))))


def _as_text(table: pa.Table) -> pa.Table:
    """Put an apostrophe before each name that looks like a formula."""
    for column in ("name", "optimizer"):
        text = pc.replace_substring_regex(table[column], _FORMULA, r"'\1", max_replacements=1)
        table = table.set_column(table.schema.get_field_index(column), column, text)
    return table
