"""Takes a step that leaves no trace, for `snapshot`, `check` and `why_none`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from gradsight._core.errors import GradsightError
from gradsight._core.observer import Observer, Rehearsal, StepCall
from gradsight._core.ops import OpGraph
from gradsight._core.patches import Patches
from gradsight._core.walk import reach
from gradsight._frameworks.keras import layers
from gradsight._frameworks.keras.private import backend_variable
from gradsight._frameworks.tf_eager import calls, distribute, hooks, names, oplog, private
from gradsight._frameworks.tf_eager.listener import Listener
from gradsight._frameworks.tf_eager.opgraph import GraphMaker, as_lookup
from gradsight._frameworks.tf_eager.undo import Undo
from gradsight._recording.collector import Collector


def rehearse(observer: Observer, call: StepCall) -> Rehearsal | None:
    if not (callable(call.step) and tf.executing_eagerly()):
        return None
    if names.is_module(call.step) and not layers.is_model(call.step) and not call.args:
        raise GradsightError("Pass a function that takes one training step with this module.")
    if layers.is_model(call.step):
        distribute.require_one_replica(call.step.distribute_strategy)
    return _rehearsal(observer, call)


@contextmanager
def _rehearsal(observer: Observer, call: StepCall) -> Iterator[Callable[[], object]]:
    step, arguments = calls.prepared(call)
    is_model = layers.is_model(call.step)
    listener = Listener(observer, [call.step] if is_model else [], call.optimizers)
    listener.fits = is_model

    def take() -> None:
        with _heard_by(listener, undo):
            if oplog.current:
                oplog.current.arguments = arguments
            step()

    with Undo() as undo:
        yield take


def trace(loss: Any, x: Any) -> tuple[OpGraph, str] | None:
    is_variable = names.is_variable(x)
    if not (callable(loss) and (is_variable or isinstance(x, tf.Tensor))):
        return None
    listener = Listener(Collector(ops=True), [], [])
    with Undo() as undo, _heard_by(listener, undo):
        log = oplog.current
        assert log
        with tf.GradientTape() as tape:
            if not is_variable and x.dtype.is_floating:
                tape.watch(x)
            value = loss()
        if value is None:
            raise GradsightError("The function must return the loss, and it returned None.")
        losses = [tf.convert_to_tensor(term) for term in tf.nest.flatten(value)]
        with private.forgiving_missing_gradients([]):
            tape.gradient(losses, [backend_variable(x)])
        oplog.keep(False)
        maker = GraphMaker(log, listener.names, ())
        graph, name = maker.make(), maker.name(log.handle(x) if is_variable else log.value(x))
    if not is_variable:
        as_lookup(graph, name)
    return graph, name


@contextmanager
def _heard_by(listener: Listener, undo: Undo) -> Iterator[None]:
    # The step's modules were made before we came, so every class of them is followed.
    classes = reach([tf.Module], lambda module: module.__subclasses__())
    modules = [module for module in classes if not module.__module__.startswith("tensorflow.")]
    patches = Patches()
    with hooks.alone(listener, modules):
        oplog.keep(False)  # it must wrap the hooks that follow, to be undone before them
        undo.install(patches)
        distribute.refuse(patches)
        try:
            oplog.keep(listener.observer.wants_ops(), oplog.OpLog(is_rehearsal=True))
            yield
            listener.flush()
        finally:
            oplog.keep(False)
            patches.undo()
