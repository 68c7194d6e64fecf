"""Notes what each layer, module, tap and loss gives while a tape is recording."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import wrapt

from gradsight._adapters.keras import compat as keras_compat
from gradsight._adapters.keras import layers
from gradsight._adapters.keras.calls import Call
from gradsight._adapters.keras.measures import MASK
from gradsight._capture.names import parts_of
from gradsight._capture.patches import Original, Patches, temporarily
from gradsight._core.facts import LossFacts
from gradsight._core.identity import IdentityMap
from gradsight._core.tensors import TARGET
from ..distribute import replicas
from . import compat, forward_log, functions, hook_set
from .forward_log import ForwardLog
from .hook_set import HOOKS
from .step_outputs import Loop


class ScaledLoss(NamedTuple):
    scaled: Any
    scale: Any
    loss: Any


@dataclass
class TapeLog:
    """What was noted while one tape was recording."""

    graph: Any | None
    calls: list[Call] = field(default_factory=list)
    hidden: list[Any] = field(default_factory=list)  # subjects called in another graph
    widened: bool = False  # we made the tape watch something that it would not have
    scales: list[ScaledLoss] = field(default_factory=list)
    forward_log: ForwardLog | None = None
    # Tokens that stand for the tape, and for each target by its id. They outlive the tensors.
    token: object = field(default_factory=object)
    targets: dict[int, tuple[Any, object]] = field(default_factory=dict)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.tapes: list[Any] = []
        self.calls: list[Call] = []  # under way, the outermost first
        self.unseen = False
        self.unconnected: Any = None  # the latest loss, if no weight had a gradient from it


this_thread = _Thread()
logs: IdentityMap[TapeLog] = IdentityMap()


def install(patches: Patches) -> None:
    this_thread.tapes.clear()
    hook_set.hook(patches, tf.GradientTape, compat.TAPE_ON, _tape_on)
    hook_set.hook(patches, tf.GradientTape, compat.TAPE_OFF, _tape_off)

    def init(original: Original, module: Any, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        with HOOKS.guard("hooking into a tf.Module"):
            follow_module(patches, type(module))

    hook_set.hook(patches, tf.Module, "__init__", init)


def install_keras(patches: Patches, keras: Any) -> None:
    hook_set.hook(patches, keras.layers.Layer, "__call__", _call_layer)
    hook_set.hook(patches, keras.layers.MultiHeadAttention, keras_compat.MAKE_MASK, _make_mask)


def follow_module(patches: Patches, module: type) -> None:
    """Hook the `__call__` of a tf.Module's class: unlike layers, modules share none."""
    owner = next((cls for cls in module.__mro__ if "__call__" in vars(cls)), None)
    is_layer = any(issubclass(module, keras.layers.Layer) for keras in keras_compat.flavours())
    if owner is None or is_layer or patches.has(owner, "__call__"):
        return
    if isinstance(method := vars(owner)["__call__"], compat.Function):
        patches.replace(owner, "__call__", _TracedMethod(method))
    else:
        hook_set.hook(patches, owner, "__call__", _call_module)


def open_logs() -> list[TapeLog]:
    return [logs[tape] for tape in this_thread.tapes]


def call_of(layer: Any) -> Call | None:
    """The call under way, if it is this layer's and a tape is recording it."""
    calls = this_thread.calls
    seen = this_thread.tapes and not this_thread.unseen
    seen = seen and not _is_shape_inference(functions.current_graph())
    return calls[-1] if seen and calls and calls[-1].subject is layer else None


def loop_of(cell: Any) -> Loop | None:
    """The loop of the recurrent layer that owns this cell, if that layer's call is under way."""
    calls = () if this_thread.unseen else reversed(this_thread.calls)
    return next((each.loop for each in calls if each.loop and each.subject.cell is cell), None)


def unseen() -> AbstractContextManager[None]:
    """Calls in the block are no part of a forward pass: a backward pass or we make them."""
    return temporarily(this_thread, unseen=True)


def tap(value: Any, name: str) -> None:
    if HOOKS.listeners and not hook_set.out_of_reach():
        with HOOKS.guard(f"tapping {name!r}"):
            for listener in HOOKS.listeners:
                listener.steps.expect_tap(name)
            _note(Call(name, _parts(value)))


def _tape_on(original: Callable[[Any], None], tape: Any) -> None:
    fresh = compat.is_fresh(tape)
    original(tape)
    if this_thread.unseen or hook_set.out_of_reach():
        return
    graph = functions.current_graph()
    if fresh or tape not in logs:
        logs[tape] = TapeLog(graph)
    unused, forward_log.this_thread.unused = forward_log.this_thread.unused, None
    if hook_set.wants_incidents() and replicas.under_way() is None:
        outer = forward_log.this_thread.log
        shared = outer if outer and outer.graph is graph else None
        logs[tape].forward_log = logs[tape].forward_log or shared or ForwardLog(graph)
    this_thread.tapes.append(tape)
    for each in functions.enclosing(graph):
        functions.Trace.of(each).watched = True
    if graph is None:
        unused = None if unused is logs[tape].forward_log else unused
        hook_set.settle()
        HOOKS.broadcast("noting a tape", lambda listener: listener.note_eager_tape(unused))
    forward_log.open_log(logs[tape].forward_log)


def _tape_off(original: Callable[[Any], None], tape: Any) -> None:
    original(tape)
    this_thread.tapes[:] = [other for other in this_thread.tapes if other is not tape]
    if tape in logs and not this_thread.unseen:
        closed, still_open = logs[tape].forward_log, this_thread.tapes
        forward_log.open_log(logs[still_open[-1]].forward_log if still_open else None)
        if closed and closed.latest and closed.graph is None and not still_open:
            forward_log.this_thread.unused = closed


def _call_layer(original: Original, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _observe(layer, lambda: original(layer, *args, **kwargs), args, kwargs)


def _make_mask(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    mask = original(*args, **kwargs)
    if mask is not None and this_thread.tapes:
        with HOOKS.guard("capturing attention's mask"):
            _note(Call(MASK, _parts(mask)))
    return mask


def _call_module(original: Original, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _call_layer(compat.converted(original), module, *args, **kwargs)


class _TracedMethod(wrapt.ObjectProxy):
    """A proxy of a `tf.function`, which can still be exported and asked for its traces."""

    def __get__(self, module: Any, owner: type) -> Any:
        bound = self.__wrapped__.__get__(module, owner)

        def call(_: Any, __: Any, args: Any, kwargs: Any) -> Any:
            return _observe(module, lambda: bound(*args, **kwargs), args, kwargs)

        return bound if module is None else wrapt.FunctionWrapper(bound, call)


def _observe(subject: Any, run: Callable[[], Any], args: Any, kwargs: Any) -> Any:
    calls = this_thread.calls
    if calls and calls[-1].subject is subject:  # a subclass calling up to its parent's
        return run()
    calls.append(call := Call(subject, arguments=(args, kwargs), is_outermost=not calls))
    call.is_repeated = any(layers.repeats_over_time(each.subject) for each in calls[:-1])
    try:
        result = forward_log.noting_call(subject, True, args, kwargs, run)
    finally:
        calls.pop()
    if (this_thread.tapes or not calls) and not this_thread.unseen:
        with HOOKS.guard(f"capturing the output of a {type(subject).__name__}"):
            _note_result(call, result, args[0] if args else next(iter(kwargs.values()), None))
    return result


def _note_result(call: Call, result: Any, first_argument: Any) -> None:
    outer = this_thread.calls
    if not this_thread.tapes:
        if _parts(result):
            for listener in HOOKS.listeners:
                listener.names.note_untaped(call.subject)
    elif not any(layers.is_opaque(each.subject) for each in outer):
        call.outputs, call.inputs = _parts(result), _parts(first_argument)
        call.note_mode(outer)
        _note(call)
        if outer:
            outer[-1].calls.append(call)


def note_targets(targets: Any, predictions: Any, facts: LossFacts) -> None:
    if this_thread.tapes and not this_thread.calls:
        _note(Call(TARGET, _parts(targets), _parts(predictions), facts=facts))


def _note(call: Call) -> None:
    call.end()
    graph = functions.current_graph()
    if this_thread.unseen or not call.outputs or _is_shape_inference(graph):
        return
    if not any(listener.names.wants(call.subject) for listener in HOOKS.listeners):
        return
    floats = [part for part in map(carrier, call.outputs.values()) if has_gradient(part)]
    unwatched = [] if call.subject is TARGET else [x for x in floats if not compat.on_a_tape([x])]
    if unwatched and graph is None and not hook_set.may_record():
        return  # a frozen backbone's backward pass is paid for on recorded steps only
    for tape in this_thread.tapes:
        log = logs[tape]
        if log.graph is not graph:
            if call.subject is not MASK:
                log.hidden.append(call.subject)
        elif compat.tapes_are_recording():
            log.calls.append(call)
            # A layer with nothing trainable before it has no gradient unless it is watched.
            tape.watch(unwatched)
            log.widened |= bool(unwatched)


def carrier(value: Any) -> Any:
    """The dense tensor that a value's gradient flows through."""
    return value.values if isinstance(value, tf.SparseTensor) else value


def has_gradient(tensor: Any) -> bool:
    return bool(tensor.dtype.is_floating or tensor.dtype.is_complex)


def _parts(structure: Any) -> dict[str, Any]:
    return parts_of(structure, _as_tensor)


def _as_tensor(given: Any) -> Any | None:
    if isinstance(given, np.ndarray) and given.dtype.kind in "biufc":
        return tf.constant(given)
    given = given.flat_values if isinstance(given, tf.RaggedTensor) else given
    if not isinstance(given, tf.Tensor | tf.SparseTensor):
        return None
    return given if has_gradient(given) or given.dtype.is_integer or given.dtype.is_bool else None


def _is_shape_inference(graph: Any | None) -> bool:
    """Keras runs a new layer once in a scratch graph, only to learn its shapes."""
    return any(outer.name.endswith("scratch_graph") for outer in functions.enclosing(graph))
