"""TensorFlow's shapes as plain tuples."""

from typing import Any

import tensorflow as tf


def static_shape(value: Any) -> tuple[int | None, ...] | None:
    """The shape of a tensor or variable, with None for a size or a rank that is not known.

    After `tf.disable_v2_behavior()` a shape holds `Dimension` objects, which NumPy refuses.
    """
    shape = tf.TensorShape(value.shape)
    return None if shape.rank is None else tuple(shape.as_list())


def full_shape(value: Any) -> tuple[int, ...]:
    """The same, for a value whose sizes are all known."""
    return tuple(tf.TensorShape(value.shape).as_list())
