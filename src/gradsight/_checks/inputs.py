"""unused-input and unscaled-inputs: what becomes of the data on its way in."""

from collections.abc import Iterator, Sequence

import numpy as np

from gradsight._checks.case import Case
from gradsight._checks.dataflow import Dataflow, WeightedOp, is_batch_norm, place
from gradsight._core.findings import Finding, Severity
from gradsight._core.ops import Op
from gradsight._core.tensors import Array
from gradsight._core.walk import reachable

# Initialisers and learning rates assume inputs of about 1, and the loss's curvature grows with
# their square. Digits from 0 to 16 have a root mean square of 8 and train well; pixels from 0 to
# 255 have 70 or more.
LARGE = 25.0
# One such column among many small ones hides in the whole, and still drowns the others.
LARGE_COLUMN = 100.0
# Pixels that were divided by 255 twice stay under 0.004.
TINY = 0.005
# A layer whose output has a size in this range was initialised to suit its inputs.
SUITED = (0.05, 3.0)
# A list of whole numbers no longer than this may be a shape or some axes, and no data.
LONGEST_SHAPE = 5


def unused_input(case: Case) -> Iterator[Finding]:
    flow, arguments = Dataflow(case.ops), case.ops.arguments
    live = set(reachable(case.ops.losses, lambda tensor: _carriers(flow, tensor)))
    is_blind = bool(flow.ops.weights) and not any(
        tensor in live and (tensor in flow.inner or not flow.weighted_ops) for tensor in flow.inputs
    )
    for name, tensors in arguments.items():
        if not live.isdisjoint(tensors) or (tensors and all(flow.size(t) == 1 for t in tensors)):
            continue
        reached = case.ops.downstream(tensors)
        if (not tensors or not reached.isdisjoint(case.ops.escapes)) and _has_strays(flow):
            case.skip("unused-input", f"{name} cannot be followed outside the framework's ops")
            continue
        cut = next((op for op in flow.forward if _cuts(flow, op, reached)), None)
        severity: Severity = "error" if is_blind else "warning"
        if any(weight.is_held_elsewhere for weight in case.ops.weights.values()):
            severity = "note"  # it may be for the other optimizer's loss
        yield Finding(
            "unused-input",
            severity,
            name,
            f"The loss does not depend on {name}: "
            + (f"{cut.name} multiplies it by 0." if cut else "no op leads from it to the loss."),
            "Look for a branch that is built and never joined, or a name that is used in its "
            "place. If it is not needed, leave it out.",
            source=cut.source if cut else None,
        )


def _carriers(flow: Dataflow, tensor: str) -> Sequence[str]:
    """The tensors that can change this one."""
    op = flow.ops.producers[tensor]
    return () if op.role == "shape" or _is_times_zero(flow, op) else op.inputs


def _is_times_zero(flow: Dataflow, op: Op) -> bool:
    """Zeros that are weights, data or random draws will be something else on another step."""
    if op.role != "multiply":
        return False
    changing = flow.weighted, flow.data, flow.random
    fixed = (flow.value(each) for each in op.inputs if not any(each in s for s in changing))
    return any(values is not None and not values.any() for values in fixed)


def _cuts(flow: Dataflow, op: Op, tensors: set[str]) -> bool:
    return not tensors.isdisjoint(op.inputs) and _is_times_zero(flow, op)


def _has_strays(flow: Dataflow) -> bool:
    """Whether the loss reads an array of unknown origin, which an argument may have become."""
    known = {tensor for tensors in flow.ops.arguments.values() for tensor in tensors}
    return any(
        flow.size(each) > (1 if flow.ops.specs[each].is_float else LONGEST_SHAPE)
        for each in flow.leaves("input") + flow.leaves("constant")
        if each not in known
    )


def unscaled_inputs(case: Case) -> Iterator[Finding]:
    flow = Dataflow(case.ops)
    reported = set()
    for meeting, tensor in _first_meetings(flow):
        values, result = flow.value(tensor), flow.value(meeting.result)
        if values is None or result is None or not (evidence := misfit(values)):
            continue
        sources = [each for each in case.ops.upstream([tensor]) if each in flow.inputs]
        name = flow.title(max(sources, key=flow.size))
        is_large = _size(values) > 1
        is_suited = _size(result) < SUITED[1] if is_large else _size(result) > SUITED[0]
        if is_suited or name in reported:
            continue
        reported.add(name)
        is_softened = _is_normalised_next(flow, meeting.result)
        yield Finding(
            "unscaled-inputs",
            "note" if is_softened else "warning",
            name,
            f"Where {name} first meets a weight, in {place(meeting.op)}, {evidence}. Initial "
            "weights and learning rates are made for inputs of about 1."
            + " The batch normalisation that follows undoes most of the harm."
            * is_softened,
            "Bring pixels into 0 to 1, and give other features mean 0 and deviation 1"
            + (
                ", as a Rescaling or Normalization layer does."
                if case.framework == "keras"
                else "."
            ),
            source=meeting.op.source,
        )


def misfit(values: Array) -> str | None:
    """The evidence that these inputs are far from unit scale, if they are."""
    if not np.isfinite(values).all():
        return None
    values = values.astype(float)
    span = f"its values run from {values.min():.3g} to {values.max():.3g}"
    if _size(values) > LARGE or 0 < abs(values).max() < TINY:
        return f"{span}, with a root mean square of {_size(values):.3g}"
    if values.ndim == 2:
        columns = np.sqrt(np.square(values).mean(axis=0))
        if columns.max() > LARGE_COLUMN:
            return f"{span}, and column {columns.argmax()} is about {columns.max():.3g} in size"
    return None


def _size(values: Array) -> float:
    return float(np.sqrt(np.square(values, dtype=float).mean()))


def _first_meetings(flow: Dataflow) -> Iterator[tuple[WeightedOp, str]]:
    """Each op that multiplies plain data by a weight, with that data."""
    weighted_ops = [
        each for each in flow.weighted_ops if each.op.role in ("product", "convolution")
    ]
    if not flow.weighted_ops:  # w * x + b
        products = (op for op in flow.forward if op.role == "multiply" and len(op.inputs) == 2)
        for op in products:
            for operand, parameter in (op.inputs, op.inputs[::-1]):
                if operand in flow.data and flow.is_parameter(parameter):
                    weighted_ops.append(WeightedOp(op, operand, parameter))

    def parts(tensor: str) -> Sequence[str]:
        """Features may be joined with an embedding first."""
        op = flow.ops.producers[tensor]
        return op.inputs if tensor in flow.weighted and op.role in ("copy", "move") else ()

    for meeting in weighted_ops:
        for tensor in reachable([meeting.operand], parts):
            is_plain = tensor in flow.data and tensor not in flow.weighted
            if is_plain and flow.ops.specs[tensor].is_float:
                yield meeting, tensor


def _is_normalised_next(flow: Dataflow, tensor: str) -> bool:
    def onward(each: str) -> list[str]:
        return [op.outputs[0] for op in flow.users(each) if op.role in ("copy", "add", "relu")]

    users = (op for each in reachable([tensor], onward) for op in flow.users(each))
    return any(map(is_batch_norm, users))
