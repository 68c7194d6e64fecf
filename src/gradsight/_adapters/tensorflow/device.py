"""Reduces a large tensor on its GPU, in place of copying it to the host."""

from functools import cache
from itertools import groupby
from typing import Any

import numpy as np
import tensorflow as tf

from gradsight._adapters import immutable_arrays
from gradsight._adapters.immutable_arrays import Immutable, Library
from gradsight._core.tensors import Array
from gradsight._stats import tallies

DEVICES = {"GPU"}  # the tests add the CPU


def on_device(tensor: Any) -> Immutable | None:
    """None for a tensor that is better read on the host."""
    if tensor.backing_device.split(":")[-2] not in DEVICES:
        return None
    is_large = tensor.shape.num_elements() > tallies.SMALL
    is_float = tensor.dtype in (tf.float32, tf.float16, tf.bfloat16)
    return Immutable(_LIBRARY, tensor) if is_large and is_float else None


@cache
def _traced(dtype: Any, is_change: bool) -> Any:
    """The tally as a tf.function, traced once for all shapes. XLA would compile for each."""

    def tally(after: Any, before: Any, block: Any, start: Any, end: Any) -> Any:
        def piece_of(tensor: Any) -> Any:
            return tf.cast(tf.reshape(tensor, tf.unstack(block))[start:end], tf.float32)

        piece = piece_of(after) - piece_of(before) if is_change else piece_of(after)
        return immutable_arrays.tally(tf.experimental.numpy, piece)

    values, number = tf.TensorSpec(None, dtype), tf.TensorSpec([], tf.int64)
    specs = values, values, tf.TensorSpec([3], tf.int64), number, number
    return tf.function(tally, autograph=False).get_concrete_function(*specs)


def _tally(after: Any, before: Any, block: tuple[int, ...], start: int, end: int) -> Any:
    numbers = (tf.constant(each, tf.int64) for each in (block, start, end))
    with tf.device(after.backing_device):
        function = _traced(after.dtype, before is not None)
        return function(after, after if before is None else before, *numbers)


def _take(tensor: Any, places: Array) -> Any:
    with tf.device(tensor.backing_device):
        return tf.cast(tf.gather(tf.reshape(tensor, [-1]), places), tf.float32)


def _fetch(tensors: list[Any]) -> list[Array]:
    """One copy for the tallies of each device, and one for its samples."""

    def home(tensor: Any) -> tuple[str, str]:
        return tensor.backing_device, tensor.dtype.name

    arrays: dict[int, Array] = {}
    for (device, _), alike in groupby(sorted(tensors, key=home), home):
        group = list(alike)
        with tf.device(device):
            packed = tf.concat([tf.reshape(each, [-1]) for each in group], 0).numpy()
        parts = np.split(packed, np.cumsum([each.shape.num_elements() for each in group]))
        arrays |= {id(x): part.reshape(x.shape) for x, part in zip(group, parts, strict=False)}
    return [arrays[id(each)] for each in tensors]


_LIBRARY = Library(_tally, _take, tf.split, _fetch)
