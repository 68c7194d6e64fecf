"""Reads the autograd graph: a loss's kind and targets, and the functions between modules."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from gradsight._adapters.vocabulary import loss_facts
from gradsight._capture.events import ForwardPass, LayerCall, target_name
from gradsight._capture.rerun import Held, Result, Work
from gradsight._core.facts import LayerFacts, TensorFacts
from gradsight._core.observer import Observer
from gradsight._core.tensors import TARGET
from gradsight._core.walk import reachable
from .. import compat
from ..tensors.values import copy_of, values_of
from . import layers

_LOSSES = {
    "NllLossBackward0": "nll_loss",
    "NllLoss2DBackward0": "nll_loss",
    "MseLossBackward0": "mse_loss",
    "SmoothL1LossBackward0": "smooth_l1_loss",
    "HuberLossBackward0": "huber_loss",
    "BinaryCrossEntropyBackward0": "binary_cross_entropy",
    "BinaryCrossEntropyWithLogitsBackward0": "binary_cross_entropy_with_logits",
}
_JOINS = ("Add", "Sub", "Mul", "Div", "Mean", "Sum", "ToCopy", "View", "Squeeze", "Clone", "Stack")
_RESHAPES = (
    "View",
    "UnsafeView",
    "Squeeze",
    "Unsqueeze",
    "Expand",
    "ToCopy",
    "Transpose",
    "Select",
)
_LAYERS = ("Addmm", "Mm", "Convolution")
_ACTIVATIONS = {
    "Relu": "relu", "LeakyRelu": "leaky_relu", "Elu": "elu", "Gelu": "gelu", "Silu": "silu",
    "Sigmoid": "sigmoid", "Tanh": "tanh", "Softmax": "softmax", "LogSoftmax": "log_softmax",
    "Softplus": "softplus", "Hardtanh": "hardtanh", "Hardswish": "hardswish", "Mish": "mish",
    "Hardsigmoid": "hardsigmoid", "Celu": "celu", "Threshold": "threshold", "Clamp": "clamp",
    "ClampMin": "clamp",
}  # fmt: skip
_SIZES = "Pow", "Abs", "Norm", "LinalgVectorNorm"
_DIFFERENCES = "sub", "__sub__", "__rsub__", "l1_loss"
_LABEL = "gradsight"
_MOST_SOURCES = 16


def nodes_of(roots: list[Any]) -> list[Any]:
    return reachable((root.grad_fn for root in roots if root.grad_fn), _sources)


def terms_of(roots: list[Any]) -> list[Any]:
    """The nodes that add up and weight the terms of a loss, and the last node of each term."""

    def terms(node: Any) -> list[Any]:
        return _sources(node) if _kind(node) in _JOINS else []

    return reachable((root.grad_fn for root in roots if root.grad_fn), terms)


def is_compiled(node: Any) -> bool:
    return _kind(node) in ("CompiledFunction", "Graphed")


def is_reentrant(node: Any) -> bool:
    return _kind(node) == "CheckpointFunction"


def of_losses(roots: list[Any], observer: Observer) -> ForwardPass:
    """A call for each built-in loss that the roots are made of, whose output is its target."""
    nodes = terms_of(roots)
    forward, losses = ForwardPass(observer), [node for node in nodes if node.name() in _LOSSES]
    for place, node in enumerate(losses):
        if observer.wants_name(name := target_name(place, len(losses))):
            loss, target = _LOSSES[node.name()], compat.saved_target(node)
            is_summed, classes = compat.sums_its_batch(node), None
            if loss == "nll_loss":
                classes = compat.shape_of_output(*node.next_functions[0])[min(target.ndim, 1)]
            if loss == "nll_loss" and _sources(node)[0].name() == "LogSoftmaxBackward0":
                loss, node = "cross_entropy", _sources(node)[0]
            # As it was before broadcasting.
            own = target[tuple(0 if stride == 0 else slice(None) for stride in target.stride())]
            function, is_expanded = _prediction(_sources(node)[0], target.shape)
            facts = replace(
                loss_facts(loss, loss in ("cross_entropy", "binary_cross_entropy_with_logits")),
                prediction=function,
                broadcast=is_expanded or own.numel() < target.numel() or None,
                classes=classes,
                is_summed=is_summed or None,
            )
            inputs = list(filter(None, [_labelled(node)]))
            call = forward.add_call(name, facts, inputs)
            call.add_output(values_of(own), "", layers.axes(None, own.ndim, {}))
            call.ids = layers.ids_among([own.reshape(1, -1)]) if classes else None
    return forward


def of_difference(works: Sequence[Work], forward: ForwardPass) -> None:
    """Add the target of a hand-written loss, if it takes one tensor away from a model's output."""
    found = []
    for work in (each for each in works if each.name in _DIFFERENCES and each.arguments):
        given = work.arguments[0][:2]
        outputs = [x for x in given if isinstance(x, Result) and _is_output(x.work)]
        held = (x.tensor for x in given if isinstance(x, Held) and not x.is_cut)
        found += [x for x in held if outputs and x.numel() > 1 and x.is_floating_point()]
    if len(found) == 1:
        values = found[0].float()
        read = copy_of(torch.stack([*values.aminmax(), values.mean(), values.var(0, False).mean()]))
        call = forward.add_call(TARGET)
        call.measures += (lambda: {"moments": read()},)


def _is_output(work: Work) -> bool:
    is_reshaped = work.name in ("squeeze", "view", "reshape", "flatten")
    return work.model is not None or (is_reshaped and all(map(_is_output, work.sources())))


def has_penalty(roots: list[Any]) -> bool:
    """Whether a term is a function of weights alone, with no data and no layer."""

    def onward(node: Any) -> list[Any]:
        return _sources(node) if _kind(node) in (*_JOINS, *_SIZES, "Cat", "Sqrt") else []

    nodes = reachable((root.grad_fn for root in roots if root.grad_fn), onward)
    sizes = (x for x in nodes if _kind(x) in _SIZES or (_kind(x) == "Mul" and _sources(x)[1:]))
    return any(all(map(_is_weight, _sources(node))) for node in sizes)


def _is_weight(node: Any) -> bool:
    is_reshaped = _kind(node) in (*_RESHAPES, "Cat")
    return _is_leaf(node) or (is_reshaped and all(map(_is_weight, _sources(node))))


def sources_of_outputs(nodes: list[Any]) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each labelled tensor, with the nearest ones that it is computed from, if they are few."""
    nearest: dict[Any, set[str]] = {}
    for node in nodes:
        nearest[node] = found = set[str]()
        for source, place in node.next_functions:
            output = source and source.metadata.get((_LABEL, place))
            found.update([output[0].name + output[1]] if output else nearest.get(source, ()))
        if len(found) > _MOST_SOURCES:
            nearest[node] = found = set(sorted(found)[: _MOST_SOURCES + 1])
            continue
        for key, output in node.metadata.items():
            if isinstance(key, tuple) and key[0] == _LABEL:
                yield output[0].name + output[1], tuple(sorted(found))


def _prediction(node: Any, shape: Any) -> tuple[str | None, bool]:
    """The last function before a loss, and whether its result was expanded to this shape."""
    is_expanded = False
    while _kind(node) in _RESHAPES:
        if _kind(node) == "Expand" and math.prod(compat.expanded_from(node)) < math.prod(shape):
            is_expanded = True
        node = _sources(node)[0]
    return "linear" if _kind(node) in _LAYERS else activation_of(node), is_expanded


def activation_of(node: Any) -> str | None:
    return _ACTIVATIONS.get(_kind(node)) if node else None


def label(tensor: Any, call: LayerCall, part: str) -> None:
    """Mark the tensor in the autograd graph as this output of this call."""
    if tensor.grad_fn is not None:
        tensor.grad_fn.metadata.setdefault((_LABEL, tensor.output_nr), (call, part))


def _labelled(node: Any) -> tuple[LayerCall, str] | None:
    """The output that is this node's first argument."""
    source, place = node.next_functions[0]
    return source.metadata.get((_LABEL, place)) if source else None


def wiring_of(nodes: list[Any]) -> Iterator[tuple[str, LayerFacts | TensorFacts]]:
    """What autograd's graph tells of the labelled tensors."""
    for name, function in _applied_next(nodes):
        yield name, LayerFacts(then=function)
    for name, sources in sources_of_outputs(nodes):
        yield name, TensorFacts(sources=sources)


def _applied_next(nodes: list[Any]) -> Iterator[tuple[str, str]]:
    """Each labelled tensor that goes straight into an activation function, and that function."""
    for node in nodes:
        if (function := activation_of(node)) and (output := _labelled(node)):
            yield output[0].name + output[1], function


def _kind(node: Any) -> str:
    return node.name().partition("Backward")[0]


def leaves(roots: list[Any]) -> list[Any]:
    """The tensors that a backward pass from these roots will give a `.grad`."""
    return [node.variable for node in nodes_of(roots) if _is_leaf(node)]


def _is_leaf(node: Any) -> bool:
    return node.name().endswith("AccumulateGrad")


def _sources(node: Any) -> list[Any]:
    return [source for source, _ in node.next_functions if source is not None]
