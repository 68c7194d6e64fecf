"""Puts rows as they were read into the order and form in which people read them."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gradsight._core.tensors import KINDS, Array


def in_step_order(table: pa.Table, *then: pa.ChunkedArray) -> pa.Table:
    keys = {str(i): key for i, key in enumerate([table["step"], table["optimizer"], *then])}
    return table.take(pc.sort_indices(pa.table(keys), [(key, "ascending") for key in keys]))


def in_forward_order(table: pa.Table, names: Sequence[str]) -> pa.Table:
    """By step, and within a step as in `names`."""
    name_order = pc.index_in(table["name"], pa.array(names, pa.string()))
    return in_step_order(table, name_order, pc.index_in(table["kind"], pa.array(KINDS)))


def group_starts(table: pa.Table, keys: Sequence[str]) -> Array:
    """Where each stretch of rows with equal keys starts."""
    changes = [pc.not_equal(table[key][1:], table[key][:-1]).to_numpy() for key in keys]
    return np.flatnonzero(np.append(True, np.any(changes, axis=0)))


def long(table: pa.Table, keys: Sequence[str], position: str, lists: Mapping[str, str]) -> pa.Table:
    """One row for each item of some list columns of equal lengths, given by their new names."""
    lengths = pc.list_value_length(table[next(iter(lists.values()))]).fill_null(0).to_numpy()
    parents = np.repeat(np.arange(len(lengths)), lengths)
    return pa.table(
        {
            **{key: table[key].take(parents) for key in keys},
            position: np.arange(len(parents)) - (np.cumsum(lengths) - lengths)[parents],
            **{name: pc.list_flatten(table[column]) for name, column in lists.items()},
            "optimizer": table["optimizer"].take(parents),
        }
    )
