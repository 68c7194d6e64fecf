"""What a tape adds to the log of ops. The `origin` of a `Value` is its tensor's id."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from gradsight._capture.op_log import Value
from gradsight._core.tensors import Array

CUSTOM, CALL = "CustomGradient", "Call"


Gradient = tuple[Value, Value | None]  # its values, and their rows if it is sparse


@dataclass(eq=False)
class TapePass:
    losses: list[Value]
    sources: list[Any]
    scale: Any
    gradients: dict[Value, Gradient] = field(default_factory=dict)


def came_from_numpy(value: Value, first_id: int) -> bool:
    """NumPy can read a tensor unseen. What it hands back is then a new constant."""
    while value.node and value.node.type in ("Identity", "Cast"):
        value = value.node.inputs[0]
    return value.node is None and value.origin > first_id


def on_arrays(f: Any, args: Any, kwargs: Any) -> Callable[..., list[Array]]:
    def run(*arrays: Array) -> list[Array]:
        pairs = zip(tf.nest.flatten(args), arrays, strict=False)
        flat = [tf.constant(new, old.dtype) if tf.is_tensor(old) else old for old, new in pairs]
        result, _ = f(*tf.nest.pack_sequence_as(args, flat), **kwargs)
        return [np.asarray(each) for each in tf.nest.flatten(result)]

    return run
