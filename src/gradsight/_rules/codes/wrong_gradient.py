"""wrong-gradient: backpropagation disagrees with finite differences in float64."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from gradsight._core.errors import listing
from gradsight._core.ops import Op, OpGraph, tensors_of
from ..evidence.step.differences import DOUBLE, SINGLE, Point, Precision, Verdict, scale_of
from ..evidence.step.narrowing import Culprit, Paths, narrow
from ..registry import CannotJudge, Case, Finding, Findings, Rule

RULE = Rule("wrong-gradient")

# The backward pass has constants of its own, which were rounded to these dtypes.
_TOLERANCES = {"float16": 2e-3, "bfloat16": 2e-2}
_BYTES_FOR_AN_ELEMENT = 80  # ten float64 copies: its values, gradients and moves at two points
_UNCLEAR = {
    "faint": "their gradients are too small for differences to measure",
    "rough": "the loss has kinks, jumps or noise at every step size",
}


@RULE.on_step(40)
def in_step(case: Case) -> Findings:
    ops, paths = case.ops, Paths(case.ops)
    weights = [name for name in ops.weights if ops.gradients.get(name)]
    if not ops.losses:
        raise CannotJudge("the loss is not known")
    if not weights:
        return
    terms = tensors_of(term for name in weights for term in ops.gradients[name])
    if not all(np.isfinite(ops.values[t]).all() for t in [*ops.losses, *terms] if t in ops.values):
        raise CannotJudge("the loss or a gradient is not finite")
    _note_escapes(case, paths)
    weights = _weights_that_fit(case, weights)
    with np.errstate(all="ignore"):
        point, verdicts = _measure(case, paths, weights)
        findings = list(_explain(case, paths, point, verdicts))
    yield from findings


def _weights_that_fit(case: Case, weights: list[str]) -> list[str]:
    """The weights that memory has room to check.

    The smallest go first: a bias's gradient comes through the same ops as its kernel's.
    """
    sizes = {x: math.prod(n or 1 for n in case.ops.specs[x].shape or ()) for x in weights}
    order, room = sorted(weights, key=sizes.__getitem__), case.budget.memory_left
    totals = accumulate(sizes[name] * _BYTES_FOR_AN_ELEMENT for name in order)
    chosen = {x for x, total in zip(order, totals, strict=True) if total < room - case.float64_size}
    if not chosen:
        raise CannotJudge(f"it takes the step in float64, and {case.budget.lack_of_memory}")
    if large := [name for name in weights if name not in chosen]:
        case.skip(RULE.code, f"{listing(large)}: {case.budget.lack_of_memory}")
    return [name for name in weights if name in chosen]


def _measure(case: Case, paths: Paths, weights: list[str]) -> tuple[Point, dict[str, Verdict]]:
    """A verdict on each weight's gradient, and the point at which to narrow a wrong one down.

    A gradient is wrong if it is wrong beside the real weights, and not right at them either. The
    first test leaves exact kinks behind, as at a ReLU of 0. The second clears a backward pass that
    took values through NumPy, which are only right where they were taken.
    """
    ops, float64 = case.ops, case.float64
    precisions = _precisions(case, paths, weights)
    real = float64.evaluate(weights, {})
    random = np.random.default_rng(1)
    nearby = {
        name: w + precisions[name].jitter * scale_of(w) * random.standard_normal(np.shape(w))
        for name, w in real.items()
    }
    point = Point(ops, float64, nearby, paths.held, precisions)
    verdicts = dict.fromkeys(weights, Verdict("rough"))
    with case.budget.half_of_the_time():  # a mismatch has yet to be confirmed and narrowed down
        verdicts = point.sift(weights) if point.is_finite else verdicts
    doubted = [name for name in weights if verdicts[name].kind in ("wrong", "rough")]
    if doubted and (exact := Point(ops, float64, real, paths.held, precisions)).is_finite:
        with case.budget.half_of_the_time():
            second = exact.sift(doubted)
        verdicts |= {name: x for name, x in second.items() if x.kind in ("right", "late")}
        wrong = [name for name in doubted if verdicts[name].kind == "wrong"]
        if ops.escapes and all(second[name].kind == "wrong" for name in wrong):
            return exact, verdicts | {name: second[name] for name in wrong}
    return point, verdicts


def _precisions(case: Case, paths: Paths, weights: Sequence[str]) -> dict[str, Precision]:
    ops, coarse = case.ops, [case.ops.ops[name] for name in case.float64.coarse]
    dtypes = {ops.specs[tensor].dtype for tensor in paths.tensors}
    least = max(_TOLERANCES.get(dtype, 0) for dtype in {*dtypes, ""})
    double, single = (p._replace(tolerance=max(p.tolerance, least)) for p in (DOUBLE, SINGLE))
    if "bfloat16" in dtypes:
        case.skip(RULE.code, f"errors below {least:.0%}, which bfloat16's own constants can cause")
    rounded = paths.before(tensor for op in coarse for tensor in op.inputs)
    if affected := [name for name in weights if name in rounded]:
        case.skip(
            RULE.code,
            f"{listing(affected)} were checked in float32 only, to {single.tolerance:.1%}, "
            f"since {listing(dict.fromkeys(op.type for op in coarse))} cannot run in float64",
        )
    return defaultdict(lambda: double, dict.fromkeys(rounded, single))


def _note_escapes(case: Case, paths: Paths) -> None:
    """A value that left through NumPy and came back is a constant to both sides of the check."""
    ops = case.ops
    order = {name: place for place, name in enumerate(ops.ops)}
    constants = [t for t in ops.forward if ops.producers[t].role == "constant"]
    trained = ops.downstream(ops.weights) - ops.downstream(paths.stops) | set(paths.tensors)
    for tensor in [t for t in ops.escapes if t in trained and t not in paths.stops]:
        if any(op.role == "custom" for op in ops.consumers[tensor]):
            continue
        left = order[ops.producers[tensor].name]
        later = [t for t in constants if order[ops.producers[t].name] > left]
        if any(_may_be_made_from(ops, constant, tensor) for constant in later):
            where = f" at {ops.escapes[tensor]}" if ops.escapes[tensor] else ""
            reason = f"any path through NumPy from {tensor!r}, which was read out{where}"
            case.skip(RULE.code, f"{reason} and may have come back as a constant")


def _may_be_made_from(ops: OpGraph, constant: str, tensor: str) -> bool:
    """Most scalars are written in the code, so one counts only where a scalar left."""
    spec = ops.specs[constant]
    is_used = any(op.role != "custom" for op in ops.consumers[constant])
    return spec.is_float and is_used and bool(spec.shape or not ops.specs[tensor].shape)


def _explain(case: Case, paths: Paths, point: Point, verdicts: dict[str, Verdict]) -> Findings:
    ops = case.ops
    for kind, reason in (_UNCLEAR | {"late": case.budget.lack_of_time}).items():
        if unclear := [name for name, each in verdicts.items() if each.kind == kind]:
            case.skip(RULE.code, f"{listing(unclear)}: {reason}")
    unheld = set(paths.stops).difference(paths.held)
    unheld.update(t for name in case.float64.stopping for t in ops.ops[name].outputs)
    waiting = [name for name, each in verdicts.items() if each.kind == "wrong"]
    while waiting:
        weight = waiting[-1]  # the nearest to the loss, as a rule, so it has the least to search
        culprit = narrow(ops, paths, point, weight, verdicts[weight])
        op = culprit.op
        reached = paths.before([culprit.tensor, *(op.inputs if op.role == "custom" else ())])
        affected = [name for name in waiting if name in reached or name == weight]
        waiting = [name for name in waiting if name not in affected]
        if op.role == "random":
            case.skip(RULE.code, f"{listing(affected)} get a gradient through the draw {op.name!r}")
        elif _is_straight_through(ops, paths, point, culprit):
            case.skip(RULE.code, f"{listing(affected)} lie before the straight-through {op.name!r}")
            yield _straight_through(op, affected)
        elif _may_be_stopped(ops, paths, culprit, unheld):
            case.skip(
                RULE.code, f"{listing(affected)}: a loop or a call stops part of their gradient"
            )
        else:
            yield _mismatch(culprit, affected)


def _is_straight_through(ops: OpGraph, paths: Paths, point: Point, culprit: Culprit) -> bool:
    results = paths.results(culprit.op)
    is_known = bool(results) and all(tensor in ops.values for tensor in results)
    if not (is_known and culprit.verdict.claimed):
        return False
    # An op that stores its input gives back a token, which is flat too.
    is_elementwise = ops.specs[results[0]].shape == ops.specs[culprit.tensor].shape
    may_quantize = is_elementwise or culprit.op.role == "custom"
    return may_quantize and point.is_flat(culprit.tensor, results)


def _may_be_stopped(ops: OpGraph, paths: Paths, culprit: Culprit, unheld: set[str]) -> bool:
    """Whether a stop that could not be held still may be all that is amiss."""
    if culprit.op.role == "custom" and all(t in ops.values for t in paths.results(culprit.op)):
        return False
    return not unheld.isdisjoint(paths.after(culprit.tensor))


def _described(op: Op) -> str:
    function = op.attributes.get("name") if op.role == "custom" else None
    kind = "the custom gradient" if op.role == "custom" else f"the {op.type} op"
    return f"{kind} {function or op.name!r}" + (f" in {op.layer!r}" if op.layer else "")


def _straight_through(op: Op, weights: Sequence[str]) -> Finding:
    message = (
        f"The result of {_described(op)} is constant in pieces, yet it passes a gradient, as a "
        f"straight-through estimator does. Differences cannot confirm it for {listing(weights)}."
    )
    fix = "Nothing, if that is meant."
    return RULE.finding("note", op.layer or op.name, message, fix, source=op.source)


def _mismatch(culprit: Culprit, weights: Sequence[str]) -> Finding:
    op, claimed, measured = culprit.op, culprit.verdict.claimed, culprit.verdict.measured
    if claimed and measured:
        evidence = f"{claimed / measured:.4g} times the slope that finite differences measure"
    elif measured:
        evidence = "no slope, where finite differences measure one"
    else:
        evidence = "a slope, where finite differences measure none"
    place = "through" if culprit.is_certain else "at or near"
    message = (
        f"Backpropagation {place} {_described(op)} gives {evidence}. "
        f"So the gradients of {listing(weights)} are wrong."
    )
    if op.role == "custom":
        fix = (
            "Return the incoming gradient times the function's derivative, for each argument. "
            f"If it differs on purpose, as in gradient reversal, pass ignore={RULE.code!r}."
        )
    else:
        fix = "Give the op its true gradient, or write it with ops that have one."
    return RULE.finding("error", op.layer or op.name, message, fix, source=op.source)
