"""Puts rows as they were read into the order and form in which people read them."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gradsight._core.tensors import KINDS, Array

_LONG_LIST = 200  # bytes a row


def in_step_order(table: pa.Table, *then: pa.ChunkedArray) -> pa.Table:
    keys = {str(i): key for i, key in enumerate([table["step"], table["optimizer"], *then])}
    return table.take(pc.sort_indices(pa.table(keys), [(key, "ascending") for key in keys]))


def in_forward_order(table: pa.Table, names: Sequence[str]) -> pa.Table:
    """By step, and within a step as in `names`."""
    name_order = pc.index_in(table["name"], pa.array(names, pa.string()))
    return in_step_order(table, name_order, pc.index_in(table["kind"], pa.array(KINDS)))


def taken(table: pa.Table, places: Array) -> pa.Table:
    """As `table.take`, which copies a list item by item, and so takes many times as long."""
    return pa.table([taken_from(column, places) for column in table.columns], table.schema)


def taken_from(column: pa.ChunkedArray, places: Array) -> pa.Array | pa.ChunkedArray:
    """As `taken`, for one column. A place of -1 gives a null."""
    indices = pa.array(places, mask=places < 0)
    if not pa.types.is_list(column.type) or column.nbytes < _LONG_LIST * len(column):
        return column.take(indices)
    lists = column.combine_chunks() if column.num_chunks != 1 else column.chunk(0)
    bounds, is_null = lists.offsets.to_numpy(), lists.is_null().take(indices).fill_null(True)
    lengths = np.where(is_null, 0, np.diff(bounds)[places]).astype(np.int32)
    items = pa.ListViewArray.from_arrays(bounds[:-1][places], lengths, lists.values).flatten()
    offsets = np.append(0, lengths.cumsum())
    return pa.ListArray.from_arrays(offsets, items, column.type, mask=is_null)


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
