"""Which tensors of a step are data, which are parameters, and where the two meet."""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from gradsight._core.errors import GradsightError
from gradsight._core.ops import Op, OpGraph
from gradsight._core.tensors import Array
from gradsight._core.walk import reachable
from . import routes


class WeightedOp(NamedTuple):
    """An op that applies a parameter to something computed from the data."""

    op: Op
    operand: str
    parameter: str

    @property
    def result(self) -> str:
        return self.op.outputs[0]


class Dataflow:
    """The forward pass, with each tensor sorted by what it depends on."""

    def __init__(self, ops: OpGraph) -> None:
        if not ops.losses:
            raise GradsightError("the loss was not found among the ops")
        self.ops = ops
        self.tensors = set(ops.forward)
        self.forward: list[Op] = list(dict.fromkeys(ops.producers[each] for each in ops.forward))
        # What depends on a weight, on the data, and on a random draw. The three may overlap.
        self.weighted = ops.downstream(self.leaves("weight"))
        self.inputs = self.leaves("input") + self._constant_batches()
        self.data = ops.downstream(self.inputs)
        self.random = ops.downstream(self.leaves("random"))

    def leaves(self, role: str) -> list[str]:
        return [each for each in self.ops.forward if self.ops.producers[each].role == role]

    def _constant_batches(self) -> list[str]:
        """The batch, where it is a constant or noise: the largest array before a first layer."""
        fed = self.ops.downstream(self.leaves("input"))
        layers = [op for op in self.forward if op.role in ("product", "convolution")]
        if any(tensor in fed for op in layers for tensor in op.inputs):
            return []
        firsts = [op.inputs[0] for op in layers if op.inputs[0] not in self.weighted]
        firsts += [op.inputs[1] for op in self.forward if op.role == "lookup" and op.inputs[1:]]
        sources = self.ops.upstream(each for each in firsts if each not in self.weighted)
        arrays = [
            each for each in sources if self.ops.producers[each].role in ("constant", "random")
        ]
        return [max(arrays, key=self.size)] if arrays else []

    @cached_property
    def learned(self) -> set[str]:
        """The tensors that the loss can pull on. A target network's are only `weighted`."""
        found = set(self.leaves("weight"))
        for op in self.forward:
            is_open = op.is_taped and op.role not in ("stop", "step", "shape")
            if is_open and not found.isdisjoint(op.inputs):
                found.update(op.outputs)
        return found

    def is_parameter(self, tensor: str) -> bool:
        return tensor in self.weighted and tensor not in self.data

    @cached_property
    def weighted_ops(self) -> list[WeightedOp]:
        """In forward order. Biases and gains are left out."""
        found = []
        for op in self.forward:
            if op.role in ("product", "convolution", "lookup", "call"):
                operands = [each for each in op.inputs if each in self.data]
                parameters = [each for each in op.inputs if self.is_parameter(each)]
                if operands and parameters:
                    found.append(WeightedOp(op, max(operands, key=self.size), parameters[0]))
        return found

    @cached_property
    def inner(self) -> set[str]:
        """The tensors that a weight is yet to be applied to."""
        return set(self.ops.upstream(each.operand for each in self.weighted_ops))

    def users(self, tensor: str) -> list[Op]:
        """The ops that carry its values on towards the loss."""
        users = (op for op in self.ops.consumers[tensor] if op.role != "shape")
        return [op for op in users if not self.tensors.isdisjoint(op.outputs)]

    def original(self, tensor: str) -> str:
        """The tensor that this one is a copy of, or itself."""
        return routes.original(self.ops, tensor)

    def maker(self, tensor: str) -> Op:
        """The op that computed its values."""
        return self.ops.producers[self.original(tensor)]

    def behind(self, tensors: Iterable[str], roles: Sequence[str]) -> list[str]:
        """These tensors, and those that they come from through ops of these roles."""

        def sources(tensor: str) -> Sequence[str]:
            op = self.ops.producers[tensor]
            return op.inputs if op.role in roles else ()

        return reachable(tensors, sources)

    def value(self, tensor: str) -> Array | None:
        """Its values, if they were kept, and are numbers."""
        found = self.ops.values.get(tensor)
        return found if found is not None and found.size and found.dtype.kind in "biuf" else None

    def shape(self, tensor: str) -> tuple[int, ...]:
        """With 0 for a length that is not known."""
        if tensor in self.ops.values:
            return self.ops.values[tensor].shape
        return tuple(length or 0 for length in self.ops.specs[tensor].shape or ())

    def size(self, tensor: str) -> int:
        return math.prod(self.shape(tensor))

    def title(self, tensor: str) -> str:
        """The step's argument that it stands for, else its own name."""
        return next((name for name, its in self.ops.arguments.items() if tensor in its), tensor)


def place(op: Op) -> str:
    return op.layer or op.name


def is_batch_norm(op: Op) -> bool:
    """Whether it is a batch normalisation, or one of the ops that such a layer is made of."""
    return "batch_norm" in (op.role, op.layer_role)
