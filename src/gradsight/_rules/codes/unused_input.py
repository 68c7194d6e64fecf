"""unused-input: an argument of the step on which the loss does not depend."""

from collections.abc import Sequence

from gradsight._core.ops import Op
from gradsight._core.walk import reachable
from ..evidence.step.dataflow import Dataflow
from ..registry import CannotJudge, Case, Findings, Rule, Severity

RULE = Rule("unused-input", names_an_argument=True)

# A list of whole numbers no longer than this may be a shape or some axes, and no data.
LONGEST_SHAPE = 5


@RULE.on_step(100)
def in_step(case: Case) -> Findings:
    flow, arguments = case.flow, case.ops.arguments
    if arguments and case.ops.passes_left_out:
        raise CannotJudge("it takes all of the step's backward passes")
    live = set(reachable(case.ops.losses, lambda tensor: _carriers(flow, tensor)))
    is_blind = bool(flow.ops.weights) and not any(
        tensor in live and (tensor in flow.inner or not flow.weighted_ops) for tensor in flow.inputs
    )
    for name, tensors in arguments.items():
        if not live.isdisjoint(tensors) or (tensors and all(flow.size(t) == 1 for t in tensors)):
            continue
        reached = case.ops.downstream(tensors)
        if (not tensors or not reached.isdisjoint(case.ops.escapes)) and _has_strays(flow):
            case.skip(RULE.code, f"{name} cannot be followed outside the framework's ops")
            continue
        cut = next((op for op in flow.forward if _cuts(flow, op, reached)), None)
        severity: Severity = "error" if is_blind else "warning"
        if any(weight.is_held_elsewhere for weight in case.ops.weights.values()):
            severity = "note"  # it may be for the other optimizer's loss
        yield RULE.finding(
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
