"""The adapter for `tf.GradientTape`, eager or in `tf.function`, and so for Keras's `fit` too.

Hooks note each layer's output (forward.py), add those to the step's own gradient call (backward.py)
and read the weights around the update (updates.py). What they find travels as parcels (parcels.py)
out of any `tf.function` (functions.py) to each observer's listener (listener.py).
"""

from collections.abc import Sequence
from typing import Any

from gradsight._core.errors import GradsightError
from gradsight._core.observer import Attachment, Observer
from gradsight._core.patches import Patches
from gradsight._frameworks.keras import layers
from gradsight._frameworks.keras.private import flavours
from gradsight._frameworks.tf_eager import (
    audience,
    backward,
    fit,
    forward,
    functions,
    names,
    recurrent,
    updates,
)
from gradsight._frameworks.tf_eager.listener import Listener

_hooks: list[Patches] = []  # in place while anyone listens


def claims(target: object) -> bool:
    return names.is_module(target) or names.is_variable(target)


def attach(observer: Observer, targets: Sequence[Any], optimizers: Sequence[Any]) -> Attachment:
    for optimizer in optimizers:
        if not hasattr(optimizer, "apply_gradients"):
            raise GradsightError(
                f"optimizer= takes the optimizer objects that train the model, not {optimizer!r}. "
                "Leave it out to have them discovered."
            )
    listener = Listener(observer, targets, optimizers)
    if all(names.is_variable(t) or (layers.is_a(t, "Layer") and t.built) for t in targets):
        observer.announce(listener.names.shapes())
    if not audience.listeners:
        _install()
    audience.listeners.append(listener)
    for target in targets:
        for module in [] if names.is_variable(target) else names.modules_of(target):
            forward.follow_module(_hooks[0], module)
    return _Attachment(listener)


def tap(value: object, name: str) -> None:
    forward.tap(value, name)


def _install() -> None:
    _hooks.append(Patches())
    for part in (forward, backward, updates, functions):
        part.install(_hooks[0])
    follow_keras()


def follow_keras() -> None:
    """Hook into each Keras that has been imported by now."""
    for keras in flavours() if _hooks else ():
        on_tensorflow = keras.backend.backend() == "tensorflow"
        if on_tensorflow and not _hooks[0].has(keras.layers.Layer, "__call__"):
            for part in (forward, recurrent, updates, fit):
                part.install_keras(_hooks[0], keras)


class _Attachment:
    def __init__(self, listener: Listener) -> None:
        self._listener = listener

    def flush(self) -> None:
        self._listener.flush()

    def close(self) -> None:
        audience.listeners.remove(self._listener)
        if not audience.listeners:
            _hooks.pop().undo()
            with self._listener.observer.guard("resetting Keras's training step"):
                fit.forget_callbacks()
        self._listener.flush()
        self._listener.report_unused_taps()
