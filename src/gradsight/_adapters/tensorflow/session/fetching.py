"""Which tensors can be added to a run without changing it, and when to read them."""

from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from gradsight._core.walk import reachable
from ..graph import compat
from ..graph.variables import writes
from ..graph.wiring import (
    VARIABLES,
    Edge,
    Op,
    ancestors,
    called_functions,
    enclosed,
    is_call,
    is_seeded,
    origin,
    prerequisites,
)
from ..ops.roles import is_write

_READS = VARIABLES | {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"}
# Their output shares the memory of their input, which a ref variable's update overwrites.
_VIEWS = frozenset({"Identity", "Reshape", "Squeeze", "ExpandDims", "StopGradient", "StridedSlice"})


@dataclass
class Fetches:
    """Tensors to read before, with and after the user's run."""

    before: list[Edge] = field(default_factory=list)
    pinned: list[Edge] = field(default_factory=list)  # read before, then fed to the run
    during: list[Edge] = field(default_factory=list)
    after: list[Edge] = field(default_factory=list)

    def __add__(self, other: "Fetches") -> "Fetches":
        return Fetches(
            self.before + other.before,
            self.pinned + other.pinned,
            self.during + other.during,
            self.after + other.after,
        )


class RunAnatomy:
    """What one combination of fetches and feeds runs and writes, and so what can be added to it."""

    def __init__(self, roots: Sequence[Op], fed: Set[Edge]) -> None:
        self.roots = roots
        self.fed = fed
        self._executed = set(ancestors(roots, fed))
        written = list(writes(self._executed))
        self._written = {write.variable.handle for write in written}
        self._before_writes = set(ancestors((write.op for write in written), fed))
        self._harmless: dict[Op, bool] = dict.fromkeys(self._executed, True)
        self._repeatable: dict[Op, bool] = {}

    def schedule(self, edges: Iterable[Edge]) -> Fetches:
        """When to read each of these, so that it shows the weights that the step started from."""
        edges = list(dict.fromkeys(edges))
        early = {edge for edge in edges if self.is_view(edge) and self.can_precede(edge)}
        during = [edge for edge in edges if edge not in early]
        return Fetches(list(early), self.racing(during), during)

    def fetchable(self, edges: Iterable[Edge]) -> set[Edge]:
        """The tensors that have one value in the run, and need no further feed, draw or effect."""
        edges = list(edges)
        hidden = enclosed(edge.op for edge in edges)
        return {
            edge
            for edge in edges
            if edge in self.fed
            or (edge.op not in hidden and self._is_quiet(edge.op, self._harmless))
        }

    def usable(self, edges: Iterable[Edge]) -> set[Edge]:
        """As `fetchable`, for tensors of a backward pass."""
        return {edge for edge in self.fetchable(edges) if not self._leaves_idle_loop(edge)}

    def _leaves_idle_loop(self, edge: Edge) -> bool:
        """Whether the tensor comes out of a v1 loop by an exit that the run does not use.

        In a backward loop such an exit may never get a value, and fetching it fails the whole run.
        """
        idle = reachable([edge.op], lambda op: () if op in self._executed else prerequisites(op))
        return any(op.type == "Exit" and op not in self._executed for op in idle)

    def is_view(self, edge: Edge) -> bool:
        """Whether a fetch beside the update would show the memory after it."""
        return edge.dtype != tf.resource and origin(edge, _VIEWS) in self._written

    def can_precede(self, edge: Edge) -> bool:
        """Whether a run of its own, just before, gives the value that this run starts from."""
        return self._is_quiet(edge.op, self._repeatable)

    def racing(self, edges: Iterable[Edge]) -> list[Edge]:
        """The reads behind these tensors that no update waits for, as in a weight penalty.

        They may see a variable before or after its update. Training does not use them, so they can
        be computed beforehand and fed.
        """

        def unordered(edge: Edge) -> bool:
            return edge.op not in self._before_writes and edge not in self.fed

        behind = reachable(edges, lambda edge: edge.op.inputs if unordered(edge) else ())
        reads = [
            edge
            for edge in behind
            if unordered(edge)
            and edge.dtype.is_floating
            and not self.is_view(edge)
            and any(source in self._written or self.is_view(source) for source in edge.op.inputs)
            and self.can_precede(edge)
        ]
        fetchable = self.fetchable(reads)
        return [edge for edge in reads if edge in fetchable and edge.graph.is_feedable(edge)]

    def draws_in_functions(self) -> bool:
        """Whether a functional loop, branch or call holds a seeded random op.

        Each set of fetches gets its own copy of such an op, which starts the sequence again.
        """
        graph = self.roots[0].graph

        def nodes(function: str) -> Sequence[Any]:
            return compat.function_definition(graph, function).node_def

        def callees(callers: Iterable[Any]) -> list[str]:
            return [name for node in callers for name in called_functions(node)]

        outermost = callees(op.node_def for op in self._executed if is_call(op))
        functions = reachable(outermost, lambda name: callees(nodes(name)))
        return any(is_seeded(node) for name in functions for node in nodes(name))

    def _is_quiet(self, op: Op, known: dict[Op, bool]) -> bool:
        """Whether the op and its ancestors, back to the `known` ones, are free of effects."""
        for other in reachable([op], lambda o: () if o in known else prerequisites(o, self.fed)):
            if other not in known:
                earlier = prerequisites(other, self.fed)
                known[other] = not _has_effect(other) and all(known.get(o, True) for o in earlier)
        return known[op]


def _has_effect(op: Op) -> bool:
    if op.type in _READS:
        return False
    return bool(
        op.type in ("Placeholder", "PlaceholderV2") or is_write(op.type) or op.op_def.is_stateful
    )
