"""Tells the listeners of each backward pass, with its loss and its loss scale."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.graph import GradientEdge

from gradsight._capture.patches import Original, Patches
from .. import compat
from . import running, scaling
from .listener import FORWARD_LOG, HOOKS, wants_incidents


def install(patches: Patches) -> None:
    compat.skip_frame(patches.wrap(torch.autograd, "backward", _backward))
    compat.skip_frame(patches.wrap(torch.autograd, "grad", _grad))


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
    if not isinstance(inputs, torch.Tensor | dict | GradientEdge):
        inputs = tuple(inputs)

    def run() -> Any:
        return original(outputs, inputs, grad_outputs, retain_graph, create_graph, *args, **kwargs)

    if not torch.compiler.is_compiling() and compat.is_in_transform():
        HOOKS.broadcast("noting a transform", lambda each: each.note_transform())
        return run()
    # With create_graph it is part of a forward pass, as in a gradient penalty.
    is_plain = isinstance(inputs, torch.Tensor | tuple) and not kwargs.get("is_grads_batched")
    if create_graph or not is_plain:
        return run()
    return _observe(run, outputs, grad_outputs, bool(retain_graph), _sources(inputs))


def _observe(
    run: Callable[[], Any], roots: Any, seeds: Any, keeps_graph: bool, inputs: Any = None
) -> Any:
    # Reentrant checkpointing runs passes of its own inside the loss's.
    if torch.compiler.is_compiling() or running.backward_pass() or running.is_off_limits():
        return run()
    roots = _listed(roots)
    seeds = [None] * len(roots) if seeds is None else _listed(seeds)
    if len(roots) != len(seeds) or not all(isinstance(each, torch.Tensor) for each in roots):
        return run()
    backward = running.Backward(roots, seeds, keeps_graph, inputs)
    FORWARD_LOG.leave()
    if is_logged := wants_incidents():
        with HOOKS.guard("noting a backward pass"):
            backward.noted = FORWARD_LOG.take(roots, seeds)
    with HOOKS.guard("reading the loss scale"):
        scaling.find_scale(backward)
    HOOKS.broadcast("preparing a backward pass", lambda each: each.begin_backward(backward))
    running.backward_passes[threading.get_ident()] = backward
    try:
        result = run()
        for listener in (x for x in HOOKS.listeners if x.observer.wants_inside_compiled):
            with listener.observer.guard("running a compiled module eagerly"):
                listener.look_inside_compiled(backward)
    finally:
        del running.backward_passes[threading.get_ident()]
    HOOKS.broadcast("reading a backward pass", lambda each: each.end_backward(backward, result))
    if is_logged and (FORWARD_LOG.has_no_model or keeps_graph):
        FORWARD_LOG.enter_without_model()
    return result


def _sources(inputs: Any) -> list[Any]:
    """The inputs of `autograd.grad`, with each parameter in the place of its gradient edge."""
    return [
        getattr(each.node, "variable", each) if isinstance(each, GradientEdge) else each
        for each in _listed(inputs)
    ]


def _listed(given: Any) -> list[Any]:
    is_edge = isinstance(given, GradientEdge)  # which is a named tuple
    return list(given) if isinstance(given, list | tuple) and not is_edge else [given]
