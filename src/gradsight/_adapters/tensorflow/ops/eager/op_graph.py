"""Makes an `OpGraph` of the log of a step's ops."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from gradsight._adapters.keras import layers
from gradsight._adapters.tensorflow.ops import probe
from gradsight._adapters.tensorflow.ops.eager.logged import CALL, CUSTOM, Gradient, Node, Value
from gradsight._adapters.tensorflow.ops.eager.op_log import OpLog
from gradsight._adapters.tensorflow.ops.roles import role_of
from gradsight._adapters.tensorflow.shapes import full_shape
from gradsight._adapters.tensorflow.tape.names import Names, modules_of
from gradsight._capture.op_graph import EagerGraphMaker, scope_of, was_made_from
from gradsight._core.ops import Float64Step, Op, OpGraph, Role, Spec, Term, Weight
from gradsight._core.walk import reachable

_OWN_ROLES: dict[str, Role] = {CUSTOM: "custom", CALL: "call"}


class GraphMaker(EagerGraphMaker[Value]):
    """`updated` are the variables of the step, each with the gradient that it was given."""

    def __init__(
        self, log: OpLog, names: Names, updated: Sequence[tuple[Gradient | None, Any]]
    ) -> None:
        self._log, self._names = log, names
        self._updated = {log.handle(variable): (given, variable) for given, variable in updated}
        self._nodes: dict[str, Node] = {}
        self._op_names: dict[Node, str] = {}
        super().__init__(OpGraph({}, {}, [], {}, self._passes, _in_float64))

    def make(self) -> OpGraph:
        graph, passes = self.graph, self._own_passes()
        applied = [value for given, _ in self._updated.values() for value in given or () if value]
        ends = [*applied, *(loss for taken in passes for loss in taken.losses)]
        for given in self._log.arguments.values():
            if isinstance(given, tf.Tensor):
                self._log.value(given).node = None  # an input, whatever made it
        starts = [*self._log.nodes, *(value.node for value in ends if value.node)]
        nodes = reachable(starts, lambda node: (value.node for value in node.inputs if value.node))
        nodes.sort(key=lambda node: node.turn)
        self._add_weights(nodes, [source for taken in passes for source in taken.sources])
        self._add_arguments(nodes)
        for node in nodes:
            self._add(node)
        self._add_iterations(nodes)
        for taken in passes:
            graph.losses = [self.name(loss) for loss in taken.losses]
            graph.loss_scale = float(taken.scale)
            for value, gradient in taken.gradients.items():
                graph.gradients[self.name(value)] = self._terms(gradient)
        for handle, (given, _) in self._updated.items():
            if weight := graph.weights.get(self._tensors.get(handle, "")):
                weight.is_held, weight.applied = True, self._terms(given)
        return graph

    def name(self, value: Value, scope: str = "") -> str:
        """A tensor that no op of the step made becomes a constant or an input."""
        if value not in self._tensors:
            variable = self._log.variables.get(value)
            is_old = value.tensor_id < self._log.first_tensor_id and bool(value.spec.shape)
            has_values = value.array is not None or value.summary is not None
            if variable is not None:
                label = self._names.of(variable) or variable.name.removesuffix(":0")
                self._add_leaf(value, self._claim(label), "VarHandleOp", "constant")
            elif is_old and has_values and not scope.startswith("gradients/"):
                self._add_leaf(value, self._claim("input"), "Input", "input")
            else:
                self._add_leaf(value, self._claim(f"{scope}Const"), "Const", "constant")
        return self._tensors[value]

    def _own_passes(self) -> list[Any]:
        """The latest pass towards these variables, and any others from the same loss."""

        def concerns(source: Any) -> bool:
            return not isinstance(source, tf.Tensor) and self._log.handle(source) in self._updated

        passes = self._log.passes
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
            if node.is_backward and not node.is_taped:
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
            self._add_leaf(handle, name, "VarHandleOp", "weight")
            self.graph.specs[name] = Spec(full_shape(variable), variable.dtype.name)
            self.graph.values[name] = variable.numpy()

    def _models(self, nodes: list[Node]) -> Iterator[tuple[Any, str | None]]:
        """Those that ran, then those that were watched. A lone layer is no model."""
        outermost = (node.layers[0] for node in nodes if node.layers)
        called = list({id(model): model for model in outermost}.values())
        self._names.discover(called)
        roots = self._names.roots()
        inner = (part for root in roots for part in modules_of(root)[1:] if layers.is_model(part))
        for model in (*called, *inner, *roots):
            is_lone = layers.is_a(model, "Layer") and not layers.is_model(model)
            yield model, None if is_lone else self._names.of(model) or model.name

    def _add_arguments(self, nodes: list[Node]) -> None:
        leaves = {value: None for node in nodes for value in node.inputs if not value.node}
        for label, given in self._log.arguments.items():
            if isinstance(given, tf.Tensor):
                values = [self._log.value(given)]
            else:
                values = [value for value in leaves if was_made_from(value, given)]
            self._add_argument(label, values)

    def _add(self, node: Node) -> None:
        made_by = node.differentiates or node
        layer = next((x for x in reversed(made_by.layers) if self._names.of(x)), None)
        path = self._names.of(layer) if layer is not None else None
        forward = self._op_names.get(node.differentiates) if node.differentiates else None
        scope = scope_of(path, node.is_backward, forward)
        inputs = [self.name(value, scope) for value in node.inputs]
        name = self._op_names[node] = self._claim(scope + node.label)
        role = _OWN_ROLES.get(node.type) or role_of(node.type)
        self._nodes[name] = node
        self.graph.ops[name] = Op(
            name,
            node.type,
            role,
            inputs,
            self._keep_outputs(node.outputs, name),
            node.stack,
            path,
            None if layer is None else type(layer).__name__,
            node.is_backward,
            forward,
            node.is_taped or role == "stop",  # TensorFlow stops the tape to run that one
            attributes=dict(zip(node.attributes[::2], node.attributes[1::2], strict=True)),
        )

    def _add_iterations(self, nodes: list[Node]) -> None:
        """Each pass through a Python loop makes ops of its own. They are told by where they ran."""
        repeats = defaultdict(list)
        for node in nodes:
            layer = self.graph.ops[self._op_names[node]].layer
            for place, value in enumerate(node.outputs):
                repeats[node.site, node.type, layer, place].append(self._tensors[value])
        self._keep_iterations(repeats.values())

    def _is_taken(self, name: str) -> bool:
        return super()._is_taken(name) or self._names.is_taken(name)

    def _terms(self, gradient: Gradient | None) -> tuple[Term, ...]:
        if gradient is None:
            return ()
        return (Term(*(self.name(value, "gradients/") for value in gradient if value)),)

    def _passes(self, op: Op, position: int) -> bool:
        if op.name in self._nodes and position in self._nodes[op.name].blocked:
            return False
        return probe.passes(op, position, self.graph.specs)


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


def _in_float64(ops: OpGraph) -> AbstractContextManager[Float64Step]:
    from gradsight._adapters.tensorflow.ops.float64.step import of_ops

    return of_ops(ops)
