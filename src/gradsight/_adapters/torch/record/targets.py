"""Reads the autograd graph: a loss's kind and targets, and the functions between modules."""

import math
from collections.abc import Iterator
from typing import Any

from gradsight._adapters.torch import compat
from gradsight._core.walk import reachable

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
_LABEL = "gradsight"


def targets(roots: list[Any]) -> Iterator[tuple[Any, dict[str, Any]]]:
    """The target of each built-in loss that the roots are made of, and that loss's facts."""

    def terms(node: Any) -> list[Any]:
        return _sources(node) if _kind(node) in _JOINS else []

    for node in reachable((root.grad_fn for root in roots if root.grad_fn), terms):
        if loss := _LOSSES.get(node.name()):
            if loss == "nll_loss" and _sources(node)[0].name() == "LogSoftmaxBackward0":
                loss = "cross_entropy"
            logits = loss in ("cross_entropy", "binary_cross_entropy_with_logits")
            target = compat.saved_target(node)
            own = tuple(0 if stride == 0 else slice(None) for stride in target.stride())
            facts = {"loss": loss, "from_logits": logits, **_prediction(node, loss, target.shape)}
            if target[own].numel() < target.numel():
                facts["broadcast"] = True
            yield target[own], facts  # as before broadcasting


def _prediction(loss_node: Any, loss: str, shape: Any) -> dict[str, Any]:
    facts: dict[str, Any] = {}
    node = _sources(loss_node)[0]
    node = _sources(node)[0] if loss == "cross_entropy" else node
    while _kind(node) in _RESHAPES:
        if _kind(node) == "Expand" and math.prod(compat.expanded_from(node)) < math.prod(shape):
            facts["broadcast"] = True
        node = _sources(node)[0]
    if function := "linear" if _kind(node) in _LAYERS else activation_of(node):
        facts["prediction"] = function
    return facts


def activation_of(node: Any) -> str | None:
    return _ACTIVATIONS.get(_kind(node)) if node else None


def label(tensor: Any, name: str) -> None:
    """Let `applied_next` know the tensor by this name."""
    if tensor.grad_fn is not None:
        tensor.grad_fn.metadata.setdefault(_LABEL, name)


def applied_next(roots: list[Any]) -> Iterator[tuple[str, str]]:
    """Each labelled tensor that goes straight into an activation function, and that function."""
    for node in reachable((root.grad_fn for root in roots if root.grad_fn), _sources):
        if (function := activation_of(node)) and (name := _sources(node)[0].metadata.get(_LABEL)):
            yield name, function


def _kind(node: Any) -> str:
    return node.name().partition("Backward")[0]


def leaves(roots: list[Any]) -> list[Any]:
    """The tensors that a backward pass from these roots will give a `.grad`."""
    nodes = reachable((root.grad_fn for root in roots if root.grad_fn), _sources)
    return [node.variable for node in nodes if node.name().endswith("AccumulateGrad")]


def _sources(node: Any) -> list[Any]:
    return [source for source, _ in node.next_functions if source is not None]
