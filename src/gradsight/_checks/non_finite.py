"""Where a NaN or an Inf began."""

from collections.abc import Iterator
from dataclasses import replace
from typing import get_args

import numpy as np

from gradsight._checks.case import Case
from gradsight._checks.routes import in_order, mention, users
from gradsight._core.findings import Finding
from gradsight._core.ops import Op, OpGraph, Role, tensors_of
from gradsight._core.snapshot import Snapshot
from gradsight._core.tensors import Array
from gradsight._core.walk import reach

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


def non_finite(case: Case) -> Iterator[Finding]:
    for later in range(_STEPS):
        if (step := case.step(later)) is None:
            return
        # Steps are taken until one is not skipped. So if it still is, no loss scale cures it.
        is_stuck = bool(step.scalars.get("skipped")) and case.step(later + 1) is not None
        if found := _locate(step) if is_stuck else first_non_finite(step):
            when = f" That is after {later} update{'s' * (later > 1)} on this batch." * bool(later)
            yield replace(found, message=found.message + when)
            return


def first_non_finite(snapshot: Snapshot) -> Finding | None:
    """The origin of a NaN or Inf that reaches the loss, a weight's gradient or an update."""
    if snapshot.scalars.get("skipped") and np.isfinite(snapshot.loss or 0):
        return None
    return _locate(snapshot)


def _locate(step: Snapshot) -> Finding | None:
    harmed = next(_harmed(step), None)
    if harmed is None:
        return None
    victim, kind = harmed
    what = {"loss": "the loss", "weight_grad": f"the gradient of {victim!r}"}.get(
        kind, f"the update of {victim!r}"
    )
    if step.ops and (origin := _origin(step.ops, kind)):
        blamed, message, fix = _explain(step.ops, origin, kind)
        message = f"{message} It reaches {what}."
        return Finding("non-finite", "error", blamed.name, message, fix, step.step, blamed.source)
    message = f"NaN or Inf is in {what}, and no op that was seen made it."
    fix = _UPDATE_FIX if kind == "update" else _ANY_FIX
    return Finding("non-finite", "error", victim, message, fix, step.step)


def _harmed(step: Snapshot) -> Iterator[tuple[str, str]]:
    if not np.isfinite(step.loss or 0):
        yield "loss", "loss"
    for kind in ("weight_grad", "update"):
        yield from ((name, kind) for name in step.names(kind) if _is_bad(step[name, kind]))


def _origin(ops: OpGraph, harmed: str) -> Op | None:
    """The earliest op on an unbroken trail of non-finite values. A mask's ends at its softmax."""

    def suspects(names: list[str]) -> list[str]:
        floats = [name for name in names if ops.specs[name].is_float]
        bad = [name for name in floats if _is_bad(ops.values.get(name))]
        with_nan = [name for name in bad if np.isnan(ops.values[name]).any()]
        return with_nan or bad or [name for name in floats if name not in ops.values]

    def sources(name: str) -> list[str]:
        op = ops.producers[name]
        return [] if op.role == "shape" or _is_masked_out(ops, op) else suspects(list(op.inputs))

    ends = list(ops.losses)
    if harmed != "loss":
        ends = [x for name in ops.weights for x in tensors_of(ops.gradients.get(name, ()))]
    if harmed == "update":
        ends += [x for op in ops.ops.values() if op.role == "write" for x in op.inputs]
        ends += ops.weights
    trail = reach((name for end in ends for name in suspects([end])), sources)
    made = in_order(ops, (ops.producers[x] for x in trail if _is_bad(ops.values.get(x))))
    # An infinite constant is written on purpose, so the fault lies with the op that trips on it.
    if made and made[0].role == "constant" and not _makes_nan(ops, made[0]):
        return next((op for op in made if _makes_nan(ops, op)), made[0])
    return made[0] if made else None


def _explain(ops: OpGraph, op: Op, harmed: str) -> tuple[Op, str, str]:
    """The op to blame, the evidence and the fix."""
    made = "NaN" if _makes_nan(ops, op) else "Inf"
    if op.role in ("input", "weight", "constant"):
        evidence = _summary(ops, op.outputs[0])
        return op, f"The {op.role} already holds {made}: {evidence}.", _FIXES[op.role]
    if _is_masked_out(ops, op):
        return op, f"{mention(op)} made NaN, as a whole row is masked with -inf.", _MASK_FIX
    blamed = ops.ops.get(op.differentiates or "", op)
    inputs = "; ".join(_summary(ops, x) for x in blamed.inputs if x in ops.values) or "not kept"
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


def _is_bad(values: Array | None) -> bool:
    return values is not None and not np.isfinite(values).all()


def _makes_nan(ops: OpGraph, op: Op) -> bool:
    floats = (x for x in op.outputs if x in ops.values and ops.specs[x].is_float)
    return any(np.isnan(ops.values[name]).any() for name in floats)


def _summary(ops: OpGraph, name: str) -> str:
    values = ops.values.get(name)
    if values is None or not (ops.specs[name].is_float or "int" in ops.specs[name].dtype):
        return repr(name)
    finite = values[np.isfinite(values)].astype(np.float64)
    parts = [f"{name!r} of shape {values.shape}"]
    if finite.size:
        parts.append(f"from {finite.min():.3g} to {finite.max():.3g}")
    counts = {"zero": finite == 0, "NaN": np.isnan(values), "Inf": np.isinf(values)}
    parts += [f"{found.sum()} {kind}" for kind, found in counts.items() if found.any()]
    return ", ".join(parts)
