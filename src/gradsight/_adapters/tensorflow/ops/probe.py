"""Asks TensorFlow whether an op passes a gradient on.

The registry misleads: Round and Floor are in it, and give None.
"""

from collections.abc import Mapping

import tensorflow as tf

from gradsight._core.ops import Op, Spec
from .. import compat

_CONTAINERS = ("resource", "variant")
_answers: dict[tuple[str, int], bool] = {}


def passes(op: Op, position: int, specs: Mapping[str, Spec]) -> bool:
    carriers = [_may_carry(specs[name]) for name in op.outputs]
    if not (op.is_taped and any(carriers) and _may_carry(specs[op.inputs[position]])):
        return False
    if op.role in ("stop", "shape"):
        return False
    if op.role in ("copy", "lookup", "move", "custom", "call"):
        return True
    if (op.type, position) not in _answers:
        _answers[op.type, position] = _differentiate(op, position, specs)
    return _answers[op.type, position]


def _may_carry(spec: Spec) -> bool:
    return spec.is_float or "complex" in spec.dtype or spec.dtype in _CONTAINERS


def _differentiate(op: Op, position: int, specs: Mapping[str, Spec]) -> bool:
    with tf.Graph().as_default() as graph:
        try:
            inputs = [tf.compat.v1.placeholder(specs[x].dtype, specs[x].shape) for x in op.inputs]
            attributes = compat.attr_values(op.type, op.attributes)
            outputs = graph.create_op(op.type, inputs, attrs=attributes).outputs
            results = [x for x in outputs if x.dtype.is_floating or x.dtype.is_complex]
            return not results or tf.gradients(results, inputs[position])[0] is not None
        except LookupError:
            return False
        except (TypeError, ValueError, AttributeError, RuntimeError):
            return True  # it has a gradient, which needs a loop or a constant that is not here
