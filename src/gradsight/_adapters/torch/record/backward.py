"""Tells the listeners of each backward pass, with its loss and its loss scale."""

import threading
from collections.abc import Callable
from typing import Any

import torch

from gradsight._capture.patches import Original, Patches
from gradsight._core.guard import is_own_code
from gradsight._core.identity import IdentityMap
from .. import compat
from . import running
from .listener import HOOKS
from .running import this_thread

_scales: IdentityMap[Any] = IdentityMap()  # of the losses that a GradScaler has scaled


def install(patches: Patches) -> None:
    compat.skip_frame(patches.wrap(torch.autograd, "backward", _backward))
    compat.skip_frame(patches.wrap(torch.autograd, "grad", _grad))
    compat.skip_frame(patches.wrap(torch.amp.GradScaler, "scale", _scale))


@compat.uncompiled
def _scale(original: Original, scaler: Any, outputs: Any) -> Any:
    scaled = original(scaler, outputs)
    if scaled is not outputs and isinstance(scaled, torch.Tensor) and HOOKS.listeners:
        with HOOKS.guard("reading the loss scale"):
            _scales[scaled] = original(scaler, torch.ones((), device=scaled.device))
            this_thread.latest_scale = _scales[scaled]
    return scaled


@compat.uncompiled
def _backward(
    original: Original,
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
    original: Original,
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
    # Reentrant checkpointing runs passes of its own inside the loss's.
    if running.backward_pass() or is_own_code() or torch.compiler.is_compiling():
        return run()
    roots = _tensors(roots)
    scale = next((_scales[root] for root in roots if root in _scales), this_thread.latest_scale)
    this_thread.latest_scale = 1.0
    backward = running.Backward(roots, bool(_tensors(weights)), keeps_graph, scale, inputs)
    HOOKS.broadcast("preparing a backward pass", lambda each: each.begin_backward(backward))
    running.backward_passes[threading.get_ident()] = backward
    try:
        result = run()
    finally:
        del running.backward_passes[threading.get_ident()]
    HOOKS.broadcast("reading a backward pass", lambda each: each.end_backward(backward, result))
    return result


def _tensors(given: Any) -> list[Any]:
    listed = given if isinstance(given, list | tuple) else [given]
    return [each for each in listed if isinstance(each, torch.Tensor)]
