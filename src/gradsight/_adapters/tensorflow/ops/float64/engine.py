"""Runs a float64 copy of a step in a session of its own."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from gradsight._core.errors import GradsightError
from gradsight._core.ops import OpGraph, tensors_of
from gradsight._core.tensors import Array
from gradsight._core.walk import reachable
from ... import compat
from ..roles import is_write, role_of
from . import rewrite
from .nodes import Node, called, in_loops, new_node, node_of, plain

_MOST_RUNNERS = 16  # each holds an executor, with its own copy of the constants


@dataclass
class Blueprint:
    """A step as nodes, in its own dtypes."""

    nodes: dict[str, Node] = field(default_factory=dict)
    library: dict[str, Any] = field(default_factory=dict)
    variables: dict[str, Array] = field(default_factory=dict)  # by node
    tensors: dict[str, str] = field(default_factory=dict)  # where names differ from the OpGraph's
    ops: dict[str, str] = field(default_factory=dict)  # by node, likewise
    kept: list[object] = field(default_factory=list)  # what the nodes' Python callbacks live in

    def find(self, tensor: str) -> str:
        return self.tensors.get(tensor, tensor)

    def pin(self, tensor: str, value: Array, dtype: str) -> None:
        """Let a constant stand for the tensor."""
        name = f"gradsight_pinned/{len(self.nodes)}"
        content = tf.make_tensor_proto(np.asarray(value, tf.as_dtype(dtype).as_numpy_dtype))
        self.nodes[name] = new_node(name, "Const", dtype=dtype, value=content)
        self.tensors[tensor] = name

    def pruned(self, tensors: Iterable[str]) -> Any:
        """A GraphDef of what these tensors need."""
        roots = [node_of(self.find(tensor)) for tensor in tensors]
        names = reachable(roots, lambda name: map(node_of, self.nodes[name].input))
        graph = tf.compat.v1.GraphDef(node=[self.nodes[name] for name in names])
        graph.library.function.extend(called(graph.node, self.library))
        graph.versions.producer = tf.version.GRAPH_DEF_VERSION
        return graph


def needed(ops: OpGraph) -> list[str]:
    """What the float64 step must be able to compute."""
    terms = (term for terms in ops.gradients.values() for term in terms)
    return [*ops.losses, *tensors_of(terms)]


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except GradsightError:
        raise
    except (tf.errors.OpError, ValueError, TypeError, KeyError) as error:
        text = error.message if isinstance(error, tf.errors.OpError) else repr(error)
        reason = text.strip().partition("\n")[0][:300]
        raise GradsightError(f"the step cannot be run in float64 ({reason})") from error


class Engine:
    """A `Float64Step`. Use it in a `with` block."""

    def __init__(self, blueprint: Blueprint, ops: OpGraph) -> None:
        self._blueprint = blueprint
        definition = blueprint.pruned(needed(ops))
        inside = {node.name: self._inside(node) for node in definition.node}
        self._writes = any(is_write(node.op) for node in definition.node) or any(
            is_write(each) for types in inside.values() for each in types
        )
        self._body, coarse = rewrite.widen(definition)
        between = ops.downstream(ops.weights).intersection(ops.forward)
        on_path = {ops.producers[tensor].name for tensor in between}

        def named(nodes: Iterable[str]) -> list[str]:
            return [op for node in nodes if (op := blueprint.ops.get(node, node)) in on_path]

        self.coarse: Sequence[str] = named(coarse)
        self.stopping: Sequence[str] = named(n for n, types in inside.items() if _stops(types))
        self._in_loops = in_loops(definition.node)
        self._graph = tf.Graph()
        with self._graph.as_default():
            tf.import_graph_def(definition, name="")
            self._setters = {n: self._setter(n) for n in blueprint.variables if n in inside}
        self._held: dict[str, Array] = {}  # the variables that are known to be as they began
        self._runners: dict[tuple[tuple[str, ...], ...], Callable[..., list[Any]]] = {}
        config = compat.stop_optimizing(tf.compat.v1.ConfigProto(device_count={"GPU": 0}))
        self._session = tf.compat.v1.Session(graph=self._graph, config=config)

    def evaluate(self, wanted: Sequence[str], given: Mapping[str, Array]) -> dict[str, Array]:
        variables = self._blueprint.variables
        replaced = {self._locate(name): value for name, value in given.items()}
        known = {**variables, **replaced}
        places = {name: self._locate(name) for name in wanted}
        fetches = list(dict.fromkeys(place for place in places.values() if place not in known))
        with explained():
            self._assign({n: known[n] for n in self._setters if self._held.get(n) is not known[n]})
            if not self._writes:  # else `_assign` has left it empty
                self._held = {name: variables[name] for name in variables.keys() - replaced}
            feeds = {k: v for k, v in replaced.items() if k not in variables and self._has(k)}
            known.update(zip(fetches, self._run(fetches, feeds) if fetches else (), strict=True))
        return {name: _wide(known[place]) for name, place in places.items()}

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        self._runners.clear()
        self._session.close()

    def _inside(self, node: Node) -> set[str]:
        library = self._blueprint.library
        functions = called([node], library) if library else []
        return {inner.op for function in functions for inner in function.node_def}

    def _locate(self, tensor: str) -> str:
        place = plain(self._body.find(self._blueprint.find(tensor)))
        if node_of(place) in self._in_loops:
            raise GradsightError(f"{tensor!r} is inside a loop, where it has no single value")
        return place

    def _has(self, place: str) -> bool:
        try:
            self._graph.get_operation_by_name(node_of(place))
        except KeyError:
            return False  # neither the loss nor a gradient depends on it
        return True

    def _setter(self, name: str) -> tuple[str, str]:
        op = self._graph.get_operation_by_name(name)
        value = tf.compat.v1.placeholder(op.get_attr("dtype"))
        if op.type == "VarHandleOp":
            return value.name, tf.raw_ops.AssignVariableOp(resource=op.outputs[0], value=value).name
        assign = tf.raw_ops.Assign(ref=op.outputs[0], value=value, validate_shape=False)
        return value.name, assign.op.name

    def _assign(self, values: Mapping[str, Array]) -> None:
        self._held = {}
        if values:
            # Copies, since a variable may adopt the array that it is fed, and then write to it.
            feeds = {self._setters[name][0]: np.array(value) for name, value in values.items()}
            self._run([], feeds, [self._setters[name][1] for name in values])

    def _run(
        self, fetches: Sequence[str], feeds: Mapping[str, Array], targets: Sequence[str] = ()
    ) -> list[Any]:
        fed = [self._tensor(place) for place in feeds]
        key = tuple(feeds), tuple(fetches), tuple(targets)
        run = self._runners.pop(key, None) or compat.runner(
            self._session, [x.name for x in fed], [self._tensor(x).name for x in fetches], targets
        )
        self._runners[key] = run
        if len(self._runners) > _MOST_RUNNERS:
            del self._runners[next(iter(self._runners))]
        pairs = zip(fed, feeds.values(), strict=True)
        return run(*(np.asarray(value, x.dtype.as_numpy_dtype, order="C") for x, value in pairs))

    def _tensor(self, place: str) -> Any:
        return self._graph.get_tensor_by_name(place if ":" in place else f"{place}:0")


def _stops(types: set[str]) -> bool:
    """Whether ops of these types may leave out a gradient, or make one up, on purpose."""
    is_straight_through = "IdentityN" in types and bool(types & {"Round", "Sign", "Floor", "Rint"})
    return is_straight_through or "stop" in map(role_of, types)


def _wide(value: Any) -> Array:
    array = np.asarray(value)
    return array.astype(np.float64, copy=False) if "float" in array.dtype.name else array
