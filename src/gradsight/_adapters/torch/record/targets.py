"""Reads a loss from its autograd graph: its terms, their kinds and targets, and any penalty."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from gradsight._adapters.vocabulary import loss_facts
from gradsight._capture.events import ForwardPass, target_name
from gradsight._capture.rerun import Held, Result, Work
from gradsight._core.observer import Observer
from gradsight._core.tensors import TARGET
from gradsight._core.walk import reachable
from .. import compat
from ..tensors.values import copy_of, values_of
from . import layers
from .autograd_graph import activation_of, is_leaf, kind_of, labelled_input, sources_of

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
_SIZES = "Pow", "Abs", "Norm", "LinalgVectorNorm"
_DIFFERENCES = "sub", "__sub__", "__rsub__", "l1_loss"


def terms_of(roots: list[Any]) -> list[Any]:
    """The nodes that add up and weight the terms of a loss, and the last node of each term."""

    def terms(node: Any) -> list[Any]:
        return sources_of(node) if kind_of(node) in _JOINS else []

    return reachable((root.grad_fn for root in roots if root.grad_fn), terms)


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
            if loss == "nll_loss" and sources_of(node)[0].name() == "LogSoftmaxBackward0":
                loss, node = "cross_entropy", sources_of(node)[0]
            # The target as it was before broadcasting.
            own = target[tuple(0 if stride == 0 else slice(None) for stride in target.stride())]
            function, is_expanded = _prediction(sources_of(node)[0], target.shape)
            facts = replace(
                loss_facts(loss, loss in ("cross_entropy", "binary_cross_entropy_with_logits")),
                prediction=function,
                broadcast=is_expanded or own.numel() < target.numel() or None,
                classes=classes,
                is_summed=is_summed or None,
            )
            inputs = list(filter(None, [labelled_input(node)]))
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
        return sources_of(node) if kind_of(node) in (*_JOINS, *_SIZES, "Cat", "Sqrt") else []

    nodes = reachable((root.grad_fn for root in roots if root.grad_fn), onward)
    sizes = (
        x for x in nodes if kind_of(x) in _SIZES or (kind_of(x) == "Mul" and sources_of(x)[1:])
    )
    return any(all(map(_is_weight, sources_of(node))) for node in sizes)


def _is_weight(node: Any) -> bool:
    is_reshaped = kind_of(node) in (*_RESHAPES, "Cat")
    return is_leaf(node) or (is_reshaped and all(map(_is_weight, sources_of(node))))


def _prediction(node: Any, shape: Any) -> tuple[str | None, bool]:
    """The last function before a loss, and whether its result was expanded to this shape."""
    is_expanded = False
    while kind_of(node) in _RESHAPES:
        if kind_of(node) == "Expand" and math.prod(compat.expanded_from(node)) < math.prod(shape):
            is_expanded = True
        node = sources_of(node)[0]
    return "linear" if kind_of(node) in _LAYERS else activation_of(node), is_expanded
