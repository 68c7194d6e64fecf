"""Puts all the hooks in place."""

from collections.abc import Iterable

from gradsight._adapters.keras.compat import flavours
from gradsight._capture.patches import Patches
from ..distribute import strategy
from ..rnn import keras_calls, keras_loop
from . import backward, clipping, fit, forward, forward_log, functions, losses, updates
from .hook_set import HOOKS


def install(patches: Patches) -> None:
    patches.callback(fit.forget_callbacks)
    for hooks in (
        forward,
        forward_log,
        losses,
        backward,
        clipping,
        keras_loop,
        updates,
        functions,
        strategy,
    ):
        hooks.install(patches)
    follow_keras(patches)


def follow_keras(patches: Patches | None) -> None:
    """Hook into each Keras that has been imported by now."""
    for keras in flavours():
        on_tensorflow = keras.backend.backend() == "tensorflow"
        if patches and on_tensorflow and not patches.has(keras.layers.Layer, "__call__"):
            for hooks in (forward, losses, keras_calls, keras_loop, updates, fit):
                hooks.install_keras(patches, keras)


def follow_modules(classes: Iterable[type]) -> None:
    """Hook into these classes of tf.Module, whose objects were made before the hooks came."""
    assert HOOKS.patches
    for module in classes:
        forward.follow_module(HOOKS.patches, module)
