"""Follows a NaN or an Inf into the loop or branch that it came out of."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gradsight._core.ops import Op, OpGraph
from gradsight._core.tensors import Array
from gradsight._core.walk import reachable


class Moment(NamedTuple):
    op: Op
    iteration: int | None  # counted as the op ran, from 0
    ops: OpGraph  # with the values that a loop's tensors had just then


def first_inside(ops: OpGraph, outer: Op) -> Moment | None:
    """Where the trouble began, if that is in a loop or branch just behind this op."""
    made = [
        (not np.isnan(value).any(), time, name)
        for name in _hidden_behind(ops, outer)
        if ops.specs[name].is_float
        for time, value in zip(ops.times.get(name, ()), _series(ops, name), strict=False)
        if not np.isfinite(value).all()
    ]
    if not made:
        return None
    # From the first NaN back through the Infs that made it, and so past any mask that did not.
    _, time, name = min(made)
    while earlier := min(_bad_inputs(ops, ops.producers[name], time), default=None):
        time, name = earlier
    op, iteration = ops.producers[name], ops.times[name].index(time)
    values = {x: ops.iterations[x][at] for x in ops.iterations if (at := _at(ops, x, time)) >= 0}
    if forward := ops.ops.get(op.differentiates or ""):
        # A backward loop takes the iterations in reverse.
        for source in ops.iterations.keys() & forward.inputs:
            values.pop(source, None)
            if len(ops.iterations[source]) == len(ops.times[name]):
                values[source] = ops.iterations[source][-1 - iteration]
    then = replace(ops, values=ops.values | values)
    return Moment(op, iteration if name in ops.iterations else None, then)


def _hidden_behind(ops: OpGraph, outer: Op) -> list[str]:
    outline = ops.outline or ops
    held: dict[str | None, list[str]] = defaultdict(list)
    for op in ops.ops.values():
        held[op.within] += op.outputs

    def hidden(op: Op) -> list[str]:
        names = [*op.inputs, *held[op.name]]
        return [x for x in names if x not in outline.values and x not in outline.summaries]

    return reachable(hidden(ops.ops[outer.name]), lambda name: hidden(ops.producers[name]))


def _bad_inputs(ops: OpGraph, op: Op, time: int) -> Iterator[tuple[int, str]]:
    if op.role in ("softmax", "log_softmax"):  # its -inf is a mask
        return
    for name in op.inputs:
        at = _at(ops, name, time - 1)
        is_computed = ops.specs[name].is_float and ops.producers[name].role != "constant"
        if at >= 0 and is_computed and not np.isfinite(_series(ops, name)[at]).all():
            yield ops.times[name][at], name


def _series(ops: OpGraph, name: str) -> Sequence[Array]:
    return [ops.values[name]] if name in ops.values else ops.iterations.get(name, ())


def _at(ops: OpGraph, name: str, time: int) -> int:
    """Which of the tensor's values was the latest at this time. -1 if there was none."""
    return bisect_right(ops.times.get(name, ()), time) - 1 if _series(ops, name) else -1
