"""Finds the factor that a backward pass's gradients hold, and that the update will not see."""

from functools import partial
from typing import Any

import torch

from gradsight._capture.patches import Original, Patches
from gradsight._core.identity import IdentityMap
from gradsight._core.walk import reachable
from .. import compat
from . import autograd_graph, running, targets
from .listener import HOOKS

_MARK = "gradsight scale"  # on the autograd node that multiplied by it
_scalers: IdentityMap[None] = IdentityMap()  # those that have scaled anything
_scaled_seeds: IdentityMap[Any] = IdentityMap()  # tensors with no node to mark


def install(patches: Patches) -> None:
    def follow(scaler_class: type) -> None:
        owner = next(each for each in scaler_class.__mro__ if "scale" in vars(each))
        if not patches.has(owner, "scale"):
            compat.skip_frame(patches.wrap(owner, "scale", _scale))

    def init(original: Original, scaler: Any, *args: Any, **kwargs: Any) -> None:
        original(scaler, *args, **kwargs)
        follow(type(scaler))  # its class may be newer than the watch

    for scaler_class in reachable([torch.amp.GradScaler], type.__subclasses__):
        follow(scaler_class)
    patches.wrap(torch.amp.GradScaler, "__init__", init)


@compat.uncompiled
def _scale(original: Original, scaler: Any, outputs: Any) -> Any:
    scaled = original(scaler, outputs)
    if scaled is outputs or running.is_off_limits():
        return scaled
    if isinstance(scaled, map):  # as for a generator of losses
        return map(partial(_marked, original, scaler), scaled)
    for tensor in compat.leaves_of(scaled):
        _marked(original, scaler, tensor)
    return scaled


def _marked(scale: Original, scaler: Any, scaled: Any) -> Any:
    with HOOKS.guard("reading the loss scale"):
        if isinstance(scaled, torch.Tensor):
            _scalers[scaler], factor = None, scale(scaler, torch.ones((), device=scaled.device))
            if scaled.grad_fn is None:
                _scaled_seeds[scaled] = factor
            else:
                scaled.grad_fn.metadata[_MARK] = factor
    return scaled


def mark(losses: list[Any], scale: Any) -> None:
    """Mark replayed losses as holding this scale, since no scaler was seen to make them."""
    if isinstance(scale, torch.Tensor):
        losses[0].grad_fn.metadata[_MARK] = scale


def find_scale(backward: running.Backward) -> None:
    if _scalers:
        backward.scale = _grad_scaler_factor(backward)
    if (schedule := compat.running_pipeline()) is not None:
        backward.in_pipeline = True
        if (divisor := compat.pipeline_divisor(schedule)) > 1:
            backward.scale = backward.scale * divisor


def _grad_scaler_factor(backward: running.Backward) -> Any:
    """A loss may be scaled long before its pass, and be added to others or divided since."""
    for seed in backward.seeds:
        if seed in _scaled_seeds:
            return _scaled_seeds[seed]
    for nodes in (targets.terms_of, autograd_graph.nodes_of):  # the quick search first
        for node in reversed(nodes(backward.roots)):
            if _MARK in node.metadata:
                return node.metadata[_MARK]
    return 1.0
