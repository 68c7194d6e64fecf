"""Finds, for each forward tensor, the gradient that a backward pass already computes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass

import tensorflow as tf

from gradsight._core.walk import reachable
from .backward import BackwardPass, gradient_override
from .variables import Variable, variable_behind
from .wiring import Edge, Op, carries_gradient, is_call, origin


@dataclass(frozen=True)
class Term:
    """One summand of a gradient. With `rows`, the values belong to those rows only."""

    values: Edge
    rows: Edge | None = None


# No terms: no gradient arrives. None: one may, but the graph does not show which tensor it is.
Gradient = tuple[Term, ...] | None


class GradientMap:
    """Works from the loss towards the variables, as the pass was built.

    A tensor's gradient is what the backward step of its op takes in. Where that step left no op, or
    takes in several, it is the sum of what the steps of the tensor's consumers hand back.
    """

    def __init__(self, backward: BackwardPass, trained: Iterable[Variable], used: Set[Op]) -> None:
        """`used` holds the ops that run in a training step."""
        self._pass = backward
        self._used = used
        self._consumers: dict[Edge, list[tuple[Op, int]]] = defaultdict(list)
        for op in dict.fromkeys(edge.op for edge in backward.forward):
            for position, edge in enumerate(op.inputs):
                self._consumers[edge].append((op, position))
        self._forward = set(backward.forward)
        self._live = set(reachable((variable.handle for variable in trained), self._differentiable))
        self._sums = {
            frozenset(op.inputs): op
            for op in backward.ops
            if op.type == "AddN" and op not in backward.owner
        }
        self._sliced: set[tuple[Op, int]] = set()  # inputs that may be handed IndexedSlices
        self._found: dict[Edge, Gradient] = {}
        losses = zip(backward.losses, backward.seeds, strict=False)
        self._seeds = {candidates[0]: (Term(seed),) for candidates, seed in losses}
        for edge in reversed(backward.forward):
            if carries_gradient(edge):
                self._found[edge] = self._resolve(edge)

    def __getitem__(self, edge: Edge) -> Gradient:
        return self._found.get(edge, ())

    def _differentiable(self, edge: Edge) -> Iterator[Edge]:
        for op, _ in self._consumers[edge]:
            if op.type != "StopGradient":
                yield from filter(carries_gradient, op.outputs)

    def _resolve(self, edge: Edge) -> Gradient:
        op, consumers = edge.op, self._consumers[edge]
        handed = summed([self._seeds.get(edge, ()), *(self._handed(*use) for use in consumers)])
        entries = self._pass.entries(op)
        outputs = [e for e in op.outputs if e in self._forward and carries_gradient(e)]
        entry = entries[0] if len(entries) == len(outputs) == 1 else None
        sliced = bool(handed) and all(term.rows is not None for term in handed or ())
        sliced |= not self._sliced.isdisjoint(consumers)
        if entry is not None and (not sliced or entry.op.type == "AddN"):  # such a sum is dense
            return (Term(entry),)
        if sliced:
            # The step takes in IndexedSlices. It makes them dense, hands them on, or both.
            readers = [] if entry is None else entry.consumers()
            dense = [
                reader.outputs[0]
                for reader in readers
                if reader.type == "UnsortedSegmentSum" and self._pass.owner.get(reader) is op
            ]
            for position in range(len(op.inputs)):
                if not dense or self._pass.passes_through(op, position):
                    self._sliced.add((op, position))
            return (Term(dense[0]),) if dense else handed
        if handed and len(handed) > 1 and all(term.rows is None for term in handed):
            total = self._sums.get(frozenset(term.values for term in handed))
            if total and len(total.inputs) == len(handed):
                return (Term(total.outputs[0]),)
        return handed

    def _handed(self, op: Op, position: int) -> Gradient:
        """What the op's backward step gives to one of its inputs."""
        custom = gradient_override(op)
        if op.type == "IdentityN" and not custom:
            return self[op.outputs[position]]
        arriving = summed(self[edge] for edge in op.outputs)
        if self._pass.passes_through(op, position):
            return arriving
        if position == 0 and not custom and _takes_rows(op):
            if arriving is None or any(term.rows is not None for term in arriving):
                self._sliced.add((op, position))
                return None
            return tuple(Term(term.values, op.inputs[1]) for term in arriving)
        takers = self._takers(op)
        if position not in takers:
            return ()
        if (op, position) in self._sliced:
            return arriving if op.type == "Cast" and not custom else None
        if exits := self._exits(op):
            return self._match(op, position, takers, exits)
        if not custom or arriving == ():
            return ()
        # A custom gradient that computes nothing hands on what it gets, or drops it.
        if arriving is None or [i for i in takers if op.inputs[i] in self._live] != [position]:
            return None
        readers = (reader for term in arriving for reader in term.values.consumers())
        return arriving if any(reader in self._used for reader in readers) else ()

    def _takers(self, op: Op) -> list[int]:
        """The inputs for which the op's backward step may compute something."""
        # tf.custom_gradient lists the function's results first, and gives them no gradient.
        outputs = op.outputs if op.type == "IdentityN" else ()
        results = [edge.value_index for edge in outputs if edge in self._forward]
        return [
            position
            for position, edge in enumerate(op.inputs)
            if position > max(results, default=-1)
            and carries_gradient(edge)
            and not self._pass.passes_through(op, position)
        ]

    def _exits(self, op: Op) -> list[Edge]:
        """The gradients that the op's backward step computes, in the order they were built."""
        owner = self._pass.owner
        made = (edge for step in self._pass.steps.get(op, ()) for edge in step.outputs)
        exits = [
            edge
            for edge in made
            if edge in self._pass.flow
            and (not edge.consumers() or any(owner.get(c) is not op for c in edge.consumers()))
        ]
        if any(self._pass.passes_through(op, i) for i in range(len(op.inputs))):
            return [edge for edge in exits if owner.get(origin(edge, ("Identity",)).op) is op]
        return exits

    def _match(self, op: Op, position: int, takers: list[int], exits: list[Edge]) -> Gradient:
        """Pair inputs with gradients by shape, then by order. Gives up if the counts differ."""
        shape = _value_shape(op.inputs[position])
        takers = [i for i in takers if _value_shape(op.inputs[i]).is_compatible_with(shape)]
        exits = [edge for edge in exits if edge.shape.is_compatible_with(shape)]
        # Built-in steps, and the gate that an optimizer adds to any step, keep the inputs' order.
        gated = all("/tuple/" in edge.name for edge in exits)
        ordered = gated or not (gradient_override(op) or is_call(op))
        live = [i for i in takers if op.inputs[i] in self._live]
        used = [
            edge
            for edge in exits
            if any(c in self._used and self._pass.owner.get(c) is not op for c in edge.consumers())
        ]
        for inputs, gradients in ((live, used), (takers, exits)):
            paired = len(inputs) == len(gradients) and (ordered or len(inputs) == 1)
            if paired and position in inputs:
                return (Term(gradients[inputs.index(position)]),)
        return None


def edges_of(*gradients: Iterable[Term]) -> list[Edge]:
    terms = (term for gradient in gradients for term in gradient)
    return [edge for term in terms for edge in (term.values, term.rows) if edge is not None]


def summed(gradients: Iterable[Gradient]) -> Gradient:
    terms: list[Term] = []
    for gradient in gradients:
        if gradient is None:
            return None
        terms += gradient
    return tuple(terms)


def _takes_rows(op: Op) -> bool:
    """Whether the op is a lookup whose gradient TensorFlow keeps as IndexedSlices."""
    if op.type in ("GatherNd", "ResourceGatherNd"):
        shape = op.inputs[1].shape
        return bool(shape.rank == 2 and shape[-1] == 1)
    if op.type == "GatherV2":
        axis = op.inputs[2].op
        return bool(axis.type == "Const" and tf.make_ndarray(axis.get_attr("value")) == 0)
    return op.type in ("Gather", "ResourceGather")


def _value_shape(edge: Edge) -> tf.TensorShape:
    if edge.dtype != tf.resource:
        return edge.shape
    variable = variable_behind(edge)
    return variable.shape if variable else tf.TensorShape(None)
