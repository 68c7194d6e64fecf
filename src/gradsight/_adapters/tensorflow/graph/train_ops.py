"""`gs.objectives` for a graph or a train op."""

from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import Any

import tensorflow as tf

from gradsight._core.errors import GradsightError
from gradsight._core.patterns import unique
from gradsight._core.snapshot import Objective
from . import compat
from .objectives import GraphObjective, find_objectives
from .variables import objects_for
from .wiring import Op, op_of, prerequisites


def ops_named_by(step: Any) -> list[Op]:
    """The ops that running this would run. Empty unless it is all made of a graph's elements."""
    parts = tf.nest.flatten(step) if isinstance(step, list | tuple | dict) else [step]
    elements = [p for p in parts if isinstance(p, tf.Operation | tf.Tensor | tf.Variable)]
    graphs: set[Any] = {getattr(each, "graph", None) for each in elements}  # None if it is eager
    if not elements or len(elements) < len(parts) or None in graphs:
        return []
    graph = graphs.pop()
    if graphs:
        raise GradsightError("These ops belong to different graphs. Pass those of one step.")
    if graph.building_function:
        raise GradsightError("This op is inside a tf.function. Pass the function itself.")
    return [op_of(graph.as_graph_element(element)) for element in elements]


def objectives(graph_or_op: Any) -> list[Objective] | None:
    """None for what is not a graph, a session or a part of a graph."""
    if isinstance(graph_or_op, compat.Session | compat.MonitoredSession):
        graph_or_op = graph_or_op.graph
    if isinstance(graph_or_op, tf.Graph):
        if graph_or_op.building_function:
            raise GradsightError("This is the graph of a tf.function. Pass the function itself.")
        found = find_objectives(graph_or_op.get_operations())
        train_ops = _train_ops(graph_or_op, found)
    elif roots := ops_named_by(graph_or_op):
        found = find_objectives(roots)
        train_ops = [graph_or_op] * len(found)
    else:
        return None
    described: list[Objective] = []
    for objective, train_op in zip(found, train_ops, strict=True):
        name = unique(objective.optimizer, [earlier.optimizer for earlier in described])
        variables = objects_for(objective.variables[0].op.graph, objective.variables)
        losses = objective.losses
        loss = losses[0] if len(losses) == 1 else losses or None  # towers have one each
        described.append(
            Objective(loss, list(variables.values()), name, train_op, objective.alternatives)
        )
    return described


def _train_ops(graph: tf.Graph, found: Sequence[GraphObjective]) -> list[Any]:
    """For each objective, the op that makes all its updates and the fewest of the others'."""
    if not found:
        return []
    updates = (write.op for objective in found for write in objective.updates)
    bits = {op: 1 << position for position, op in enumerate(dict.fromkeys(updates))}
    made: dict[Op, int] = {}  # the updates that running each op makes
    for op in found[0].executed:
        made[op] = reduce(or_, (made.get(other, 0) for other in prerequisites(op)), bits.get(op, 0))
    declared = set(map(op_of, graph.get_collection(tf.compat.v1.GraphKeys.TRAIN_OP)))

    def train_op(objective: GraphObjective) -> Any:
        own = sum(bits[op] for op in objective.identity)
        fitting = (op for op in made if made[op] & own == own and graph.is_fetchable(op))
        return min(
            fitting,
            key=lambda op: (made[op].bit_count(), op not in declared, op.type != "NoOp"),
            default=[write.op for write in objective.updates],
        )

    return [train_op(objective) for objective in found]
