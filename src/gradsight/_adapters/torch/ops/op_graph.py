"""Makes an `OpGraph` of the log of a step's ops."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from gradsight._capture.op_graph import OpGraphBuilder
from gradsight._capture.op_log import Node, Value, producers
from gradsight._core.identity import IdentityMap
from gradsight._core.ops import Float64Step, Op, OpGraph, Weight
from gradsight._core.roles import Role
from gradsight._core.walk import reachable
from .. import compat
from ..framework import TORCH
from ..record import layers
from ..record.names import Names
from ..restrict.step_hooks import RESTRICTED
from . import float64
from .edges import EnginePass
from .op_log import OpLog


class TorchGraphBuilder(OpGraphBuilder):
    """`held` are the tensors that the step's optimizer was given."""

    def __init__(self, log: OpLog, names: Names, held: Sequence[Any]) -> None:
        super().__init__(names, layers.facts)
        self._log, self._held = log, [each for each in held if each.requires_grad]
        self._weights: IdentityMap[str] = IdentityMap()
        self._buffers: dict[Value | None, str] = {}
        self.graph.traits = TORCH

    def build(self, losses: Sequence[Value] = ()) -> OpGraph:
        graph, log = self.graph, self._log
        with compat.without_dispatch():
            applied = [
                log.applied[x] if x in log.applied else log.gradient_of(x) for x in self._held
            ]
            passes = self._own_passes(applied)
            losses = losses or [loss for taken in passes for loss in taken.losses]
            nodes = self.in_order(log.nodes, [*losses, *applied])
            self._add_weights(nodes, losses)
            lifted = [node.outputs[0] for node in nodes if node.type == "lift_fresh"]
            self.add_arguments({x: self._first(y) for x, y in log.arguments.items()}, lifted)
        self.add_ops(nodes)
        graph.passes_left_out = log.passes_left_out
        graph.losses = [self.name(loss) for loss in losses]
        measured = (x for each in log.passes if each not in passes for x in each.losses)
        self.excuse_arguments(measured, losses)
        # Part of the gradient of a view that was written to goes by way of the whole tensor.
        split = {x for node in nodes if node.type == "overwritten" for x in node.inputs[1:]}
        for taken in passes:
            graph.loss_scale = taken.scale
            for value in (x for x in taken.gradients if x in self.tensors and x not in split):
                name, terms = self.tensors[value], map(self.term, taken.gradients[value])
                graph.gradients[name] = (*graph.gradients.get(name, ()), *terms)
        for tensor, gradient in zip(self._held, applied, strict=True):
            weight = graph.weights[self._weights[tensor]]
            weight.is_held, weight.applied = True, (self.term(gradient),) if gradient else ()
        return graph

    def describe_leaf(self, value: Value, scope: str) -> tuple[str, str, Role]:
        is_frozen = isinstance(value.owner, torch.nn.Parameter)
        label = None if value.owner is None else self._names.of(value.owner)
        if label and not is_frozen:
            return label, "Input", "input"
        if label := label or self._buffers.get(value):
            return label, "Tensor", "constant"
        if is_frozen or value.is_literal or not value.spec.shape or "gradients/" in scope:
            return f"{scope}constant", "Constant", "constant"
        return "input", "Input", "input"

    def in_float64(self, ops: OpGraph) -> AbstractContextManager[Float64Step]:
        values = {name: value for value, name in self.tensors.items()}
        return nullcontext(float64.Replay(self.nodes, values, ops))

    def is_backward(self, node: Node) -> bool:
        return bool(node.in_pass and not node.is_taped)  # a penalty's pass is a forward one

    def add_leaf(self, value: Value, name: str, type: str, role: Role) -> None:
        super().add_leaf(value, name, type, role)
        requires_grad = value.owner is not None and bool(value.owner.requires_grad)
        self.graph.ops[name].attributes = {"requires_grad": requires_grad}

    def trace_back(self, name: str, tensor: Any) -> None:
        """If the loss never reads a tensor that was picked from a weight earlier, say so."""
        function, op = tensor.grad_fn, self.graph.ops[name]
        whole = getattr(next(iter(function.next_functions), [None])[0], "variable", None)
        is_picked = function.name().startswith(("Index", "Slice", "Select", "Gather", "Embedding"))
        is_read = any(name in other.inputs for other in self.graph.ops.values())
        if is_picked and not is_read and whole is not None and whole in self._weights:
            op.type, op.role, op.inputs = "index", "lookup", [self._weights[whole]]

    def _own_passes(self, applied: list[Value | None]) -> list[EnginePass]:
        """The passes whose gradients the optimizer was given, else the latest."""

        def sources(node: Node) -> Iterable[Node]:
            return () if node.is_tracked and not node.in_pass else node.sources()

        behind = {node.in_pass for node in reachable(producers(applied), sources)}
        passes = [taken for taken in self._log.passes if taken in behind]
        if self._log.passes_left_out and not passes:  # the log ends before their sum
            passes = self._log.passes
        plain = [taken for taken in passes if not taken.is_differentiable]
        return plain or passes[-1:] or self._log.passes[-1:]

    def _add_weights(self, nodes: list[Node], losses: Sequence[Value]) -> None:
        """Add the weights of the models that ran and of the optimizer, and any others read."""
        read: IdentityMap[Value] = IdentityMap()  # as the loss saw it, if it did
        for node in (*reachable(producers(losses), Node.sources), *nodes):
            for value in node.inputs:
                if value.owner is not None and value.node is None:
                    read.setdefault(value.owner, value)
        found: dict[int, Weight] = {}
        called = {id(node.layers[0]): node.layers[0] for node in nodes if node.layers}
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
                name = self._weights[tensor] = self._names.of(tensor) or self.claim("parameter")
                self.graph.weights[name], weight.is_restricted = weight, tensor in RESTRICTED
                value = read.get(tensor) or self._first(tensor)
                value.owner = tensor
                self.add_leaf(value, name, "Parameter", "weight")

    def _first(self, given: Any) -> Any:
        """What a tensor held when the step began. A NumPy array stays as it is."""
        if not isinstance(given, torch.Tensor):
            return given
        return self._log.values.first(given) or self._log.values.copy(given)

    def passes(self, op: Op, position: int) -> bool:
        specs, source = self.graph.specs, op.inputs[position]
        if not op.is_taped or op.role in ("stop", "step", "shape", "random", "write"):
            return False
        if op.role == "custom" and position < len(op.outputs):
            return False  # its results, for which the function's own gradient answers
        if not self.graph.producers[source].attributes.get("requires_grad", True):
            return False
        return _is_continuous(specs[source].dtype) and _is_continuous(specs[op.outputs[0]].dtype)


def _is_continuous(dtype: str) -> bool:
    return "float" in dtype or "complex" in dtype
