"""Reads the weights before and after an optimizer, or an assignment by hand, changes them."""

import gc
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import tensorflow as tf

from gradsight._adapters.keras import compat as keras_compat
from gradsight._capture.patches import Original, Patches, temporarily
from ..distribute import replicas
from . import backward, clipping, compat, forward, functions, hook_set, norms, samples
from .hook_set import HOOKS
from .step_outputs import BackwardNote, StepOutput, UpdateNote

_ASSIGNMENTS = "assign", "assign_add", "assign_sub", "scatter_add", "scatter_sub", "scatter_update"
_ND_ASSIGNMENTS = "scatter_nd_add", "scatter_nd_sub", "scatter_nd_update"


class _Thread(threading.local):
    updating = False  # optimizers wrap one another, and only the outermost call is the step


_this_thread = _Thread()


def install(patches: Patches) -> None:
    hook_set.hook(patches, tf.compat.v1.train.Optimizer, "apply_gradients", _apply_gradients)
    for variable in (compat.ResourceVariable, compat.BaseVariable):
        for method in (*_ASSIGNMENTS, *_ND_ASSIGNMENTS):
            hook_set.hook(patches, variable, method, partial(_assign, method))
    for method in _ASSIGNMENTS:
        hook_set.hook(patches, compat.DistributedVariable, method, _assign_mirrored)


def install_keras(patches: Patches, keras: Any) -> None:
    for optimizer, method in _update_methods_of(keras):
        hook_set.hook(patches, optimizer, method, _apply if method == "apply" else _apply_gradients)
        for scaling in filter(partial(hasattr, optimizer), ("scale_loss", "get_scaled_loss")):
            hook_set.hook(patches, optimizer, scaling, _scale_loss)


def update_methods() -> list[tuple[type, str]]:
    """Each class of optimizer, with the method that all its updates go through."""
    of_keras = (pair for keras in keras_compat.flavours() for pair in _update_methods_of(keras))
    return [(tf.compat.v1.train.Optimizer, "apply_gradients"), *of_keras]


def living_optimizers() -> list[Any]:
    classes = tuple(owner for owner, _ in update_methods())
    made = (thing for thing in gc.get_objects() if issubclass(type(thing), classes))
    return list({id(x): x for x in map(keras_compat.inner_optimizer, made)}.values())


def _update_methods_of(keras: Any) -> list[tuple[type, str]]:
    optimizers = keras.optimizers
    if keras.__name__ == "keras":
        return [(optimizers.Optimizer, "apply"), (optimizers.LossScaleOptimizer, "apply")]
    scalers = keras.mixed_precision.LossScaleOptimizer.__subclasses__()
    classes = optimizers.Optimizer, optimizers.legacy.Optimizer, *scalers
    return [(optimizer, "apply_gradients") for optimizer in classes]


def _scale_loss(original: Original, optimizer: Any, loss: Any) -> Any:
    scaled = original(optimizer, loss)
    if forward.this_thread.tapes and scaled is not loss and not callable(loss):
        with HOOKS.guard("reading the loss scale"), compat.stop_recording():
            scale = original(optimizer, tf.ones([]))
            for log in forward.open_logs():
                log.scales.append(forward.ScaledLoss(scaled, scale, loss))
    return scaled


def _apply(original: Original, optimizer: Any, grads: Any, trainable_variables: Any = None) -> Any:
    variables = None if trainable_variables is None else list(trainable_variables)
    pairs = zip(grads, variables or keras_compat.built_on(optimizer), strict=False)
    return _observe(optimizer, list(pairs), lambda: original(optimizer, grads, variables))


def _apply_gradients(
    original: Original, optimizer: Any, grads_and_vars: Any, *args: Any, **kwargs: Any
) -> Any:
    pairs = list(grads_and_vars)
    counter = None
    if isinstance(optimizer, tf.compat.v1.train.Optimizer):
        counter = args[0] if args else kwargs.get("global_step")
    update = partial(original, optimizer, pairs, *args, **kwargs)
    return _observe(optimizer, pairs, update, counter, _sums_replicas(update))


def _sums_replicas(update: "partial[Any]") -> bool:
    """Whether the optimizer is left to sum the replicas' gradients."""
    if replicas.under_way() is None:
        return True
    names = inspect.signature(update.func).parameters
    given = dict(zip(names, update.args, strict=False)) | update.keywords
    skips = given.get("skip_gradients_aggregation", False)
    return not skips and given.get("experimental_aggregate_gradients", True)


def _assign(method: str, original: Original, variable: Any, *args: Any, **kwargs: Any) -> Any:
    if variable not in backward.awaiting_update or _is_updating():
        return original(variable, *args, **kwargs)
    descent = None
    if samples.is_probe(variable) and args and not hook_set.out_of_reach():
        with HOOKS.guard("reading an assignment"), compat.stop_recording():
            descent = _descent(method, variable, args[0])
    return _observe(None, [(descent, variable)], lambda: original(variable, *args, **kwargs))


def _descent(method: str, variable: Any, given: Any) -> Any | None:
    """What an assignment takes off the variable, which by hand stands for the applied gradient."""
    if not method.startswith("assign"):
        return None
    given = tf.convert_to_tensor(keras_compat.backend_variable(given), variable.dtype)
    if method == "assign":
        return variable.read_value() - given
    return given if method == "assign_sub" else -given


def _assign_mirrored(original: Original, variable: Any, *args: Any, **kwargs: Any) -> Any:
    if variable in backward.awaiting_update:
        hook_set.warn(
            "replicas: by hand",
            "weights of a tf.distribute strategy are updated by hand, which is not recorded. "
            "Apply their gradients with an optimizer.",
            [variable],
        )
    return original(variable, *args, **kwargs)


def _observe(
    optimizer: Any | None,
    pairs: Sequence[tuple[Any, Any]],
    update: Callable[[], Any],
    counter: Any = None,
    sums_replicas: bool = True,
) -> Any:
    if _is_updating() or hook_set.out_of_reach() or replicas.out_of_reach():
        return update()
    step_output = None
    with HOOKS.guard("reading the weights before an update"), compat.stop_recording():
        step_output = _before(optimizer, pairs, counter, sums_replicas)
        if HOOKS.op_log and tf.executing_eagerly():
            given = [(None if optimizer is None else g, variable) for g, variable in pairs]
            HOOKS.op_log.begin_update(keras_compat.inner_optimizer(optimizer), given)
    if optimizer is not None and step_output and all(gradient is None for gradient, _ in pairs):
        step = optimizer, step_output.note.weights, forward.this_thread.unconnected
        HOOKS.broadcast("explaining a step", lambda each: each.explain_no_gradient(*step))
    with _updating():
        result = update()
    if step_output is not None:
        with HOOKS.guard("reading the weights after an update"), compat.stop_recording():
            with HOOKS.guard("reading the weights after an update"):
                _after(step_output)
            functions.send(step_output)
    return result


def pretend_to_apply(gradients: Sequence[Any], weights: Sequence[Any]) -> None:
    """End a replayed step, which moves nothing."""
    pairs = list(zip(gradients, weights, strict=True))
    _observe(tf.compat.v1.train.GradientDescentOptimizer(0.0), pairs, lambda: None)


def _is_updating() -> bool:
    run = replicas.this_thread.run
    return _this_thread.updating or bool(run and run.is_part_of_update)


@contextmanager
def _updating() -> Iterator[None]:
    run, replica = replicas.this_thread.run, replicas.this_thread.replica
    busy = run.updating if run else set()
    with temporarily(_this_thread, updating=True), ExitStack() as afterwards:
        busy.add(replica)
        afterwards.callback(busy.discard, replica)
        yield


def _before(
    optimizer: Any | None, pairs: Sequence[tuple[Any, Any]], counter: Any, sums_replicas: bool
) -> StepOutput:
    weights = [keras_compat.backend_variable(variable) for _, variable in pairs]
    note = UpdateNote(optimizer, weights, sums_replicas=sums_replicas)
    step_output = StepOutput(note)
    gradients, run = [gradient for gradient, _ in pairs], replicas.under_way()
    # Across workers only the gradients as handed are summed, so the unclipped have no total.
    if not (run and run.spans_workers and sums_replicas):
        gradients = list(map(clipping.unclipped, gradients))
    if optimizer is not None:
        for weight in weights:
            backward.awaiting_update.pop(weight, None)
        with HOOKS.guard("reading the optimizer's settings"):
            step_output.scalars = _optimizer_scalars(optimizer, counter)
    with HOOKS.guard("reading the weights before an update"):  # the count survives a failure here
        note.sources = _sources(gradients)
        if note.sources:
            functions.drop_probes(note.sources)
        else:
            step_output.probes = samples.probed(weights, gradients)
        if optimizer is not None and replicas.under_way() is None:
            is_scaled = keras_compat.takes_scaled_gradients(optimizer)
            scale = step_output.scalars.get("loss_scale") if is_scaled else None
            is_direct = bool(note.sources)
            step_output.extras = norms.of_update(optimizer, pairs, gradients, is_direct, scale)
        if functions.needs_tensors(note):
            put = step_output.put
            # A read is a reference. The update then copies on write, and leaves us the old values.
            before = [put(weight.read_value()) for weight in weights if replicas.is_first()]
            handed = [None] * len(weights) if optimizer is None else gradients
            note.gradients = [None if g is None else put(_as_tensor(g)) for g in handed]
            note.before = before
    return step_output


def _sources(gradients: Sequence[Any]) -> list[BackwardNote]:
    """The passes that gave these gradients. Empty unless each came straight from a tape."""
    found = [backward.origin_of(gradient) for gradient in gradients if gradient is not None]
    return list({id(note): note for note in found if note}.values()) if all(found) else []


def _after(step_output: StepOutput) -> None:
    note = step_output.note
    assert isinstance(note, UpdateNote)
    if "loss_scale" in step_output.scalars:
        step_output.scalars["next_loss_scale"] = _loss_scale(note.optimizer)
    if note.before:
        note.after = [step_output.put(weight.read_value()) for weight in note.weights]


def _optimizer_scalars(optimizer: Any, counter: Any) -> dict[str, Any]:
    if isinstance(optimizer, tf.compat.v1.train.Optimizer):
        scalars = {"learning_rate": compat.v1_learning_rate(optimizer), "counter": counter}
    else:
        scalars = {
            "learning_rate": keras_compat.learning_rate(optimizer),
            "counter": keras_compat.batch_counter(optimizer),
            "loss_scale": _loss_scale(optimizer),
        }
    return {name: _as_tensor(value) for name, value in scalars.items() if value is not None}


def _loss_scale(optimizer: Any) -> Any | None:
    if not keras_compat.scales_loss(optimizer):
        return None
    scale = getattr(optimizer, "scale_loss", None) or optimizer.get_scaled_loss
    return scale(tf.ones([]))


def _as_tensor(value: Any) -> Any:
    if isinstance(value, tf.IndexedSlices | tf.Tensor):
        return value
    if isinstance(value, float):
        return tf.constant(value, tf.float64)
    return tf.convert_to_tensor(keras_compat.backend_variable(value))
