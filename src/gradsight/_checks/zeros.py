"""Gradients that arrive, and are all zeros."""

from collections.abc import Iterator
from functools import cache

from gradsight._checks.case import Case
from gradsight._checks.penalties import split_loss
from gradsight._checks.persistence import is_zero, lasting, span, trained
from gradsight._checks.routes import in_order, mention, receivers, users
from gradsight._core.errors import listing
from gradsight._core.findings import Finding
from gradsight._core.ops import Op, OpGraph
from gradsight._core.roles import Role
from gradsight._core.snapshot import Snapshot

_ZERO_CAUSES: dict[Role, tuple[str, str]] = {
    "relu": ("is off for every example", "Look at the biases and the scale of its inputs."),
    "clip": ("clips every element", "Widen the bounds, or compute the loss from logits."),
    "step": ("is constant in pieces", "Use a smooth stand-in, or a straight-through estimator."),
    "sigmoid": ("is saturated", "Scale the inputs and the initial weights down."),
    "tanh": ("is saturated", "Scale the inputs and the initial weights down."),
    "softmax": ("is saturated, or over one unit", "Look at its axis and the scale of its inputs."),
    "select": ("always takes the other branch", "Look at its condition."),
    "custom": ("has a custom gradient that gives zeros", "Look at that gradient."),
}


def zero_gradients(case: Case) -> Iterator[Finding]:
    ops = case.ops
    reached = receivers(ops, ops.losses) if ops.losses else ops.weights.keys()
    suspects = [n for n in trained(case) if n in reached and not ops.weights[n].is_restricted]
    terms = split_loss(ops)
    penalised = set(ops.upstream(terms.penalties)) if terms.data else set()
    fed = cache(lambda step: receivers(step.ops, split_loss(step.ops).data))

    def is_starved(step: Snapshot, name: str) -> bool:
        if name in penalised:
            return _data_gives_zeros(step, name, fed(step))
        return is_zero(step, name, "weight_grad") and not _cancels(step, name)

    names, steps = lasting(case, suspects, is_starved)
    if waiting := [name for name in names if _awaits_a_zero_weight(steps[-1], name)]:
        reason = "wait for a zero-initialised weight to move, which it did not in the steps seen"
        case.skip("no-gradient", f"the zero gradients of {listing(waiting)} {reason}")
    if not (names := [name for name in names if name not in waiting]):
        return
    op = where_it_vanishes(ops, names[0])
    cause, fix = "", "Look for a factor or a mask of 0, or a loss that ignores the prediction."
    if op is not None:
        why, fix = _ZERO_CAUSES.get(op.role, ("has a factor of 0, or terms that cancel", fix))
        cause = f" It vanishes at {mention(op)}, which {why}."
    aside = "" if penalised.isdisjoint(names) else ", a penalty's aside,"
    # A margin that every example meets, or an exact fit, leaves nothing to learn from this batch.
    is_fitted = case.first.loss == 0 and op is not None and op.role in ("relu", "clip", "square")
    yield Finding(
        "no-gradient",
        "note" if is_fitted or (case.first.loss == 0 and case.first.step > 0) else "error",
        names[0],
        f"The gradient of {listing(names)}{aside} is all zeros {span(steps)}.{cause}",
        fix,
        source=op.source if op else None,
    )


def _cancels(step: Snapshot, name: str) -> bool:
    """Whether it is a shift that makes no difference, as before batch norm or a softmax."""
    assert step.ops
    sums = [
        op
        for op in users(step.ops, name)
        if op.role in ("add", "subtract", "batch_norm")
        or (op.role in ("product", "convolution") and name in op.inputs[2:])  # a fused bias
    ]
    arriving = (step.ops.gradient(op.outputs[0]) for op in sums if op.name in step.ops.forward)
    return any(gradient is None or gradient.any() for gradient in arriving)


def _data_gives_zeros(step: Snapshot, name: str, fed: set[str]) -> bool:
    """Whether every op that brings the weight together with data gets a gradient of zeros."""
    ops = step.ops
    assert ops
    results = {output for op in users(ops, name) for output in op.outputs}
    arriving = [ops.gradient(x) for x in results & fed]
    return bool(arriving) and all(each is not None and not each.any() for each in arriving)


def where_it_vanishes(ops: OpGraph, name: str) -> Op | None:
    """The first op after the weight whose result does get a gradient."""
    route = ops.downstream([name]) & receivers(ops, split_loss(ops).data or ops.losses)
    made = (ops.producers[each] for each in route)
    for op in in_order(ops, (op for op in made if op.role not in ("weight", "copy"))):
        gradients = (ops.gradient(output) for output in op.outputs)
        if any(gradient is not None and gradient.any() for gradient in gradients):
            return op
    return None


def _awaits_a_zero_weight(step: Snapshot, name: str) -> bool:
    """Whether the gradient is multiplied by zeros from a weight that is itself learning."""
    ops = step.ops
    assert ops
    op = where_it_vanishes(ops, name)
    factors = [x for x in (op.inputs if op else ()) if x in ops.values and not ops.values[x].any()]
    return any(
        is_zero(step, other, "weight")
        and (other, "weight_grad") in step
        and step[other, "weight_grad"].any()
        for other in ops.weights.keys() & ops.upstream(factors)
    )
