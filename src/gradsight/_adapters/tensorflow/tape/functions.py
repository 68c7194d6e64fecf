"""Gets step outputs out of a `tf.function`, which is traced once, as it would be with no watch.

Their tensors become further outputs of a second function over the same graph: a light one with the
scalars alone, and a full one for recorded steps. That compiles under XLA, and the user's own
function is left as it was. Only a step inside a loop or a `cond` has to call back into Python.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from gradsight._capture.patches import Original, Patches
from ..distribute import replicas
from ..graph.wiring import is_seeded
from . import compat, hook_set
from .hook_set import HOOKS
from .step_outputs import Note, StepOutput

_XLA_FAILURES = (
    tf.errors.InvalidArgumentError,
    tf.errors.ResourceExhaustedError,
    tf.errors.UnimplementedError,
)


class Trace:
    """What is known of one traced graph. It lives on the graph, and so serves later watches too."""

    def __init__(self) -> None:
        self.step_outputs: list[StepOutput] = []
        self.watched = False  # a tape was opened in it while the hooks were in place
        self.calls_back = False  # its step outputs leave through tf.py_function
        self.full_failed = False  # XLA could not compile the full function
        self.pinned: bool | None = None  # to the full function, since it has seeded random ops
        self.unseen_writes: list[int] | None = None  # the inputs that it trains, if unwatched
        self.variants: dict[bool, Any] = {}  # the second function, by whether it is the full one

    @classmethod
    def of(cls, graph: Any) -> "Trace":
        if not hasattr(graph, "gradsight_trace"):
            graph.gradsight_trace = cls()
        return graph.gradsight_trace


def install(patches: Patches) -> None:
    hook_set.hook(patches, compat.ConcreteFunction, compat.CALL, _call)


def current_graph() -> Any | None:
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


def enclosing(graph: Any) -> Iterator[Any]:
    """This graph and the ones being traced around it."""
    while graph is not None and graph.building_function:
        yield graph
        graph = graph.outer_graph


def needs_tensors(note: Note) -> bool:
    """Whether a step output must hold its tensors. In a trace always, as that serves every step."""
    return not tf.executing_eagerly() or replicas.has_uncounted_update() or hook_set.wants([note])


def send(step_output: StepOutput) -> None:
    """Hand a step output to the listeners: now, or whenever the graph being traced runs."""
    graph = current_graph()
    calls_back = graph is not None and (compat.is_branch(graph) or Trace.of(graph).calls_back)
    if replicas.hold(step_output, graph, calls_back):
        return
    if graph is None:
        hook_set.receive(step_output)
    elif not calls_back:
        own = [graph.capture(tensor) for tensor in step_output.contents(full=True)]
        Trace.of(graph).step_outputs.append(step_output.refilled(own))
    elif compat.under_xla(graph):
        hook_set.warn(
            "loop under XLA",
            "a training step runs inside a tf.while_loop or tf.cond that XLA compiles, where "
            "nothing can be read, so it is not recorded. Put jit_compile=True on a function that "
            "holds one step, and call that from the loop.",
            step_output.note.weights,
        )
    else:
        _switch_to_callbacks(graph)
        _call_back(step_output)


def drop_probes(notes: Sequence[Note]) -> None:
    """Leave these passes' probes out of the trace: an update took their gradients as they are."""
    if (graph := current_graph()) is not None:
        for step_output in Trace.of(graph).step_outputs:
            if not step_output.others and any(step_output.note is note for note in notes):
                step_output.probes = {}


def draws_from_seeded_kernels(concrete: Any) -> bool:
    """Whether a second copy of the function would replay its random numbers from the start."""
    return any(map(is_seeded, compat.nodes(concrete)))


def run_as_python(original: Original, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """In place of a `tf.function`'s call, which would also have made tensors of NumPy arrays."""
    if not tf.executing_eagerly():
        return original(function, *args, **kwargs)

    def convert(given: Any, spec: Any = None) -> Any:
        if isinstance(spec, tf.TensorSpec):
            return tf.convert_to_tensor(given, spec.dtype)
        if not any(isinstance(leaf, np.ndarray) for leaf in tf.nest.flatten(given)):
            return given
        return tf.nest.map_structure(
            lambda leaf: tf.constant(leaf) if isinstance(leaf, np.ndarray) else leaf, given
        )

    specs = itertools.chain(function.input_signature or (), itertools.repeat(None))
    named = {key: convert(value) for key, value in kwargs.items()}
    return function.python_function(*map(convert, args, specs), **named)


def _call(
    original: Original,
    concrete: Any,
    tensor_inputs: list[Any],
    captured_inputs: list[Any],
) -> Any:
    trace, graph = Trace.of(concrete.graph), current_graph()
    extended, full = None, True
    if graph is None or not hook_set.out_of_reach():
        with HOOKS.guard("preparing a tf.function"):
            _prepare(concrete, trace, graph, tensor_inputs + captured_inputs)
            if trace.step_outputs and not compat.on_a_tape(tensor_inputs + captured_inputs):
                full = graph is not None or _runs_full(concrete, trace)
                first_time = full not in trace.variants
                extended = _variant(concrete, trace, full)
    if extended is None:
        return original(concrete, tensor_inputs, captured_inputs)

    try:
        result, extras = compat.call_with_more_outputs(
            concrete, extended, tensor_inputs, captured_inputs
        )
    except _XLA_FAILURES as error:
        if not (first_time and graph is None and compat.is_compiled_by_xla(concrete)):
            raise
        # An XLA function that fails has changed nothing. If the fault is the user's, this raises.
        if full:
            trace.full_failed = True
        else:
            trace.step_outputs, trace.variants = [], {}
        result = _call(original, concrete, tensor_inputs, captured_inputs)
        _warn_of_xla_failure(trace, error)
        return result
    with HOOKS.guard("reading a tf.function's results"):
        _send_results(trace.step_outputs, extras, full)
    if graph is None:
        hook_set.settle()
    return result


def _warn_of_xla_failure(trace: Trace, error: Any) -> None:
    if trace.step_outputs:
        outcome = "only the loss is recorded. Leave out the layers in question with exclude=."
    else:
        outcome = "it is not recorded. Try incidents=0, or the step without jit_compile."
    hook_set.warn(
        "tensors",
        f"XLA cannot run the step with its tensors read out ({error.message[:200]}), so {outcome}",
    )


def _prepare(concrete: Any, trace: Trace, graph: Any | None, inputs: list[Any]) -> None:
    if trace.calls_back and graph is None:
        _gate().assign(hook_set.may_record())
    elif trace.calls_back:
        _switch_to_callbacks(graph)
    if trace.watched:
        for outer in enclosing(graph):
            Trace.of(outer).watched = True
    elif not trace.step_outputs and graph is None:
        _report_if_unseen_step(concrete, trace, inputs)


def _report_if_unseen_step(concrete: Any, trace: Trace, inputs: list[Any]) -> None:
    if trace.unseen_writes is None:
        written = compat.written_inputs(concrete)
        trains = written and any("gradient_tape" in node.name for node in compat.nodes(concrete))
        trace.unseen_writes = written if trains else []
    handles = [inputs[i] for i in trace.unseen_writes]
    for listener in HOOKS.listeners:
        is_news = handles and "traced" not in listener.observer.warned
        if is_news and listener.names.concern_handles(handles):
            listener.observer.warn(
                "traced",
                f"the tf.function {concrete.graph.name!r} was traced before watch, so its steps "
                "are not recorded. Call watch before its first call, or wrap the step in "
                "tf.function again.",
            )


def _runs_full(concrete: Any, trace: Trace) -> bool:
    if trace.full_failed:
        return False
    if trace.pinned is None:
        # Each function has its own random kernels, so changing between two would replay draws.
        trace.pinned = draws_from_seeded_kernels(concrete)
        if trace.pinned:
            compat.keep_running(concrete, _variant(concrete, trace, full=True))
    notes = [step_output.note for step_output in trace.step_outputs]
    return trace.pinned or replicas.has_uncounted_update() or hook_set.wants(notes)


def _variant(concrete: Any, trace: Trace, full: bool) -> Any:
    if full not in trace.variants:
        extras = [
            tensor for step_output in trace.step_outputs for tensor in step_output.contents(full)
        ]
        trace.variants[full] = compat.with_more_outputs(concrete, extras)
    return trace.variants[full]


def _send_results(step_outputs: Sequence[StepOutput], extras: Sequence[Any], full: bool) -> None:
    start = 0
    for step_output in step_outputs:
        end = start + len(step_output.contents(full))
        send(step_output.refilled(extras[start:end]))
        start = end


def _switch_to_callbacks(graph: Any) -> None:
    """Send the step outputs that wait for their function's end. A callback would overtake them."""
    for outer in reversed(list(enclosing(graph))):
        trace = Trace.of(outer)
        waiting, trace.step_outputs, trace.calls_back = trace.step_outputs, [], True
        for step_output in waiting:
            with outer.as_default():
                _call_back(step_output)


def _call_back(step_output: StepOutput) -> None:
    """Add a `tf.py_function` to the graph, which hands the step output to the listeners."""
    if recipe := getattr(step_output.note, "recipe", None):
        recipe.obstacle = "it ran inside a traced loop or branch, which goes on meanwhile"
        weights = {held for _, held in recipe.state}
        step_output.extras = {x: y for x, y in step_output.extras.items() if x not in weights}

    def receive(*contents: Any) -> bool:
        hook_set.receive(step_output.refilled(contents))
        return hook_set.may_record()

    def callback(full: bool) -> Callable[[], Any]:
        return lambda: tf.py_function(
            compat.unconverted(receive), step_output.contents(full), tf.bool
        )

    with compat.stop_recording():
        _gate().assign(
            tf.reshape(tf.cond(_gate().read_value(), callback(True), callback(False)), [])
        )


@functools.cache
def _gate() -> Any:
    """A flag that the next callback is to get all tensors. Using it keeps callbacks in order."""
    with tf.init_scope(), tf.device("CPU:0"):
        return compat.ResourceVariable(True, trainable=False, name="gradsight_gate")
