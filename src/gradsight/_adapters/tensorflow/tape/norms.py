"""The norm of the gradient at every step, and what clipping left of it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from gradsight._adapters.keras import optimizers
from gradsight._adapters.keras.compat import backend_variable, inner_optimizer
from ..compat import is_tracing_for_xla
from . import compat

# The keys of a step output's vectors. Each has half the sum of squares for each of its weights.
OWN = "own"  # as a backward pass gave them
UNCLIPPED = "unclipped"  # what an update applies, before any clipping
HANDED = "handed"  # the same after the user's clipping, and the optimizer's by value


def halved_squares(gradients: Sequence[Any]) -> Any:
    return tf.stack([_halved_square(each) for each in gradients])


def _halved_square(gradient: Any) -> Any:
    if gradient is None:
        return 0.0
    if isinstance(gradient, tf.IndexedSlices) and not is_tracing_for_xla():
        rows, places = tf.unique(gradient.indices)  # a row may come several times
        gradient = tf.math.unsorted_segment_sum(gradient.values, places, tf.size(rows))
    gradient = tf.convert_to_tensor(gradient)
    gradient = tf.abs(gradient) if gradient.dtype.is_complex else gradient
    if gradient.dtype.size < 4:
        gradient = tf.cast(gradient, tf.float32)
    return tf.cast(tf.nn.l2_loss(gradient), tf.float32)


def of_update(
    optimizer: Any,
    pairs: Sequence[tuple[Any, Any]],
    unclipped: Sequence[Any],
    is_from_tape: bool,
    scale: Any | None,
) -> dict[str, Any]:
    """An update's vectors, where its passes' `OWN` do not tell them. `scale` is divided out."""
    inner, handed = inner_optimizer(optimizer), [gradient for gradient, _ in pairs]
    count = getattr(inner, "gradient_accumulation_steps", None)
    limit = getattr(inner, "clipvalue", None)

    def applied(gradients: Sequence[Any]) -> list[Any]:
        found = []
        for gradient, (_, variable) in zip(gradients, pairs, strict=True):
            if gradient is not None and (count or limit or scale is not None):
                gradient = tf.convert_to_tensor(gradient)
                gradient /= 1 if scale is None else tf.cast(scale, gradient.dtype)
                if count and inner.built:
                    gradient += backend_variable(optimizers.accumulated_gradient(inner, variable))
                gradient /= count or 1
            found.append(gradient)
        return found

    vectors = {}
    if count or not is_from_tape:
        vectors[UNCLIPPED] = halved_squares(applied(unclipped))
    if limit or any(one is not other for one, other in zip(handed, unclipped, strict=True)):
        last = applied(handed)
        if limit:
            last = [x if x is None else tf.minimum(tf.abs(x), limit) for x in last]
        vectors[HANDED] = halved_squares(last)
    return vectors


def squares_by_weight(vector: Any, weights: Sequence[Any], scale: float = 1) -> dict[int, float]:
    factor = 2 / scale**2 if scale else math.nan
    halves = compat.host_memory(vector).tolist()
    return {id(weight): factor * half for weight, half in zip(weights, halves, strict=True)}


def total(squares: Mapping[int, float]) -> float:
    return math.sqrt(sum(squares.values()))
