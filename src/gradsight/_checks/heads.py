"""output-loss-mismatch and shape-broadcast: how the prediction meets the target."""

import math
from collections.abc import Iterator

import numpy as np

from gradsight._checks.case import Case
from gradsight._checks.dataflow import Dataflow, place
from gradsight._checks.mismatch import RANGES, Head, Span, judge_head
from gradsight._checks.pairings import Pairing, pairings
from gradsight._core.findings import Finding
from gradsight._core.ops import Op
from gradsight._core.tensors import TARGET, Array

_ELEMENTWISE = ("add", "subtract", "multiply", "divide", "squared_difference")


def output_loss_mismatch(case: Case) -> Iterator[Finding]:
    flow = Dataflow(case.ops)
    says_logits = bool(case.first.facts.get(TARGET, {}).get("from_logits"))
    heads = [*_squashes(flow), *(_head(flow, each, says_logits) for each in pairings(flow))]
    found: dict[str, Finding] = {}
    for op, head in heads:
        verdict, name = judge_head(head, case.framework), place(op)
        if verdict and (name not in found or found[name].severity == "note"):
            message, fix, severity = verdict
            found[name] = Finding(
                "output-loss-mismatch", severity, name, message, fix, source=op.source
            )
    yield from found.values()


def _squashes(flow: Dataflow) -> Iterator[tuple[Op, Head]]:
    """Softmaxes and sigmoids that are wrong whatever the loss."""
    for op in flow.forward:
        if op.role not in ("softmax", "log_softmax", "sigmoid") or op.inputs[0] not in flow.learned:
            continue
        scores, result = op.inputs[0], flow.value(op.outputs[0])
        before, is_last = _activation(flow, scores), op.outputs[0] not in flow.inner
        if op.role == "sigmoid":
            if is_last and before in ("sigmoid", "softmax"):
                yield flow.maker(scores), Head("binary", before, from_logits=True)
        elif before == "softmax" or (is_last and before == "sigmoid"):
            yield flow.maker(scores), Head("categorical", before, from_logits=True)
        # Attention over a single key has scores that are no layer's output, and is sound.
        elif before and result is not None and (result == (op.role == "softmax")).all():
            yield op, Head("categorical", "softmax", units=1)


def _head(flow: Dataflow, pairing: Pairing, says_logits: bool) -> tuple[Op, Head]:
    """The head in numbers, and the op to point at."""
    prediction = pairing.prediction
    activation = _activation(flow, prediction)
    bypassed = _bypassed(flow, prediction) if pairing.from_logits else None
    if activation in RANGES:
        bypassed = None
    shape = flow.shape(prediction)
    if pairing.op.role == "likelihood_loss":
        shape = flow.shape(pairing.op.inputs[0])[:2]  # its classes come second
    target = sums = None
    if pairing.target and not pairing.is_weighting:
        target = flow.value(flow.original(pairing.target))  # before any cast to integers
        rows = flow.value(pairing.target)
        if rows is not None and rows.ndim == 2 and rows.shape == shape:
            sums = rows.sum(axis=-1, dtype=float)
    head = Head(
        pairing.loss,
        bypassed.role if bypassed else activation,
        units=shape[-1] if len(shape) > 1 else None,
        from_logits=says_logits if bypassed else pairing.from_logits,
        is_bypassed=bypassed is not None,
        is_swapped=pairing.is_swapped,
        prediction=_span(flow.value(prediction)),
        target=_span(target),
        target_sums=_span(sums) if _is_by_rows(flow, pairing) else None,
        has_fractions=target is not None and bool((target.astype(float) % 1 > 0).any()),
    )
    return pairing.op if pairing.is_swapped else bypassed or _maker(flow, prediction), head


def _is_by_rows(flow: Dataflow, pairing: Pairing) -> bool:
    """False where the examples are columns, so that a row's sum means nothing."""
    target = flow.value(pairing.target or "")
    if pairing.op.role == "softmax_loss" or target is None or target.ndim != 2:
        return True
    return not np.allclose(target.sum(axis=0), 1)


def _activation(flow: Dataflow, tensor: str) -> str | None:
    """The function that gave these values: "linear" if a layer did, None if it is not known."""
    op = _maker(flow, tensor)
    if op.role in RANGES:
        return op.role
    if op.role == "add":
        terms = [each for each in op.inputs if not flow.is_parameter(each)]
        op = flow.maker(terms[0]) if len(terms) == 1 < len(op.inputs) else op
    is_layer = op.role in ("product", "convolution")
    weights = (each for each in op.inputs if flow.maker(each).role == "weight")
    return "linear" if is_layer and any(weights) else None


def _maker(flow: Dataflow, tensor: str) -> Op:
    """The op that computed these values, dropout aside."""
    op = flow.maker(tensor)
    sources = [each for each in op.inputs if each in flow.learned]
    return _maker(flow, sources[0]) if sources and "Dropout" in (op.layer_type or "") else op


def _bypassed(flow: Dataflow, logits: str) -> Op | None:
    """A layer's last activation, which the loss left out to work on the logits."""
    for tensor in flow.behind([logits], ("copy",)):
        for op in flow.ops.consumers[tensor]:
            if op.role in ("softmax", "sigmoid") and op.layer and op not in flow.users(tensor):
                return op
    return None


def _span(values: Array | None) -> Span | None:
    if values is None or not np.isfinite(values).all():
        return None
    return Span(float(values.min()), float(values.max()))


def shape_broadcast(case: Case) -> Iterator[Finding]:
    flow = Dataflow(case.ops)
    distances = {each.op for each in pairings(flow) if each.loss == "distance"}
    spoilt: set[str] = set()
    reported = set()
    for op in flow.forward:
        result = op.outputs[0]
        if op.role not in _ELEMENTWISE or len(op.inputs) != 2 or result in flow.inner:
            continue
        prediction, target = op.inputs if op.inputs[0] in flow.learned else op.inputs[::-1]
        if result in spoilt or prediction not in flow.learned or target in flow.learned:
            continue
        # One prediction that is held to several targets at once can only give their mean.
        is_outnumbered = op in distances and _is_column_of(flow, prediction, target)
        shapes = flow.shape(prediction), flow.shape(target)
        # A fused loss has reduced its result already.
        joint = (
            np.broadcast_shapes(*shapes) if op.role == "squared_difference" else flow.shape(result)
        )
        if not (is_outnumbered or _is_crossed(flow, prediction, target, math.prod(joint))):
            continue
        spoilt |= flow.ops.downstream([result])
        if (op.source, shapes) not in reported:
            reported.add((op.source, shapes))
            yield Finding(
                "shape-broadcast",
                "error",
                op.name,
                f"A prediction of shape {shapes[0]} meets a target of shape {shapes[1]}, and they "
                f"broadcast to {joint}. Each prediction is paired with many targets, "
                "so the model learns their average.",
                "Give the last layer one unit for each of the target's columns."
                if is_outnumbered
                else f"Give both one shape: reshape the target to {(-1, *shapes[0][1:])}.",
                source=op.source,
            )


def _is_column_of(flow: Dataflow, prediction: str, target: str) -> bool:
    narrow, wide = flow.shape(prediction), flow.shape(target)
    is_given = flow.maker(target).role == "input" and flow.original(target) not in flow.inner
    return is_given and len(wide) == 2 and wide[1] > 1 and narrow == (wide[0], 1)


def _is_crossed(flow: Dataflow, prediction: str, target: str, pairs: int) -> bool:
    """Whether two lists of the same things gave a table of all their pairs, by accident."""
    low, high = sorted((prediction, target), key=lambda each: len(flow.shape(each)))
    if not 1 < flow.size(low) == flow.size(high) < pairs:
        return False
    if len(flow.shape(low)) == len(flow.shape(high)):
        return False
    if prediction not in flow.data and flow.weighted_ops:
        return False
    if flow.shape(high)[-1] == 1:
        return True
    # a[:, None] - b is how distances between all pairs are written on purpose.
    op = flow.ops.producers[high]
    return op.role not in ("copy", "move") or len(flow.shape(op.inputs[0])) >= len(flow.shape(high))
