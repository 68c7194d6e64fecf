"""A graph's variables, and the ops that write them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from gradsight._frameworks.tf_graph import private
from gradsight._frameworks.tf_graph.wiring import (
    VARIABLES,
    Edge,
    Op,
    called_functions,
    is_call,
    origin,
)
from gradsight._frameworks.tf_nodes.roles import RULE, is_write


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


@dataclass(frozen=True)
class Write:
    op: Op
    variable: Variable
    rule: str | None  # "Adam" for one of TensorFlow's fused updates, None for an assignment


def variable_behind(edge: Edge) -> Variable | None:
    op = origin(edge).op
    return Variable(op) if op.type in VARIABLES else None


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
    skipped = int(call.op.endswith(("If", "Case")))  # the condition is not passed on
    for name in called_functions(call):
        function = private.function_definition(graph, name)
        positions = {arg.name: i + skipped for i, arg in enumerate(function.signature.input_arg)}
        for node in function.node_def:
            inner = [(0, node.op)] if is_write(node.op) else _written_arguments(graph, node)
            for position, op_type in inner:
                if position < len(node.input) and node.input[position] in positions:
                    yield positions[node.input[position]], op_type
