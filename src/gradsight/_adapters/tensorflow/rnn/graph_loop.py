"""Brings a state and its gradient out of the backward loop that training already runs.

That loop holds the gradient of each step, and the forward values that it was computed from, with
the step's own dropout. The ops added here only read: no op of the user's gains an input.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import tensorflow as tf

from ..graph import compat
from ..graph.wiring import Edge, Op

Slot = tuple[Op, int]  # an input of an op

# The op that differentiates each activation, and where it takes the gradient and the result.
_DERIVATIVES = {
    "Tanh": ("TanhGrad", 1, 0),
    "Sigmoid": ("SigmoidGrad", 1, 0),
    "Relu": ("ReluGrad", 0, 1),
}


@dataclass(frozen=True)
class StateSlots:
    """Where a backward step holds a state's gradient, and the state as a sum of products."""

    gradient: Slot
    products: list[list[Slot]]

    @property
    def slots(self) -> list[Slot]:
        return [self.gradient, *(slot for factors in self.products for slot in factors)]


def state_slots(state: Op, backward: Sequence[Op]) -> StateSlots | None:
    def step(name: str) -> Op | None:
        found = [op for op in backward if op.name.endswith(f"/{state.name}_grad/{name}")]
        return found[0] if len(found) == 1 else None

    if state.type in _DERIVATIVES:
        name, gradient, result = _DERIVATIVES[state.type]
        return StateSlots((op, gradient), [[(op, result)]]) if (op := step(name)) else None
    if state.type == "Mul" and (left := step("Mul")) and (right := step("Mul_1")):
        other = int(right.inputs[0] is left.inputs[0])
        return StateSlots((left, 0), [[(left, 1), (right, other)]])
    if state.type in ("Add", "AddV2"):  # a sum hands its gradient to each term
        first, second = (state_slots(term.op, backward) for term in state.inputs)
        if first and second:
            return StateSlots(second.gradient, first.products + second.products)
    return None


def collect(slots: Sequence[Slot], loop: Op | None) -> dict[Slot, Edge]:
    """Each slot's values over all iterations, stacked. `loop` is None for a Switch-Merge loop."""
    edges = [op.inputs[position] for op, position in slots]
    with compat.aside((slots[0][0] if loop is None else loop).graph):
        lists = [
            tf.raw_ops.EmptyTensorList(element_shape=-1, max_num_elements=-1, element_dtype=e.dtype)
            for e in edges
        ]
        if loop is None:
            lists = list(map(compat.push_in_loop, (op for op, _ in slots), lists, edges))
        else:
            lists = _rerun(loop, slots, lists)
        return {
            slot: tf.raw_ops.TensorListStack(
                input_handle=filled, element_shape=-1, element_dtype=edge.dtype
            )
            for slot, filled, edge in zip(slots, lists, edges, strict=True)
        }


def _rerun(loop: Op, slots: Sequence[Slot], lists: list[Edge]) -> list[Edge]:
    """Add a copy of a functional loop that also fills the lists. Its body cannot be tapped."""
    graph, variant = loop.graph, tf.variant.as_datatype_enum
    addition = tf.compat.v1.GraphDef(versions=graph.graph_def_versions)
    copy = addition.node.add(name="loop", op=loop.type)
    for role in ("cond", "body"):
        function = addition.library.function.add()
        function.CopyFrom(compat.function_definition(graph, loop.get_attr(role).name))
        function.signature.name += "_" + re.sub(r"\W", "_", lists[0].op.name)
        copy.attr[role].func.name = function.signature.name
        for index in range(len(slots)):
            function.signature.input_arg.add(name=f"gradsight_list_{index}", type=variant)
    inputs = {node.name: list(node.input) for node in function.node_def}
    for index, (op, position) in enumerate(slots):
        push = function.node_def.add(name=f"gradsight_push_{index}", op="TensorListPushBack")
        push.input.extend([f"gradsight_list_{index}", inputs[op.name][position]])
        push.attr["element_dtype"].type = op.inputs[position].dtype.as_datatype_enum
        function.signature.output_arg.add(name=f"gradsight_filled_{index}", type=variant)
        function.ret[f"gradsight_filled_{index}"] = f"{push.name}:output_handle:0"
    given = {f"input_{index}": edge for index, edge in enumerate([*loop.inputs, *lists])}
    for name, edge in given.items():
        stand_in = addition.node.add(name=name, op="Placeholder")
        stand_in.attr["dtype"].type = edge.dtype.as_datatype_enum
        copy.input.append(name)
        copy.attr["T"].list.type.append(edge.dtype.as_datatype_enum)
    wanted = [f"loop:{index}" for index in range(len(loop.inputs), len(given))]
    return list(tf.graph_util.import_graph_def(addition, given, wanted, name="again"))
