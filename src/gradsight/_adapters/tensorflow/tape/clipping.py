"""Remembers what each gradient was before one of TensorFlow's clipping functions changed it."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import tensorflow as tf

from gradsight._capture.patches import Original, Patches
from . import forward, hook_set

_FUNCTIONS = {"clip_by_global_norm": "t_list", "clip_by_norm": "t", "clip_by_value": "t"}
_BEFORE = "_gradsight_unclipped"  # an attribute, since a table of ours would keep graphs alive


def install(patches: Patches) -> None:
    for module in (tf, tf.compat.v1):
        for function, argument in _FUNCTIONS.items():
            hook_set.hook(patches, module, function, partial(_clip, argument))


def unclipped(gradient: Any) -> Any:
    return getattr(gradient, _BEFORE, gradient)


def _clip(argument: str, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    if not forward.this_thread.tapes:  # under a tape it clips an activation
        given: Any = args[0] if args else kwargs.get(argument)
        pairs: Iterable[Any] = [(result, given)]
        if argument == "t_list":
            pairs = zip(result[0], given, strict=False)
        for clipped, gradient in pairs:
            if clipped is not gradient and isinstance(gradient, tf.Tensor | tf.IndexedSlices):
                setattr(clipped, _BEFORE, unclipped(gradient))
    return result
