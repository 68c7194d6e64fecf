"""Takes a step that leaves no trace, for `snapshot`, `check` and `why_none`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from gradsight._adapters.keras import layers
from gradsight._adapters.keras.compat import backend_variable
from gradsight._capture.patches import Patches
from gradsight._core.adapter import DryRun
from gradsight._core.errors import GradsightError
from gradsight._core.observer import Observer, StepCall
from gradsight._core.ops import OpGraph
from gradsight._core.walk import reachable
from ...distribute import strategy
from ...framework import FIT, TAPE
from ...tape import compat, install, names
from ...tape.hook_set import HOOKS
from ...tape.listener import TapeListener
from . import step_calls
from .op_graph import TapeGraphBuilder, as_lookup
from .op_log import OpLog
from .undo import Undo


def dry_run(observer: Observer, call: StepCall) -> DryRun | None:
    if not (callable(call.step) and tf.executing_eagerly()):
        return None
    if names.is_module(call.step) and not layers.is_model(call.step) and not call.args:
        raise GradsightError("Pass a function that takes one training step with this module.")
    if layers.is_model(call.step):
        strategy.require_one_replica(call.step.distribute_strategy)
    return _dry_run(observer, call)


@contextmanager
def _dry_run(observer: Observer, call: StepCall) -> Iterator[Callable[[], object]]:
    step, arguments = step_calls.prepared(call)
    is_model = layers.is_model(call.step)
    listener = TapeListener(names.Names(observer, [call.step] if is_model else []), call.optimizers)
    listener.steps.framework = FIT if is_model else TAPE

    def take() -> None:
        with recorded_by(listener, undo) as log:
            log.arguments = arguments
            step()

    with Undo() as undo:
        yield take


def trace(observer: Observer, loss: Any, x: Any) -> tuple[OpGraph, str] | None:
    is_variable = names.is_variable(x)
    if not (callable(loss) and (is_variable or isinstance(x, tf.Tensor))):
        return None
    listener = TapeListener(names.Names(observer, []), [])
    with Undo() as undo, recorded_by(listener, undo) as log:
        with tf.GradientTape() as tape:
            if not is_variable and x.dtype.is_floating:
                tape.watch(x)
            value = loss()
        if value is None:
            raise GradsightError("The function must return the loss, and it returned None.")
        losses = [tf.convert_to_tensor(term) for term in tf.nest.flatten(value)]
        with compat.forgiving_missing_gradients([]):
            tape.gradient(losses, [backend_variable(x)])
        HOOKS.record_ops(None)
        builder = TapeGraphBuilder(log, listener.names, ())
        graph, name = builder.build(), builder.name(log.handle(x) if is_variable else log.value(x))
    if not is_variable:
        as_lookup(graph, name)
    return graph, name


@contextmanager
def recorded_by(listener: TapeListener, undo: Undo) -> Iterator[OpLog]:
    # The step's modules were made before we came, so every class of them is followed.
    classes = reachable([tf.Module], lambda module: module.__subclasses__())
    with HOOKS.alone(listener, install.install), compat.recording_allowed(), Patches() as patches:
        install.follow_modules(x for x in classes if not x.__module__.startswith("tensorflow."))
        undo.install(patches)
        strategy.refuse(patches)
        with HOOKS.dry_step(log := OpLog(is_dry_run=True)):
            yield log
