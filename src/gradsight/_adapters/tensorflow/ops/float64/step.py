"""A step as a pure function in float64, from its graph or from the ops that ran eagerly."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from gradsight._core.errors import GradsightError
from gradsight._core.ops import Op, OpGraph
from gradsight._core.tensors import Array
from gradsight._core.walk import reachable
from ... import compat
from ...graph.wiring import VARIABLES
from .engine import Blueprint, Engine, explained, needed
from .nodes import Node, new_node, plain

_CALLBACKS = ("PyFunc", "PyFuncStateless", "EagerPyFunc")


def of_graph(graph: tf.Graph, variables: Mapping[str, Array], ops: OpGraph) -> Engine:
    """A session's step in float64. `variables` holds each variable op's value before the step."""
    with explained():
        definition = graph.as_graph_def()
        blueprint = Blueprint(
            nodes={node.name: node for node in definition.node},
            library={each.signature.name: each for each in definition.library.function},
            variables=dict(variables),
        )
        trained = ops.downstream(ops.weights)
        for op in ops.ops.values():
            if _is_outside(op) or (op.type in _CALLBACKS and trained.isdisjoint(op.inputs)):
                _pin_in_graph(blueprint, op, ops)
        for node in definition.node:
            node.input[:] = [blueprint.tensors.get(plain(each), each) for each in node.input]
        return Engine(blueprint, ops)


def of_ops(ops: OpGraph) -> Engine:
    """An eager step in float64, from its record alone."""
    with explained():
        return Engine(_Transcript(ops).blueprint, ops)


def _is_outside(op: Op) -> bool:
    return op.role in ("input", "random") or op.type.startswith("LookupTable")


def _pin_in_graph(blueprint: Blueprint, op: Op, ops: OpGraph) -> None:
    known = [tensor for tensor in op.outputs if tensor in ops.values]
    for tensor in known:
        blueprint.pin(tensor, ops.values[tensor], ops.specs[tensor].dtype)
    if known and len(known) == len(op.outputs) and op.type not in VARIABLES:
        blueprint.nodes[op.name] = new_node(op.name, "NoOp")  # for those that wait for it


class _Transcript:
    """Writes eager ops down as nodes."""

    def __init__(self, ops: OpGraph) -> None:
        self.blueprint, self._ops = Blueprint(), ops
        sources = [
            t for op in ops.ops.values() if op.role in ("weight", "input") for t in op.outputs
        ]
        self._varying = ops.downstream(sources)
        for tensor in reachable(needed(ops), self._sources):
            op = ops.producers[tensor]
            if self._is_constant(tensor):
                self.blueprint.pin(tensor, ops.values[tensor], ops.specs[tensor].dtype)
            elif tensor not in self.blueprint.tensors:
                self._add(op)

    def _is_constant(self, tensor: str) -> bool:
        op = self._ops.producers[tensor]
        if op.role == "weight" or tensor not in self._ops.values:
            return False
        if self._ops.specs[tensor].dtype in ("resource", "variant"):
            return False
        return _is_outside(op) or tensor not in self._varying

    def _sources(self, tensor: str) -> Sequence[str]:
        return () if self._is_constant(tensor) else self._ops.producers[tensor].inputs

    def _add(self, op: Op) -> None:
        blueprint = self.blueprint
        name = f"op_{len(blueprint.nodes)}"  # the op's own may hold any character
        if not op.inputs and op.name in self._ops.values:
            value = blueprint.variables[name] = self._ops.values[op.name]
            dtype = tf.as_dtype(value.dtype)
            node = new_node(name, "VarHandleOp", dtype=dtype, shape=value.shape, shared_name=name)
        elif op.role == "custom":
            node = self._custom(name, op)
        elif op.role == "call" or op.type in _CALLBACKS or compat.op_definition(op.type) is None:
            raise GradsightError(f"{op.name!r} is a call that cannot be run again in float64")
        else:
            attributes = {**op.attributes, **self._implied(op)}
            node = new_node(name, op.type, map(blueprint.find, op.inputs))
            for key, value in compat.attr_values(op.type, attributes).items():
                node.attr[key].CopyFrom(value)
        blueprint.nodes[name], blueprint.ops[name] = node, op.name
        for index, tensor in enumerate(op.outputs):
            blueprint.tensors.setdefault(tensor, plain(f"{name}:{index}"))

    def _implied(self, op: Op) -> dict[str, Any]:
        """The dtypes that an eager op takes from its inputs, and may not have been told."""
        formals = compat.op_definition(op.type).input_arg
        if any(formal.number_attr or formal.type_list_attr for formal in formals):
            return {}
        pairs = zip(formals, op.inputs, strict=True)
        return {f.type_attr: self._dtype(tensor) for f, tensor in pairs if f.type_attr}

    def _custom(self, name: str, op: Op) -> Node:
        find, count = self.blueprint.find, len(op.outputs)
        types = [self._dtype(tensor) for tensor in op.outputs]
        forward = op.attributes.get("forward")
        if forward is None:
            return new_node(name, "IdentityN", map(find, op.inputs[:count]), T=types)

        def run(*values: Array) -> list[Array]:
            pairs = zip(forward(*values), types, strict=True)
            return [np.asarray(result, dtype.as_numpy_dtype) for result, dtype in pairs]

        arguments = [each for each in op.inputs[count:] if self._dtype(each) != tf.resource]
        with tf.Graph().as_default() as scratch:
            inputs = [tf.compat.v1.placeholder(self._dtype(each)) for each in arguments]
            node = tf.numpy_function(run, inputs, types, name=name)[0].op.node_def
        self.blueprint.kept.append(scratch)
        node.input[:] = map(find, arguments)
        return node

    def _dtype(self, tensor: str) -> Any:
        return tf.as_dtype(self._ops.specs[tensor].dtype)
