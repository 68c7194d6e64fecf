"""non-finite: the first NaN or Inf, and where it arose."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, get_args

import numpy as np
import pyarrow.compute as pc

from gradsight._core.errors import counted
from gradsight._core.ops import Op, OpGraph, tensors_of
from gradsight._core.roles import Role
from gradsight._core.snapshot import Snapshot
from gradsight._core.tensors import INPUT, KINDS, TARGET
from gradsight._core.walk import reachable
from gradsight._stats.moments import Moments
from ..evidence.step.inside import Moment, first_inside
from ..evidence.step.routes import in_order, mention, users
from ..registry import Case, Finding, Findings, History, Rule

RULE = Rule(
    "non-finite",
    symptom="runaway",
    explains=["stuck"],
    is_damage=True,
    comes_first=lambda finding: (finding.name or "").startswith((INPUT, TARGET)),
)

# An update can push a weight out of a function's domain, which only a later step shows.
_STEPS = 3

_FIXES: dict[Role, str] = {
    "input": "Clean the data: drop or fill in the missing and infinite values.",
    "weight": "Look at its initialiser, or at the checkpoint or the step that last changed it.",
    "constant": "Look at how it is computed. For a mask, use a large finite number such as -1e9.",
    "log": "Keep the argument above 0, as in log(x + 1e-7), or compute the loss from logits.",
    "log1p": "Keep the argument above -1, or compute the loss from logits.",
    "root": "Keep the argument above 0, as in sqrt(x + 1e-12): at 0 the slope is infinite. That "
    "holds for a norm or a standard deviation too.",
    "divide": "Keep the divisor away from 0, as in x / (y + 1e-7).",
    "exp": "Subtract the maximum first, or use softplus, logsumexp or a loss on logits.",
    "mean": "Make sure that it is never taken over no elements.",
    "sparse_softmax_loss": "Keep the labels from 0 to the number of classes less one.",
}
_ANY_FIX = "Keep its inputs in its domain. If they are huge, scale the data or lower the rate."
_BRANCH_FIX = (
    "The unused branch of a where is differentiated too, and 0 times Inf or NaN is NaN. Make the "
    "input safe first: where(ok, f(where(ok, x, 1.0)), other)."
)
_MASK_FIX = "Leave one position of each row unmasked, or mask with a finite number such as -1e9."
_UPDATE_FIX = "Look at the optimizer's rate, epsilon and state, and at what is done to gradients."
_ELEMENTWISE = set(get_args(Role)) - {"select", "product", "convolution", "sum", "mean", "shape"}

_SOME = range(1, 2**62)  # as a filter on a count: at least one
# Loss scaling halves its scale at each skip. After this many in a row, no scale would have helped.
_HOPELESS_SKIPS = 32
_COLUMNS = ["count", "nans", "infs"]
_FORWARD, _BACKWARD = ("activation", "state"), ("activation_grad", "state_grad", "weight_grad")
Row = dict[str, Any]


@RULE.on_step(10, despite_non_finite=True)
def in_step(case: Case) -> Findings:
    for later in range(_STEPS):
        if (step := case.step(later)) is None:
            return
        # Steps are taken until one is not skipped. So if it still is, no loss scale cures it.
        is_stuck = bool(step.scalars.get("skipped")) and case.step(later + 1) is not None
        if found := _locate(step) if is_stuck else first_non_finite(step):
            when = f" That is after {counted(later, 'update')} on this batch." if later else ""
            yield replace(found, message=found.message + when)
            return


def first_non_finite(snapshot: Snapshot) -> Finding | None:
    """The origin of a NaN or Inf that reaches the loss, a weight's gradient or an update."""
    if snapshot.scalars.get("skipped") and np.isfinite(snapshot.loss or 0):
        return None
    return _locate(snapshot)


def origin_of(snapshot: Snapshot) -> Op | None:
    """The op whose output is the first at fault."""
    _, kind = next(_harmed(snapshot), (None, None))
    return _origin(snapshot.ops, kind) if snapshot.ops and kind else None


def _locate(step: Snapshot) -> Finding | None:
    harmed = next(_harmed(step), None)
    if harmed is None:
        return None
    victim, kind = harmed
    if kind == "loss":
        what = "the loss"
    else:
        what = f"the {'gradient' if kind == 'weight_grad' else 'update'} of {victim!r}"
    if step.ops and (origin := _origin(step.ops.outline or step.ops, kind)):
        inside = first_inside(step.ops, origin) if step.ops.times else None
        op, iteration, ops = inside or Moment(origin, None, step.ops)
        blamed, message, fix = _explain(ops, op, kind)
        if iteration is not None:
            loop = "the backward loop" if op.is_backward else "its loop"
            message += f" That is at iteration {iteration} of {loop}, counting from 0."
        message = f"{message} It reaches {what}."
        return RULE.finding("error", blamed.name, message, fix, step.step, blamed.source)
    message = f"NaN or Inf is in {what}, and no op that was seen made it."
    fix = _UPDATE_FIX if kind == "update" else _ANY_FIX
    return RULE.finding("error", victim, message, fix, step.step)


def _harmed(step: Snapshot) -> Iterator[tuple[str, str]]:
    """The name and kind of each non-finite loss, weight's gradient and update."""
    if not np.isfinite(step.loss or 0):
        yield "loss", "loss"
    unkept = set(step.unkept)
    for kind in ("weight_grad", "update"):
        for name in step.names(kind):
            if (name, kind) in unkept:
                is_finite = step.summary(name, kind).moments.is_finite
            else:
                is_finite = np.isfinite(step[name, kind]).all()
            if not is_finite:
                yield name, kind


def _origin(ops: OpGraph, harmed: str) -> Op | None:
    """The earliest op on an unbroken trail of non-finite values. A mask's ends at its softmax."""

    def suspects(names: list[str]) -> list[str]:
        floats = [name for name in names if ops.specs[name].is_float]
        bad = [name for name in floats if _is_bad(ops, name)]
        with_nan = [name for name in bad if _has_nan(ops, name)]
        return with_nan or bad or [name for name in floats if not _is_known(ops, name)]

    def sources(name: str) -> list[str]:
        op = ops.producers[name]
        return [] if op.role == "shape" or _is_masked_out(ops, op) else suspects(list(op.inputs))

    ends = list(ops.losses)
    if harmed != "loss":
        ends = [x for name in ops.weights for x in tensors_of(ops.gradients.get(name, ()))]
    if harmed == "update":
        ends += [x for op in ops.ops.values() if op.role == "write" for x in op.inputs]
        ends += ops.weights
    trail = reachable((name for end in ends for name in suspects([end])), sources)
    made = in_order(ops, (ops.producers[x] for x in trail if _is_bad(ops, x)))
    # An infinite constant is written on purpose, so the fault lies with the op that trips on it.
    if made and made[0].role == "constant" and not _makes_nan(ops, made[0]):
        return next((op for op in made if _makes_nan(ops, op)), made[0])
    return made[0] if made else None


def _explain(ops: OpGraph, op: Op, harmed: str) -> tuple[Op, str, str]:
    """The op to blame, the evidence and the fix."""
    made = "NaN" if _makes_nan(ops, op) else "Inf"
    if op.role in ("input", "weight", "constant"):
        evidence = _summary(ops, op.outputs[0])
        message = f"The {op.role} already holds {made}: {evidence}."
        if op.role == "constant" and (takers := ops.consumers[op.outputs[0]]):
            message += f" {mention(takers[0])} takes it in."  # a constant has no line of its own
        return op, message, _FIXES[op.role]
    if _is_masked_out(ops, op):
        return op, f"{mention(op)} made NaN, as a whole row is masked with -inf.", _MASK_FIX
    blamed = ops.ops.get(op.differentiates or "", op)
    inputs = "; ".join(_summary(ops, x) for x in blamed.inputs if _is_known(ops, x)) or "not kept"
    if blamed is op:
        where = "in the backward pass" if op.is_backward else "in the forward pass"
        where = "in the update" if harmed == "update" else where
        message = f"{mention(op)} made {made} {where}. Its inputs: {inputs}."
    else:
        message = (
            f"The gradient of {mention(blamed)} made {made} in the backward pass, in {op.name!r}. "
            f"The forward op's inputs: {inputs}."
        )
    if harmed == "update":
        return blamed, message, _UPDATE_FIX
    fix = _FIXES.get(blamed.role, _ANY_FIX)
    is_branch = any(each.role == "select" for each in users(ops, blamed.name, _ELEMENTWISE))
    return blamed, message, f"{_BRANCH_FIX} {fix}" if is_branch and harmed != "loss" else fix


def _is_masked_out(ops: OpGraph, op: Op) -> bool:
    if op.role not in ("softmax", "log_softmax") or op.inputs[0] not in ops.values:
        return False
    scores = ops.values[op.inputs[0]]
    return bool(np.isneginf(scores).all(axis=-1).any() and not np.isnan(scores).any())


def _is_known(ops: OpGraph, name: str) -> bool:
    return name in ops.values or name in ops.summaries


def _is_bad(ops: OpGraph, name: str) -> bool:
    if summary := ops.summaries.get(name):
        return not summary.moments.is_finite
    return name in ops.values and not np.isfinite(ops.values[name]).all()


def _has_nan(ops: OpGraph, name: str) -> bool:
    if summary := ops.summaries.get(name):
        return bool(summary.moments.nans)
    return name in ops.values and bool(np.isnan(ops.values[name]).any())


def _makes_nan(ops: OpGraph, op: Op) -> bool:
    return any(_has_nan(ops, name) for name in op.outputs if ops.specs[name].is_float)


def _summary(ops: OpGraph, name: str) -> str:
    spec = ops.specs[name]
    if not (_is_known(ops, name) and (spec.is_float or "int" in spec.dtype)):
        return repr(name)
    values = ops.values.get(name)
    moments = ops.summaries[name].moments if values is None else Moments.of(values)
    parts = [f"{name!r} of shape {spec.shape if values is None else values.shape}"]
    if moments.finite:
        parts.append(f"from {moments.min:.3g} to {moments.max:.3g}")
    counts = {"zero": moments.zeros, "NaN": moments.nans, "Inf": moments.infs}
    parts += [f"{count} {kind}" for kind, count in counts.items() if count]
    return ", ".join(parts)


@RULE.on_run(130)
def in_run(history: History) -> Findings:
    caught = [each for each in history.incidents if each.cause == "non-finite"]
    if any(each.finding.name for each in caught):
        yield from history.findings_of_incidents("non-finite")
    else:
        yield from list(_from_statistics(history)) or history.findings_of_incidents("non-finite")


def _from_statistics(history: History) -> Findings:
    steps, losses = history.scalar("loss")
    excused = _excused(history)
    bad_losses = np.setdiff1d(steps[~np.isfinite(losses)], excused).tolist()
    step = _first_recorded(history, excused)
    if step is None and not bad_losses:
        return
    began = min(bad_losses[:1] + ([] if step is None else [step]))
    row = None if step is None else _first_row(history, step, step in bad_losses)
    if row is None or (row["kind"] not in _FORWARD and began in bad_losses and began == step):
        name = None if row is None else row["name"]
        message = "The loss is the first value that is NaN or Inf: no recorded layer's output is."
        fix = (
            "Look in the loss for a log, root or division at 0, and in the targets for NaN. Give "
            "the loss logits, not probabilities."
        )
        if began not in history.recorded:
            message = "The loss is NaN or Inf, at a step whose tensors were not recorded."
            fix = "Watch with incidents=3, or with every=1, to see where it arises."
        if row is not None and row["kind"] == "weight":
            message, fix = _describe(row), _fix(row)
    else:
        name, message, fix = row["name"], _describe(row), _fix(row)
    if step is not None and (step > began or _is_inherited(history, row)):
        message += f" That is at step {step}; it arose at a step whose tensors were not recorded."
        fix += " Watch with every=1 to see where it arises."
    if bad_losses:
        message += f" The loss is NaN or Inf at {len(bad_losses)} of {len(steps)} steps."
    call = history.wording.check_arguments
    fix += f" gs.check({call}) on the failing batch names the op and its line."
    yield RULE.finding("error", name, message, fix, began)


def _excused(history: History) -> list[int]:
    """The steps that loss scaling skipped, unless it never recovers."""
    skipped = history.scalar("skipped").values > 0
    is_hopeless = len(skipped) >= _HOPELESS_SKIPS and skipped[-_HOPELESS_SKIPS:].all()
    # How many in a row were skipped at the end.
    endless = int(np.argmin(np.append(skipped[::-1], False))) if is_hopeless else 0
    return [int(step) for step in history.skipped[: len(history.skipped) - endless]]


def _first_recorded(history: History, excused: list[int]) -> int | None:
    # An Inf in a layer's output may be a mask. If it does harm, the gradients show that.
    searches: list[dict[str, Any]] = [
        {"nans": _SOME, "kind": KINDS},
        {"infs": _SOME, "kind": ["weight_grad", "update"]},
    ]
    firsts = []
    for wanted in searches:
        # A NaN may lie in one rank's shard alone.
        for table in history.reader.batches_of_ranks([], **wanted):
            if len(steps := np.setdiff1d(table["step"].to_numpy(), excused)):
                firsts.append(int(steps[0]))
                if history.description.world_size == 1:
                    break
    return min(firsts, default=None)


def _first_row(history: History, step: int, is_loss_bad: bool) -> Row | None:
    """The first in the order of computing: weights, forward, backward, updates."""
    table = history.reader.read([*_COLUMNS, "max"], kind=KINDS, step=[step])
    rows = table.filter((pc.field("nans") > 0) | (pc.field("infs") > 0)).to_pylist()
    places = {name: place for place, name in enumerate(history.description.names())}

    def turn(row: Row) -> tuple[int, int, int]:
        place, kind = places.get(row["name"], 0), row["kind"]
        if kind in _FORWARD:
            return (0 if row["name"].startswith((INPUT, TARGET)) else 2), place, 0
        if kind in _BACKWARD:
            owner = places.get((history.weight(row["name"]).layer or ""), place)
            return 3, -owner, _BACKWARD.index(kind)
        return (1 if kind == "weight" else 4), place, 0

    def is_mask(row: Row) -> bool:
        if row["kind"] not in _FORWARD or row["nans"]:
            return False
        series = history.series(row["name"], row["kind"])
        was_harmless = series is not None and series.infs[series.steps < step].any()
        return bool(was_harmless or not is_loss_bad)

    return min((row for row in rows if not is_mask(row)), key=turn, default=None)


def _is_inherited(history: History, row: Row | None) -> bool:
    return row is not None and row["kind"] == "weight" and row["step"] > history.recorded[0]


def _describe(row: Row) -> str:
    counts = [f"{row[c]} {word}" for c, word in (("nans", "NaN"), ("infs", "Inf")) if row[c]]
    way = "the forward pass" if row["kind"] in _FORWARD else "the backward pass"
    where = f", the first in {way}" if row["kind"] in _FORWARD + _BACKWARD else ""
    return (
        f"The {row['kind']} of {row['name']!r} has {' and '.join(counts)} among its "
        f"{row['count']} values{where}."
    )


def _fix(row: Row) -> str:
    if row["name"].startswith((INPUT, TARGET)):
        return "Drop or fill missing values, and see that scaling does not divide by a spread of 0."
    if row["kind"] in _FORWARD:
        return "Look in and just before it for an overflow, or a log, root or division at 0."
    if row["kind"] in _BACKWARD:
        return (
            "Look just after it for a root, norm or power at 0, whose slope is infinite, or for a "
            "`where` that hides a NaN. Add a small epsilon inside."
        )
    if row["kind"] == "update":
        return (
            "Check the learning rate, and the optimizer's epsilon, which half precision may lose."
        )
    return "Look at the batch before it, and at how the weights were initialised or loaded."
