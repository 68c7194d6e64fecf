"""Finds a loss's kind and its targets in the autograd graph, where PyTorch has saved them."""

from collections.abc import Iterator
from typing import Any

from gradsight._core.walk import reach
from gradsight._frameworks.pytorch import private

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


def targets(roots: list[Any]) -> Iterator[tuple[Any, dict[str, Any]]]:
    """The target of each built-in loss that the roots are made of, and that loss's facts."""

    def terms(node: Any) -> list[Any]:
        is_join = node.name().partition("Backward")[0] in _JOINS
        return _sources(node) if is_join else []

    for node in reach((root.grad_fn for root in roots if root.grad_fn), terms):
        if loss := _LOSSES.get(node.name()):
            if loss == "nll_loss" and _sources(node)[0].name() == "LogSoftmaxBackward0":
                loss = "cross_entropy"
            logits = loss in ("cross_entropy", "binary_cross_entropy_with_logits")
            target = private.saved_target(node)
            own = tuple(0 if stride == 0 else slice(None) for stride in target.stride())
            yield target[own], {"loss": loss, "from_logits": logits}  # as before broadcasting


def leaves(roots: list[Any]) -> list[Any]:
    """The tensors that a backward pass from these roots will give a `.grad`."""
    nodes = reach((root.grad_fn for root in roots if root.grad_fn), _sources)
    return [node.variable for node in nodes if node.name().endswith("AccumulateGrad")]


def _sources(node: Any) -> list[Any]:
    return [source for source, _ in node.next_functions if source is not None]
