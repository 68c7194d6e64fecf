"""Finds the names that stand for one tensor, as a module's and its last child's outputs do."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence

from gradsight._store.reader import Reader
from gradsight._store.rows import MEASURE
from .tree import Entry, measured_as

_COLUMNS = ["shape", "mean", "std", "min", "max"]
_SHOWN_MEASURES = ":entropy", ":load"


def twins_of(
    reader: Reader,
    step: int,
    entries: Mapping[str, Entry],
    shown: Callable[[str], Sequence[object]],
) -> dict[str, str]:
    """For each name that needs no row, the name whose row has the same numbers.

    Their outputs have the same statistics at this step. `shown` gives the gradients that a row
    would show, which must be the same too, or missing.
    """
    rows = reader.read(_COLUMNS, kind=["activation"], step=[step]).to_pylist()
    looks: dict[str, Hashable] = {
        row["name"]: (tuple(row["shape"] or ()), *(row[column] for column in _COLUMNS[1:]))
        for row in rows
        if 0 < (row["std"] if row["shape"] else abs(row["mean"])) < math.inf  # constants may agree
    }
    alike = defaultdict(list)
    for name in (name for name in entries if name in looks):
        alike[looks[name]].append(name)
    measures = reader.read([], kind=[MEASURE], step=[step])["name"].to_pylist()
    measured = {name.rpartition(":")[0] for name in measures if name.endswith(_SHOWN_MEASURES)}

    def has_more(name: str) -> bool:
        return entries[name].has_weights or measured_as(name) in measured

    twins = {}
    for names in (names for names in alike.values() if names[1:]):
        kept = next(filter(has_more, names), names[0])
        for name in (x for x in names if x != kept and not has_more(x)):
            if shown(name) == shown(kept) or all(each is None for each in shown(name)):
                twins[name] = kept
    return twins
