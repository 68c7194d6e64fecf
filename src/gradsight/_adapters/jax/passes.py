"""Marks a differentiation: its weights, loss and gradient, and the targets of optax's losses."""

import sys
from functools import partial
from itertools import islice
from typing import Any

from gradsight._capture.hook_set import HookSet
from gradsight._capture.patches import Original, Patches
from gradsight._core.facts import LossFacts
from gradsight._core.source import live_frames
from gradsight._core.tensors import TARGET
from . import compat, layers, optimizers
from .marks import CallNote, PartNote, TreeNote, mark

_LOSSES = {
    "softmax_cross_entropy_with_integer_labels": "sparse",
    "softmax_cross_entropy": "categorical",
    "sigmoid_binary_cross_entropy": "binary",
    "squared_error": "distance",
}


def differentiate(
    hooks: HookSet[Any], original: Original, function: Any, *primals: Any, **options: Any
) -> Any:
    """In the place of the `vjp` that `jax.grad` calls. Only the outermost is a backward pass."""
    callers = list(islice(live_frames(), 4))
    is_grad = any(frame.f_code.co_name == compat.GRAD_FRAME for frame in callers)
    if not (is_grad and hooks.patches and hooks.listeners) or optimizers.is_nested() or _is_keras():
        return original(function, *primals, **options)
    note, weights = TreeNote.of(primals[0] if len(primals) == 1 else primals)
    mark(note, "begin", *weights)
    with layers.Marker(hooks.guard).active(hooks.patches):
        loss, pull_back, *aux = original(function, *primals, **options)

    def marked(cotangent: Any) -> Any:
        gradients = pull_back(cotangent)
        mark(note, "end", loss, *TreeNote.of(gradients)[1])
        return gradients

    return loss, marked, *aux


def _is_keras() -> bool:
    """Its own adapter records `fit`."""
    homes = (frame.f_globals.get("__name__", "") for frame in live_frames())
    return "keras" in sys.modules and any(home.startswith("keras.") for home in homes)


def hook_losses(patches: Patches, optax: Any) -> None:
    for name, kind in _LOSSES.items():
        for home in (optax, optax.losses):
            patches.wrap(home, name, partial(_loss, name, kind))


def _loss(name: str, kind: Any, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    losses, given = original(*args, **kwargs), [*args]
    given += [kwargs[x] for x in ("logits", "predictions", "labels", "targets") if x in kwargs]
    if (marker := layers.this_thread.marker) and len(given) > 1 and given[1] is not None:
        with marker.guard("marking a loss's targets"):
            classes = given[0].shape[-1] if kind in ("sparse", "categorical") else None
            facts = LossFacts(name, kind, None if kind == "distance" else True, classes=classes)
            call = CallNote(TARGET, None, facts, inputs=marker.makers_of(given[:1]))
            mark(PartNote(call), "given", given[1], losses)
    return losses
