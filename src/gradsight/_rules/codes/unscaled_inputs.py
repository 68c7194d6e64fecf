"""unscaled-inputs: data that meets its first weights far from unit scale."""

import math
import re
from collections.abc import Iterator, Sequence

import numpy as np

from gradsight._core.findings import Finding, Severity
from gradsight._core.tensors import INPUT, Array
from gradsight._core.walk import reachable
from gradsight._rules.evidence.run.history import History
from gradsight._rules.evidence.run.progress import progress
from gradsight._rules.evidence.run.wiring import Wiring, by_neuron, role_of
from gradsight._rules.evidence.step.case import Case
from gradsight._rules.evidence.step.dataflow import Dataflow, WeightedOp, is_batch_norm, place
from gradsight._rules.registry import Rule

RULE = Rule("unscaled-inputs", explains=["runaway"])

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

# A tanh or sigmoid whose input has a size of SUITED keeps about this share of its full slope.
_SLOPE = {"tanh": 0.26, "sigmoid": 0.46}
# These take ids, or undo any scale.
_INDIFFERENT = re.compile(r"Embed|Gather|Lookup|Norm")
_RECURRENT = re.compile(r"RNN|LSTM|GRU|Bidirectional")


@RULE.on_step(120, despite_non_finite=True)
def in_step(case: Case) -> Iterator[Finding]:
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


@RULE.on_run(90)
def in_run(history: History) -> Iterator[Finding]:
    wiring = Wiring(history)
    if not wiring.ends(INPUT):
        history.skip("unscaled-inputs", "the model's input is not recorded")
    for name in wiring.ends(INPUT):
        if "#" in name:  # a second call, which may be on what the model made itself
            continue
        for layer, operand in _first_layers(wiring, name):
            if finding := _judge(history, wiring, name, layer, operand):
                yield finding
                break


def _first_layers(wiring: Wiring, name: str) -> Iterator[tuple[str, str]]:
    """Each layer with weights that the input reaches first, and the last tensor seen before it."""

    def onward(each: str) -> list[str]:
        return [] if wiring.weights[each] else [u for u in wiring.users[each] if not role_of(u)]

    later = [each for each in wiring.names[wiring.names.index(name) :] if not role_of(each)]
    layers = [each for each in reachable([name], onward) if wiring.weights[each]]
    # An op outside any layer, such as a reshape, hides where the input goes.
    layers = layers or [each for each in later if wiring.weights[each]][:1]
    for layer in layers:
        sources = wiring.sources(layer)
        yield layer, sources[0] if len(sources) == 1 else name
    if not layers and wiring.weights[""]:
        yield "", name


def _judge(history: History, wiring: Wiring, name: str, layer: str, operand: str) -> Finding | None:
    if _INDIFFERENT.search(wiring.type(layer)) or not (evidence := _misfit(history, operand)):
        return None
    is_large = bool(wiring.values(operand).rms[0] > 1)
    went = progress(history)
    severity: Severity = went.severity
    if layer in wiring.names and not _RECURRENT.search(wiring.type(layer)):
        if _is_suited(wiring, layer, is_large):
            return None
    elif _would_suit(history, wiring, layer, operand, is_large):
        return None
    else:  # an op that the run does not show may have scaled it
        severity = went.symptom_severity
    onward = reachable([layer], lambda n: [u for u in wiring.users[n] if not wiring.kernels(u)])
    is_softened = any("BatchNorm" in wiring.type(each) for each in onward)
    return Finding(
        "unscaled-inputs",
        "note" if is_softened and not went.has_failed else severity,
        name,
        f"Where {name} first meets a weight{f', in {layer!r}' * bool(layer)}, {evidence}. Initial "
        "weights and learning rates are made for inputs of about 1."
        + " The batch normalisation that follows undoes most of the harm." * is_softened
        + f" {went}",
        "Bring pixels into 0 to 1, once, and give other features mean 0 and deviation 1"
        + ", as a Rescaling or Normalization layer does" * (history.framework == "keras")
        + ".",
        int(wiring.values(name).steps[0]),
    )


def _misfit(history: History, name: str) -> str | None:
    """The evidence that these values are far from unit scale, if they are."""
    values = history.series(name, "activation")
    if values is None or not values.is_finite[0]:
        return None
    size, largest = values.rms[0], max(values.max[0], -values.min[0])
    span = f"its values run from {values.min[0]:.3g} to {values.max[0]:.3g}"
    if size > LARGE or 0 < largest < TINY:
        return f"{span}, with a root mean square of {size:.3g}"
    if largest > LARGE_COLUMN:
        for columns in by_neuron(history, "activation", ["rms"], values.steps[:1], [name]).values():
            if columns.max() > LARGE_COLUMN:
                return f"{span}, and column {columns.argmax()} is about {columns.max():.3g} in size"
    return None


def _is_suited(wiring: Wiring, layer: str, is_large: bool) -> bool:
    """Whether the layer's first output is of a fit size all the same."""
    first, function = wiring.values(layer).where(slice(1)), wiring.function(layer)
    mean, size = float(first.mean[0]), float(first.rms[0])
    if not is_large:
        # PyTorch's random biases would hide a tiny signal, but no op enlarges inputs unseen.
        return wiring.type(layer) in ("MatMul", "Conv2D") and size > SUITED[0]
    if function in _SLOPE:
        return (1 - size**2 if function == "tanh" else 4 * (mean - size**2)) > _SLOPE[function]
    if function == "softmax":
        return size**2 < 0.8 * mean  # equal where every answer is certain
    return size < SUITED[1] / (math.sqrt(2) if function == "relu" else 1)


def _would_suit(history: History, wiring: Wiring, layer: str, operand: str, is_large: bool) -> bool:
    """As `_is_suited`, from the kernel, where the product itself is not recorded."""
    width = (history.shape(operand) or (0,))[-1]
    below = [each for each in list(wiring.weights) if each.startswith(layer)]
    for kernel in [name for each in below for name in wiring.kernels(each)][:1]:
        weight, shape = history.series(kernel, "weight"), history.shape(kernel) or ()
        if weight and width == shape[-1 if history.framework == "torch" else 0]:
            size = wiring.values(operand).rms[0] * weight.rms[0] * math.sqrt(width)
            return bool(size < SUITED[1] if is_large else size > SUITED[0])
    return True
