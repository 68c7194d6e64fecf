"""Makes an `OpGraph` of an eager framework's log of ops, whose tensors come with no names."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from gradsight._core.facts import LayerFacts
from gradsight._core.ops import Float64Step, Op, OpGraph, Term
from gradsight._core.roles import Role
from gradsight._core.tensors import Array
from gradsight._core.walk import reachable
from .names import NameTree
from .op_log import Node, Value, producers


class OpGraphBuilder(ABC):
    """A subclass says what the weights are and which backward passes count, and calls `add_ops`."""

    def __init__(self, names: NameTree, layer_facts: Callable[[Any], LayerFacts]) -> None:
        self.graph = OpGraph({}, {}, [], {}, self.passes, self.in_float64)
        self.nodes: dict[str, Node] = {}  # by the op's name
        self.tensors: dict[Value, str] = {}
        self._names, self._layer_facts = names, layer_facts
        self._op_names: dict[Node, str] = {}
        self._counts: Counter[str] = Counter()

    @abstractmethod
    def describe_leaf(self, value: Value, scope: str) -> tuple[str, str, Role]:
        """The label, type and role of a tensor that no op of the step made."""

    @abstractmethod
    def passes(self, op: Op, position: int) -> bool: ...

    @abstractmethod
    def in_float64(self, ops: OpGraph) -> AbstractContextManager[Float64Step]: ...

    def in_order(self, logged: Iterable[Node], ends: Iterable[Value | None]) -> list[Node]:
        """The step's ops, with any earlier ones that they or these tensors need."""
        needed = reachable([*logged, *producers(ends)], Node.sources)
        return sorted(needed, key=lambda node: node.turn)

    def name(self, value: Value, scope: str = "") -> str:
        if value not in self.tensors:
            label, type, role = self.describe_leaf(value, scope)
            self.add_leaf(value, self.claim(label), type, role)
        return self.tensors[value]

    def term(self, values: Value, rows: Value | None = None) -> Term:
        """Of a gradient."""
        return Term(
            self.name(values, "gradients/"), self.name(rows, "gradients/") if rows else None
        )

    def claim(self, label: str) -> str:
        name = label
        while name in self.graph.ops or name in self._names.taken:
            self._counts[label] += 1
            name = f"{label}_{self._counts[label]}"
        return name

    def add_leaf(self, value: Value, name: str, type: str, role: Role) -> None:
        self.graph.ops[name] = Op(name, type, role, outputs=[self._keep(value, name)])

    def add_arguments(self, given: Mapping[str, Value | Array], converted: Sequence[Value]) -> None:
        """An argument that is a NumPy array is found among the `converted` by its values."""
        for label, argument in given.items():
            if isinstance(argument, Value):
                values = [argument]
            else:
                values = [value for value in converted if _was_made_from(value, argument)]
            for value in values:
                if value not in self.tensors:
                    self.add_leaf(value, self.claim(label), "Input", "input")
            self.graph.arguments[label] = [self.tensors[value] for value in values]

    def excuse_arguments(self, measured: Iterable[Value], applied: Iterable[Value]) -> None:
        """Drop the arguments that serve only `measured` losses, lest they be called unused."""

        def behind(losses: Iterable[Value]) -> set[str | None]:
            values = reachable(losses, lambda value: value.node.inputs if value.node else ())
            return set(map(self.tensors.get, values))

        if idle := behind(measured):
            idle -= behind(applied)
        arguments = self.graph.arguments.items()
        self.graph.arguments = {x: tensors for x, tensors in arguments if idle.isdisjoint(tensors)}

    def add_ops(self, nodes: Iterable[Node]) -> None:
        """Add the weights and the arguments first."""
        repeats = defaultdict(list)  # each turn of a loop makes ops of its own, at the same site
        for node in nodes:
            if not (node.outputs and node.outputs[0] in self.tensors):  # as an argument is
                op = self._add_op(node)
                for place, name in enumerate(op.outputs):
                    repeats[node.site, node.type, op.layer, place].append(name)
        for names in repeats.values():
            if len(names) > 1 and all(name in self.graph.values for name in names):
                values = [self.graph.values[name] for name in names]
                self.graph.iterations |= dict.fromkeys(names, values)

    def _add_op(self, node: Node) -> Op:
        layers = (node.differentiates or node).layers
        layer = next((each for each in reversed(layers) if self._names.of(each)), None)
        path = None if layer is None else self._names.of(layer)
        facts = self._layer_facts(layers[-1]) if layers else LayerFacts()
        forward = self._op_names.get(node.differentiates) if node.differentiates else None
        scope = f"{path}/" if path else ""  # as it would be in a TensorFlow graph
        if node.in_pass:
            scope = f"gradients/{forward}_grad/" if forward else "gradients/"
        inputs = [self.name(value, scope) for value in node.inputs]
        name = self._op_names[node] = self.claim(scope + (node.label or node.type.strip("_")))
        outputs = [self._keep(x, f"{name}:{i}" if i else name) for i, x in enumerate(node.outputs)]
        op = Op(name, node.type, node.role, inputs, outputs, node.stack, path, facts.type)
        op.is_backward, op.differentiates = self.is_backward(node), forward
        op.is_taped, op.attributes, op.layer_role = node.is_taped, node.attributes, facts.role
        self.nodes[name], self.graph.ops[name] = node, op
        return op

    def is_backward(self, node: Node) -> bool:
        return node.in_pass is not None

    def _keep(self, value: Value, name: str) -> str:
        self.tensors[value], self.graph.specs[name] = name, value.spec
        if value.array is not None:
            self.graph.values[name] = value.array
        elif value.summary:
            self.graph.summaries[name] = value.summary
        if value.escapes:
            self.graph.escapes[name] = value.escapes[0]
        return name


def _was_made_from(value: Value, given: Array) -> bool:
    if value.array is None or value.array.shape != given.shape:
        return False
    with np.errstate(all="ignore"):
        return np.array_equal(value.array, given.astype(value.array.dtype), value.spec.is_float)
