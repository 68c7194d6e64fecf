"""A whole run at the width of a screen, in which a spike of one step stays visible."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from gradsight._store import sizes
from gradsight._store.reader import Reader
from gradsight._store.rows import STEP

_NO_END = 2**62


def extremes(
    reader: Reader, kinds: Sequence[str], first: int | None, last: int | None, columns: int
) -> pa.Table:
    """`optimizer, name, kind, first, last, top, nans, infs` of each series in each stretch.

    The recorded steps from `first` to `last` are cut into at most `columns` stretches, the same for
    all series, and of one step each if they fit. `top` is the largest RMS of the finite elements,
    or for the kind "update_ratio" the largest update norm over weight norm. It is null where the
    tensor is empty or the weight is 0. `nans` and `infs` say whether any step had one.
    """
    span = range(-_NO_END if first is None else first, _NO_END if last is None else last + 1)
    steps = np.unique(reader.read([], kind=[STEP], step=span)["step"].to_numpy())
    shift = sizes.shift_for(steps, columns)
    parts = [sizes.SCHEMA.empty_table()]
    if len(steps):
        span = range(steps[0], steps[-1] + 1)  # a live run may have grown since
        for rows in reader.batches(sizes.COLUMNS, kind=sizes.stored_kinds(kinds), step=span):
            parts.append(sizes.largest(sizes.of_rows(rows, kinds), shift))
    found = sizes.largest(pa.concat_tables(parts), shift)
    edges, starts, counts = np.unique(
        steps >> shift << shift, return_index=True, return_counts=True
    )
    found = found.filter(np.isin(found["step"].to_numpy(), edges))
    found = found.sort_by([(key, "ascending") for key in ("optimizer", "kind", "name", "step")])
    places = np.searchsorted(edges, found["step"].to_numpy())
    found = found.drop_columns("step").add_column(3, "first", [steps[starts][places]])
    return found.add_column(4, "last", [steps[starts + counts - 1][places]])
