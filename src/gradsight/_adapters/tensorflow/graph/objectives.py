"""What a train op minimises, and by changing which variables. Read from the graph alone."""

import re
from collections import deque
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import tensorflow as tf

from gradsight._core.observer import MANUAL
from gradsight._core.walk import reachable
from ..ops.roles import is_write
from .backward import BackwardPass, backward_passes, is_sum
from .gradients import Gradient, GradientMap, Term, summed
from .variables import RESTRICTING, Variable, Write, variable_behind, writes
from .wiring import (
    CARRIERS,
    Edge,
    Op,
    ancestors,
    argument,
    carries_gradient,
    constant,
    is_call,
    origin,
    sources,
)

_OPTIMIZER_SCOPE = re.compile(r"(.+?)/update_")


@dataclass(eq=False)
class GraphObjective:
    """One optimizer's part in a run.

    It has several passes where towers' gradients are combined, and its loss is then their sum. It
    has none where the applied gradients were fed, stored or computed by other means.
    """

    passes: list[BackwardPass]
    executed: list[Op]  # every op of the run
    updates: dict[Write, list[Term]] = field(default_factory=dict)  # and the gradients they apply

    @cached_property
    def variables(self) -> list[Variable]:
        """The trained variables, in forward order."""
        order = {edge: position for position, edge in enumerate(self.forward)}
        trained = dict.fromkeys(write.variable for write in self.updates)
        return sorted(trained, key=lambda variable: order.get(variable.handle, 0))

    @cached_property
    def restricted(self) -> set[Variable]:
        return {w.variable for w in writes(op for op in self.executed if RESTRICTING in op.name)}

    @cached_property
    def identity(self) -> frozenset[Op]:
        """The update ops: the same in every run of this step, however its train op is grouped."""
        return frozenset(write.op for write in self.updates)

    @cached_property
    def forward(self) -> list[Edge]:
        return list(dict.fromkeys(edge for backward in self.passes for edge in backward.forward))

    @property
    def differentiated(self) -> list[Edge]:
        return [candidates[0] for backward in self.passes for candidates in backward.losses]

    @property
    def losses(self) -> list[Edge]:
        """The tensors whose elements add up to what is minimised; nearly always just one."""
        return [self.scaling[0]] if self.scaling else self.differentiated

    @property
    def alternatives(self) -> list[Edge]:
        """Tensors that would have left the same backward pass as one of `losses`."""
        known = set(self.forward)
        trained = {variable.handle for variable in self.variables}

        def further(edge: Edge) -> Iterable[Edge]:
            if edge.op.type == "StopGradient":
                return ()
            return filter(carries_gradient, edge.op.inputs)

        def adds_gradient(edge: Edge) -> bool:
            sums = reachable(
                [edge], lambda e: () if e in known or not is_sum(e.op) else e.op.inputs
            )
            added = (e for e in sums if e not in known and not is_sum(e.op))
            return not trained.isdisjoint(reachable(added, further))

        others = (e for backward in self.passes for found in backward.losses for e in found[1:])
        return [edge for edge in others if not adds_gradient(edge)]

    @cached_property
    def scaling(self) -> tuple[Edge, Edge] | None:
        """The loss and its scale, if it is multiplied by one that the gradients are divided by."""
        found = self.differentiated
        if len(found) != 1 or found[0].op.type != "Mul":
            return None
        gradient = self.weight_gradient(self.variables[0]) or ()
        uses = [op for term in gradient for op in term.values.consumers()]
        factors = found[0].op.inputs
        for loss, scale in (factors, factors[::-1]):
            if any(_divides_by(op, scale) for op in uses):
                return loss, scale
        return None

    def applied_gradients(self) -> dict[Variable, tuple[Term, ...]]:
        """What each fused update is given."""
        applied: dict[Variable, tuple[Term, ...]] = {}
        for write in self.updates:
            is_fused = (
                write.rule and not is_call(write.op) and write.variable not in self.restricted
            )
            if is_fused and (gradient := argument(write.op, "grad", "delta")) is not None:
                applied[write.variable] = (Term(gradient, argument(write.op, "indices")),)
        return applied

    @property
    def optimizer(self) -> str:
        if rule := next((write.rule for write in self.updates if write.rule), None):
            return rule
        return re.sub(r"^.*/|_\d+$", "", self._scope) if self._scope else MANUAL

    @cached_property
    def counter(self) -> Variable | None:
        """The integer variable that is raised once the updates are done."""
        for write in writes(op for op in self.executed if op.type.startswith("AssignAdd")):
            counts = write.variable.dtype.is_integer and write.variable.shape.rank == 0
            if counts and not self.identity.isdisjoint(ancestors([write.op])):
                return write.variable
        return None

    @cached_property
    def learning_rate(self) -> Edge | None:
        for write in self.updates:
            if write.rule and (rate := argument(write.op, "lr", "alpha")) is not None:
                return origin(rate, CARRIERS - {"ReadVariableOp"})
        name = f"{self._scope}/learning_rate"
        return next((op.outputs[0] for op in self.executed if op.name == name), None)

    def gradient(self, edge: Edge) -> Gradient:
        return summed(gradients[edge] for gradients in self._maps)

    def weight_gradient(self, variable: Variable) -> Gradient:
        """The gradient as the backward pass gave it, before any clipping."""
        return self._traced_gradients.get(variable) or self.gradient(variable.handle) or None

    @cached_property
    def _traced_gradients(self) -> dict[Variable, tuple[Term, ...]]:
        """Each variable's gradient, where its update could be traced back to a backward pass."""
        # A function's inputs do not show which of them goes to which variable.
        direct = {
            write: terms
            for write, terms in self.updates.items()
            if not is_call(write.op) and write.variable not in self.restricted
        }
        return {write.variable: tuple(terms) for write, terms in reversed(direct.items())}

    @cached_property
    def _maps(self) -> list[GradientMap]:
        used = set(
            reachable(self.identity, lambda op: [edge.op for edge in op.inputs] + _slot_writes(op))
        )
        return [GradientMap(backward, self.variables, used) for backward in self.passes]

    @cached_property
    def _scope(self) -> str | None:
        return next(filter(None, map(_optimizer_scope, self.updates)), None)


def find_objectives(roots: Iterable[Op], fed: Container[Edge] = ()) -> list[GraphObjective]:
    """The objectives that running these ops would take a step on."""
    executed = ancestors(roots, fed)
    own = (op for op in executed if RESTRICTING not in op.name)
    candidates = [write for write in writes(own) if write.variable.dtype.is_floating]
    if not candidates:
        return []
    passes = backward_passes(executed)
    tracer = _Tracer(passes)
    taped = any("gradient_tape/" in op.name for op in executed)
    found: dict[tuple[object, ...], GraphObjective] = {}
    for write in candidates:
        terms = tracer.gradients_applied_by(write)
        if terms or write.rule or (taped and _applies_taped_gradient(write)):
            key = (*(backward for backward in passes if backward in terms), _optimizer_scope(write))
            if key not in found:
                found[key] = GraphObjective([p for p in passes if p in terms], executed)
            found[key].updates[write] = list(terms.values())
    return list(found.values())


class _Tracer:
    """Follows an update back, through clipping and moments, to where a backward pass ends."""

    def __init__(self, passes: Sequence[BackwardPass]) -> None:
        self._pass_of = {op: backward for backward in passes for op in backward.ops}
        self._forward = {backward: set(backward.forward) for backward in passes}
        self._differentiated = {op for backward in passes for op in backward.steps}

    def gradients_applied_by(self, write: Write) -> dict[BackwardPass, Term]:
        # Slots and averages are written from gradients too, but no loss depends on them.
        wanted = [p for p, edges in self._forward.items() if write.variable.handle in edges]
        found: dict[BackwardPass, Term] = {}
        queue: deque[tuple[Op, Edge | None]] = deque([(write.op, None)] if wanted else [])
        seen = {write.op}
        while queue and len(found) < len(wanted):  # nearest first: a global norm reads them all
            op, rows = queue.popleft()
            if op.type == "UnsortedSegmentSum" or (is_write(op.type) and rows is None):
                rows = argument(op, "segment_ids", "indices")
            for edge in op.inputs:
                backward = self._pass_of.get(edge.op)
                if not edge.dtype.is_floating:
                    continue
                if backward in wanted and backward is not None:
                    term = Term(edge, None if rows is None else _first_rows(rows))
                    shape = write.variable.shape
                    if rows is not None or is_call(op) or edge.shape.is_compatible_with(shape):
                        found.setdefault(backward, term)
                elif not backward and edge.op not in seen and edge.op not in self._differentiated:
                    seen.add(edge.op)
                    queue.append((edge.op, rows))
            for earlier in _slot_writes(op):
                queue.append((earlier, None))
        return found


def _applies_taped_gradient(write: Write) -> bool:
    """Whether a trainable variable is assigned from a tape, whose ops do not name their owners."""
    if not any("gradient_tape/" in edge.name for edge in sources(write.op.inputs[1:])):
        return False
    trainable = write.op.graph.get_collection(tf.compat.v1.GraphKeys.TRAINABLE_VARIABLES)
    return any(variable.name == write.variable.handle.name for variable in trainable)


def _first_rows(rows: Edge) -> Edge:
    """The row numbers as they were before the optimizer merged their duplicates."""
    rows = origin(rows)
    return origin(rows.op.inputs[0]) if rows.op.type == "Unique" else rows


def _slot_writes(op: Op) -> list[Op]:
    """The writes that a read of a resource variable waits for, and so takes its value from."""
    if op.type != "ReadVariableOp":
        return []
    variable = variable_behind(op.inputs[0])
    return [write.op for write in writes(op.control_inputs) if write.variable == variable]


def _optimizer_scope(write: Write) -> str | None:
    found = _OPTIMIZER_SCOPE.match(write.op.name)
    return found[1] if found else None


def _divides_by(op: Op, scale: Edge) -> bool:
    if op.type == "RealDiv":
        return _same_number(op.inputs[1], scale)
    if op.type != "Mul":
        return False
    for factor in (origin(edge, ("Cast", "Identity")) for edge in op.inputs):
        if factor.op.type == "RealDiv" and constant(factor.op.inputs[0]) == 1:
            return _same_number(factor.op.inputs[1], scale)
        value, number = constant(factor), constant(origin(scale, ("Cast",)))
        if value and number and number > 1 and np.isclose(value * number, 1):
            return True
    return False


def _same_number(first: Edge, second: Edge) -> bool:
    first, second = (origin(edge, CARRIERS | {"Cast"}) for edge in (first, second))
    return first is second or (constant(first) or np.nan) == constant(second)
