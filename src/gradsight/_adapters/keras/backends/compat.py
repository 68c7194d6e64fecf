"""Every use of private names that is particular to Keras on JAX and on torch."""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

from gradsight._core.walk import reachable
from ..compat import flavours


def keras() -> Any:
    return sys.modules["keras"]


def backend() -> str | None:
    """Keras 3's backend, if it has been imported with one of this adapter's."""
    names = [flavour.backend.backend() for flavour in flavours()]
    return next((name for name in names if name in ("jax", "torch")), None)


def is_ours(thing: object, *classes: str) -> bool:
    return bool(backend()) and isinstance(thing, tuple(getattr(keras(), c) for c in classes))


def layer_call() -> tuple[type, str]:
    """Runs `call`, and returns before an activity regularizer reads the output."""
    return keras().Layer, "_dispatch_call"


def squashing_functions() -> list[tuple[Any, str]]:
    """What the softmax and sigmoid activations call."""
    return [(import_module("keras.src.ops"), name) for name in ("softmax", "sigmoid")]


def optimizer_methods(name: str) -> list[tuple[type, str]]:
    """The method of all optimizers, and each override of it."""
    base = keras().Optimizer
    classes = reversed(reachable([base], type.__subclasses__))
    return [(cls, name) for cls in classes if cls is base or name in vars(cls)]


def copy_mask(source: Any, target: Any) -> None:
    masking = import_module("keras.src.backend.common.masking")
    if (mask := masking.get_keras_mask(source)) is not None:
        masking.set_keras_mask(target, mask)


def step_by_step(step: Callable[..., Any], model: Any) -> Callable[..., Any]:
    """A JAX `train_function` that calls `step(state, batch)` for each batch of an execution."""
    if model.steps_per_execution == 1:
        return lambda state, batches: step(state, next(batches))
    trainer = import_module("keras.src.backend.jax.trainer")
    return trainer._build_multi_step_iterator_step(
        step, None, model.steps_per_execution, concatenate_outputs=False, concat_fn=None
    )
