"""Makes an `OpGraph` of the log of a step's ops."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from gradsight._adapters.keras import layers
from gradsight._capture.op_graph import OpGraphBuilder
from gradsight._capture.op_log import Node, Value
from gradsight._core.ops import Float64Step, Op, OpGraph, Spec, Weight
from gradsight._core.roles import Role
from ...framework import TAPE
from ...shapes import full_shape
from ...tape.names import Names
from ...tape.step_outputs import BackwardNote
from .. import probe
from ..float64.step import of_ops
from .op_log import Gradient, OpLog


class TapeGraphBuilder(OpGraphBuilder):
    """Builds the `OpGraph` of one optimizer's step.

    `updated` are the variables of the step, each with the gradient that it was given.
    `applied` are the passes that gave those gradients, as far as is known.
    """

    _names: Names

    def __init__(
        self,
        log: OpLog,
        names: Names,
        updated: Sequence[tuple[Gradient | None, Any]],
        applied: Sequence[BackwardNote] = (),
    ) -> None:
        super().__init__(names, layers.facts)
        self._log, self.graph.traits = log, TAPE
        self._applied = set(map(id, applied))
        self._updated = {log.handle(variable): (given, variable) for given, variable in updated}

    def build(self) -> OpGraph:
        graph, log, passes = self.graph, self._log, self._own_passes()
        applied = [value for given, _ in self._updated.values() for value in given or ()]
        arguments = {x: log.value(y) if tf.is_tensor(y) else y for x, y in log.arguments.items()}
        for argument in arguments.values():
            if isinstance(argument, Value):
                argument.node = None  # an input, whatever made it
        nodes = self.in_order(log.nodes, [*applied, *(x for each in passes for x in each.losses)])
        self._add_weights(nodes, [source for taken in passes for source in taken.sources])
        leaves = {value: None for node in nodes for value in node.inputs if not value.node}
        self.add_arguments(arguments, list(leaves))
        self.add_ops(nodes)
        for taken in passes:
            graph.losses = [self.name(loss) for loss in taken.losses]
            graph.loss_scale = float(taken.scale)
            for value, gradient in taken.gradients.items():
                graph.gradients[self.name(value)] = (self.term(*gradient),)
        measured = (x for each in log.passes if each not in passes for x in each.losses)
        self.excuse_arguments(measured, (x for each in passes for x in each.losses))
        for handle, (given, _) in self._updated.items():
            if weight := graph.weights.get(self.tensors.get(handle, "")):
                weight.is_held, weight.applied = True, (self.term(*given),) if given else ()
        return graph

    def describe_leaf(self, value: Value, scope: str) -> tuple[str, str, Role]:
        if (variable := self._log.variables.get(value)) is not None:
            label = self._names.of(variable) or variable.name.removesuffix(":0")
            return label, "VarHandleOp", "constant"
        is_old = value.origin < self._log.first_tensor_id and bool(value.spec.shape)
        has_values = value.spec.dtype not in ("resource", "variant")
        if is_old and has_values and not scope.startswith("gradients/"):
            return "input", "Input", "input"
        return f"{scope}Const", "Const", "constant"

    def passes(self, op: Op, position: int) -> bool:
        if op.name in self.nodes and position in self.nodes[op.name].blocked:
            return False
        return probe.passes(op, position, self.graph.specs)

    def in_float64(self, ops: OpGraph) -> AbstractContextManager[Float64Step]:
        return of_ops(ops)

    def _own_passes(self) -> list[Any]:
        """The latest applied pass towards these variables, and any others from the same loss."""

        def concerns(source: Any) -> bool:
            return not isinstance(source, tf.Tensor) and self._log.handle(source) in self._updated

        passes = [p for p in self._log.passes if id(p.note) in self._applied] or self._log.passes
        towards = [p for p in passes if any(map(concerns, p.sources))] if self._updated else passes
        return [taken for taken in towards if taken.losses == towards[-1].losses]

    def _add_weights(self, nodes: list[Node], sources: list[Any]) -> None:
        log = self._log
        found: dict[Value, Weight | None] = {}  # None for what a model keeps frozen
        for model, label in self._models(nodes):
            for variable in model.trainable_variables:
                found.setdefault(log.handle(variable), Weight(variable, label))
            for variable in model.variables:
                found.setdefault(log.handle(variable), None)
        given = [variable for _, variable in self._updated.values()]
        for variable in (*given, *(x for x in sources if not isinstance(x, tf.Tensor))):
            found[log.handle(variable)] = found.get(log.handle(variable)) or Weight(variable)
        for node in nodes:
            if node.in_pass and not node.is_taped:
                break  # later reads are of the optimizer's state
            for variable in (log.variables[x] for x in node.inputs if x in log.variables):
                if variable.trainable and variable.dtype.is_floating:
                    found.setdefault(log.handle(variable), Weight(variable))
        weights = {handle: weight for handle, weight in found.items() if weight}
        self._names.discover([], [log.variables[handle] for handle in weights])
        others = {id(v) for pairs in log.updates.values() for _, v in pairs}
        for handle, weight in weights.items():
            variable = log.variables[handle]
            if (name := self._names.of(variable)) is None:
                continue
            weight.is_held_elsewhere = id(weight.variable) in others and handle not in self._updated
            weight.is_restricted = handle in log.restricted
            self.graph.weights[name] = weight
            self.add_leaf(handle, name, "VarHandleOp", "weight")
            self.graph.specs[name] = Spec(full_shape(variable), variable.dtype.name)
            self.graph.values[name] = variable.numpy()

    def _models(self, nodes: list[Node]) -> Iterator[tuple[Any, str | None]]:
        """The models that ran, then the watched ones, with their labels. A lone layer has none."""
        outermost = (node.layers[0] for node in nodes if node.layers)
        called = list({id(model): model for model in outermost}.values())
        self._names.discover(called)
        roots = list(self._names.roots)
        inner = (
            part
            for root in roots
            for part in self._names.descendants(root)
            if layers.is_model(part)
        )
        for model in (*called, *inner, *roots):
            is_lone = layers.is_a(model, "Layer") and not layers.is_model(model)
            yield model, None if is_lone else self._names.of(model) or model.name


def as_lookup(graph: OpGraph, tensor: str) -> None:
    """If the loss never reads the tensor, and it equals some rows of a weight, say so."""
    rows, op = graph.values.get(tensor), graph.ops.get(tensor)
    if rows is None or not (op and rows.ndim and rows.size):
        return
    if any(tensor in other.inputs for other in graph.ops.values()):
        return
    wanted = {row.tobytes() for row in rows}
    for name in graph.weights:
        table = graph.values[name]
        if table.ndim == rows.ndim and wanted.issubset(row.tobytes() for row in table):
            op.type, op.role, op.inputs = "Gather", "lookup", [name]
