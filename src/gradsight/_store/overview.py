"""A whole run at the width of a screen, in which a spike of one step stays visible."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa

from . import rollups, sizes
from .layout import Chunk
from .parquet import Wanted
from .ranks import NO_END
from .reader import Reader
from .rows import STEP


def extremes(
    reader: Reader, kinds: Sequence[str], first: int | None, last: int | None, columns: int
) -> pa.Table:
    """`optimizer, name, kind, first, last, top, nans, infs` of each series in each stretch.

    The recorded steps from `first` to `last` are cut into at most `columns` stretches, the same for
    all series, and of one step each if they fit. `top` is the largest RMS of the finite elements,
    or for the kind "update_ratio" the largest update norm over weight norm. It is null where the
    tensor is empty or the weight is 0. `nans` and `infs` say whether any step had one.
    """
    span = range(-NO_END if first is None else first, NO_END if last is None else last + 1)
    plain = reader.plain_chunks()  # first, so that these hold no step beyond those found next
    steps = np.unique(reader.read([], kind=[STEP], step=span)["step"].to_numpy())
    shift = sizes.shift_for(steps, columns)
    wanted = {"kind": kinds}
    if reader.optimizer is not None:
        wanted["optimizer"] = [reader.optimizer]

    def tops_of(chunk: Chunk) -> pa.Table | None:
        within = range(span.start, min(span.stop, plain[chunk]))
        tops = rollups.tops(reader.run, chunk, wanted, within, shift)
        return None if tops is None else sizes.largest(tops, shift)

    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        is_exiting = not threading.main_thread().is_alive()  # when no pool takes work
        apply: Any = map if is_exiting else pool.map
        each = zip(plain, apply(tops_of, plain), strict=True)
        rolled_up = {chunk: tops for chunk, tops in each if tops is not None}
    parts = [sizes.SCHEMA.empty_table(), *rolled_up.values()]
    if len(steps):
        # A merge meanwhile may give some rows again, which changes no maximum.
        known = range(steps[0], steps[-1] + 1)  # a live run may have grown since
        rest: Wanted = {"kind": sizes.stored_kinds(kinds), "step": known}
        for rows in reader.batches_outside(rolled_up, sizes.COLUMNS, rest):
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
