"""Tells a loss's penalties from its data terms, and weighs them against each other."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gradsight._checks.case import Case
from gradsight._checks.routes import in_order
from gradsight._core.findings import Finding, Severity
from gradsight._core.ops import Op, OpGraph
from gradsight._core.tensors import Array
from gradsight._core.walk import reachable

# The least ratio of penalty to data term, and the data term's greatest share of the gradient. Both
# must hold: weight decay on a large network is often the greater value, yet hardly steers a step.
_LIMITS: dict[Severity, tuple[float, float]] = {"error": (10, 0.02), "warning": (2, 0.2)}
# The length of the probe, relative to the weights. Float64 leaves ten digits at this length.
_PROBE = 1e-6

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


def penalty_dominates(case: Case) -> Iterator[Finding]:
    ops, step = case.ops, case.first
    terms = split_loss(ops)
    if not (terms.data and terms.penalties):
        return
    values = case.float64.evaluate(terms.penalties, {})
    without = {name: np.zeros_like(values[name]) for name in terms.penalties}

    def loss(given: dict[str, Array]) -> float:
        found = case.float64.evaluate(ops.losses, given)
        return sum(float(found[name].sum()) for name in ops.losses) / ops.loss_scale

    data = loss(without)
    penalty = loss({}) - data
    if not penalty > _LIMITS["warning"][0] * abs(data):
        return
    names = [name for name in step.names("weight_grad") if name in ops.weights]
    weights = {name: step[name, "weight"].astype(np.float64) for name in names}
    slopes = {name: step[name, "weight_grad"].astype(np.float64) for name in names}
    if not (steepness := _norm(slopes)):
        return
    length = _PROBE * _norm(weights) / steepness
    up, down = ({n: weights[n] + s * slopes[n] for n in names} for s in (length, -length))
    share = (loss(up | without) - loss(down | without)) / (loss(up) - loss(down))
    for severity, (ratio, most) in _LIMITS.items():
        if penalty > ratio * abs(data) and abs(share) < most:
            inside = set(ops.upstream(terms.penalties))
            op = in_order(ops, (ops.producers[name] for name in terms.penalties))[0]
            yield Finding(
                "penalty-dominates",
                severity,
                max((n for n in names if n in inside), key=lambda n: _norm({n: slopes[n]})),
                f"Regularisation adds {penalty:.3g} to the loss, and the data {data:.3g}. The "
                f"data accounts for {abs(share):.1%} of the descent along the gradient, so "
                "training mostly shrinks the weights.",
                "Lower the regularisation factor. For L2, 1e-5 to 1e-3 is usual.",
                source=op.source,
            )
            return


def _is_data(ops: OpGraph, name: str) -> bool:
    """Data may also be baked in, as an array of constants or the rows to look up."""
    role = ops.producers[name].role
    if role in ("constant", "input") and ops.specs[name].is_float:
        return _size(ops, name) != 1  # a single number is a factor, even if it is fed
    return role in ("input", "random", "lookup")


def _size(ops: OpGraph, name: str) -> int | None:
    shape = ops.values[name].shape if name in ops.values else ops.specs[name].shape
    return None if shape is None or None in shape else int(np.prod(np.array(shape)))


def _norm(arrays: dict[str, Array]) -> float:
    return float(np.sqrt(sum(np.vdot(each, each) for each in arrays.values())))
