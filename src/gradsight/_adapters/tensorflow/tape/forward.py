"""Notes what each layer, module, tap and loss gives while a tape is recording."""

import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf
import wrapt

from gradsight._adapters.keras import compat as keras_private
from gradsight._adapters.keras import layers
from gradsight._adapters.tensorflow.tape import compat, functions, hook_set
from gradsight._adapters.tensorflow.tape.step_outputs import Loop
from gradsight._capture.patches import Patches
from gradsight._core.identity import IdentityMap
from gradsight._core.tensors import TARGET


@dataclass
class Sighting:
    """One call, with the tensors themselves. Parts are keyed "" or, of several, ":0" or ":key"."""

    subject: Any
    outputs: dict[str, Any]
    inputs: dict[str, Any] = field(default_factory=dict)
    outermost: bool = False
    facts: dict[str, Any] = field(default_factory=dict)
    loop: Loop | None = None
    turn: int = field(default_factory=itertools.count().__next__)


@dataclass
class _Frame:
    """A call of a layer or module, with the calls that it made."""

    subject: Any
    calls: list["_Frame"] = field(default_factory=list)
    sighting: Sighting | None = None
    loop: Loop | None = None

    def sightings(self) -> list[Sighting]:
        below = [sighting for call in self.calls for sighting in call.sightings()]
        return sorted(filter(None, [*below, self.sighting]), key=lambda sighting: sighting.turn)


@dataclass
class TapeLog:
    graph: Any | None
    sightings: list[Sighting] = field(default_factory=list)
    hidden: list[Any] = field(default_factory=list)
    widened: bool = False  # we made the tape watch something that it would not have
    scales: list[tuple[Any, Any, Any]] = field(default_factory=list)  # scaled loss, scale, loss
    origins: dict[int, tuple[Any, object]] = field(default_factory=dict)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.tapes: list[Any] = []
        self.frames: list[_Frame] = []
        self.unseen = False


this_thread = _Thread()
logs: IdentityMap[TapeLog] = IdentityMap()


def install(patches: Patches) -> None:
    this_thread.tapes.clear()
    hook_set.hook(patches, tf.GradientTape, compat.TAPE_ON, _tape_on)
    hook_set.hook(patches, tf.GradientTape, compat.TAPE_OFF, _tape_off)

    def init(original: Callable[..., None], module: Any, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        with hook_set.guard("hooking into a tf.Module"):
            follow_module(patches, type(module))

    hook_set.hook(patches, tf.Module, "__init__", init)


def install_keras(patches: Patches, keras: Any) -> None:
    hook_set.hook(patches, keras.layers.Layer, "__call__", _call_layer)


def follow_module(patches: Patches, module: type) -> None:
    """Hook the `__call__` of a tf.Module's class: unlike layers, modules share none."""
    owner = next((cls for cls in module.__mro__ if "__call__" in vars(cls)), None)
    is_layer = any(issubclass(module, keras.layers.Layer) for keras in keras_private.flavours())
    if owner is None or is_layer or patches.has(owner, "__call__"):
        return
    if isinstance(method := vars(owner)["__call__"], compat.Function):
        patches.replace(owner, "__call__", _TracedMethod(method))
    else:
        hook_set.hook(patches, owner, "__call__", _call_module)


def open_logs() -> list[TapeLog]:
    return [logs[tape] for tape in this_thread.tapes]


def frame_of(layer: Any) -> _Frame | None:
    """The call under way, if it is this layer's and a tape is recording it."""
    frames = this_thread.frames
    seen = this_thread.tapes and not this_thread.unseen
    return frames[-1] if seen and frames and frames[-1].subject is layer else None


def loop_of(cell: Any) -> Loop | None:
    """That of the recurrent layer which is calling this, its own cell."""
    frames = () if this_thread.unseen else reversed(this_thread.frames)
    return next((each.loop for each in frames if each.loop and each.subject.cell is cell), None)


@contextmanager
def unseen() -> Iterator[None]:
    """Calls in the block are no part of a forward pass: a backward pass or we make them."""
    earlier, this_thread.unseen = this_thread.unseen, True
    try:
        yield
    finally:
        this_thread.unseen = earlier


def tap(value: Any, name: str) -> None:
    if hook_set.listeners and not hook_set.out_of_reach():
        with hook_set.guard(f"tapping {name!r}"):
            for listener in hook_set.listeners:
                listener.expect_tap(name)
            _note(Sighting(name, _parts(value)))


def _tape_on(original: Callable[[Any], None], tape: Any) -> None:
    fresh = compat.is_fresh(tape)
    original(tape)
    if this_thread.unseen or hook_set.out_of_reach():
        return
    graph = functions.current_graph()
    if fresh or tape not in logs:
        logs[tape] = TapeLog(graph)
    this_thread.tapes.append(tape)
    for outer in functions.enclosing(graph):
        functions.Trace.of(outer).watched = True
    if graph is None:
        hook_set.settle()


def _tape_off(original: Callable[[Any], None], tape: Any) -> None:
    original(tape)
    this_thread.tapes[:] = [other for other in this_thread.tapes if other is not tape]


def _call_layer(original: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _observe(layer, lambda: original(layer, *args, **kwargs), args, kwargs)


def _call_module(original: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _call_layer(compat.converted(original), module, *args, **kwargs)


class _TracedMethod(wrapt.ObjectProxy):
    """A proxy of a `tf.function`, which can still be exported and asked for its traces."""

    def __get__(self, module: Any, owner: type) -> Any:
        bound = self.__wrapped__.__get__(module, owner)

        def call(_: Any, __: Any, args: Any, kwargs: Any) -> Any:
            return _observe(module, lambda: bound(*args, **kwargs), args, kwargs)

        return bound if module is None else wrapt.FunctionWrapper(bound, call)


def _observe(subject: Any, call: Callable[[], Any], args: Any, kwargs: Any) -> Any:
    frames = this_thread.frames
    if frames and frames[-1].subject is subject:  # a subclass calling up to its parent's
        return call()
    frames.append(frame := _Frame(subject))
    try:
        result = call()
    finally:
        frames.pop()
    if (this_thread.tapes or not frames) and not this_thread.unseen:
        with hook_set.guard(f"capturing the output of a {type(subject).__name__}"):
            _note_call(frame, result, args[0] if args else next(iter(kwargs.values()), None))
    return result


def _note_call(frame: _Frame, result: Any, first_argument: Any) -> None:
    frames = this_thread.frames
    if not this_thread.tapes:
        for listener in hook_set.listeners if _parts(result) else ():
            listener.names.sight(frame.subject)
    elif not any(layers.is_opaque(outer.subject) for outer in frames):
        _number_as_written(frame)
        frame.sighting = Sighting(frame.subject, _parts(result), _parts(first_argument), not frames)
        frame.sighting.loop = frame.loop
        _note(frame.sighting)
        if frames:
            frames[-1].calls.append(frame)


def _number_as_written(model: _Frame) -> None:
    """A Functional model may run a shared layer's second call before its first."""
    for layer, places in keras_private.shared_calls(model.subject):
        calls = [frame for frame in model.calls if frame.subject is layer]
        if len(calls) == len(places):
            written = [calls[places.index(place)] for place in sorted(places)]
            sightings = [sighting for frame in written for sighting in frame.sightings()]
            for sighting, turn in zip(sightings, sorted(s.turn for s in sightings), strict=True):
                sighting.turn = turn


def note_targets(targets: Any, predictions: Any, facts: dict[str, Any]) -> None:
    if this_thread.tapes and not this_thread.frames:
        _note(Sighting(TARGET, _parts(targets), _parts(predictions), facts=facts))


def _note(sighting: Sighting) -> None:
    graph = functions.current_graph()
    if this_thread.unseen or not sighting.outputs or _is_shape_inference(graph):
        return
    if not any(listener.names.wants(sighting.subject) for listener in hook_set.listeners):
        return
    floats = [part for part in map(carrier, sighting.outputs.values()) if part.dtype.is_floating]
    unwatched = (
        [] if sighting.subject is TARGET else [x for x in floats if not compat.on_a_tape([x])]
    )
    if unwatched and graph is None and not hook_set.may_record():
        return  # a frozen backbone's backward pass is paid for on recorded steps only
    for tape in this_thread.tapes:
        log = logs[tape]
        if log.graph is not graph:
            log.hidden.append(sighting.subject)
        elif compat.tapes_are_recording():
            log.sightings.append(sighting)
            # A layer with nothing trainable before it has no gradient unless it is watched.
            tape.watch(unwatched)
            log.widened |= bool(unwatched)


def carrier(value: Any) -> Any:
    """The dense tensor that a value's gradient flows through."""
    return value.values if isinstance(value, tf.SparseTensor) else value


def _parts(structure: Any) -> dict[str, Any]:
    leaves = dict(_leaves(structure, ""))
    if len(leaves) == 1 and not isinstance(structure, dict):
        return {"": leaves.popitem()[1]}
    return leaves


def _leaves(structure: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(structure, np.ndarray) and structure.dtype.kind in "biuf":
        structure = tf.constant(structure)
    if isinstance(structure, tf.RaggedTensor):
        structure = structure.flat_values
    if isinstance(structure, tf.Tensor | tf.SparseTensor):
        if structure.dtype.is_floating or structure.dtype.is_integer or structure.dtype.is_bool:
            yield path, structure
    elif isinstance(structure, dict | list | tuple):
        keys = getattr(structure, "_fields", range(len(structure)))
        items = (
            structure.items() if isinstance(structure, dict) else zip(keys, structure, strict=True)
        )
        for key, item in items:
            yield from _leaves(item, f"{path}:{key}")


def _is_shape_inference(graph: Any | None) -> bool:
    """Keras runs a new layer once in a scratch graph, only to learn its shapes."""
    return any(outer.name.endswith("scratch_graph") for outer in functions.enclosing(graph))
