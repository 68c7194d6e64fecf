"""Reads many tensors' rows at once, and parts them by tensor."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gradsight._core.tensors import Array
from gradsight._store.reader import Reader
from gradsight._store.shaping import group_starts

Series = tuple[str, str]  # a name and a kind


class Rows:
    """One series' rows as NumPy columns: a call of Arrow's costs more than a short series' work.

    A column of lists holds an array or None for each row.
    """

    def __init__(self, columns: dict[str, Array]) -> None:
        self.columns = columns

    def __len__(self) -> int:
        return len(self["step"])

    def __getitem__(self, column: str) -> Array:
        return self.columns[column]

    def where(self, chosen: Array | slice) -> "Rows":
        return Rows({name: column[chosen] for name, column in self.columns.items()})

    def at(self, steps: Array) -> "Rows":
        """The rows at these steps, which must be sorted."""
        is_chosen = steps.take(steps.searchsorted(self["step"]), mode="clip") == self["step"]
        return self if is_chosen.all() else self.where(is_chosen)

    def lengths(self, column: str) -> Array:
        return np.array([0 if each is None else len(each) for each in self[column]], np.int64)

    def filled(self, column: str) -> "Rows | None":
        is_filled = self.lengths(column) > 0
        return self.where(is_filled) if is_filled.any() else None


def read(
    reader: Reader, columns: Sequence[str], steps: Mapping[Series, Array | None], within: range
) -> dict[Series, Rows]:
    """Each series in step order, at its own steps or else at all `within`."""
    parts = defaultdict(list)
    for series, rows in pieces(reader, columns, steps, within):
        parts[series].append(rows)
    joined = {series: _joined(its) for series, its in parts.items()}
    return {series: rows for series, rows in joined.items() if rows}


def pieces(
    reader: Reader, columns: Sequence[str], steps: Mapping[Series, Array | None], within: range
) -> Iterator[tuple[Series, Rows]]:
    """As `read`, a few files at a time."""
    if not steps:
        return
    few = [its for its in steps.values() if its is not None]
    for table in reader.batches(
        columns,
        name=sorted({name for name, _ in steps}),
        kind=sorted({kind for _, kind in steps}),
        step=np.unique(np.concatenate(few)).tolist() if few else within,
    ):
        for series, rows in _by_series(table, columns).items():
            if series in steps:
                yield series, rows if (its := steps[series]) is None else rows.at(its)


def _by_series(table: pa.Table, columns: Sequence[str]) -> dict[Series, Rows]:
    keys = table.select(["kind", "name", "step"])
    order = pc.sort_indices(keys, [(key, "ascending") for key in keys.column_names])
    rows = Rows({name: table[name].to_numpy()[order] for name in ("step", *columns)})
    starts = group_starts(keys := keys.take(order), ["kind", "name"])
    series = zip(*(keys[key].take(starts).to_pylist() for key in ("name", "kind")), strict=True)
    spans = pairwise([*starts.tolist(), len(rows)])
    return {each: rows.where(slice(*span)) for each, span in zip(series, spans, strict=True)}


def _joined(parts: list[Rows]) -> Rows:
    if len(parts) == 1:
        return parts[0]
    rows = Rows({name: np.concatenate([x[name] for x in parts]) for name in parts[0].columns})
    return rows.where(rows["step"].argsort(kind="stable"))
