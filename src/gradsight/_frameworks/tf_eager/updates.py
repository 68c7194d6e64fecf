"""Reads the weights before and after an optimizer, or an assignment by hand, changes them."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from gradsight._core.patches import Patches
from gradsight._frameworks.keras import private as keras_private
from gradsight._frameworks.tf_eager import audience, backward, forward, functions, oplog, private
from gradsight._frameworks.tf_eager.parcels import Parcel, Update

_ASSIGNMENTS = [
    *("assign", "assign_add", "assign_sub"),
    *(f"scatter_{how}" for how in ("add", "sub", "update", "nd_add", "nd_sub", "nd_update")),
]


class _Thread(threading.local):
    updating = False  # optimizers wrap one another, and only the outermost call is the step


_this_thread = _Thread()


def install(patches: Patches) -> None:
    audience.hook(patches, tf.compat.v1.train.Optimizer, "apply_gradients", _apply_gradients)
    for variable in (private.ResourceVariable, private.BaseVariable):
        for method in _ASSIGNMENTS:
            audience.hook(patches, variable, method, _assign)


def install_keras(patches: Patches, keras: Any) -> None:
    for optimizer, method in _update_methods_of(keras):
        audience.hook(patches, optimizer, method, _apply if method == "apply" else _apply_gradients)
        for scaling in filter(partial(hasattr, optimizer), ("scale_loss", "get_scaled_loss")):
            audience.hook(patches, optimizer, scaling, _scale_loss)


def update_methods() -> list[tuple[type, str]]:
    """Each class of optimizer, with the method that all its updates go through."""
    of_keras = (pair for keras in keras_private.flavours() for pair in _update_methods_of(keras))
    return [(tf.compat.v1.train.Optimizer, "apply_gradients"), *of_keras]


def _update_methods_of(keras: Any) -> list[tuple[type, str]]:
    optimizers = keras.optimizers
    if keras.__name__ == "keras":
        return [(optimizers.Optimizer, "apply"), (optimizers.LossScaleOptimizer, "apply")]
    scalers = keras.mixed_precision.LossScaleOptimizer.__subclasses__()
    classes = optimizers.Optimizer, optimizers.legacy.Optimizer, *scalers
    return [(optimizer, "apply_gradients") for optimizer in classes]


def _scale_loss(original: Callable[..., Any], optimizer: Any, loss: Any) -> Any:
    scaled = original(optimizer, loss)
    if forward.this_thread.tapes and scaled is not loss and not callable(loss):
        with audience.guard("reading the loss scale"), private.stop_recording():
            scale = original(optimizer, tf.ones([]))
            for log in forward.open_logs():
                log.scales.append((scaled, scale))
    return scaled


def _apply(
    original: Callable[..., Any], optimizer: Any, grads: Any, trainable_variables: Any = None
) -> Any:
    variables = None if trainable_variables is None else list(trainable_variables)
    pairs = zip(grads, variables or keras_private.built_on(optimizer), strict=False)
    return _observe(optimizer, list(pairs), lambda: original(optimizer, grads, variables))


def _apply_gradients(
    original: Callable[..., Any], optimizer: Any, grads_and_vars: Any, *args: Any, **kwargs: Any
) -> Any:
    pairs = list(grads_and_vars)
    counter = None
    if isinstance(optimizer, tf.compat.v1.train.Optimizer):
        counter = args[0] if args else kwargs.get("global_step")
    return _observe(optimizer, pairs, lambda: original(optimizer, pairs, *args, **kwargs), counter)


def _assign(original: Callable[..., Any], variable: Any, *args: Any, **kwargs: Any) -> Any:
    if variable not in backward.awaiting_update:
        return original(variable, *args, **kwargs)
    return _observe(None, [(None, variable)], lambda: original(variable, *args, **kwargs))


def _observe(
    optimizer: Any | None,
    pairs: Sequence[tuple[Any, Any]],
    update: Callable[[], Any],
    counter: Any = None,
) -> Any:
    if _this_thread.updating or audience.out_of_reach() or backward.in_one_of_many_replicas():
        return update()
    parcel = None
    with audience.guard("reading the weights before an update"), private.stop_recording():
        parcel = _before(optimizer, pairs, counter)
        if oplog.current and tf.executing_eagerly():
            oplog.current.begin_update(keras_private.inner_optimizer(optimizer), pairs)
    _this_thread.updating = True
    try:
        result = update()
    finally:
        _this_thread.updating = False
    if parcel is not None:
        with audience.guard("reading the weights after an update"), private.stop_recording():
            _after(parcel)
            functions.send(parcel)
    return result


def _before(optimizer: Any | None, pairs: Sequence[tuple[Any, Any]], counter: Any) -> Parcel:
    weights = [keras_private.backend_variable(variable) for _, variable in pairs]
    gradients = [gradient for gradient, _ in pairs]
    sources = {backward.origins.get(gradient) for gradient in gradients if gradient is not None}
    note = Update(optimizer, weights, sources.pop() if len(sources) == 1 else None)
    parcel = Parcel(note)
    if optimizer is not None:
        for weight in weights:
            backward.awaiting_update.pop(weight, None)
        parcel.scalars = _optimizer_scalars(optimizer, counter)
    if functions.needs_tensors(note):
        # A read is a reference. The update then copies on write, and leaves the old values to us.
        note.before = [parcel.put(weight.read_value()) for weight in weights]
        note.gradients = [None if g is None else parcel.put(_as_tensor(g)) for g in gradients]
    return parcel


def _after(parcel: Parcel) -> None:
    note = parcel.note
    assert isinstance(note, Update)
    if note.before:
        note.after = [parcel.put(weight.read_value()) for weight in note.weights]
    if "loss_scale" in parcel.scalars:
        parcel.scalars["next_loss_scale"] = _loss_scale(note.optimizer)


def _optimizer_scalars(optimizer: Any, counter: Any) -> dict[str, Any]:
    if isinstance(optimizer, tf.compat.v1.train.Optimizer):
        scalars = {"learning_rate": private.v1_learning_rate(optimizer), "counter": counter}
    else:
        scalars = {
            "learning_rate": keras_private.learning_rate(optimizer),
            "counter": keras_private.batch_counter(optimizer),
            "loss_scale": _loss_scale(optimizer),
        }
    return {name: _as_tensor(value) for name, value in scalars.items() if value is not None}


def _loss_scale(optimizer: Any) -> Any | None:
    wraps = keras_private.inner_optimizer(optimizer) is not optimizer
    if not (wraps or getattr(optimizer, "loss_scale_factor", None)):
        return None
    scale = getattr(optimizer, "scale_loss", None) or optimizer.get_scaled_loss
    return scale(tf.ones([]))


def _as_tensor(value: Any) -> Any:
    if isinstance(value, tf.IndexedSlices | tf.Tensor):
        return value
    if isinstance(value, float):
        return tf.constant(value, tf.float64)
    return tf.convert_to_tensor(keras_private.backend_variable(value))
