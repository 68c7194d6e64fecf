"""Tests that pick tensors out of a step, called as tfdbg calls them."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from gradsight._core.snapshot import Snapshot
from gradsight._core.tensors import Array

NON_FINITE = "has_inf_or_nan"


class Datum(NamedTuple):
    """Says which tensor a filter is looking at."""

    node_name: str
    output_slot: int

    @property
    def tensor_name(self) -> str:
        return f"{self.node_name}:{self.output_slot}"


Filter = Callable[[Datum, Array], Any]


def has_inf_or_nan(datum: Datum, tensor: Array) -> bool:
    return tensor.dtype.kind not in "biuOSU" and not np.isfinite(tensor).all()


def passing(snapshot: Snapshot, test: Filter) -> Iterator[str]:
    """The ops' outputs that pass, at any iteration, in the order in which they were made."""
    if not (ops := snapshot.ops):
        return
    for op in ops.ops.values():
        for slot, name in enumerate(op.outputs):
            values = [ops.values[name]] if name in ops.values else ops.iterations.get(name, ())
            if test is has_inf_or_nan and (summary := ops.summaries.get(name)):
                if not summary.moments.is_finite:
                    yield name
            elif any(test(Datum(op.name, slot), value) for value in values):
                yield name
