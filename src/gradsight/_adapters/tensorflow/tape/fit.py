"""What Keras's `fit` needs beyond a tape loop: its cached step, and its metrics."""

import inspect
import weakref
from typing import Any

from gradsight._adapters.keras import compat as keras_compat
from gradsight._capture.patches import Original, Patches
from gradsight._core.identity import IdentityMap
from ..distribute import strategy
from ..framework import FIT
from . import compat, functions, hook_set
from .hook_set import HOOKS, Receiver

_seen: IdentityMap[weakref.ref[Any]] = IdentityMap()  # each model's step, once it has been judged


def install_keras(patches: Patches, keras: Any) -> None:
    hook_set.hook(patches, keras.Model, "make_train_function", _make_train_function)
    hook_set.hook(patches, keras.callbacks.CallbackList, "on_train_batch_end", _batch_end)
    hook_set.hook(patches, keras.callbacks.CallbackList, "on_epoch_end", _epoch_end)


def forget_callbacks() -> None:
    """Let Keras trace anew the steps that would go on calling back into Python."""
    with HOOKS.guard("resetting Keras's training step"):
        for model in _seen:
            traces = _traces(model.train_function)
            calls_back = any(functions.Trace.of(trace.graph).calls_back for trace in traces)
            if calls_back and not _obstacle(model, traces):
                model.train_function = None
    _seen.clear()


def _listeners(model: Any) -> list[Receiver]:
    def concerns(listener: Receiver) -> bool:
        if listener.names.of(model) is not None:
            return True
        weights = map(keras_compat.backend_variable, keras_compat.all_weights(model))
        return listener.names.concern(list(weights))

    return list(filter(concerns, HOOKS.listeners))


def _make_train_function(original: Original, model: Any, force: bool = False) -> Any:
    judged = _seen[model]() if model in _seen else None
    if force or judged is None or judged is not model.train_function:
        with HOOKS.guard("preparing Keras's training step"):
            force = _prepare(model) or force
    result = original(model, force)
    _seen[model] = weakref.ref(model.train_function)
    with HOOKS.guard("preparing Keras's training step"):
        _call_xla_directly(model)
    return result


def _call_xla_directly(model: Any) -> None:
    """Call the XLA step from Python, and not from an outer tf.function, as Keras does from 3.16.

    From inside another trace, a step must always give every tensor.
    """
    is_xla = type(model).make_train_function.__module__.startswith("keras.") and model.jit_compile
    if not (is_xla and model.steps_per_execution == 1 and HOOKS.patches and _listeners(model)):
        return
    if model.distribute_strategy is not compat.default_strategy():
        return
    for function in _functions(model.train_function):
        if _are_watched(compat.traces_of(function)) and not compat.asks_for_xla(function):
            compat.run_untraced(HOOKS.patches, function)


def _are_watched(traces: list[Any]) -> bool:
    return all(functions.Trace.of(trace.graph).watched for trace in traces)


def _prepare(model: Any) -> bool:
    """Tell the listeners of the model. Returns whether Keras must trace its step again."""
    for listener in HOOKS.listeners:
        listener.names.discover([model], is_fit=True)
    listeners = _listeners(model)
    traces = _traces(model.train_function)
    unseen = not _are_watched(traces)
    obstacle = unseen and listeners and _obstacle(model, traces)
    for listener in listeners:
        listener.steps.framework = FIT
        if model.run_eagerly and model.optimizer is not None:
            listener.steps.expect_optimizer(keras_compat.inner_optimizer(model.optimizer))
        if obstacle:
            listener.observer.warn(
                "traced",
                f"the training step of {model.name!r} was traced before watch, and tracing it "
                f"again would change training, because {obstacle}. It is not recorded. Call watch "
                "before the first fit, or compile the model again.",
            )
    return bool(unseen and listeners and not obstacle)


def _obstacle(model: Any, traces: list[Any]) -> str | None:
    """Why a new trace would not do what the old ones do."""
    if any(map(functions.draws_from_seeded_kernels, traces)):
        return "its seeded random ops would start over"
    if strategy.spans_workers(model.distribute_strategy):
        return "its all-reduces would no longer match those of a worker that did not"
    held = set(map(id, keras_compat.built_on(model.optimizer)))
    written = {id(handle) for trace in traces for handle in compat.written_captures(trace)}
    if not held:
        return None
    for weight in model.weights:
        moves = id(compat.handles(keras_compat.backend_variable(weight))[0]) in written
        is_held = id(weight) in held
        if moves == is_held and is_held != weight.trainable:
            return "layers were frozen or unfrozen after compile"
    return None


def _traces(step: Any) -> list[Any]:
    return [trace for function in _functions(step) for trace in compat.traces_of(function)]


def _functions(step: Any) -> list[Any]:
    """The tf.functions that a `train_function` is, or has in its closure."""
    if isinstance(step, compat.Function):
        return [step]
    if not inspect.isfunction(step):
        return []
    return [each for cell in step.__closure__ or () for each in _functions(cell.cell_contents)]


def _batch_end(original: Original, callbacks: Any, batch: int, logs: Any = None) -> Any:
    if any(listener.steps.recorded_last for listener in HOOKS.listeners):
        _log_metrics(callbacks.model, logs, always=False)
    return original(callbacks, batch, logs)


def _epoch_end(original: Original, callbacks: Any, epoch: int, logs: Any = None) -> Any:
    _log_metrics(callbacks.model, logs, always=True)
    return original(callbacks, epoch, logs)


def _log_metrics(model: Any, logs: dict[str, Any] | None, always: bool) -> None:
    with HOOKS.guard("reading Keras's metrics"):
        for listener in _listeners(model):
            if always or listener.steps.recorded_last:
                listener.log_metrics(logs)
