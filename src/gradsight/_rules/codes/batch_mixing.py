"""batch-mixing: one example's prediction depends on another's input, and that was not meant."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from gradsight._core.ops import Op
from ..evidence.step.dataflow import Dataflow
from ..evidence.step.halves import Trial
from ..evidence.step.pairings import pairings
from ..registry import CannotJudge, Case, Finding, Findings, Rule

RULE = Rule("batch-mixing")

# An adjacency matrix has at least this share of zeros, and features that happen to be square don't.
SPARSE = 0.3

_REDUCTIONS = ("mean", "sum", "softmax", "log_softmax")


@RULE.on_step(110)
def in_step(case: Case) -> Findings:
    flow = case.flow
    batches = [each for each in _entries(flow) if flow.shape(each) and flow.value(each) is not None]
    features = [each for each in batches if each in flow.inner]
    if not features:
        return
    operands = [flow.shape(each.operand) for each in flow.weighted_ops if each.op.role == "product"]
    if operands and all(math.prod(shape[:-1]) == 1 for shape in operands):
        raise CannotJudge("the model is given one example at a time")
    features.sort(key=flow.size, reverse=True)
    lengths = Counter(flow.shape(each)[0] for each in batches)
    count = max((flow.shape(each)[0] for each in features), key=lambda length: lengths[length])
    if count < 2:
        raise CannotJudge("the batch has only one example")
    predictions = _predictions(flow, count)
    if softmax := _bypassed_over_batch(flow, predictions, count):
        yield _finding(flow, softmax, "The softmax adds up to 1 over the batch.")
        return
    trial = Trial(case, flow, features, axis=0, count=count)
    mixed = trial.mixed(predictions)
    if not trial.moved:
        case.skip(RULE.code, "no prediction moved when the examples were changed")
    if not mixed or _has_adjacency(flow, count):
        return
    # Time may come first, or the examples may be columns.
    for length in {length for each in features for length in flow.shape(each)[1:2] if length > 1}:
        other = Trial(case, flow, features, axis=1, count=length)
        if not other.mixed(predictions) and other.moved:
            return
    targets = [each for each in batches if each not in flow.inner]
    for prediction in mixed:
        op = trial.first_to_mix(prediction)
        if _is_meant(flow, op, prediction) or _are_mixed_too(case, flow, op, targets, count):
            continue
        evidence = f"With half of the {count} examples changed, {prediction} moved for the rest."
        yield _finding(flow, op, evidence)
        return


def _entries(flow: Dataflow) -> list[str]:
    """The tensors at which data can be changed.

    In float64, what comes of constants and noise stays as it was.
    """
    statistics = {x for op in flow.forward if op.role == "batch_norm" for x in op.inputs[1:]}
    fed = [each for each in flow.leaves("input") if each not in statistics]
    fixed = flow.data - flow.ops.downstream(flow.leaves("input")) - flow.weighted
    taken = (each for op in flow.forward if op.outputs[0] in flow.weighted for each in op.inputs)
    return fed + [each for each in dict.fromkeys(taken) if each in fixed]


def _finding(flow: Dataflow, op: Op, evidence: str) -> Finding:
    source = next(each for each in op.inputs if each in flow.data)
    return RULE.finding(
        "error" if op.role == "copy" else "warning",
        op.name,
        f"One example's output depends on the others in its batch. {evidence} They first mix in "
        f"this {op.type}, which turns {flow.shape(source)} into {flow.shape(op.outputs[0])}.",
        "Keep the examples on their own axis: swap axes with a transpose, never a reshape."
        if op.role == "copy"
        else "Check the axis that it works along: that must not be the batch's.",
        source=op.source,
    )


def _predictions(flow: Dataflow, count: int) -> list[str]:
    """What meets a target, and both sides of the last layers: one may start out as zeros."""
    lasts = [each for each in flow.weighted_ops if each.result not in flow.inner]
    found = [each.result for each in lasts] + [each.operand for each in lasts]
    for pairing in pairings(flow):
        target = pairing.target
        is_given = target in flow.data and target not in flow.weighted
        if target and is_given and flow.shape(target)[:1] == (count,):
            is_squashed = pairing.op.role == "likelihood_loss"  # perhaps along the wrong axis
            prediction = pairing.op.inputs[0] if is_squashed else pairing.prediction
            if flow.maker(target).role not in _REDUCTIONS:
                found.append(prediction)
    return [each for each in dict.fromkeys(found) if each in flow.data]


def _bypassed_over_batch(flow: Dataflow, predictions: Sequence[str], count: int) -> Op | None:
    """A last softmax over the batch's axis that the loss leaves out, if there is one.

    Keras's losses reach behind a last softmax, so a wrong axis never shows in a trial.
    """
    logits = {flow.original(each) for each in predictions}
    for op in flow.ops.ops.values():
        if op.role != "softmax" or not op.layer or op.outputs[0] in flow.tensors:
            continue
        source = flow.original(op.inputs[0])
        rows, turned = flow.value(source), flow.value(op.inputs[0])
        if source not in logits or rows is None or turned is None or rows.shape[:1] != (count,):
            continue
        if np.array_equal(turned, rows.swapaxes(0, -1)) and not np.array_equal(turned, rows):
            return op
    return None


def _has_adjacency(flow: Dataflow, count: int) -> bool:
    """Whether the rows are the nodes of one graph."""
    operands = {each.operand for each in flow.weighted_ops}
    for op in flow.forward:
        for tensor in op.inputs:
            values = flow.value(tensor)
            if values is None or values.shape != (count, count) or tensor in flow.weighted:
                continue
            is_used = op.role == "product" or (op.role != "copy" and tensor in flow.inner)
            is_fixed = tensor not in flow.random and tensor not in operands
            if is_used and is_fixed and (values == 0).mean() >= SPARSE:
                return True
    return False


def _is_meant(flow: Dataflow, op: Op, prediction: str) -> bool:
    """Whether the data says which rows meet, or all are compared once the network is done."""
    indices = (each for each in op.inputs[1:] if not flow.ops.specs[each].is_float)
    if op.role in ("lookup", "other") and any(each in flow.data for each in indices):
        return True  # a graph's edges, or the routing to experts
    if op.outputs[0] in flow.inner or any(op is each.op for each in flow.weighted_ops):
        return False
    # Differences between neighbours and tables of pairs are the loss's own business.
    is_in_place = op.role == "other" and flow.shape(op.inputs[0]) == flow.shape(op.outputs[0])
    return not (is_in_place or op.role in (*_REDUCTIONS, "copy")) or any(
        flow.ops.producers[each].role == "product"
        for each in flow.ops.downstream(op.outputs).intersection(flow.ops.upstream([prediction]))
    )


def _are_mixed_too(case: Case, flow: Dataflow, op: Op, targets: list[str], count: int) -> bool:
    """Whether the targets are shuffled or blended as well, as by mixup."""
    if op.role in _REDUCTIONS:
        return False
    derived = (flow.ops.downstream(targets) & flow.tensors) - flow.weighted
    rows = sorted(each for each in derived if flow.shape(each)[:1] == (count,))
    return bool(rows and Trial(case, flow, targets, axis=0, count=count).mixed(rows))
