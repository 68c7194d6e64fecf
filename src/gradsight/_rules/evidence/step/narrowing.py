"""Follows a wrong gradient from a weight to the op where it first goes wrong."""

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from gradsight._core.budget import OverBudget
from gradsight._core.errors import GradsightError
from gradsight._core.ops import Op, OpGraph
from gradsight._core.walk import reachable
from .differences import Point, Verdict


class Culprit(NamedTuple):
    op: Op
    tensor: str  # the last whose gradient is wrong
    verdict: Verdict
    is_certain: bool  # False if other ops beside it could not be cleared


class Paths:
    """The part of a step that lies between the weights and the loss."""

    def __init__(self, ops: OpGraph) -> None:
        self._ops = ops
        trained = ops.downstream(ops.weights)
        self.tensors = [tensor for tensor in ops.forward if tensor in trained]
        self._members = set(self.tensors)

    @cached_property
    def stops(self) -> list[str]:
        """The tensors that the user means as constants: stopped, or computed off the tape."""
        ops = self._ops

        def is_stop(tensor: str) -> bool:
            op = ops.producers[tensor]
            leaves_untaped = not op.is_taped and any(c.is_taped for c in ops.consumers[tensor])
            return op.role == "stop" or (leaves_untaped and op.role != "weight")

        inside = self._inside_custom_functions()
        return [t for t in self.tensors if is_stop(t) and t not in inside and ops.specs[t].is_float]

    @cached_property
    def held(self) -> list[str]:
        """The stops that have one value, which those in loops do not."""
        return [tensor for tensor in self.stops if tensor in self._ops.values]

    def after(self, tensor: str, until: Iterable[str] = ()) -> set[str]:
        """The tensor, and all that it moves on the way to the loss."""
        ends = {*self.held, *until}

        def results(source: str) -> list[str]:
            users = (op for op in self._ops.consumers[source] if op.role != "shape")
            return [t for op in users for t in op.outputs if t in self._members and t not in ends]

        return set(reachable([tensor], results))

    def before(self, tensors: Iterable[str]) -> set[str]:
        """The tensors, and all that move them."""
        held = set(self.held)

        def sources(tensor: str) -> list[str]:
            op = self._ops.producers[tensor]
            is_cut = tensor in held or op.role == "shape"
            return [] if is_cut else [each for each in op.inputs if each in self._members]

        return set(reachable(tensors, sources))

    def results(self, op: Op) -> list[str]:
        return [tensor for tensor in op.outputs if tensor in self._members]

    def _inside_custom_functions(self) -> set[str]:
        """A function's own gradient answers for all of it, whatever is stopped within."""
        inside: set[str] = set()
        producers = dict.fromkeys(self._ops.producers[tensor] for tensor in self.tensors)
        for op in (op for op in producers if op.role == "custom"):
            used = set(self.results(op))
            results = [x for x, y in zip(op.inputs, op.outputs, strict=False) if y in used]
            arguments = set(op.inputs[len(results) :])
            within = self._ops.downstream(arguments).intersection(self._ops.upstream(results))
            inside |= within - arguments
        return inside


def narrow(ops: OpGraph, paths: Paths, point: Point, weight: str, verdict: Verdict) -> Culprit:
    """Bisect, until a tensor's gradient is wrong and that of all that follows it is right."""
    wrong, cleared, unclear = weight, set[str](), set[str]()
    testable = [t for t in paths.tensors if ops.gradients.get(t) and t in ops.values]
    while True:
        open_ = paths.after(wrong, cleared) - {wrong} - unclear
        candidates = [t for t in testable if t in open_ and ops.specs[t].is_float]
        if not candidates:
            break
        tensor = candidates[len(candidates) // 2]
        try:
            found = point.judge(tensor)
        except OverBudget:
            break
        except GradsightError:  # its gradient is in a loop, or in a shape of its own
            found = Verdict("rough")
        if found.kind == "wrong":
            wrong, verdict = tensor, found
        elif found.kind == "right" and found.measured:  # a zero says nothing of what follows
            cleared |= paths.after(tensor)
        else:
            unclear.add(tensor)
    return _pick(ops, paths, wrong, verdict, paths.after(wrong, cleared))


def _pick(ops: OpGraph, paths: Paths, wrong: str, verdict: Verdict, region: set[str]) -> Culprit:
    """Of the ops between the wrong gradient and the right ones, the likeliest."""
    held = set(paths.held)
    users = (op for tensor in paths.tensors if tensor in region for op in ops.consumers[tensor])
    suspects = [
        op
        for op in dict.fromkeys(users)
        if op.role != "shape" and not held.issuperset(paths.results(op))
    ]

    def suspicion(op: Op) -> int:
        passes = all(ops.passes(op, i) for i, tensor in enumerate(op.inputs) if tensor in region)
        if op.role == "step":
            return 3 if passes else 0
        ranks = {"custom": 5, "call": 3, "other": 2, "copy": 0}
        return ranks.get(op.role, 1) if passes or op.role in ("custom", "copy") else 4

    ranked = sorted(suspects, key=suspicion, reverse=True) or [ops.producers[wrong]]
    is_certain = len(ranked) == 1 or suspicion(ranked[0]) > suspicion(ranked[1])
    return Culprit(ranked[0], wrong, verdict, is_certain)
