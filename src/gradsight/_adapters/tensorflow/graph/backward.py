"""The ops that one call of `tf.gradients` left in a graph, and the loss that it started from.

TensorFlow builds a pass under one name scope. It starts at a seed called `grad_ys_N`, and puts the
ops that differentiate `f` under `f_grad`. Both survive export, import and any naming by the user.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

from gradsight._core.walk import reachable
from . import compat
from .wiring import IDENTITIES, Edge, Op, carries_gradient, sources

_SEED = re.compile(r"(.+)/grad_ys_\d+")
_GRAD_SCOPE = re.compile(r"_grad(?:_\d+)?/")
_SUMS = frozenset({"Add", "AddV2", "AddN"})


class BackwardPass:
    def __init__(self, scope: str, ops: Sequence[Op]) -> None:
        """`ops` are all of the graph's, in the order in which they were built."""
        self.scope = scope
        self.ops = [op for op in ops if op.name.startswith(f"{scope}/")]
        self.members = set(self.ops)
        self.seeds = [op.outputs[0] for op in self.ops if seed_scope(op) == scope]
        self._position = {op: position for position, op in enumerate(ops)}
        self.owner = self._find_owners({op.name: op for op in ops})
        self.steps: dict[Op, list[Op]] = defaultdict(list)  # forward op: its backward ops
        for op, owner in self.owner.items():
            self.steps[owner].append(op)
        self.steps = dict(self.steps)

    @cached_property
    def flow(self) -> set[Edge]:
        """The tensors of the pass that carry gradient, unlike its shapes and constants."""

        def onward(edge: Edge) -> Iterator[Edge]:
            for op in edge.consumers():
                if op in self.members and op.type not in ("ZerosLike", "OnesLike"):
                    yield from filter(carries_gradient, op.outputs)

        return set(reachable(self.seeds, onward))

    @property
    def is_weighted(self) -> bool:
        """Whether the caller gave `grad_ys`, so that no tensor holds what is minimised."""
        return any(seed.op.type == "Identity" for seed in self.seeds)

    @cached_property
    def losses(self) -> list[list[Edge]]:
        """For each differentiated tensor, those that it could be, the likeliest first."""
        return [found for seed in self.seeds if (found := self._candidates(seed))]

    @cached_property
    def forward(self) -> list[Edge]:
        """All that the loss is computed from, in forward order."""
        return sources(candidates[0] for candidates in self.losses)

    def entries(self, op: Op) -> list[Edge]:
        """The gradients that the backward step of a forward op takes in."""
        taken = (edge for step in self.steps.get(op, ()) for edge in step.inputs)
        outside = (e for e in taken if e in self.flow and self.owner.get(e.op) is not op)
        return list(dict.fromkeys(outside))

    def passes_through(self, op: Op, position: int) -> bool:
        """Whether this input gets the gradient of the op's output as it is."""
        if override := gradient_override(op):
            return override == "Identity"
        if op.type in IDENTITIES or op.type == "AddN":
            return True
        if op.type == "BiasAdd":
            return position == 0
        if op.type in _SUMS or (op.type == "Sub" and position == 0):
            shape = op.inputs[position].shape
            if shape.is_fully_defined() and shape == op.outputs[0].shape:
                return True
            return not any(step.type == "Sum" for step in self.steps.get(op, ()))
        return False

    def _find_owners(self, by_name: dict[str, Op]) -> dict[Op, Op]:
        """Map each backward op to the forward op that it differentiates."""

        def owners_under(prefix: str) -> dict[Op, Op]:
            owners = {}
            for op in self.ops:
                path = op.name[len(self.scope) + 1 :]
                for mark in _GRAD_SCOPE.finditer(path):  # the last that fits, for second orders
                    if owner := by_name.get(prefix + path[: mark.start()]):
                        owners[op] = owner
            return owners

        def evidence(owners: dict[Op, Op]) -> tuple[int, int]:
            wired = sum(
                any(edge.op is owner or owner in edge.consumers() for edge in op.inputs)
                for op, owner in owners.items()
            )
            return wired, len(owners)

        # An import puts its own scope before the names of both directions.
        prefixes = ["", *(self.scope[: slash.end()] for slash in re.finditer("/", self.scope))]
        readings = [owners for prefix in prefixes if (owners := owners_under(prefix))]
        if len(readings) > 1:
            return max(readings, key=evidence)
        return readings[0] if readings else {}

    def _candidates(self, seed: Edge) -> list[Edge]:
        if seed.op.type == "Fill" and seed.op.inputs[0].op.type == "Shape":
            return [seed.op.inputs[0].op.inputs[0]]
        # Sums and identities hand the seed on without leaving an op. So the loss is a sum of the
        # first ops that did leave one: of all of them, and of as little else as may be.
        first = self._first_steps(seed)
        built = self._position[seed.op]
        gated = any("/tuple/" in op.name for op in self.owner)  # then even sums leave ops

        def sums_over(edge: Edge) -> Iterator[Edge]:
            for op in edge.consumers():
                silent = op not in self.steps and not (gated and len(op.inputs) > 1)
                if silent and self._position[op] < built and edge in self._handed_to(op):
                    yield op.outputs[0]

        starts = [e for op in first for e in op.outputs if _fits(e, seed)]
        terms: dict[Edge, list[Op]] = {edge: [edge.op] for edge in starts}
        extras: dict[Edge, list[Edge]] = {edge: [] for edge in starts}
        for edge in reversed(reachable(starts, sums_over)):
            if edge not in terms:
                parts = self._handed_to(edge.op)
                terms[edge] = [op for part in parts for op in terms.get(part, ())]
                extras[edge] = [e for part in parts for e in extras.get(part, [part])]

        def rank(edge: Edge) -> tuple[int, int, int]:
            return len(extras[edge]), edge.value_index, -self._position[edge.op]

        return sorted((e for e in terms if set(terms[e]) == first and _fits(e, seed)), key=rank)

    def _first_steps(self, seed: Edge) -> set[Op]:
        """The forward ops whose backward steps take in the seed itself."""

        def unowned(edge: Edge) -> Iterator[Edge]:
            for op in edge.consumers():
                if op in self.members and op not in self.owner and op.type in ("AddN", "Fill"):
                    yield op.outputs[0]

        takers = (op for edge in reachable([seed], unowned) for op in edge.consumers())
        return {self.owner[op] for op in takers if op in self.owner}

    def _handed_to(self, op: Op) -> list[Edge]:
        return [edge for i, edge in enumerate(op.inputs) if self.passes_through(op, i)]


def backward_passes(ops: Sequence[Op]) -> list[BackwardPass]:
    """The passes that start among these ops, but for those within another's custom gradient."""
    scopes = list(dict.fromkeys(filter(None, map(seed_scope, ops))))
    outermost = [s for s in scopes if not any(s.startswith(f"{other}/") for other in scopes)]
    everything = ops[0].graph.get_operations() if outermost else []
    return [BackwardPass(scope, everything) for scope in outermost]


def is_sum(op: Op) -> bool:
    return op.type in _SUMS or op.type in ("Sub", "BiasAdd", "Identity")


def gradient_override(op: Op) -> str | None:
    attributes = op.node_def.attr
    if compat.GRADIENT_OVERRIDE not in attributes:
        return None
    return str(attributes[compat.GRADIENT_OVERRIDE].s.decode())


def seed_scope(op: Op) -> str | None:
    """The scope of the pass that this op is a seed of."""
    found = _SEED.fullmatch(op.name)
    return found[1] if found else None


def _fits(edge: Edge, seed: Edge) -> bool:
    same_type = edge.dtype.base_dtype == seed.dtype
    return bool(same_type and edge.shape.is_compatible_with(seed.shape))
