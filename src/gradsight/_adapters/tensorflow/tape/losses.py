"""Notes the targets that a loss is given, and what kind of loss it is."""

import inspect
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import tensorflow as tf

from gradsight._adapters.keras import layers
from gradsight._adapters.vocabulary import loss_facts
from gradsight._capture.patches import Original, Patches, temporarily
from gradsight._core.facts import LossFacts
from . import forward, forward_log, hook_set
from .hook_set import HOOKS

# By the names that Keras has for them.
_OF_TENSORFLOW = {
    "sparse_softmax_cross_entropy_with_logits": "sparse_categorical_crossentropy",
    "softmax_cross_entropy_with_logits": "categorical_crossentropy",
    "sigmoid_cross_entropy_with_logits": "binary_crossentropy",
}
_OF_KERAS = [*_OF_TENSORFLOW.values(), "mean_squared_error", "mean_absolute_error", "huber"]

Reading = tuple[Any, Any, LossFacts]  # targets, predictions, facts


class _Thread(threading.local):
    in_loss = False  # losses call one another, and the outermost is the user's


_this_thread = _Thread()


def install(patches: Patches) -> None:
    for function, loss in _OF_TENSORFLOW.items():
        hook_set.hook(patches, tf.nn, function, partial(_call, partial(_of_function, loss)))


def install_keras(patches: Patches, keras: Any) -> None:
    hook_set.hook(patches, keras.losses.Loss, "__call__", partial(_call, _of_object))
    for loss in filter(partial(hasattr, keras.losses), _OF_KERAS):
        hook_set.hook(patches, keras.losses, loss, partial(_call, partial(_of_function, loss)))


def _call(
    read: Callable[[dict[str, Any]], Reading],
    original: Original,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if _this_thread.in_loss or not forward.this_thread.tapes:
        return original(*args, **kwargs)
    with temporarily(_this_thread, in_loss=True):
        run = partial(original, *args, **kwargs)
        if read is _of_object:
            result = forward_log.noting_call(args[0], False, args[1:], kwargs, run)
        else:
            result = run()
    with HOOKS.guard("capturing the targets"):
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        forward.note_targets(*read(given))
    return result


def _of_object(given: dict[str, Any]) -> Reading:
    return given["y_true"], given["y_pred"], layers.loss_facts(given["self"])


def _of_function(loss: str, given: dict[str, Any]) -> Reading:
    if "logits" in given:
        return given["labels"], given["logits"], loss_facts(loss, True)
    return given["y_true"], given["y_pred"], loss_facts(loss, bool(given.get("from_logits")))
