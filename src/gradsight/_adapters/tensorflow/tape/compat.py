"""Every use of TensorFlow's private names for tapes, functions and variables."""

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import tensorflow as tf
import wrapt
from tensorflow.python import pywrap_tfe
from tensorflow.python.distribute import distribute_lib, mirrored_run, mirrored_strategy, values
from tensorflow.python.eager import backprop, context, core, execute, record
from tensorflow.python.eager.polymorphic_function import concrete_function, polymorphic_function
from tensorflow.python.framework import auto_control_deps_utils, ops
from tensorflow.python.ops import (
    control_flow_util,
    custom_gradient,
    list_ops,
    resource_variable_ops,
    script_ops,
    while_v2,
)
from tensorflow.python.saved_model import save_context

from gradsight._capture.patches import Original, Patches, temporarily

ConcreteFunction = concrete_function.ConcreteFunction
Function = polymorphic_function.Function
ResourceVariable = resource_variable_ops.ResourceVariable
BaseVariable = resource_variable_ops.BaseResourceVariable
DistributedVariable = values.DistributedVariable
MirroredExtended = mirrored_strategy.MirroredExtended
RUN_REPLICAS = mirrored_run, "_call_for_each_replica"
LOOP_GRADIENT = while_v2, while_v2._grad_fn.__name__
stop_recording = record.stop_recording
in_save_context = save_context.in_save_context
EagerTensorBase = ops._EagerTensorBase
default_strategy = distribute_lib._get_default_strategy
next_tensor_id = ops.uid
_call_flat = ConcreteFunction._call_flat
_gradient_function = backprop._gradient_function

CALL, TAPE_ON, TAPE_OFF = "_call_flat", "_push_tape", "_pop_tape"


def unconverted(function: Any) -> Any:
    """Keep AutoGraph out of our own code, without switching it off for what that code calls."""
    getattr(function, "__func__", function).autograph_info__ = None
    return function


def converted(function: Callable[..., Any]) -> Callable[..., Any]:
    """The user's function as AutoGraph would have called it, had we not stood in between."""
    if tf.executing_eagerly():
        return function
    autograph = tf.__internal__.autograph
    return autograph.tf_convert(function, autograph.control_status_ctx(), convert_by_default=False)


def tapes_are_recording() -> bool:
    return record.could_possibly_record()


@contextmanager
def recording_allowed() -> Iterator[None]:
    """Lift any `stop_recording` around us, under which a new tape would silently give zeros."""
    stopped = pywrap_tfe.TFE_Py_TapeSetIsStopped()
    pywrap_tfe.TFE_Py_TapeSetRestartOnThread()
    try:
        yield
    finally:
        if stopped:
            pywrap_tfe.TFE_Py_TapeSetStopOnThread()


def on_a_tape(tensors: Sequence[Any]) -> bool:
    return record.should_record_backprop(tensors)


def is_fresh(tape: Any) -> bool:
    """Whether the tape holds no record: it is new, was reset, or has given its one gradient."""
    return tape._tape is None


@contextmanager
def forgiving_missing_gradients(found: list[str]) -> Iterator[None]:
    """Stop the backward pass at an op that has no gradient, and list its type, without raising."""

    def gradient_function(op_type: str, attributes: Any, inputs: int, *rest: Any) -> Any:
        if op_type not in backprop.ops._gradient_registry._registry:
            found.append(op_type)
            return [None] * inputs
        return _gradient_function(op_type, attributes, inputs, *rest)

    pywrap_tfe.TFE_Py_RegisterGradientFunction(gradient_function)
    try:
        yield
    finally:
        pywrap_tfe.TFE_Py_RegisterGradientFunction(_gradient_function)


def is_branch(graph: Any) -> bool:
    """Whether the graph is the body of a loop or of a `cond`."""
    return getattr(graph, "is_control_flow_graph", False)


def under_xla(graph: Any) -> bool:
    """Whether XLA compiles this graph. TensorFlow marks the calling graph, while the call lasts."""
    return control_flow_util.GraphOrParentsInXlaContext(graph.outer_graph)


def gather_in_loop(tensor: Any) -> Any:
    """In a gradient loop's body: add a list that gets the tensor at each turn. Gives it empty."""
    body = tf.compat.v1.get_default_graph()
    with body.outer_graph.as_default():
        # XLA needs both sizes, should the trace be called from a function that it compiles.
        empty = list_ops.empty_tensor_list(tensor.shape, tensor.dtype, body._maximum_iterations)
    so_far = body.capture(empty)
    longer = list_ops.tensor_list_push_back(so_far, tensor)
    body.internal_capture_to_output[ops.tensor_id(so_far)] = longer
    return empty


def is_compiled_by_xla(concrete: Any) -> bool:
    return "_XlaMustCompile" in concrete._attrs and concrete._attrs["_XlaMustCompile"].b


def nodes(concrete: Any) -> Iterator[Any]:
    """The function's NodeDefs, and those of every function and branch inside it."""
    waiting, seen = [concrete._inference_function], set()
    while waiting:
        function = waiting.pop()
        if function.name not in seen:
            seen.add(function.name)
            waiting += function.children
            yield from function.cached_definition.node_def


def written_inputs(concrete: Any) -> list[int]:
    """The places, among its arguments and captures, of the variables that it may change."""
    graph = concrete.graph
    read_only = set(auto_control_deps_utils.get_read_only_resource_input_indices_graph(graph))
    return [i for i, x in enumerate(graph.inputs) if x.dtype == tf.resource and i not in read_only]


def traces_of(function: Any) -> list[Any]:
    return function._list_all_concrete_functions()


def run_untraced(patches: Patches, function: Any) -> None:
    """Run a tf.function as Python until the patches close. Functions that it calls are traced.

    The patches hold it weakly.
    """
    if "_call" not in vars(function):
        function._call, alive = function.python_function, weakref.ref(function)
        patches.callback(lambda: alive() and vars(alive()).pop("_call"))


def with_more_outputs(concrete: Any, extras: Sequence[Any]) -> Any:
    """A second function over the very same graph, whose flat outputs end with `extras`."""
    graph = concrete.graph
    outputs = [*graph.outputs[: len(concrete.function_type.flat_outputs)], *extras]
    with temporarily(graph, outputs=outputs, structured_outputs=outputs):
        return ConcreteFunction.from_func_graph(graph, None, concrete._attrs)


def call_with_more_outputs(
    concrete: Any, extended: Any, arguments: list[Any], captures: list[Any]
) -> tuple[Any, Sequence[Any]]:
    """What `concrete` would have returned, and the extras."""
    if tf.executing_eagerly():
        outputs = extended._inference_function.call_flat(*arguments, *captures) or []
    else:
        outputs = _call_flat(extended, arguments, captures)
    own = len(concrete.function_type.flat_outputs)
    return concrete.function_type.pack_output(outputs[:own]), outputs[own:]


def call_with_captures(concrete: Any, arguments: list[Any], captures: list[Any]) -> Any:
    """Run a function on other variables than those that it was traced with."""
    return concrete._inference_function.call_preflattened([*arguments, *captures])


def call_with_its_captures(concrete: Any) -> list[Any]:
    """Run a function that takes no arguments, past all hooks on functions."""
    return list(concrete._inference_function.call_flat(*concrete.captured_inputs))


def keep_running(concrete: Any, extended: Any) -> None:
    """Let `concrete` run on the kernels of `extended` for good, dropping the extras."""
    pack = concrete.function_type.pack_output

    class Trimmed(wrapt.ObjectProxy):
        def call_preflattened(self, arguments: Sequence[Any]) -> Any:
            return pack(extended._inference_function.call_flat(*arguments))

    concrete._inference_function = Trimmed(concrete._inference_function)


def local_replica() -> int:
    """The place, among this worker's, of the replica that this thread runs."""
    return vars(threading.current_thread())["replica_id"]


def handles(variable: Any) -> list[Any]:
    """A variable's resource handles. A distributed variable has one for each local replica."""
    copies = variable.values if isinstance(variable, DistributedVariable) else [variable]
    return [copy.handle for copy in copies]


def v1_learning_rate(optimizer: Any) -> Any:
    rate = getattr(optimizer, "_learning_rate", getattr(optimizer, "_lr", None))
    return rate() if callable(rate) else rate


def host_memory(tensor: Any) -> Any:
    """As `tensor.numpy()`, without its copy."""
    return tensor._numpy()


def written_captures(concrete: Any) -> list[Any]:
    captures = concrete.captured_inputs
    first = len(concrete.graph.inputs) - len(captures)
    return [captures[i - first] for i in written_inputs(concrete) if i >= first]


class EagerOp(NamedTuple):
    """The arguments of `execute`, under their own names."""

    op_name: bytes | str
    num_outputs: int
    inputs: Any
    attrs: Any
    ctx: Any
    name: str | None = None


def hook_ops(patches: Patches, around: Callable[[Original, EagerOp], Any]) -> None:
    """Send every eager op to `around(execute, op)`, which runs it."""

    def run(original: Original, *args: Any, **kwargs: Any) -> Any:
        return around(lambda op: original(*op), EagerOp(*args, **kwargs))

    def decline(*_: Any) -> None:
        raise core._FallbackException

    # The fast path reads variables in C++, where nothing is seen.
    patches.replace(pywrap_tfe, "TFE_Py_FastPathExecute", decline)
    patches.wrap(execute, "execute", run)


def hook_backward_steps(patches: Patches, around: Callable[..., Any]) -> None:
    """Send each eager call of an op's gradient function to `around(function, op, *gradients)`.

    `op.attrs` is the very tuple that the forward op was given.
    """

    def lookup(original: Original, registry: Any, op_type: str) -> Any:
        function = original(registry, op_type)
        if registry is not ops._gradient_registry or function is None or not tf.executing_eagerly():
            return function
        return lambda *arguments: around(function, *arguments)

    patches.wrap(type(ops._gradient_registry), "lookup", lookup)


def hook_custom_gradients(
    patches: Patches, around_call: Callable[..., Any], around_record: Callable[..., Any]
) -> None:
    patches.wrap(custom_gradient, "_eager_mode_decorator", around_call)
    patches.wrap(record, "record_operation", around_record)


def hook_variable_reads(patches: Patches, around: Callable[..., Any]) -> None:
    patches.wrap(resource_variable_ops, "variable_accessed", around)


def hook_numpy_functions(patches: Patches, around: Callable[..., Any]) -> None:
    patches.wrap(script_ops, "py_func_common", around)


def set_op_callback(callback: Callable[..., None], is_on: bool) -> None:
    """Add or remove a callback that runs after each of this thread's fast-path eager ops."""
    callbacks = context.context().op_callbacks
    if is_on and callback not in callbacks:
        callbacks.append(callback)
    elif not is_on and callback in callbacks:
        callbacks.remove(callback)


def hook_slow_path(patches: Patches, callback: Callable[..., None]) -> None:
    """While an op callback is set, call it for the ops that miss the fast path too."""

    def run(original: Original, *args: Any, **kwargs: Any) -> Any:
        outputs = original(*args, **kwargs)
        if callback in context.context().op_callbacks:
            op = EagerOp(*args, **kwargs)
            callback(op.op_name, op.inputs, op.attrs, outputs)
        return outputs

    patches.wrap(execute, "execute", run)


def captured_from(handle: Any) -> Any:
    """The eager handle behind one in a trace, if it was captured."""
    while tf.is_symbolic_tensor(handle):
        outer = next((x for x, inner in handle.graph.captures if inner is handle), None)
        if outer is None:
            break
        handle = outer
    return handle


def tensor_id(tensor: Any) -> int:
    return tensor._id


def variable_dtype(handle: Any) -> Any | None:
    """The dtype of the variable behind a handle. None for the handle of an iterator or a table."""
    held = getattr(handle, "_handle_data", None)
    return tf.as_dtype(held.shape_and_type[0].dtype) if held and held.shape_and_type else None


def seed_source() -> Any | None:
    """The generator that gives each random op its seed, after `tf.random.set_seed`."""
    return getattr(context.context(), "_rng", None)


def asks_for_xla(function: Any) -> bool:
    return bool(function._jit_compile)
