"""Tells a loss's penalties from its data terms."""

from typing import NamedTuple

import numpy as np

from gradsight._core.ops import Op, OpGraph
from gradsight._core.walk import reachable

_ADDITIVE = ("add", "subtract", "negate", "copy", "move", "sum", "mean")
# With these alone a term is a bias, or a likelihood's log-variance, and measures no weight's size.
_NO_NORM = (*_ADDITIVE, "weight", "multiply", "divide", "exp", "log", "softplus", "clip")


class Terms(NamedTuple):
    data: list[str]
    penalties: list[str]


def split_loss(ops: OpGraph) -> Terms:
    """The summands of the loss. A penalty is a norm of weights, and depends on no data."""
    of_data = ops.downstream(name for name in ops.forward if _is_data(ops, name))
    of_weights = ops.downstream(ops.weights)

    def summands(name: str) -> list[str]:
        op = ops.producers[name]
        varying = [each for each in op.inputs if each in of_weights]
        is_scaling = op.role in ("multiply", "divide") and len(varying) == 1
        return varying if name in of_data and (op.role in _ADDITIVE or is_scaling) else []

    def is_norm(op: Op) -> bool:
        is_square = op.role == "multiply" and of_weights.issuperset(op.inputs)
        return is_square or op.role not in _NO_NORM

    terms = Terms([], [])
    for name in reachable(ops.losses, summands):
        if name in of_weights and not summands(name):
            is_penalty = name not in of_data and _size(ops, name) == 1
            made = (ops.producers[each] for each in ops.upstream([name]) if each in of_weights)
            (terms.penalties if is_penalty and any(map(is_norm, made)) else terms.data).append(name)
    return terms


def _is_data(ops: OpGraph, name: str) -> bool:
    """Data may also be baked in, as an array of constants or the rows to look up."""
    role = ops.producers[name].role
    if role in ("constant", "input") and ops.specs[name].is_float:
        return _size(ops, name) != 1  # a single number is a factor, even if it is fed
    return role in ("input", "random", "lookup")


def _size(ops: OpGraph, name: str) -> int | None:
    shape = ops.values[name].shape if name in ops.values else ops.specs[name].shape
    return None if shape is None or None in shape else int(np.prod(np.array(shape)))
