"""What an optimizer with an `apply_gradients` of its own keeps for each element of a variable."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from gradsight._core.walk import reachable
from ..graph.variables import Variable, Write, objects_for, writes
from ..graph.wiring import Edge, ancestors, is_call


def state_of(
    optimizer: Any, pairs: Sequence[tuple[Any, Any]], place: int, update: Any
) -> list[Any]:
    """The variable at this place, its slots, and what else the update writes on its behalf."""
    gradient, variable = pairs[place]
    trained = [each.op.name for _, each in pairs]

    def is_own(write: Write) -> bool:
        if namesakes := [name for name in trained if f"/{name}/" in f"/{write.variable.name}/"]:
            return bool(max(namesakes, key=len) == variable.op.name)
        return not is_call(write.op) and _follows_elementwise(write, gradient)

    written = writes(ancestors([getattr(update, "op", update)]))
    own = {w.variable for w in written if w.variable.shape == variable.shape and is_own(w)}
    slots = (optimizer.get_slot(variable, name) for name in optimizer.get_slot_names())
    known = (variable, *slots, *objects_for(variable.graph, own).values())
    alike = (v for v in known if v is not None and v.shape == variable.shape)
    return list({Variable(v.op): v for v in alike}.values())


def _follows_elementwise(write: Write, gradient: Edge) -> bool:
    """Whether the gradient reaches the write through tensors of the variable's shape alone.

    A global norm joins all gradients, but only by way of another shape.
    """
    shape: tf.TensorShape = write.variable.shape

    def further(edge: Edge) -> Sequence[Edge]:
        return edge.op.inputs if edge.shape.is_compatible_with(shape) else ()

    return any(edge is gradient for edge in reachable(write.op.inputs, further))
