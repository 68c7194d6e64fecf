"""Every use of TensorFlow's private names for graphs, sessions and v1 optimizers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.variable_pb2 import VariableDef
from tensorflow.python.client import pywrap_tf_session
from tensorflow.python.client.session import BaseSession, _FetchMapper
from tensorflow.python.framework.function_def_to_graph import function_def_to_graph
from tensorflow.python.ops import control_flow_ops, control_flow_util
from tensorflow.python.training.monitored_session import _MonitoredSession
from tensorflow.python.training.optimizer import _var_key

from gradsight._capture.patches import Patches, temporarily

# A TensorFlow that lacks one of these fails here, on import, and not in the middle of a step.
BaseSession._run, tf.Graph._get_function, control_flow_ops._Enter  # noqa: B018

Session: Any = BaseSession
MonitoredSession: Any = _MonitoredSession

# Below `run`, so that a bound `session.run` that was put aside earlier comes this way too.
RUN_METHOD = "_run"
Run = Callable[[Any, Any, Any, Any, Any, Any], Any]  # session, handle, fetches, feeds, 2 options

GRADIENT_OVERRIDE = "_gradient_op_type"


def fetched_elements(graph: tf.Graph, fetches: Any) -> list[Any]:
    """The ops and tensors that a session would take the fetches to mean."""
    with graph.as_default():
        return list(_FetchMapper.for_fetch(fetches).unique_fetches())


def plain_session(session: Any) -> Any:
    """The session within a monitored one, which calls no hooks. None once that is closed."""
    if not isinstance(session, MonitoredSession):
        return None if session._closed else session
    return None if session._is_closed() else session._tf_sess()


def run_options(buffer: Any) -> Any:
    """A copy of the options that `RUN_METHOD` was given."""
    serialized = pywrap_tf_session.TF_GetBuffer(buffer) if buffer else b""
    return tf.compat.v1.RunOptions.FromString(serialized)


@contextmanager
def options_buffer(options: Any) -> Iterator[Any]:
    buffer = pywrap_tf_session.TF_NewBufferFromString(options.SerializeToString())
    try:
        yield buffer
    finally:
        pywrap_tf_session.TF_DeleteBuffer(buffer)


def session_config(session: Any) -> Any:
    return getattr(session, "_config", None)


def variable_object(handle: Any, reader: Any, initializer: Any) -> Any:
    definition = VariableDef(
        variable_name=handle.name,
        snapshot_name=reader.name,
        initializer_name=initializer.name,
        is_resource=handle.dtype == tf.resource,
        trainable=True,
    )
    with handle.graph.as_default():
        return tf.compat.v1.Variable(variable_def=definition, use_resource=definition.is_resource)


def function_definition(graph: tf.Graph, name: str) -> Any:
    return graph._get_function(name).cached_definition


def loop_body(loop: Any) -> Any:
    """A copy of a functional loop's body, as a graph of its own."""
    return function_graph(loop.graph, loop.get_attr("body").name)


def function_graph(graph: tf.Graph, name: str) -> Any:
    definition = function_definition(graph, name)
    with graph.as_default():
        body = function_def_to_graph(definition)
    body._building_function = False  # or its tensors could not be hashed
    return body


def functions_of(call: Any, root: tf.Graph) -> Iterator[tuple[str, Any, dict[str, str]]]:
    """Each body or branch: its scope once inlined, its graph, and the node name of each op."""
    if call.type.endswith("While"):
        parts = [("body", call.get_attr("body"), "_body_graph")]
    elif call.type.endswith("If"):
        parts = [("then", call.get_attr("then_branch"), "_true_graph")]
        parts += [("else", call.get_attr("else_branch"), "_false_graph")]
    elif call.type.endswith("Case"):
        branches = enumerate(call.get_attr("branches"))
        parts = [(f"branch{i}", branch, f"_branch_graph_{i}") for i, branch in branches]
    else:
        parts = [("", call.get_attr("f"), "_function_graph")]
    for part, function, attribute in parts:
        nodes = function_definition(root, function.name).node_def
        # Only the graph that was traced has the source lines, and the names that the user saw.
        if traced := getattr(call, attribute, None):
            arguments = {edge.op for edge in traced.inputs}
            ops = [op for op in traced.get_operations() if op not in arguments]
            pairs = list(zip(ops, nodes, strict=False))
            if len(ops) == len(nodes) and all(n.name.startswith(op.name) for op, n in pairs):
                yield part, traced, {op.name: node.name for op, node in pairs}
                continue
        yield part, function_graph(root, function.name), {node.name: node.name for node in nodes}


def is_in_loop(op: Any) -> bool:
    return bool(control_flow_util.IsInWhileLoop(op))


def loop_context(op: Any) -> Any:
    """The Switch-Merge loop that an op is directly in, unless an import has lost it."""
    context = op._get_control_flow_context()
    return context if context and context.IsWhileContext() else None


def push_in_loop(member: Any, empty: Any, value: Any) -> Any:
    """Give the Switch-Merge loop of `member` one more variable: a list of each step's value."""
    context = loop_context(member)
    context.Enter()
    try:
        context.AddName(empty.name)
        entered = control_flow_ops._Enter(
            empty, context.name, parallel_iterations=context.parallel_iterations
        )
        merged = control_flow_ops.merge([entered, entered])[0]
        done, going = control_flow_ops.switch(merged, context.pivot)
        pushed = tf.raw_ops.TensorListPushBack(input_handle=going, tensor=value)
        merged.op._update_input(1, control_flow_ops._NextIteration(pushed))
        filled = control_flow_ops.exit(done)
        context.ExitResult([filled])
    finally:
        context.Exit()
    return filled


@contextmanager
def aside(graph: tf.Graph) -> Iterator[None]:
    """Add ops, even to a finalized graph, without shifting the names of later ones."""
    with (
        temporarily(graph, _finalized=False),
        graph.as_default(),
        graph.control_dependencies(None),
        graph.name_scope(None),
        graph.name_scope("gradsight"),
    ):
        yield


def without_loss_scaling(optimizer: Any) -> Any:
    """The optimizer that holds the state."""
    is_wrapper = type(optimizer) is tf.compat.v1.mixed_precision.MixedPrecisionLossScaleOptimizer
    return optimizer._optimizer if is_wrapper else optimizer


def create_slots(optimizer: Any, variables: list[Any]) -> None:
    with tf.init_scope():
        optimizer._create_slots(variables)


@contextmanager
def lending_slots(optimizer: Any, slots: list[tuple[str, Any, Any]]) -> Iterator[None]:
    """Let the optimizer find each (name, variable, slot), and make no slot of its own."""
    lent = {name: dict(by_variable) for name, by_variable in optimizer._slots.items()}
    for name, variable, slot in slots:
        lent[name][_var_key(variable)] = slot
    with Patches() as patches, temporarily(optimizer, _slots=lent):
        patches.wrap(optimizer, "_create_slots", lambda *_: None)
        yield


def read_after(variable: Any, assignment: Any) -> None:
    """Make a ref variable's reads wait for the assignment. Its usual snapshot waits for nothing."""
    if variable.op.type != "VarHandleOp":
        variable._snapshot = tf.identity(assignment)


def make_wait(op: Any, earlier: Any) -> None:
    op._add_control_input(earlier)
