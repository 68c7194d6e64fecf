"""Stand-ins for ops that draw at random, or that have no float64 form."""

import zlib
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from ... import compat
from .nodes import Node, Recipe

_STATELESS = {
    "RandomUniform": "StatelessRandomUniform",
    "RandomUniformInt": "StatelessRandomUniformInt",
    "RandomStandardNormal": "StatelessRandomNormal",
    "TruncatedNormal": "StatelessTruncatedNormal",
    "Multinomial": "StatelessMultinomial",
}


def stand_in(node: Node) -> Recipe | None:
    if node.op in _STATELESS:
        return _same_draw(node)
    if node.op.startswith("FusedBatchNorm"):
        norm = _BatchNorm(node)
        return norm.backward if "Grad" in node.op else norm.forward
    return None


def between_casts(node: Node, narrow_inputs: Sequence[int], wider: dict[int, int]) -> Recipe:
    """The node as it is, taking and giving wide tensors."""

    def cast(tensor: Any, dtype: int) -> Any:
        return tensor if tensor.dtype == dtype else tf.cast(tensor, tf.as_dtype(dtype))

    def recipe(*inputs: Any) -> list[Any]:
        narrow = list(map(cast, inputs, narrow_inputs))
        op = tf.compat.v1.get_default_graph().create_op(node.op, narrow, attrs=dict(node.attr))
        return [cast(x, wider.get(x.dtype.as_datatype_enum, x.dtype)) for x in op.outputs]

    return recipe


def _same_draw(node: Node) -> Recipe:
    stateless = _STATELESS[node.op]

    def recipe(*inputs: Any) -> list[Any]:
        names = [formal.name for formal in compat.op_definition(node.op).input_arg]
        options = {k: v.type for k, v in node.attr.items() if k in ("dtype", "output_dtype")}
        seed = tf.constant([zlib.crc32(node.name.encode()), 0], tf.int64)
        draw = getattr(tf.raw_ops, stateless)
        return [draw(**dict(zip(names, inputs, strict=True)), seed=seed, **options)]

    return recipe


class _BatchNorm:
    """Outputs 1 and 2 are the batch's own statistics, and the result is computed from them."""

    def __init__(self, node: Node) -> None:
        layout = node.attr["data_format"].s.decode()
        self._axes = [axis for axis, letter in enumerate(layout) if letter != "C"]
        self._shape = [-1 if letter == "C" else 1 for letter in layout]
        self._epsilon = node.attr["epsilon"].f
        self._is_training = node.attr["is_training"].b
        self._has_reserve = node.op.endswith("V3")

    def forward(self, x: Any, scale: Any, offset: Any, mean: Any, variance: Any) -> list[Any]:
        unbiased = variance
        if self._is_training:
            mean = tf.reduce_mean(x, self._axes)
            count = tf.cast(tf.size(x) // tf.size(scale), tf.float64)
            bessel = count / tf.maximum(count - 1, 1)
            unbiased = tf.reduce_mean(tf.square(x - self._spread(mean)), self._axes) * bessel
            variance = unbiased / bessel
        gain = scale * tf.math.rsqrt(variance + self._epsilon)
        y = (x - self._spread(mean)) * self._spread(gain) + self._spread(offset)
        outputs = [y, mean, unbiased, mean, variance]
        return [*outputs, variance] if self._has_reserve else outputs

    def backward(self, dy: Any, x: Any, scale: Any, mean: Any, variance: Any, *_: Any) -> list[Any]:
        shrink = self._spread(tf.math.rsqrt(variance + self._epsilon))
        normal = (x - self._spread(mean)) * shrink
        d_scale, d_offset = tf.reduce_sum(dy * normal, self._axes), tf.reduce_sum(dy, self._axes)
        if self._is_training:
            count = tf.cast(tf.size(x) // tf.size(scale), tf.float64)
            dy -= (self._spread(d_offset) + normal * self._spread(d_scale)) / count
        return [dy * self._spread(scale) * shrink, d_scale, d_offset, mean, variance]

    def _spread(self, per_channel: Any) -> Any:
        return tf.reshape(per_channel, self._shape)
