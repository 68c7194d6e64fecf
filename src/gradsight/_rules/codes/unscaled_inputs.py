"""unscaled-inputs: data that meets its first weights far from unit scale."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from gradsight._core.framework import Wording
from gradsight._core.tensors import INPUT, Array
from gradsight._core.walk import reachable
from ..evidence.run.neurons import mean_slope
from ..evidence.run.progress import progress
from ..evidence.run.wiring import Wiring, by_neuron, end_of
from ..evidence.spread import Spread, spread_of
from ..evidence.step.dataflow import Dataflow, WeightedOp, is_batch_norm, place
from ..registry import Case, Finding, Findings, History, Rule

RULE = Rule("unscaled-inputs", explains=["runaway"])

# Initialisers and learning rates assume inputs of about 1, and the loss's curvature grows with
# their square. Digits from 0 to 16 have a root mean square of 8 and train well; pixels from 0 to
# 255 have 70 or more.
_LARGE = 25.0
# One such column among many small ones hides in the whole, and still drowns the others.
_LARGE_COLUMN = 100.0
# Inputs whose mean is this many times their deviation, and over 2, look alike to a first layer.
_OFF_CENTRE = 10.0
# Pixels that were divided by 255 twice stay under 0.004.
_TINY = 0.005
# A layer whose product has a size in this range was initialised to suit its inputs.
_SUITED = (0.05, 3.0)
# A tanh or sigmoid whose input is that large keeps about this share of its full slope.
_SLOPE = {"tanh": 0.26, "sigmoid": 0.46}
_INDIFFERENT = ("lookup", "batch_norm", "normalization", "rescaling")  # take ids, or undo any scale


@RULE.on_step(120, despite_non_finite=True)
def in_step(case: Case) -> Findings:
    flow, found = case.flow, dict[str, Finding]()
    for layer, tensor in _first_ops(flow):
        values = flow.value(tensor)
        given, product = spread_of(values), spread_of(flow.value(layer.result))
        evidence = _misfit(given, partial(_column_sizes, values))
        if given and product and evidence and not _is_suited(given, product):
            sources = [each for each in case.ops.upstream([tensor]) if each in flow.inputs]
            name = flow.title(max(sources, key=flow.size))
            is_softened = _is_normalised_next(flow, layer.result)
            finding = _finding(name, place(layer.op), evidence, is_softened, case.wording)
            found.setdefault(name, replace(finding, source=layer.op.source))
    yield from found.values()


@RULE.on_run(90)
def in_run(history: History) -> Findings:
    wiring = Wiring(history)
    if not wiring.ends(INPUT):
        history.skip(RULE.code, "the model's input is not recorded")
    for name in wiring.ends(INPUT):
        if "#" not in name:  # a second call may be on what the model made itself
            found = (_judge(history, wiring, name, *each) for each in _first_layers(wiring, name))
            yield from list(filter(None, found))[:1]


def _misfit(values: Spread | None, column_sizes: Callable[[], Array]) -> str | None:
    """The evidence that these inputs are far from unit scale, if they are."""
    if values is None:
        return None
    largest = max(values.high, -values.low)
    if values.rms > _LARGE or 0 < largest < _TINY:
        return f"its values run {values}, with a root mean square of {values.rms:.3g}"
    if largest > _LARGE_COLUMN and (sizes := column_sizes()).max(initial=0) > _LARGE_COLUMN:
        column = f"column {sizes.argmax()} is about {sizes.max():.3g} in size"
        return f"its values run {values}, and {column}"
    if _is_off_centre(values):
        return f"its values have a mean of {values.mean:.3g}, and run only {values}"
    return None


def _is_off_centre(values: Spread) -> bool:
    deviation = math.sqrt(max(values.rms**2 - values.mean**2, 0))
    return values.low < values.high and abs(values.mean) > max(_OFF_CENTRE * deviation, 2)


def _is_suited(given: Spread, output: Spread, function: str | None = None) -> bool:
    """Whether the layer's output, after this function, is of a fit size all the same."""
    size = output.rms
    if _is_off_centre(given):
        return False
    if given.rms <= 1:
        return function in (None, "linear", "relu") and size > _SUITED[0]
    if function in _SLOPE:
        return mean_slope(function, output.mean, size) > _SLOPE[function]
    if function == "softmax":
        return size**2 < 0.8 * output.mean  # equal where every answer is certain
    return size < _SUITED[1] / (math.sqrt(2) if function == "relu" else 1)


def _finding(name: str, layer: str, evidence: str, is_softened: bool, wording: Wording) -> Finding:
    where = f", in {layer!r}" if layer else ""
    message = (
        f"Where {name} first meets a weight{where}, {evidence}. Initial weights and learning rates "
        "are made for inputs of about 1."
    )
    if is_softened:
        message += " The batch normalisation that follows undoes most of the harm."
    fix = "Bring pixels into 0 to 1, once, and give other features mean 0 and deviation 1"
    return RULE.finding(
        "note" if is_softened else "warning", name, message, f"{fix}{wording.as_rescaling_does}."
    )


def _column_sizes(values: Array | None) -> Array:
    is_table = values is not None and values.ndim == 2
    return np.sqrt(np.square(np.asarray(values, float)).mean(axis=0)) if is_table else np.empty(0)


def _first_ops(flow: Dataflow) -> Iterator[tuple[WeightedOp, str]]:
    """Each op that multiplies plain data by a weight, with that data."""
    layers = [each for each in flow.weighted_ops if each.op.role in ("product", "convolution")]
    if not flow.weighted_ops:  # w * x + b
        for op in (op for op in flow.forward if op.role == "multiply" and len(op.inputs) == 2):
            for operand, parameter in (op.inputs, op.inputs[::-1]):
                if operand in flow.data and flow.is_parameter(parameter):
                    layers.append(WeightedOp(op, operand, parameter))

    def parts(tensor: str) -> Sequence[str]:
        """Features may be joined with an embedding first."""
        op = flow.ops.producers[tensor]
        return op.inputs if tensor in flow.weighted and op.role in ("copy", "move") else ()

    for layer in layers:
        for tensor in reachable([layer.operand], parts):
            is_plain = tensor in flow.data and tensor not in flow.weighted
            if is_plain and flow.ops.specs[tensor].is_float:
                yield layer, tensor


def _is_normalised_next(flow: Dataflow, tensor: str) -> bool:
    def onward(each: str) -> list[str]:
        return [op.outputs[0] for op in flow.users(each) if op.role in ("copy", "add", "relu")]

    return any(is_batch_norm(op) for x in reachable([tensor], onward) for op in flow.users(x))


def _first_layers(wiring: Wiring, name: str) -> Iterator[tuple[str, str]]:
    """Each layer with weights that the input reaches first, and the last tensor seen before it."""

    def onward(each: str) -> list[str]:
        return [] if wiring.weights[each] else [u for u in wiring.users[each] if not end_of(u)]

    later = [each for each in wiring.names[wiring.names.index(name) :] if not end_of(each)]
    layers = [each for each in reachable([name], onward) if wiring.weights[each]]
    # An op outside any layer, such as a reshape, hides where the input goes.
    layers = layers or [each for each in later if wiring.weights[each]][:1]
    for layer in layers:
        sources = wiring.sources(layer)
        yield layer, sources[0] if len(sources) == 1 else name
    if not layers and wiring.weights[""]:
        yield "", name


def _judge(history: History, wiring: Wiring, name: str, layer: str, operand: str) -> Finding | None:
    values, went = wiring.values(operand).where(slice(1)), progress(history)

    def column_sizes() -> Array:
        found = by_neuron(history, "activation", ["rms"], values.steps, [operand])
        return found[operand].values if found else np.empty(0)

    given = spread_of(values)
    if not given or wiring.role(layer) in _INDIFFERENT:
        return None
    if not (evidence := _misfit(given, column_sizes)):
        return None
    is_seen = layer in wiring.names and wiring.role(layer) != "recurrent"
    if not is_seen:
        product = _product_from_kernel(history, wiring, layer, operand)
        if product is None or _is_suited(given, product):
            return None
    # A random bias would hide a tiny signal.
    elif given.rms > 1 or not any(history[x, "weight"].norm[0] for x in wiring.biases(layer)):
        output = spread_of(wiring.values(layer).where(slice(1)))
        if output and _is_suited(given, output, wiring.function(layer)):
            return None
    onward = reachable([layer], lambda n: [u for u in wiring.users[n] if not wiring.kernels(u)])
    is_softened = any(wiring.role(each) == "batch_norm" for each in onward)
    finding = _finding(name, layer, evidence, is_softened, history.wording)
    # Where the product is not seen, an op that the run does not show may have scaled the input.
    if not is_seen and went.symptom_severity == "note":
        finding = replace(finding, severity="note")
    return went.added_to(finding, step=int(wiring.values(name).steps[0]))


def _product_from_kernel(
    history: History, wiring: Wiring, layer: str, operand: str
) -> Spread | None:
    """An estimate of the size of the layer's product, where that is not recorded."""
    width = (history.shape(operand) or (0,))[-1]
    below = [each for each in list(wiring.weights) if each.startswith(layer)]
    for kernel in [name for each in below for name in wiring.kernels(each)][:1]:
        shape, unit_axis = history.shape(kernel), history.weight(kernel).unit_axis
        input_axes = {None: (0, -1), 0: (-1,)}.get(unit_axis, (0,))
        if width in [shape[axis] for axis in input_axes]:
            size = wiring.values(operand).rms[0] * history[kernel, "weight"].rms[0]
            return Spread(math.nan, math.nan, rms=size * math.sqrt(width))
    return None
