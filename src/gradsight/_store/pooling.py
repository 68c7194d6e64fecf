"""Pools the rows of several ranks, column by column."""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from gradsight._core.tensors import Array
from gradsight._stats.histogram import Histogram
from gradsight._stats.neurons import Neurons
from gradsight._stats.profile import Profile
from .rows import HISTOGRAM, NEURONS, PROFILE, SCHEMA, STATISTICS


def _neurons(mean: Array, rms: Array, zeros: Array, finite: Array | None, count: float) -> Neurons:
    """A row does not count each neuron's finite elements if all are."""
    each = int(count) // max(mean.size, 1)
    return Neurons(mean, rms, zeros, np.full(mean.size, each) if finite is None else finite)


# The columns that are pooled as one, the further ones that this reads, and what they all make.
_LISTS: list[tuple[list[str], list[str], Callable[..., Any]]] = [
    (HISTOGRAM, [], Histogram),
    (NEURONS, ["count"], _neurons),
    (PROFILE, [], Profile),
]


def needed_for(columns: Sequence[str]) -> list[str]:
    """These columns, and those that pooling them takes."""
    asked = [f for f in (STATISTICS, HISTOGRAM, NEURONS, PROFILE) if set(f) & set(columns)]
    return list(dict.fromkeys(chain(columns, *asked, STATISTICS if NEURONS in asked else ())))


def pooled(table: pa.Table, starts: Array) -> dict[str, Any]:
    """The tensor columns of one row for each group of adjacent rows, given by its first."""
    columns: dict[str, Any] = {}
    if "count" in table.column_names:
        columns |= _statistics(table, starts)
    for names, further, summary in _LISTS:
        if names[0] in table.column_names:
            rows = zip(*(table[name].to_numpy() for name in names + further), strict=True)
            parts = [None if row[0] is None else summary(*row) for row in rows]
            wholes = [reduce(_both, group) for group in groups(parts, starts)]
            for place, name in enumerate(names):
                columns[name] = [None if whole is None else whole[place] for whole in wholes]
    if "fingerprint" in table.column_names:
        columns["fingerprint"] = _fingerprints(table["fingerprint"].to_numpy(), starts)
    if "tensor_file" in table.column_names:
        files = groups(table["tensor_file"].to_pylist(), starts)
        columns["tensor_file"] = [" ".join(group) if all(group) else None for group in files]
    return {name: pa.array(values, SCHEMA.field(name).type) for name, values in columns.items()}


def groups(values: list[Any], starts: Array) -> Iterator[list[Any]]:
    return (values[a:b] for a, b in zip(starts, [*starts[1:], len(values)], strict=True))


def _fingerprints(parts: Array, starts: Array) -> pa.Array:
    """Each place has its own weight, so that ranks which swap their batches are noticed."""
    weights = np.arange(len(parts)) - starts.repeat(np.diff(starts, append=len(parts))) + 1.0
    whole = np.add.reduceat(parts * weights, starts) / np.hypot.reduceat(weights, starts)
    return pa.array(whole.astype(np.float32), from_pandas=True)


def _both(first: Any, second: Any) -> Any:
    return None if first is None or second is None else first.pooled(second)


def _statistics(table: pa.Table, starts: Array) -> dict[str, Array]:
    """As `Moments.pooled`, for all groups at once. `hypot` keeps squares from overflowing."""
    part = {name: table[name].to_numpy() for name in STATISTICS}
    whole = {c: np.add.reduceat(part[c], starts) for c in ("count", "zeros", "nans", "infs")}
    low, high = np.fmin.reduceat(part["min"], starts), np.fmax.reduceat(part["max"], starts)
    sizes = np.diff(starts, append=table.num_rows)
    finite = part["count"] - part["nans"] - part["infs"]
    with np.errstate(invalid="ignore", over="ignore"):  # with nothing finite, the shares are NaN
        share = finite / np.add.reduceat(finite, starts).repeat(sizes)
        means, stds = (np.where(finite, part[name], 0) for name in ("mean", "std"))
        mean = np.where(low == high, low, np.add.reduceat(share * means, starts))
        offsets = np.where(finite, means - mean.repeat(sizes), 0)
        offsets -= np.add.reduceat(share * offsets, starts).repeat(sizes)  # the mean's rounding
        spread = np.sqrt(share) * np.hypot(stds, offsets)
        std, norm = (np.hypot.reduceat(values, starts) for values in (spread, part["norm"]))
    return whole | {"mean": mean, "std": std, "min": low, "max": high, "norm": norm}
