"""What the log of ops is made of."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np
import tensorflow as tf

from gradsight._core.ops import Spec
from gradsight._core.source import Frame, Stack
from gradsight._core.tensors import Array

CUSTOM, CALL = "CustomGradient", "Call"


@dataclass(eq=False)
class Value:
    """One tensor. It keeps its ancestors alive, so ops that lead nowhere are forgotten."""

    spec: Spec
    array: Array | None
    tensor_id: int
    node: "Node | None" = None
    escapes: list[Frame | None] = field(default_factory=list)
    summary: Any = None  # in place of an array that did not fit in memory


Gradient = tuple[Value, Value | None]  # its values, and their rows if it is sparse


@dataclass(eq=False)
class Node:
    type: str
    label: str
    inputs: list[Value]
    attributes: tuple[Any, ...]  # names and values in turn
    stack: Stack
    layers: list[Any]  # the calls under way, the outermost first
    is_taped: bool
    is_backward: bool
    differentiates: "Node | None"
    site: int  # the same for each iteration of a loop
    outputs: list[Value] = field(default_factory=list)
    blocked: set[int] = field(default_factory=set)  # inputs to which a custom gradient gave None
    turn: int = field(default_factory=count().__next__)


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
    return value.node is None and value.tensor_id > first_id


def on_arrays(f: Any, args: Any, kwargs: Any) -> Callable[..., list[Array]]:
    def run(*arrays: Array) -> list[Array]:
        pairs = zip(tf.nest.flatten(args), arrays, strict=False)
        flat = [tf.constant(new, old.dtype) if tf.is_tensor(old) else old for old, new in pairs]
        result, _ = f(*tf.nest.pack_sequence_as(args, flat), **kwargs)
        return [np.asarray(each) for each in tf.nest.flatten(result)]

    return run
