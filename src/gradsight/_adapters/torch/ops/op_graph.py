"""Makes an `OpGraph` of the log of a step's ops."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch

from gradsight._adapters.torch.ops import float64
from gradsight._adapters.torch.ops.edges import Pass
from gradsight._adapters.torch.ops.op_log import OpLog
from gradsight._adapters.torch.ops.versions import Node, Value
from gradsight._adapters.torch.record.names import Names
from gradsight._adapters.torch.restrict.step_hooks import RESTRICTED
from gradsight._capture.op_graph import EagerGraphMaker, scope_of, was_made_from
from gradsight._core.identity import IdentityMap
from gradsight._core.ops import Op, OpGraph, Role, Term, Weight
from gradsight._core.walk import reachable


class GraphMaker(EagerGraphMaker[Value]):
    """`held` are the tensors that the step's optimizer was given."""

    def __init__(self, log: OpLog, names: Names, held: Sequence[Any]) -> None:
        self._log, self._names = log, names
        self._held = [each for each in held if each.requires_grad]
        self._nodes: dict[str, Node] = {}
        self._op_names: dict[Node, str] = {}
        self._values: dict[str, Value] = {}
        self._weights: IdentityMap[str] = IdentityMap()
        self._buffers: dict[Value | None, str] = {}
        in_float64 = partial(float64.of_nodes, self._nodes, self._values)
        super().__init__(OpGraph({}, {}, [], {}, self._passes, in_float64, framework="torch"))

    def make(self, losses: Sequence[Value] = ()) -> OpGraph:
        graph, log = self.graph, self._log
        applied = [log.applied[x] if x in log.applied else log.gradient_of(x) for x in self._held]
        passes = self._own_passes(list(filter(None, applied)))
        losses = losses or [loss for taken in passes for loss in taken.losses]
        ends = (value.node for value in (*losses, *applied) if value and value.node)
        nodes = reachable([*log.nodes, *ends], _sources)
        nodes.sort(key=lambda node: node.turn)
        self._add_weights(nodes, losses)
        self._add_arguments(nodes)
        for node in nodes:
            self._add(node)
        self._add_iterations(nodes)
        graph.losses = [self.name(loss) for loss in losses]
        # Part of the gradient of a view that was written to goes by way of the whole tensor.
        split = {x for node in nodes if node.type == "overwritten" for x in node.inputs[1:]}
        for taken in passes:
            graph.loss_scale = taken.scale
            for value in (x for x in taken.gradients if x in self._tensors and x not in split):
                name = self._tensors[value]
                terms = self._terms(taken.gradients[value])
                graph.gradients[name] = (*graph.gradients.get(name, ()), *terms)
        for tensor, gradient in zip(self._held, applied, strict=True):
            weight = graph.weights[self._weights[tensor]]
            weight.is_held, weight.applied = True, self._terms([gradient] if gradient else [])
        return graph

    def name(self, value: Value, scope: str = "") -> str:
        """A tensor that no op of the step made becomes a constant or an input."""
        if value not in self._tensors:
            is_frozen = isinstance(value.owner, torch.nn.Parameter)
            label = None if value.owner is None else self._names.of(value.owner)
            if label and not is_frozen:
                self._add_leaf(value, self._claim(label), "Input", "input")
            elif label := label or self._buffers.get(value):
                self._add_leaf(value, self._claim(label), "Tensor", "constant")
            elif is_frozen or value.is_literal or not value.spec.shape or "gradients/" in scope:
                self._add_leaf(value, self._claim(f"{scope}constant"), "Constant", "constant")
            else:
                self._add_leaf(value, self._claim("input"), "Input", "input")
        return self._tensors[value]

    def trace_back(self, name: str, tensor: Any) -> None:
        """If the loss never reads a tensor that was picked from a weight earlier, say so."""
        function, op = tensor.grad_fn, self.graph.ops[name]
        whole = getattr(next(iter(function.next_functions), [None])[0], "variable", None)
        is_picked = function.name().startswith(("Index", "Slice", "Select", "Gather", "Embedding"))
        is_read = any(name in other.inputs for other in self.graph.ops.values())
        if is_picked and not is_read and whole is not None and whole in self._weights:
            op.type, op.role, op.inputs = "index", "lookup", [self._weights[whole]]

    def _own_passes(self, applied: list[Value]) -> list[Pass]:
        """Those whose gradients the optimizer was given, else the latest."""

        def sources(node: Node) -> Iterable[Node]:
            return () if node.is_tracked and not node.in_pass else _sources(node)

        behind = {node.in_pass for node in reachable((x.node for x in applied if x.node), sources)}
        passes = [taken for taken in self._log.passes if taken in behind]
        plain = [taken for taken in passes if not taken.is_differentiable]
        return plain or passes[-1:] or self._log.passes[-1:]

    def _add_weights(self, nodes: list[Node], losses: Sequence[Value]) -> None:
        """Those of the models that ran, the optimizer's, and any other parameter that was read."""
        read: IdentityMap[Value] = IdentityMap()  # as the loss saw it, if it did
        for node in (*reachable((x.node for x in losses if x.node), _sources), *nodes):
            for value in node.inputs:
                if value.owner is not None and value.node is None:
                    read.setdefault(value.owner, value)
        found: dict[int, Weight] = {}
        called = {id(node.modules[0]): node.modules[0] for node in nodes if node.modules}
        for number, model in enumerate(called.values()):
            label = f"model {number}" if any(model.children()) else None  # a lone layer is none
            for parameter in model.parameters():
                found.setdefault(id(parameter), Weight(parameter, label))
            for module in model.modules():
                for key, buffer in module.named_buffers(self._names.of(module) or "", False):
                    self._buffers[self._log.values.known(buffer)] = key
        for tensor in (*self._held, *(x for x in read if isinstance(x, torch.nn.Parameter))):
            found.setdefault(id(tensor), Weight(tensor))
        for weight in found.values():
            tensor = weight.variable
            if tensor.requires_grad and not torch.nn.parameter.is_lazy(tensor):
                name = self._weights[tensor] = self._names.of(tensor) or self._claim("parameter")
                self.graph.weights[name], weight.is_restricted = weight, tensor in RESTRICTED
                values = self._log.values
                value = read.get(tensor) or values.first(tensor) or values.copy(tensor)
                value.owner = tensor
                self._add_leaf(value, name, "Parameter", "weight")

    def _add_arguments(self, nodes: list[Node]) -> None:
        lifted = [node.outputs[0] for node in nodes if node.type == "lift_fresh"]
        for label, given in self._log.arguments.items():
            if isinstance(given, torch.Tensor):
                values = [self._log.values.first(given) or self._log.values.copy(given)]
            else:
                values = [value for value in lifted if was_made_from(value, given)]
            self._add_argument(label, values)

    def _add(self, node: Node) -> None:
        if node.outputs[0] in self._tensors:
            return  # an argument that came as a NumPy array
        is_backward = bool(node.in_pass and not node.is_taped)
        modules = (node.differentiates or node).modules
        layer = next((x for x in reversed(modules) if self._names.of(x)), None)
        path = self._names.of(layer) if layer is not None else None
        forward = self._op_names.get(node.differentiates) if node.differentiates else None
        scope = scope_of(path, bool(node.in_pass), forward)
        inputs = [self.name(value, scope) for value in node.inputs]
        name = self._op_names[node] = self._claim(scope + node.type.strip("_"))
        self._nodes[name] = node
        self.graph.ops[name] = Op(
            name,
            node.type,
            node.role,
            inputs,
            self._keep_outputs(node.outputs, name),
            node.stack,
            path,
            type(modules[-1]).__name__ if modules else None,
            is_backward,
            forward,
            node.is_taped,
            attributes=node.attributes,
        )

    def _add_iterations(self, nodes: list[Node]) -> None:
        """Each pass through a loop makes ops of its own. They are told by where they ran."""
        repeats = defaultdict(list)
        for node in filter(self._op_names.__contains__, nodes):
            layer = self.graph.ops[self._op_names[node]].layer
            for place, value in enumerate(node.outputs):
                repeats[node.site, node.type, layer, place, value.spec].append(self._tensors[value])
        self._keep_iterations(repeats.values())

    def _add_leaf(self, value: Value, name: str, type: str, role: Role) -> None:
        super()._add_leaf(value, name, type, role)
        self.graph.ops[name].attributes = {"requires_grad": _requires_grad(value)}

    def _keep(self, value: Value, name: str) -> str:
        self._values[name] = value
        return super()._keep(value, name)

    def _terms(self, gradients: Sequence[Value]) -> tuple[Term, ...]:
        return tuple(Term(self.name(value, "gradients/")) for value in gradients)

    def _passes(self, op: Op, position: int) -> bool:
        specs, source = self.graph.specs, op.inputs[position]
        if not op.is_taped or op.role in ("stop", "step", "shape", "random", "write"):
            return False
        if op.role == "custom" and position < len(op.outputs):
            return False  # its results, for which the function's own gradient answers
        if not self.graph.producers[source].attributes.get("requires_grad", True):
            return False
        return _is_continuous(specs[source].dtype) and _is_continuous(specs[op.outputs[0]].dtype)


def _requires_grad(leaf: Value) -> bool:
    return leaf.owner is not None and bool(leaf.owner.requires_grad)


def _is_continuous(dtype: str) -> bool:
    return "float" in dtype or "complex" in dtype


def _sources(node: Node) -> Iterable[Node]:
    return (value.node for value in node.inputs if value.node)
