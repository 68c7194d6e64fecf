"""Tells the listeners of each backward pass, with its loss and its loss scale."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gradsight._adapters.torch import compat
from gradsight._adapters.torch.record import hook_set
from gradsight._capture.patches import Patches
from gradsight._core.identity import IdentityMap


@dataclass(eq=False)
class Backward:
    roots: list[Any]
    is_weighted: bool  # the caller gave the roots' gradients, so their sum is no loss
    keeps_graph: bool
    scale: Any
    inputs: Sequence[Any] | None = None  # of `autograd.grad`, which leaves `.grad` alone


under_way: Backward | None = None
_scales: IdentityMap[Any] = IdentityMap()  # of the losses that a GradScaler has scaled
_latest_scale: list[Any] = []


def install(patches: Patches) -> None:
    compat.skip_frame(patches.wrap(torch.autograd, "backward", _backward))
    compat.skip_frame(patches.wrap(torch.autograd, "grad", _grad))
    compat.skip_frame(patches.wrap(torch.amp.GradScaler, "scale", _scale))


@compat.uncompiled
def _scale(original: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
    scaled = original(scaler, outputs)
    if scaled is not outputs and isinstance(scaled, torch.Tensor) and hook_set.listeners:
        with hook_set.work(hook_set.listeners[-1], "reading the loss scale"):
            _scales[scaled] = original(scaler, torch.ones((), device=scaled.device))
            _latest_scale[:] = [_scales[scaled]]
    return scaled


@compat.uncompiled
def _backward(
    original: Callable[..., Any],
    tensors: Any,
    grad_tensors: Any = None,
    retain_graph: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    def run() -> Any:
        return original(tensors, grad_tensors, retain_graph, *args, **kwargs)

    keeps_graph = bool(retain_graph or any(args[:1]) or kwargs.get("create_graph"))
    return _observe(run, tensors, grad_tensors, keeps_graph)


@compat.uncompiled
def _grad(
    original: Callable[..., Any],
    outputs: Any,
    inputs: Any,
    grad_outputs: Any = None,
    retain_graph: Any = None,
    create_graph: bool = False,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not isinstance(inputs, torch.Tensor | dict | torch.autograd.graph.GradientEdge):
        inputs = tuple(inputs)

    def run() -> Any:
        return original(outputs, inputs, grad_outputs, retain_graph, create_graph, *args, **kwargs)

    # With create_graph it is part of a forward pass, as in a gradient penalty.
    if create_graph or not isinstance(inputs, torch.Tensor | tuple):
        return run()
    return _observe(run, outputs, grad_outputs, bool(retain_graph), _tensors(inputs))


def _observe(
    run: Callable[[], Any], roots: Any, weights: Any, keeps_graph: bool, inputs: Any = None
) -> Any:
    global under_way
    # Reentrant checkpointing runs passes of its own inside the loss's.
    if under_way or hook_set.at_work() or torch.compiler.is_compiling():
        return run()
    roots = _tensors(roots)
    scale = next((_scales[root] for root in roots if root in _scales), None)
    scale = next(iter(_latest_scale), 1.0) if scale is None else scale
    _latest_scale.clear()
    backward = Backward(roots, bool(_tensors(weights)), keeps_graph, scale, inputs)
    hook_set.broadcast(
        "preparing a backward pass", lambda listener: listener.begin_backward(backward)
    )
    under_way = backward
    try:
        result = run()
    finally:
        under_way = None
    hook_set.broadcast("reading a backward pass", lambda each: each.end_backward(backward, result))
    return result


def _tensors(given: Any) -> list[Any]:
    listed = given if isinstance(given, list | tuple) else [given]
    return [each for each in listed if isinstance(each, torch.Tensor)]
