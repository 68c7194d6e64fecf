"""The size of each tensor at each step, and the largest in each stretch of steps."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gradsight._core.tensors import Array

UPDATE_RATIO = "update_ratio"  # a kind that has no rows: an update's norm over its weight's
COLUMNS = ["count", "norm", "nans", "infs"]  # that sizes are made from
SCHEMA = pa.schema(
    {
        **dict.fromkeys(["optimizer", "name", "kind"], pa.string()),
        "step": pa.int64(),
        "top": pa.float64(),
        **dict.fromkeys(["nans", "infs"], pa.bool_()),
    }
)


def stored_kinds(kinds: Sequence[str]) -> list[str]:
    return [*kinds, "update", "weight"] if UPDATE_RATIO in kinds else list(kinds)


def of_rows(rows: pa.Table, kinds: Sequence[str]) -> pa.Table:
    """Each row's RMS, or its update ratio. A step's update and weight must both be in `rows`."""
    own = rows.filter(pc.is_in(rows["kind"], pa.array(kinds, pa.string())))
    root = pc.sqrt(own["count"].cast(pa.float64(), safe=False))
    tables = [_sizes(own, own["kind"], root, own["nans"], own["infs"])]
    if UPDATE_RATIO in kinds:
        update, weight = (rows.filter(pc.equal(rows["kind"], k)) for k in ("update", "weight"))
        keys = ["optimizer", "name", "step"]
        both = update.join(weight, keys, join_type="inner", right_suffix="_w", use_threads=False)
        nans, infs = (pc.add(both[column], both[f"{column}_w"]) for column in ("nans", "infs"))
        tables.append(_sizes(both, pa.repeat(UPDATE_RATIO, len(both)), both["norm_w"], nans, infs))
    return pa.concat_tables(tables)


def _sizes(
    rows: pa.Table, kind: pa.Array, divisor: pa.Array, nans: pa.Array, infs: pa.Array
) -> pa.Table:
    top = pc.divide(rows["norm"], pc.if_else(pc.greater(divisor, 0), divisor, None))
    flags = pc.greater(nans, 0), pc.greater(infs, 0)
    return pa.table(
        [rows["optimizer"], rows["name"], kind, rows["step"], top, *flags], SCHEMA.names
    )


def shift_for(steps: Array, most: int) -> int:
    """The least shift that cuts the steps into at most `most` stretches.

    Stretches are 2**shift steps wide and begin at multiples of that, so they nest.
    """
    fits = (s for s in range(63) if np.count_nonzero(np.diff(steps >> s)) < most)
    return next(fits, 63)


def largest(sizes: pa.Table, shift: int) -> pa.Table:
    """One row for each series and stretch, whose `step` is the stretch's lower edge."""
    edges = pa.array(sizes["step"].to_numpy() >> shift << shift)
    groups = sizes.set_column(SCHEMA.get_field_index("step"), "step", edges).group_by(
        SCHEMA.names[:4], use_threads=False
    )
    found = groups.aggregate([("top", "max"), ("nans", "any"), ("infs", "any")])
    return found.rename_columns(SCHEMA.names)
