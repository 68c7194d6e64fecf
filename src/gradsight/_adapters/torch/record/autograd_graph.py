"""Walks autograd's graph, and labels modules' outputs in it to find what lies between them."""

from collections.abc import Iterable, Iterator
from typing import Any

from gradsight._capture.events import LayerCall
from gradsight._core.facts import LayerFacts, TensorFacts
from gradsight._core.walk import reachable

_ACTIVATIONS = {
    "Relu": "relu", "LeakyRelu": "leaky_relu", "Elu": "elu", "Gelu": "gelu", "Silu": "silu",
    "Sigmoid": "sigmoid", "Tanh": "tanh", "Softmax": "softmax", "LogSoftmax": "log_softmax",
    "Softplus": "softplus", "Hardtanh": "hardtanh", "Hardswish": "hardswish", "Mish": "mish",
    "Hardsigmoid": "hardsigmoid", "Celu": "celu", "Threshold": "threshold", "Clamp": "clamp",
    "ClampMin": "clamp",
}  # fmt: skip
_LABEL = "gradsight"
_MOST_SOURCES = 16


def nodes_of(roots: Iterable[Any]) -> list[Any]:
    return reachable((root.grad_fn for root in roots if root.grad_fn), sources_of)


def sources_of(node: Any) -> list[Any]:
    return [source for source, _ in node.next_functions if source is not None]


def kind_of(node: Any) -> str:
    """The name of a node's function: "Relu" for `ReluBackward0`."""
    return node.name().partition("Backward")[0]


def leaves(roots: list[Any]) -> list[Any]:
    """The tensors that a backward pass from these roots will give a `.grad`."""
    return [node.variable for node in nodes_of(roots) if is_leaf(node)]


def is_leaf(node: Any) -> bool:
    return node.name().endswith("AccumulateGrad")


def is_compiled(node: Any) -> bool:
    return kind_of(node) in ("CompiledFunction", "Graphed")


def is_reentrant(node: Any) -> bool:
    return kind_of(node) == "CheckpointFunction"


def activation_of(node: Any) -> str | None:
    return _ACTIVATIONS.get(kind_of(node)) if node else None


def label(tensor: Any, call: LayerCall, part: str) -> None:
    """Mark the tensor in the autograd graph as this output of this call."""
    if tensor.grad_fn is not None:
        tensor.grad_fn.metadata.setdefault((_LABEL, tensor.output_nr), (call, part))


def labelled_input(node: Any) -> tuple[LayerCall, str] | None:
    """The output that is this node's first argument."""
    source, place = node.next_functions[0]
    return source.metadata.get((_LABEL, place)) if source else None


def wiring_of(nodes: list[Any]) -> Iterator[tuple[str, LayerFacts | TensorFacts]]:
    """What autograd's graph tells of the labelled tensors."""
    for name, function in _applied_next(nodes):
        yield name, LayerFacts(then=function)
    for name, sources in _sources_of_outputs(nodes):
        yield name, TensorFacts(sources=sources)


def _applied_next(nodes: list[Any]) -> Iterator[tuple[str, str]]:
    """Each labelled tensor that goes straight into an activation function, and that function."""
    for node in nodes:
        if (function := activation_of(node)) and (output := labelled_input(node)):
            yield output[0].name + output[1], function


def _sources_of_outputs(nodes: list[Any]) -> Iterator[tuple[str, tuple[str, ...]]]:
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
