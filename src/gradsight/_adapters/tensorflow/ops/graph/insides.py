"""The ops within a step's loops, branches and calls, and the values that they made."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from gradsight._core import ops as neutral
from ...graph import compat
from ...graph.wiring import (
    CARRIERS,
    Op,
    enclosed,
    has_value,
    is_call,
    origin,
    skipped_inputs,
    stack_of,
)
from ..roles import role_of
from .dumps import EVERYTHING, Dumped, Dumps, node_key
from .listing import Attributes, Listing, name_of, spec_of

_OWNER = re.compile(r"[^/]+/(.+?)_grad(?:_\d+)?/")
_REGROUPED = frozenset({"Add", "AddV2", "Sub", "Mul", "Div", "RealDiv"})
_PLUMBING = CARRIERS | {"Placeholder", "Merge", "_Arg", "_Recv"}


class Insides:
    def __init__(self, listing: Listing) -> None:
        self._graph = listing.order[0].graph
        self._ops: dict[str, neutral.Op] = {}
        self._specs = dict(listing.specs)
        self._taken = set(listing.ops)
        self._tensors: dict[tuple[str, int], str] = {}  # by the running node and its output
        self._names: dict[tuple[str | None, str, str], str] = {}  # by call, function and op
        self._looped: set[str] = set()
        hidden = enclosed(listing.order)
        for op in listing.order:
            if op in hidden:
                self._expect(op, op.name, listing.ops[op.name])
            if is_call(op):
                self._open(op, op.name, listing.ops[op.name])
            self._ops[op.name] = listing.ops[op.name]
        self._looped |= {op.name for op in hidden if compat.is_in_loop(op)}
        self._makers = {tensor: op for op in self._ops.values() for tensor in op.outputs}
        # An inlined function's nodes have names that cannot be foretold.
        inlined = [EVERYTHING] if self._names else []
        self.dumps = Dumps([*self._tensors, *inlined]) if self._tensors else None

    def fill(self, outline: neutral.OpGraph, dumped: Dumped) -> neutral.OpGraph:
        """The step with its insides."""
        values, specs, iterations, times = dict(outline.values), self._specs | outline.specs, {}, {}
        for key, made in dumped.items():
            name = self._tensors[key]
            if name in values or not self._is_intact(key[0], self._makers[name]):
                continue
            times[name], arrays = [time for time, _ in made], [array for _, array in made]
            if len(made) > 1 or self._makers[name].name in self._looped:
                iterations[name] = arrays
            else:
                values[name] = arrays[0]
            if len({array.shape for array in arrays}) == 1:
                specs[name] = specs[name]._replace(shape=arrays[0].shape)
        return replace(
            outline,
            ops=self._ops,
            specs=specs,
            values={name: values[name] for name in self._makers if name in values},
            iterations=dict(iterations),
            summaries=dict(outline.summaries),
            times=times,
            outline=outline,
        )

    def read(self) -> Dumped:
        return self.dumps.read(self._tensors) if self.dumps else {}

    def lost(self) -> list[str]:
        """The forward computations that the session fused, rewrote or did not inline."""
        nodes = {node: self._makers[name] for (node, _), name in self._tensors.items()}
        return [
            op.name
            for node, op in nodes.items()
            if op.role not in ("copy", "constant", "shape", "call", "other", "move")
            and not op.is_backward
            and self._specs[op.name].is_float
            and not self._is_intact(node, op)
        ]

    def _expect(self, op: Op, node: str, described: neutral.Op) -> None:
        for edge, name in zip(op.outputs, described.outputs, strict=True):
            if has_value(edge):
                self._tensors[node, edge.value_index] = name

    def _open(self, call: Op, node: str, outer: neutral.Op) -> None:
        """List the ops of a call's functions."""
        is_loop = call.type.endswith("While")
        given = outer.inputs[skipped_inputs(call.type) :]
        for part, function, nodes in compat.functions_of(call, self._graph):
            names = {op.name: self._name(outer, part, op) for op in function.get_operations()}
            tensors = {
                edge.name: names[op.name] + name_of(edge).removeprefix(op.name)
                for op in function.get_operations()
                for edge in op.outputs
            }
            carried = {}
            for index, (edge, source) in enumerate(zip(function.inputs, given, strict=False)):
                if is_loop and origin(function.outputs[index], ("Identity",)) is not edge:
                    carried[edge.op.name] = [source, tensors[function.outputs[index].name]]
                else:
                    tensors[edge.name] = source
            for op in function.get_operations():
                if op.name not in nodes and op.name not in carried:
                    continue
                owner = found[1] if (found := _OWNER.match(op.name)) else ""
                inner = neutral.Op(
                    names[op.name],
                    op.type,
                    "copy" if op.name in carried else role_of(op.type),
                    inputs=carried.get(op.name) or [tensors[edge.name] for edge in op.inputs],
                    outputs=[tensors[edge.name] for edge in op.outputs],
                    stack=stack_of(op) or outer.stack,
                    is_backward=outer.is_backward,
                    differentiates=self._names.get((outer.differentiates, part, owner)),
                    attributes=Attributes(op),
                    within=outer.name,
                )
                self._specs |= {tensors[edge.name]: spec_of(edge) for edge in op.outputs}
                if is_loop or outer.name in self._looped:
                    self._looped.add(inner.name)
                if op.name in nodes:
                    running = "/".join(filter(None, (node, part, nodes[op.name])))
                    self._expect(op, running, inner)
                    if is_call(op):
                        self._open(op, running, inner)
                self._ops[inner.name] = inner

    def _name(self, call: neutral.Op, part: str, op: Op) -> str:
        name = f"{call.name}/{op.name.removeprefix(f'{call.name}/')}"
        if name in self._taken:
            name = f"{call.name}/{part or 'body'}/{op.name}"
        self._taken.add(name)
        self._names[call.name, part, op.name] = name
        return name

    def _is_intact(self, node: str, op: neutral.Op) -> bool:
        """Whether the running node still computes this op.

        Grappler reuses names: the `Sub` under a `Square` becomes the squared difference.
        """
        nodes = self.dumps.nodes if self.dumps else {}
        if (running := nodes.get(node)) is None:
            return False
        if running.op != op.type:  # a fused op bears the name of its last part
            return bool(running.op.startswith(("_Fused", "_Mkl")))
        if op.type not in _REGROUPED:
            return True

        def sources() -> Iterator[str]:
            for name in (name for name in running.input if not name.startswith("^")):
                key = node_key(name.partition(":")[0])
                while nodes[key].op in ("Copy", "CopyHost"):  # put in by the watch
                    key = node_key(nodes[key].input[0].partition(":")[0])
                listed = self._makers.get(self._tensors.get((key, 0), ""))
                yield listed.type if listed and nodes[key].op[0] == "_" else nodes[key].op

        # Regrouping (a + b) + c gives the inner sum other terms.
        takers = (other for other in self._ops.values() if op.name in other.inputs)
        is_same = _kinds(sources()) == _kinds(self._makers[name].type for name in op.inputs)
        return is_same or not any(other.type in _REGROUPED for other in takers)


def _kinds(types: Iterable[str]) -> list[str]:
    return sorted("" if kind in _PLUMBING else kind for kind in types)
