"""Notes, under every tape, how to make its loss again.

The call of a model or of a loss object is noted as a whole. The ops between them are read from the
graph in a trace, and come through an op callback in eager code.
"""

import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from gradsight._adapters.keras.compat import backend_variable
from gradsight._capture.patches import Patches
from gradsight._capture.rerun import Held, Result, Work, mapped
from gradsight._core.errors import GradsightError
from gradsight._core.guard import is_own_code
from gradsight._core.source import line_now
from gradsight._core.walk import reachable
from ..compat import op_definition
from ..graph.wiring import is_call, stack_of
from . import compat, functions
from .hook_set import HOOKS

_READS = "ReadVariableOp", "ResourceGather", "ResourceGatherNd"


@dataclass
class ForwardLog:
    """The calls and ops under one tape, and under the tapes inside it."""

    graph: Any | None
    # By a tensor's id: the tensor, and what stands for it. None for one that no weight leads to.
    results: dict[int, tuple[Any, Result | None]] = field(default_factory=dict)
    # By a handle's id: the handle, and the variable's value as the pass found it.
    state: dict[int, tuple[Any, Held]] = field(default_factory=dict)
    latest: tuple[Result, Any] | None = None  # the last scalar, until a gradient is taken

    def stand_in(self, leaf: Any) -> Any:
        """What stands for an argument in a replay: a `Result` of noted work, or a `Held` value."""
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf":
            return Held(leaf.copy())
        if not isinstance(leaf, tf.Tensor):
            return leaf
        if tf.is_symbolic_tensor(leaf) and id(leaf) not in self.results:
            self._walk(leaf)
        if result := self.results.get(id(leaf), (None, None))[1]:
            return result
        if leaf.dtype == tf.resource:
            return compat.captured_from(leaf)
        if tf.is_symbolic_tensor(leaf) and leaf.op.type == "Const":
            with tf.init_scope():
                return Held(tf.constant(tf.make_ndarray(leaf.op.get_attr("value")), leaf.dtype))
        return Held(leaf, is_cut=compat.on_a_tape([leaf]) and not tf.is_symbolic_tensor(leaf))

    def keep(self, variable: Any) -> None:
        if id(variable.handle) not in self.state:
            self.state[id(variable.handle)] = variable.handle, Held(variable.read_value())

    def bind(self, work: Work, tensors: Sequence[Any]) -> None:
        for place, tensor in reversed(list(enumerate(tensors))):
            self.results[id(tensor)] = tensor, (result := Result(work, place))
            if tensor.shape.rank == 0 and tensor.dtype.is_floating:
                self.latest = result, tensor

    def note_op(
        self, kind: str, inputs: Any, attrs: dict[str, Any], outputs: Any, line: Any
    ) -> None:
        is_read = kind in _READS and outputs[0].dtype.is_floating
        if is_read or any(self.results.get(id(each), (None, None))[1] for each in inputs):
            given = list(map(self.stand_in, inputs))
            work = Work(
                partial(run_op, kind, attrs), (given, {}), line(), is_loss="Entropy" in kind
            )
            self.bind(work, outputs)
            if kind == "ReadVariableOp":
                self.state.setdefault(id(given[0]), (given[0], Held(outputs[0])))

    def _walk(self, tensor: Any) -> None:
        """Note the ops behind a symbolic tensor that are not noted yet."""

        def sources(op: Any) -> Iterator[Any]:
            return (each.op for each in op.inputs if id(each) not in self.results)

        for op in reachable([tensor.op], sources):
            attrs = {name: op.get_attr(name) for name in op.node_def.attr if name[0] != "_"}
            is_opaque = is_call(op) or "_gradient_op_type" in op.node_def.attr
            if not (op.op_def.is_stateful and op.type.startswith("Random")):
                line = partial(_line_of, op)
                self.note_op("" if is_opaque else op.type, op.inputs, attrs, op.outputs, line)
            for output in op.outputs:
                self.results.setdefault(id(output), (output, None))


def _line_of(op: Any) -> Any:
    return next(reversed(stack_of(op)), None) or line_now()


class _Thread(threading.local):
    log: ForwardLog | None = None  # while a tape is open
    unused: ForwardLog | None = None  # of the last eager tape, until a gradient is asked of it
    is_inside = False  # a call that is noted as a whole


this_thread = _Thread()


def install(patches: Patches) -> None:
    compat.hook_slow_path(patches, _on_op)
    patches.callback(close)


def open_log(log: ForwardLog | None) -> None:
    this_thread.log = log
    compat.set_op_callback(_on_op, log is not None and log.graph is None)


def close() -> None:
    open_log(None)


def noting_call(callee: Any, is_model: bool, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
    """Run an outermost layer or a loss object, and note the call as one piece of work."""
    log, work = this_thread.log, None
    if log is None or this_thread.is_inside or is_own_code():
        return run()
    is_reachable = log.graph is functions.current_graph()
    with _inside():
        if is_reachable:
            with HOOKS.guard("noting a call"):
                arguments = mapped(log.stand_in, (args, kwargs))
                work = Work(partial(_call_again, callee), arguments, line_now())
                work.model, work.is_loss = callee if is_model else None, not is_model
                _keep_state(log, callee)
        was_built, result = getattr(callee, "built", True), run()
        if work:
            with HOOKS.guard("noting a call"):
                log.bind(work, tensors_in(result))
                if not was_built:
                    _keep_state(log, callee)
    return result


@contextmanager
def _inside() -> Iterator[None]:
    this_thread.is_inside = True
    compat.set_op_callback(_on_op, False)
    try:
        yield
    finally:
        this_thread.is_inside = False
        open_log(this_thread.log)


def _keep_state(log: ForwardLog, callee: Any) -> None:
    """Keep the callee's weights, which an update is about to change, and its seeds."""
    if not (getattr(callee, "built", True) and _is_module(callee)):
        return
    with compat.stop_recording():
        for held in callee.variables:
            variable = backend_variable(held)
            if isinstance(variable, tf.Variable) and (held.trainable or variable.dtype.is_integer):
                log.keep(variable)


def _is_module(callee: Any) -> bool:
    return hasattr(type(callee), "variables")


def _on_op(kind: Any, inputs: Any, attrs: Any, outputs: Any, *_: Any, **named: Any) -> None:
    log = this_thread.log
    is_noted = log and log.graph is None and not (this_thread.is_inside or is_own_code())
    if log and is_noted and outputs and named.get("graph") is None:
        with HOOKS.guard("noting an op"):
            settings = dict(zip(attrs[::2], attrs[1::2], strict=True)) if attrs else {}
            log.note_op(tf.compat.as_str(kind), inputs, settings, outputs, line_now)


def _call_again(callee: Any, args: Any, kwargs: Any) -> list[Any]:
    return tensors_in(callee(*args, **kwargs))


def tensors_in(result: Any) -> list[Any]:
    flat = tf.nest.flatten(result, expand_composites=True)
    return [each for each in flat if isinstance(each, tf.Tensor)]


def run_op(kind: str, attrs: dict[str, Any], inputs: list[Any], _: Any) -> list[Any]:
    """Run a noted op again, through `tf.raw_ops`."""
    if (function := getattr(tf.raw_ops, kind, None)) is None:
        raise GradsightError(
            "a tf.function, loop, branch or custom gradient lies between its layers and its loss"
        )
    given, rest, known = {}, iter(inputs), inspect.signature(function).parameters
    for name, formal in zip(known, op_definition(kind).input_arg, strict=False):
        if formal.number_attr or formal.type_list_attr:
            count = attrs.get(formal.number_attr) or len(attrs[formal.type_list_attr])
            given[name] = [next(rest) for _ in range(count)]
        else:
            given[name] = next(rest)
    return tensors_in(function(**{x: y for x, y in attrs.items() if x in known} | given))
