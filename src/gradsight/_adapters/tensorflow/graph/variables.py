"""A graph's variables, and the ops that write them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from ..ops.roles import RULE, is_write
from . import compat
from .wiring import VARIABLES, Edge, Op, called_functions, is_call, origin, skipped_inputs

_KEYS = tf.compat.v1.GraphKeys
# What `restrict` adds is known by name, which survives export and import.
RESTRICTING = "gradsight_restrict"  # the scope of its ops
SCRATCH = "gradsight_block"  # below a variable's name: a copy of its chosen part


@dataclass(frozen=True)
class Variable:
    """A variable as the graph knows it, whether or not a Python object stands for it."""

    op: Op

    @property
    def name(self) -> str:
        return str(self.op.name)

    @property
    def handle(self) -> Edge:
        return self.op.outputs[0]

    @property
    def shape(self) -> tf.TensorShape:
        return tf.TensorShape(self.op.get_attr("shape"))

    @property
    def dtype(self) -> tf.DType:
        return self.op.get_attr("dtype")

    def reader(self) -> Edge | None:
        """An existing tensor that gives the value and runs nothing else."""
        if self.op.type != "VarHandleOp":
            return self.handle
        reads = (op for op in self.handle.consumers() if op.type == "ReadVariableOp")
        return next((op.outputs[0] for op in reads if not op.control_inputs), None)

    def initializer(self) -> Op | None:
        """The assignment that was built with it, or else any that waits for nothing."""
        assignments = [
            op
            for op in self.handle.consumers()
            if op.type in ("Assign", "AssignVariableOp") and op.inputs[0] is self.handle
        ]
        own = (op for op in assignments if op.name == f"{self.name}/Assign")
        return next(own, None) or next((op for op in assignments if not op.control_inputs), None)


@dataclass(frozen=True)
class Write:
    op: Op
    variable: Variable
    rule: str | None  # "Adam" for one of TensorFlow's fused updates, None for an assignment


def variables_of(graph: tf.Graph) -> list[Variable]:
    ops = graph.get_operations()
    return [Variable(op) for op in ops if op.type in VARIABLES and SCRATCH not in op.name]


def trainable_variables(graph: tf.Graph) -> list[Variable]:
    return list(_collected(graph, _KEYS.TRAINABLE_VARIABLES))


def objects_for(graph: tf.Graph, variables: Iterable[Variable]) -> dict[Variable, Any]:
    """The `tf.Variable` for each of these, in the order in which they were built."""
    known = _collected(
        graph, _KEYS.LOCAL_VARIABLES, _KEYS.GLOBAL_VARIABLES, _KEYS.TRAINABLE_VARIABLES
    )
    wanted = set(variables)
    return {
        v: known[v] if v in known else _new_object(v) for v in variables_of(graph) if v in wanted
    }


def _collected(graph: tf.Graph, *keys: str) -> dict[Variable, Any]:
    listed = (each for key in keys for each in graph.get_collection(key))
    return {Variable(each.op): each for each in listed if isinstance(each, tf.Variable)}


def _new_object(variable: Variable) -> Any:
    """For a variable in no collection, as after `import_graph_def`. It adds no op."""
    reader, initializer = variable.reader(), variable.initializer()
    if reader is None or initializer is None:
        return variable.handle
    return compat.variable_object(variable.handle, reader, initializer)


def variable_behind(edge: Edge) -> Variable | None:
    op = origin(edge).op
    if op.type not in VARIABLES:
        return None
    whole, is_scratch, _ = op.name.partition(f"/{SCRATCH}")
    return Variable(op.graph.get_operation_by_name(whole) if is_scratch else op)


def writes(ops: Iterable[Op]) -> Iterator[Write]:
    for op in ops:
        if is_call(op):
            written = list(_written_arguments(op.graph, op.node_def))
        else:
            written = [(0, op.type)] if is_write(op.type) else []
        for position, op_type in written:
            if variable := variable_behind(op.inputs[position]):
                rule = RULE.fullmatch(op_type)
                yield Write(op, variable, rule[1] if rule else None)


def _written_arguments(graph: tf.Graph, call: Any) -> Iterator[tuple[int, str]]:
    """The inputs of a functional op that its functions write, and the types of the writers."""
    skipped = skipped_inputs(call.op)
    for name in called_functions(call):
        function = compat.function_definition(graph, name)
        positions = {arg.name: i + skipped for i, arg in enumerate(function.signature.input_arg)}
        for node in function.node_def:
            inner = [(0, node.op)] if is_write(node.op) else _written_arguments(graph, node)
            for position, op_type in inner:
                if position < len(node.input) and node.input[position] in positions:
                    yield positions[node.input[position]], op_type
