"""Which of a graph's tensors are activations, and what they are called."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import tensorflow as tf

from gradsight._adapters.vocabulary import loss_facts, role_named, weight_purpose
from gradsight._core.facts import AnyFacts, LayerFacts, TensorFacts, WeightFacts
from gradsight._core.tensors import INPUT, TARGET
from gradsight._core.walk import reachable
from ..graph.backward import gradient_override, seed_scope
from ..graph.objectives import GraphObjective, find_objectives
from ..graph.variables import trainable_variables
from ..graph.wiring import CARRIERS, VARIABLES, Edge, carries_gradient, is_call, origin
from ..ops.roles import role_of

# Tapped tensors by name, since a tensor would keep its graph alive.
TAPS: WeakKeyDictionary[tf.Graph, dict[str, str]] = WeakKeyDictionary()

_FUNCTIONS = {
    "Relu": "relu", "Relu6": "relu6", "LeakyRelu": "leaky_relu", "Elu": "elu", "Selu": "selu",
    "Sigmoid": "sigmoid", "Tanh": "tanh", "Softmax": "softmax", "LogSoftmax": "log_softmax",
    "Softplus": "softplus", "Softsign": "softsign",
}  # fmt: skip
_LOSSES = {
    "SparseSoftmaxCrossEntropyWithLogits": "sparse_categorical_crossentropy",
    "SoftmaxCrossEntropyWithLogits": "categorical_crossentropy",
}
_WITH_KERNEL = ("product", "convolution", "lookup")
_KEEP_LAYOUT = frozenset(
    {*_FUNCTIONS, "Identity", "Add", "AddV2", "AddN", "Sub", "Mul", "RealDiv", "Maximum", "Minimum"}
    | {"Cast", "ConcatV2", "Pad", "SelectV2", "Square", "Neg", "Erf"}
)


class Activations:
    """The named tensors of one objective's forward pass."""

    def __init__(self, objective: GraphObjective, fed: Container[Edge]) -> None:
        self._objective = objective
        self._onward: dict[Edge, list[Edge]] = defaultdict(list)
        for edge in objective.forward:
            for source in edge.op.inputs:
                self._onward[source].append(edge)
        self._handles = handles = {variable.handle for variable in objective.variables}
        self._layers = {e for e in objective.forward if handles & set(map(origin, e.op.inputs))}
        between = self._downstream(handles)
        if objective.scaling:
            between -= set(self._onward[objective.scaling[0]])
        graph = objective.variables[0].op.graph
        taps = {graph.get_tensor_by_name(key): name for key, name in TAPS.get(graph, {}).items()}
        self.tapped = {edge.name for edge in taps}
        given = self._ends(fed) | taps
        # A loss may hold gradients, as a penalty does. Those are no activations.
        inner = tuple(f"{scope}/" for e in objective.forward if (scope := seed_scope(e.op)))
        self.names: dict[Edge, str] = {
            edge: given.get(edge, edge.name.removesuffix(":0"))
            for edge in objective.forward
            if edge in given
            or (edge in between and _is_activation(edge) and not edge.name.startswith(inner))
        }
        # Tapped, but perhaps part of another objective: recorded where the run allows it.
        self.optional = {edge: name for edge, name in taps.items() if edge not in self.names}
        self.calls = list(
            dict.fromkeys(e.op for e in objective.forward if is_call(e.op) and e in between)
        )
        self._channels_first: set[Edge] = set()
        for edge in objective.forward:
            if self._is_channels_first(edge):
                self._channels_first.add(edge)

    def feature_axis(self, edge: Edge) -> int:
        last = -2 if edge.dtype.is_complex else -1  # a complex number is recorded as a pair
        return 1 if edge in self._channels_first else last

    def facts(self, recorded: Mapping[Edge, str]) -> Iterator[tuple[str, AnyFacts]]:
        """The facts of each recorded activation, and of the weights not trained in full."""

        def unnamed_inputs(edge: Edge) -> list[Edge]:
            return [] if edge in recorded else list(edge.op.inputs)

        for edge, name in recorded.items():
            function, axis = _FUNCTIONS.get(origin(edge).op.type), self.feature_axis(edge)
            role = role_named(edge.op.type, edge.name)
            yield name, LayerFacts(edge.op.type, role, True, function)
            sources = reachable(edge.op.inputs, unnamed_inputs)
            inputs = tuple(recorded[source] for source in sources if source in recorded)
            yield name, TensorFacts(inputs, axis, 0 if axis == 1 or edge.shape.rank == 2 else None)
        if TARGET in recorded.values() and (loss := self._kind_of_loss()):
            yield TARGET, loss_facts(loss, True)
        yield from self._left_out()

    def weight_facts(self, recorded: Mapping[Edge, str]) -> Iterator[tuple[str, WeightFacts]]:
        """Each trained weight belongs to the first recorded op that uses it."""
        order = {edge: position for position, edge in enumerate(recorded)}
        for variable in self._objective.variables:
            near = reachable([variable.handle], lambda e: () if e in recorded else self._onward[e])
            user = min(filter(order.__contains__, near), key=order.__getitem__, default=None)
            is_kernel = user is not None and role_of(user.op.type) in _WITH_KERNEL
            purpose = weight_purpose(variable.name)
            yield variable.name, WeightFacts(recorded.get(user), purpose, -1 if is_kernel else None)

    def _kind_of_loss(self) -> str | None:
        """The kind of cross-entropy in the loss, by the name that Keras has for it."""
        for op in (edge.op for edge in reversed(self._objective.forward)):
            if op.type in _LOSSES or "logistic_loss" in op.name.split("/"):
                return _LOSSES.get(op.type, "binary_crossentropy")
        return None

    def _left_out(self) -> Iterator[tuple[str, WeightFacts]]:
        """The weights that are restricted, and those behind the loss that nothing trains."""
        objective = self._objective
        for variable in objective.restricted:
            yield variable.name, WeightFacts(restricted=True)
        graph, handles = objective.variables[0].op.graph, self._handles
        used = (v for v in trainable_variables(graph) if v.handle in self._onward)
        if not (unheld := [v for v in used if v.handle not in handles]):
            return
        elsewhere = {v for each in find_objectives(graph.get_operations()) for v in each.variables}

        def carried(edge: Edge) -> list[Edge]:
            is_open = role_of(edge.op.type) not in ("stop", "step", "shape")
            return list(filter(carries_gradient, edge.op.inputs)) if is_open else []

        reached = set(reachable(objective.losses, carried))
        for variable in (v for v in unheld if v not in elsewhere):
            if variable.handle in reached:
                yield variable.name, WeightFacts(held=False)
            elif not self._layers.isdisjoint(self._downstream([variable.handle])):
                # Trained layers build on it, so it is no target network.
                yield variable.name, WeightFacts(held=False, cut_off=True)

    def _downstream(self, edges: Iterable[Edge]) -> set[Edge]:
        """The tensors that depend on the values of these, and not only on their shapes."""
        return set(reachable(edges, lambda edge: filter(_has_values, self._onward[edge])))

    def ends_among(self, data: Iterable[Edge]) -> dict[str, list[Edge]]:
        """Sort data into inputs, which go on to meet weights, and targets, which do not."""
        roles = defaultdict(list)
        for edge in data:
            if edge in self._onward and (edge.dtype.is_floating or edge.dtype.is_integer):
                meets_weights = not self._layers.isdisjoint(self._downstream([edge]))
                roles[INPUT if meets_weights else TARGET].append(edge)
        return roles

    def _ends(self, fed: Container[Edge]) -> dict[Edge, str]:
        """The one fed batch that goes on to meet weights, and the one that does not."""
        placeholders = (
            e for e in self._objective.forward if e in fed and "Placeholder" in e.op.type
        )
        roles = self.ends_among([edge for edge in placeholders if edge.shape.rank])
        if INPUT not in roles:
            return {}
        return {edges[0]: role for role, edges in roles.items() if len(edges) == 1}

    def _is_channels_first(self, edge: Edge) -> bool:
        op = edge.op
        if (edge.shape.rank or 0) < 3:
            return False
        if op.type in _KEEP_LAYOUT:
            return any(source in self._channels_first for source in op.inputs)
        users = [e.op for e in self._onward[edge] if e.op.inputs[0] is edge]
        return any(_is_channels_first_layer(layer) for layer in (op, *users))


def _has_values(edge: Edge) -> bool:
    return role_of(edge.op.type) != "shape"


def _is_channels_first_layer(op: Any) -> bool:
    has_format = any(attribute.name == "data_format" for attribute in op.op_def.attr)
    return has_format and bool(op.get_attr("data_format").startswith(b"NC"))


def _is_activation(edge: Edge) -> bool:
    op = edge.op
    is_real_or_complex = edge.dtype.is_floating or edge.dtype.is_complex
    if not is_real_or_complex or op.type in CARRIERS | VARIABLES | {"StopGradient"}:
        return False
    if op.type == "IdentityN":
        return gradient_override(op) is not None
    # A TensorArray's "flow" is a float that only orders its ops.
    if op.type.startswith(("TensorArrayWrite", "TensorArrayScatter", "TensorArraySplit")):
        return False
    return not any(
        user.type.startswith("TensorArray") and user.inputs[-1] is edge for user in edge.consumers()
    )
