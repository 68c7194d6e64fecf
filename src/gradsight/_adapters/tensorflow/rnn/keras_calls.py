"""Keeps what a recurrent layer's call began from, so that replay.py can run it again."""

import inspect
import threading
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import tensorflow as tf

from gradsight._adapters.keras import compat as keras_compat
from gradsight._capture.patches import Original, Patches, temporarily
from ..tape import compat, forward, functions, hook_set
from ..tape.hook_set import HOOKS
from ..tape.step_outputs import Loop


class _Thread(threading.local):
    layer: Any = None  # whose call is being kept or replayed
    masks: Any = None
    graph: Any = None
    replaying = False


_this_thread = _Thread()


def install_keras(patches: Patches, keras: Any) -> None:
    for layer in (keras.layers.RNN, keras.layers.LSTM, keras.layers.GRU):
        hook_set.hook(patches, layer, "call", _call)
    for mixin, getter in keras_compat.dropout_getters(keras):
        hook_set.hook(patches, mixin, getter, partial(_dropout_mask, getter))


def dropout_masks(layer: Any, masks: Any, replaying: bool) -> AbstractContextManager[None]:
    """Collect the masks that the layer's cells draw, or hand them those that were collected."""
    graph = functions.current_graph()
    return temporarily(_this_thread, layer=layer, masks=masks, replaying=replaying, graph=graph)


def _call(original: Original, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    call = forward.call_of(layer)
    if call is None or _this_thread.layer is not None or not _is_wanted(layer):
        return original(layer, *args, **kwargs)
    with HOOKS.guard("capturing a recurrent layer"), compat.stop_recording():
        given = inspect.signature(original).bind(layer, *args, **kwargs).arguments
        call.loop = _loop(layer, given)
    with dropout_masks(layer, call.loop.given["dropout"] if call.loop else {}, replaying=False):
        result = original(layer, *args, **kwargs)
    if not layer.return_state:
        return result
    # The last output and the last states feed one another. Apart, each has only its own gradient.
    return tf.nest.map_structure(tf.identity, result)


def _is_wanted(layer: Any) -> bool:
    due = not tf.executing_eagerly() or hook_set.may_record()
    return due and any(listener.names.wants(layer) for listener in HOOKS.listeners)


def _loop(layer: Any, given: dict[str, Any]) -> Loop | None:
    if any(isinstance(x, tf.RaggedTensor) for x in tf.nest.flatten(list(given.values())[1])):
        return None
    sequences, state, constants = keras_compat.loop_inputs(layer, given, lambda x: tf.shape(x)[0])
    dtype = getattr(layer.cell, "compute_dtype", None) or layer.compute_dtype
    masks = [mask for mask in tf.nest.flatten(given.get("mask")) if mask is not None]
    tensors = {
        "sequences": sequences,
        "state": tf.nest.map_structure(lambda x: tf.cast(tf.convert_to_tensor(x), dtype), state),
        "constants": list(constants or ()),
        "mask": masks[:1],
        "variables": [variable.read_value() for variable in variables_of(layer)],
        "dropout": {},
    }
    return Loop(tensors, training=given.get("training"))


def variables_of(layer: Any) -> list[Any]:
    """The cell's weights and seeds."""
    return [keras_compat.backend_variable(variable) for variable in layer.cell.variables]


def _dropout_mask(getter: str, original: Original, cell: Any, /, *args: Any, **kwargs: Any) -> Any:
    layer = _this_thread.layer
    if layer is None:
        return original(cell, *args, **kwargs)
    parts = keras_compat.all_layers(layer)
    key = f"{next((i for i, part in enumerate(parts) if part is cell), None)} {getter}"
    if _this_thread.replaying:
        rate = cell.recurrent_dropout if "recurrent" in getter else cell.dropout
        # With a rate and no mask, a fused layer has masked the whole input in its cell's stead.
        return _this_thread.masks.get(key, [1.0] * 4 if rate else None)
    mask = original(cell, *args, **kwargs)
    if mask is not None and functions.current_graph() is _this_thread.graph:
        _this_thread.masks.setdefault(key, mask)
    return mask
