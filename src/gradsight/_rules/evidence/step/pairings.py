"""Finds where predictions meet targets, by the form that each loss has in ops."""

from collections.abc import Iterator
from typing import NamedTuple

from gradsight._core.facts import Loss
from gradsight._core.ops import Op
from .dataflow import Dataflow

# A constant up to this size that is added before a logarithm is there to keep it finite.
EPSILON = 1e-3


class Pairing(NamedTuple):
    op: Op
    loss: Loss
    prediction: str
    target: str | None
    from_logits: bool = False
    is_swapped: bool = False
    is_weighting: bool = False  # the target may hold counts or rewards, so any value will do


def pairings(flow: Dataflow) -> Iterator[Pairing]:
    for op in flow.forward:
        if op.outputs[0] in flow.inner or flow.learned.isdisjoint(op.inputs):
            continue
        if op.role in ("softmax_loss", "sparse_softmax_loss"):
            yield _fused(flow, op)
        elif op.role in ("sigmoid_loss", "binary_loss"):
            yield _fused_binary(flow, op)
        elif op.role == "likelihood_loss":
            yield _likelihood(flow, op)
        elif op.role == "multiply" and len(op.inputs) == 2:
            for one, other in (op.inputs, op.inputs[::-1]):
                forms = (_sigmoid_loss, _log_loss, _hinge)
                yield from filter(None, (form(flow, op, one, other) for form in forms))
        elif _is_distance(flow, op):
            for one, other in (op.inputs, op.inputs[::-1]):
                if other not in flow.learned and flow.size(other) > 1:
                    yield Pairing(op, "distance", one, other)


def _fused(flow: Dataflow, op: Op) -> Pairing:
    loss: Loss = "categorical" if op.role == "softmax_loss" else "sparse"
    pairing, log = _labelled(flow, op, loss, *op.inputs[:2]), flow.maker(op.inputs[0])
    if log.role == "log" and flow.maker(log.inputs[0]).role == "clip":
        return _of_probabilities(flow, pairing, log.inputs[0])
    return pairing


def _fused_binary(flow: Dataflow, op: Op) -> Pairing:
    pairing = _labelled(flow, op, "binary", *op.inputs[:2])
    return pairing if op.role == "sigmoid_loss" else _of_probabilities(flow, pairing, op.inputs[0])


def _labelled(flow: Dataflow, op: Op, loss: Loss, logits: str, labels: str) -> Pairing:
    if logits not in flow.weighted:
        return Pairing(op, loss, labels, logits, from_logits=True, is_swapped=True)
    return Pairing(op, loss, logits, None if labels in flow.learned else labels, from_logits=True)


def _of_probabilities(flow: Dataflow, pairing: Pairing, given: str) -> Pairing:
    if pairing.is_swapped:
        return pairing
    return pairing._replace(prediction=_unguarded(flow, given), from_logits=False)


def _likelihood(flow: Dataflow, op: Op) -> Pairing:
    """The op itself refuses labels that are out of range, but for those that it is to ignore."""
    scores, labels = op.inputs[:2]
    log = flow.maker(scores)
    if log.role == "log_softmax":
        return Pairing(op, "sparse", log.inputs[0], labels, from_logits=True, is_weighting=True)
    if log.role == "log":
        return Pairing(op, "sparse", _unguarded(flow, log.inputs[0]), labels, is_weighting=True)
    return Pairing(op, "likelihood", scores, labels, is_weighting=True)


def _sigmoid_loss(flow: Dataflow, op: Op, logits: str, labels: str) -> Pairing | None:
    """max(x, 0) - x * z + log(1 + exp(-|x|)), or softplus(x) - x * z."""
    for user in flow.users(op.outputs[0]):
        first = flow.ops.producers[user.inputs[0]]
        if user.role != "subtract" or first is op or logits not in first.inputs:
            continue
        terms = (flow.maker(each) for add in flow.users(user.outputs[0]) for each in add.inputs)
        if first.role == "softplus" or any(term.role in ("log1p", "log") for term in terms):
            return _labelled(flow, op, "binary", logits, labels)
    return None


def _log_loss(flow: Dataflow, op: Op, logarithm: str, factor: str) -> Pairing | None:
    """z * log(p), and (1 - z) * log(1 - p)."""
    log = flow.maker(logarithm)
    if logarithm not in flow.learned or factor in flow.learned or flow.size(factor) < 2:
        return None
    if log.role == "log_softmax":
        return Pairing(op, "categorical", log.inputs[0], factor, True, is_weighting=True)
    if log.role != "log":
        return None
    inside = _unguarded(flow, log.inputs[0])
    ratio = flow.maker(inside)
    if ratio.role == "divide" and ratio.inputs[0] == factor:  # the Kullback-Leibler divergence
        inside = _unguarded(flow, ratio.inputs[1])
    if complement := _complement(flow, inside):
        return Pairing(op, "binary", _unguarded(flow, complement), _complement(flow, factor))
    # With a term in 1 - p this is half of a binary loss, and with one in p it is Poisson's.
    near = flow.learned.intersection(flow.behind(log.inputs, ("copy", "clip", "add")))
    if any(user.role == "subtract" for each in near for user in flow.users(each)):
        return None
    shape = flow.shape(logarithm)
    if shape != flow.shape(factor) or len(shape) < 2:
        return None
    # A lone column that is not divided by its sum is the probability of the action taken.
    if shape[-1] == 1 and not any(flow.maker(each).role == "divide" for each in near):
        return None
    return Pairing(op, "categorical", inside, factor, is_weighting=True)


def _hinge(flow: Dataflow, op: Op, score: str, sign: str) -> Pairing | None:
    """max(1 - z * x, 0), which like a distance needs x to reach z."""
    if sign in flow.learned or flow.size(sign) < 2:
        return None
    margins = (user.outputs[0] for user in flow.users(op.outputs[0]))
    users = (user for each in margins if _complement(flow, each) for user in flow.users(each))
    is_hinge = any(user.role in ("clip", "relu") for user in users)
    return Pairing(op, "distance", score, sign) if is_hinge else None


def _unguarded(flow: Dataflow, tensor: str) -> str:
    """What a probability was before it was clipped, nudged off 0 or divided by its sum."""
    while True:
        op = flow.maker(tensor)
        learned = [each for each in op.inputs if each in flow.learned]
        others = [flow.value(each) for each in op.inputs if each not in flow.learned]
        is_nudge = op.role == "add" and all(
            v is not None and abs(v).max() <= EPSILON for v in others
        )
        is_guard = len(learned) == 1 and (op.role == "clip" or is_nudge)
        is_share = op.role == "divide" and len(learned) == 2 and _is_sum_of(flow, *learned)
        if not (is_guard or is_share):
            return tensor
        tensor = learned[0]


def _is_sum_of(flow: Dataflow, parts: str, whole: str) -> bool:
    op = flow.maker(whole)
    return op.role == "sum" and flow.original(op.inputs[0]) == flow.original(parts)


def _complement(flow: Dataflow, tensor: str) -> str | None:
    """p, if this is 1 - p."""
    op = flow.maker(tensor)
    one = flow.value(op.inputs[0]) if op.role == "subtract" else None
    return op.inputs[1] if one is not None and abs(one - 1).max() <= EPSILON else None


def _is_distance(flow: Dataflow, op: Op) -> bool:
    """A difference that is squared, or goes into a function of it alone, such as abs."""
    if op.role != "subtract":
        return op.role == "squared_difference"
    return any(
        user.role in ("square", "other") or list(user.inputs) == [op.outputs[0]] * 2
        for user in flow.users(op.outputs[0])
    )
