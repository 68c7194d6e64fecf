"""Walks over a graph. They only read it."""

from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from gradsight._core.source import Stack, users_frames
from gradsight._core.tensors import Array
from gradsight._core.walk import reachable

Op = Any  # tf.Operation
Edge = Any  # a symbolic tf.Tensor
Results = Mapping[Edge, Array]

VARIABLES = frozenset({"Variable", "VariableV2", "VarHandleOp"})
IDENTITIES = frozenset({"Identity", "RefIdentity", "Snapshot", "ReadVariableOp"})
ENTERS = frozenset({"Enter", "RefEnter"})
SWITCHES = frozenset({"Switch", "RefSwitch"})
# Ops whose output is their first input, unchanged.
CARRIERS = IDENTITIES | ENTERS | SWITCHES


def op_of(element: Op | Edge) -> Op:
    return element if isinstance(element, tf.Operation) else element.op


def prerequisites(op: Op, fed: Container[Edge] = ()) -> list[Op]:
    return [edge.op for edge in op.inputs if edge not in fed] + op.control_inputs


def ancestors(ops: Iterable[Op], fed: Container[Edge] = ()) -> list[Op]:
    """Everything that runs when these ops do."""
    return reachable(ops, lambda op: prerequisites(op, fed))


def sources(edges: Iterable[Edge]) -> list[Edge]:
    """These tensors and all that they are computed from, in forward order."""
    return reachable(edges, lambda edge: edge.op.inputs)


def carries_gradient(edge: Edge) -> bool:
    dtype = edge.dtype
    return bool(dtype.is_floating or dtype.is_complex or dtype in (tf.resource, tf.variant))


def is_fetched_as_array(edge: Edge) -> bool:
    return edge.dtype.base_dtype not in (tf.resource, tf.variant)


def has_value(edge: Edge) -> bool:
    """Whether it is a result worth showing. A fused batch norm's later ones are scratch space."""
    is_scratch = edge.op.type.startswith("FusedBatchNorm") and edge.value_index > 2
    return is_fetched_as_array(edge) and edge.op.type not in VARIABLES and not is_scratch


def origin(edge: Edge, through: Container[str] = CARRIERS) -> Edge:
    """The tensor of which this one is only a copy."""
    while edge.op.type in through:
        edge = edge.op.inputs[0]
    return edge


def argument(op: Op, *names: str) -> Edge | None:
    """The input that the op's definition calls by one of these names."""
    pairs = zip(op.op_def.input_arg, op.inputs, strict=False)
    return next((edge for formal, edge in pairs if formal.name in names), None)


def constant(edge: Edge) -> float | None:
    """The value of a scalar constant. `tf.get_static_value` would forbid feeding it."""
    op = origin(edge, ("Identity",)).op
    if op.type != "Const" or edge.shape.rank != 0:
        return None
    return float(tf.make_ndarray(op.get_attr("value")))


def called_functions(node: Any) -> Iterator[str]:
    """The bodies and branches of a functional op, given its NodeDef."""
    for value in node.attr.values():
        yield from (function.name for function in (value.func, *value.list.func) if function.name)


def skipped_inputs(op_type: str) -> int:
    """How many first inputs a functional op keeps from its functions: a branch's condition."""
    return int(op_type.endswith(("If", "Case")))


def is_seeded(node: Any) -> bool:
    """Whether a NodeDef is of a random op whose every copy draws the same numbers."""
    return any(node.attr[seed].i for seed in ("seed", "seed2") if seed in node.attr)


def stack_of(op: Op) -> Stack:
    return users_frames((frame.filename, frame.lineno, frame.name) for frame in op.traceback or ())


def is_call(op: Op) -> bool:
    return bool(op.type.endswith(("If", "While", "Case", "PartitionedCall")))


def enclosed(ops: Iterable[Op]) -> set[Op]:
    """Those of the ops and their ancestors that lie in a v1 loop or branch, out of a fetch's reach.

    Counted from the wiring, since an imported graph has lost TensorFlow's own marks.
    """

    def earlier(op: Op) -> list[Op]:
        return [other for other in prerequisites(op) if not other.type.endswith("NextIteration")]

    depth: dict[Op, int] = {}
    for op in reachable(ops, earlier):
        depth[op] = max((depth[other] for other in earlier(op)), default=0) + _nesting(op)
    return {op for op, level in depth.items() if level > 0 or not op.graph.is_fetchable(op)}


def _nesting(op: Op) -> int:
    """1 for an op that enters a v1 loop or branch, -1 for one that leaves it, and else 0."""
    kind = op.type.removeprefix("Ref")
    if kind == "Switch":
        return int(op.inputs[1].op.type != "LoopCond")
    if kind == "Merge":
        return -int(not any(edge.op.type.endswith("NextIteration") for edge in op.inputs))
    return {"Enter": 1, "Exit": -1}.get(kind, 0)
