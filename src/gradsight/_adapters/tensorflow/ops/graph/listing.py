"""A graph's ops in the words of `_core.ops`."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

from gradsight._core import ops as neutral
from gradsight._core.roles import Role
from gradsight._core.walk import reachable
from ...graph import compat
from ...graph.backward import backward_passes, gradient_override
from ...graph.variables import Variable
from ...graph.wiring import (
    CARRIERS,
    VARIABLES,
    Edge,
    Op,
    called_functions,
    skipped_inputs,
    stack_of,
)
from ...shapes import static_shape
from .. import probe
from ..roles import role_of

_COPIES = CARRIERS | {"NextIteration", "RefNextIteration", "RefExit"}


def name_of(edge: Edge) -> str:
    return str(edge.name).removesuffix(":0")


class Listing:
    """Some ops and all that they need, back to the fed tensors, each after its sources."""

    def __init__(
        self, ops: Sequence[Op], losses: Sequence[Edge], weights: Container[Op], fed: Iterable[Edge]
    ) -> None:
        # By name, since the tensors of a function's graph cannot be hashed.
        self._fed = {edge.name: edge.op for edge in fed}
        self._weights = weights
        self._computed = set(reachable(ops, self._needs))
        self._forward = set(reachable((loss.op for loss in losses), self._sources))
        self._used = {e.name for op in self._forward for e in op.inputs} | {e.name for e in losses}
        self._calls: dict[str, set[int]] = {}
        listed = self._computed.union(self._fed.values())
        built = [op for op in ops[0].graph.get_operations() if op in listed]
        self.order: list[Op] = reachable(built, self._precursors)
        passes = backward_passes(self.order)
        self._backward = {op for backward in passes for op in backward.ops}
        self._owners = {op: owner for backward in passes for op, owner in backward.owner.items()}
        self.ops = {op.name: self._described(op) for op in self.order}
        self.specs = {name_of(edge): spec_of(edge) for op in self.order for edge in op.outputs}

    def passes(self, op: neutral.Op, position: int) -> bool:
        # A Merge's gradient cannot be built away from its loop or branch.
        if op.type in ("Merge", "RefMerge"):
            op = neutral.Op(op.name, op.type, "copy", op.inputs, op.outputs)
        if not probe.passes(op, position, self.specs):
            return False
        return op.role != "call" or position in self._passed_by(op.name)

    def receivers(self, tensors: Iterable[str]) -> list[str]:
        """These tensors, and all that their gradient is carried back to."""

        def carried(tensor: str) -> Iterator[str]:
            op = self.ops[tensor.partition(":")[0]]
            return (name for position, name in enumerate(op.inputs) if self.passes(op, position))

        return reachable(tensors, carried)

    def _passed_by(self, name: str) -> set[int]:
        if name not in self._calls:
            call = self.order[0].graph.get_operation_by_name(name)
            # Its other outputs are kept for the backward pass.
            used = [e.value_index for e in call.outputs if e.name in self._used]
            self._calls[name] = _inputs_behind(call, used or range(len(call.outputs)))
        return self._calls[name]

    def _sources(self, op: Op) -> list[Op]:
        return [edge.op for edge in op.inputs if edge.name not in self._fed]

    def _needs(self, op: Op) -> list[Op]:
        return self._sources(op) + op.control_inputs

    def _precursors(self, op: Op) -> list[Op]:
        earlier = [edge.op for edge in op.inputs] + op.control_inputs
        onward = (other for other in earlier if not other.type.endswith("NextIteration"))
        return list(onward) if op in self._computed else []

    def _described(self, op: Op) -> neutral.Op:
        runs = op in self._computed
        owner = self._owners.get(op)
        differentiating = op in self._backward or "gradient_tape/" in op.name
        return neutral.Op(
            op.name,
            op.type,
            self._role(op),
            inputs=[name_of(edge) for edge in op.inputs if runs],
            outputs=[name_of(edge) for edge in op.outputs],
            stack=stack_of(op),
            # The gradients within a penalty are part of what the loss is computed from.
            is_backward=differentiating and op not in self._forward,
            differentiates=owner.name if owner and owner in self._computed else None,
            controls=[other.name for other in op.control_inputs if runs],
            attributes=Attributes(op),
        )

    def _role(self, op: Op) -> Role:
        if op in self._weights:
            return "weight"
        if op not in self._computed:
            return "input"
        if op.inputs and gradient_override(op):
            return "custom"
        return "copy" if op.type in _COPIES else role_of(op.type)


def _inputs_behind(call: Op, outputs: Iterable[int]) -> set[int]:
    """The inputs of a functional op to which its functions carry the gradient of these outputs."""
    is_loop = call.type.endswith("While")
    names = [call.get_attr("body").name] if is_loop else called_functions(call.node_def)
    skipped = skipped_inputs(call.type)
    functions = [compat.function_graph(call.graph, name) for name in names]
    listings = [(f, Listing(f.get_operations(), f.outputs, (), ())) for f in functions]

    def behind(output: int) -> Iterator[int]:
        for function, listing in listings:
            reached = set(listing.receivers([name_of(function.outputs[output])]))
            yield from (i + skipped for i, e in enumerate(function.inputs) if name_of(e) in reached)

    return set(reachable(outputs, behind)) if is_loop else {i for o in outputs for i in behind(o)}


class Attributes(Mapping[str, Any]):
    """Read when asked for, since a constant's may be large."""

    def __init__(self, op: Op) -> None:
        self._op = op

    def __getitem__(self, name: str) -> Any:
        try:
            return self._op.get_attr(name)
        except ValueError:
            raise KeyError(name) from None

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._op.node_def.attr))

    def __len__(self) -> int:
        return len(self._op.node_def.attr)


def spec_of(edge: Edge) -> neutral.Spec:
    """A variable's handle stands for its value."""
    typed = Variable(edge.op) if edge.op.type in VARIABLES else edge
    return neutral.Spec(static_shape(typed), typed.dtype.base_dtype.name)
