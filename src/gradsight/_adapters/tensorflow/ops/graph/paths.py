"""From a loss to any tensor: its gradient, and the ops that decide whether there is one."""

from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import tensorflow as tf

from gradsight._core.errors import GradsightError
from gradsight._core.observer import Observer
from gradsight._core.ops import OpGraph, Weight
from gradsight._core.walk import reachable
from ...framework import SESSION
from ...graph.backward import backward_passes
from ...graph.variables import objects_for, trainable_variables, variable_behind
from ...graph.wiring import IDENTITIES, Edge, Op
from ..roles import is_write, role_of
from .listing import Listing, name_of

_SLICES = frozenset({"StridedSlice", "Slice", "Unpack", "Split", "SplitV"})


def gradients(loss: Any, tensors: Sequence[Any]) -> list[Any | None]:
    """As `tf.gradients`, but a part that the loss does not use gets its part of the gradient."""
    if not tf.is_symbolic_tensor(loss):
        raise GradsightError(
            f"gs.gradients takes a graph's tensor as the loss, not a {type(loss).__name__}. In "
            "eager code, take the variable's gradient with a tf.GradientTape and index that."
        )
    chains = [_wholes(_tensor_in(loss.graph, tensor)) for tensor in tensors]
    with loss.graph.as_default():
        try:
            found = iter(tf.gradients(loss, [edge for chain in chains for edge in chain]))
        except LookupError as error:
            raise GradsightError(f"The loss cannot be differentiated: {error}") from error
        return [_first_known(chain, [next(found) for _ in chain]) for chain in chains]


def trace(observer: Observer, loss: Any, x: Any) -> tuple[OpGraph, str] | None:
    if not tf.is_symbolic_tensor(loss):
        return None
    graph, edge = loss.graph, _tensor_in(loss.graph, x)
    objects = objects_for(graph, trainable_variables(graph))
    weights = {variable.op: its_object for variable, its_object in objects.items()}
    if edge is not x:  # a variable, though perhaps a frozen or a captured one
        weights.setdefault(edge.op, x)
    passes = backward_passes(graph.get_operations())
    backward = {op for each in passes for op in each.ops}

    def users(op: Op) -> Iterator[Op]:
        takers = (taker for output in op.outputs for taker in output.consumers())
        return (op for op in takers if op not in backward and not _is_upkeep(op))

    after = set(reachable([edge.op], users))
    # The loss may read a variable that the tensor is assigned to.
    stores = (op for op in graph.get_operations() if op.type in ("Assign", "AssignVariableOp"))
    assigned = [op for op in stores if op.inputs[1].op in after]
    listing = Listing([loss.op, *after, *assigned], [loss], weights, fed=())
    listed = {op.name: Weight(each) for op, each in weights.items() if op.name in listing.ops}
    ops = OpGraph(
        listing.ops, listing.specs, [name_of(loss)], listed, listing.passes, _no_float64_step
    )
    ops.traits = SESSION
    return ops, name_of(edge)


def _is_upkeep(op: Op) -> bool:
    """Whether the op initialises, saves or updates variables."""
    if is_write(op.type):
        return True
    return op.type in ("VarIsInitializedOp", "IsVariableInitialized", "SaveV2")


def _no_float64_step(_: OpGraph) -> NoReturn:
    raise GradsightError("A traced loss has no values to compute with.")


def _tensor_in(graph: tf.Graph, x: Any) -> Edge:
    """The tensor that stands for a variable or tensor."""
    if isinstance(getattr(x, "value", None), tf.Variable):  # Keras wraps its variables
        x = x.value
    edge = x
    if isinstance(x, tf.Variable):
        edge = x.op.outputs[0] if hasattr(x, "graph") else x.handle
    if graph.building_function and isinstance(edge, tf.Tensor):
        edge = next((inner for outer, inner in graph.captures if outer is edge), edge)
    if not tf.is_symbolic_tensor(edge) or edge.graph is not graph:
        raise GradsightError(
            f"This {type(x).__name__} is no part of the loss's graph, so it gets no gradient. "
            "Pass a variable or a tensor of that graph."
        )
    return edge


def _wholes(edge: Edge) -> list[Edge]:
    """The tensor, then each that it was copied or picked from, if it is a part of any."""
    chain = [edge]
    while (op := chain[-1].op).type in IDENTITIES or _picks(op):
        # One read of a variable has only its own share of the gradient.
        source = op.inputs[_whole_at(op)]
        variable = variable_behind(source) if _picks(op) else None
        if variable:
            chain.append(variable.handle)
        elif source.op.type == "ReadVariableOp":
            chain.append(source.op.inputs[0])
        else:
            chain.append(source)
    return chain if any(_picks(part.op) for part in chain) else [edge]


def _picks(op: Op) -> bool:
    return op.type in _SLICES or role_of(op.type) == "lookup"


def _whole_at(op: Op) -> int:
    """The place, among the op's inputs, of the tensor that it picks from."""
    return int(op.type == "Split")  # which takes its axis first


def _first_known(chain: Sequence[Edge], found: Sequence[Any]) -> Any | None:
    if found[0] is not None or len(chain) == 1:
        return found[0]
    whole = _first_known(chain[1:], found[1:])
    return whole if whole is None or not _picks(chain[0].op) else _same_part(chain[0], whole)


def _same_part(part: Edge, gradient: Any) -> Edge:
    if isinstance(gradient, tf.IndexedSlices):
        rows = gradient.dense_shape[0]
        gradient = tf.math.unsorted_segment_sum(gradient.values, gradient.indices, rows)
    op = part.op
    if op.type == "ResourceGather":
        axis = op.get_attr("batch_dims")
        return tf.gather(gradient, op.inputs[1], axis=axis, batch_dims=axis)
    if op.type == "ResourceGatherNd":
        return tf.gather_nd(gradient, op.inputs[1])
    attributes = {key: value for key, value in op.node_def.attr.items() if key[0] != "_"}
    inputs = list(op.inputs)
    inputs[_whole_at(op)] = gradient
    return op.graph.create_op(op.type, inputs, attrs=attributes).outputs[part.value_index]
