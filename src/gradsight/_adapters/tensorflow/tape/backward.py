"""Adds the layers' outputs as further sources to the step's own `tape.gradient` call."""

import weakref
from contextlib import nullcontext
from typing import Any

import tensorflow as tf

from gradsight._adapters.keras import compat as keras_compat
from gradsight._adapters.keras import layers
from gradsight._adapters.keras.calls import Call, Output, wire
from gradsight._adapters.keras.names import is_plain_layer
from gradsight._capture.patches import Original, Patches
from gradsight._core.errors import listing
from gradsight._core.identity import IdentityMap
from gradsight._core.tensors import TARGET
from ..distribute import replicas
from ..rnn import keras_loop
from . import compat, forward, forward_log, functions, hook_set, norms, samples
from .examining import Recipe
from .forward import TapeLog, this_thread
from .hook_set import HOOKS
from .step_outputs import BackwardNote, Loop, Place, StepOutput

awaiting_update: IdentityMap[None] = IdentityMap()  # weights whose gradient no optimizer has taken
# Weak, since a note leads to its model, and that to the trace which holds the gradient.
_origins: IdentityMap["weakref.ref[BackwardNote]"] = IdentityMap()

_ONLY_TENSORS = (
    "Its gradients are taken with respect to tensors, and to bind a name to a new tensor, as in "
    "w = w - rate * gradient, cannot be followed. Make w a tf.Variable, and call w.assign_sub."
)


def install(patches: Patches) -> None:
    hook_set.hook(patches, tf.GradientTape, "gradient", _gradient)


def origin_of(gradient: Any) -> BackwardNote | None:
    """The backward pass that gave this very tensor."""
    return _origins[gradient]() if gradient in _origins else None


def as_weight(source: Any) -> Any | None:
    variable = keras_compat.backend_variable(source)
    return variable if isinstance(variable, tf.Variable) else None


def _gradient(
    original: Original,
    tape: Any,
    target: Any,
    sources: Any,
    output_gradients: Any = None,
    unconnected_gradients: Any = tf.UnconnectedGradients.NONE,
) -> Any:
    log = forward.logs.get(tape)
    if log is None or this_thread.unseen:
        return original(tape, target, sources, output_gradients, unconnected_gradients)

    if log.forward_log:
        log.forward_log.latest = forward_log.this_thread.unused = None
    note, extras, extra_gradients, full = None, [], [], False
    with HOOKS.guard("preparing a backward pass"):
        note = _note_for(tape, log, target, sources)
        full = note is not None and functions.needs_tensors(note)
        extras = _extra_sources(log) if full else []

    missing: list[str] = []  # types of op that have no gradient function
    forgiving = compat.forgiving_missing_gradients(missing) if log.widened else nullcontext()
    # An enclosing tape would have to differentiate the lists that a loop is given.
    may_tap = note is not None and not note.enclosed
    recurrent = [call.loop for call in log.calls if call.loop]
    with forward.unseen(), forgiving, keras_loop.tapping(recurrent, may_tap):
        if extras:
            given, extra_gradients = original(tape, target, [sources, extras], output_gradients)
        else:
            given = original(tape, target, sources, output_gradients, unconnected_gradients)
    if compat.is_fresh(tape):
        del forward.logs[tape]

    with HOOKS.guard("reading a backward pass"), compat.stop_recording():
        _warn_of_missing_gradients(missing)
        if note is not None:
            gradients = _register_gradients(note, sources, given)
            this_thread.unconnected = None if note.reached else tf.nest.flatten(target)[0]
            step_output = _light_output(note, log, target, output_gradients, gradients)
            if full:
                with HOOKS.guard("reading a backward pass"):  # the loss survives a failure here
                    by_id = dict(zip(map(id, extras), extra_gradients, strict=True))
                    step_output = _full_output(step_output, note, log, gradients, by_id)
            functions.send(step_output)
    if extras and tf.UnconnectedGradients(unconnected_gradients) is tf.UnconnectedGradients.ZERO:
        # Asked of the tape, zeros would also stand in for the gradients that it cannot reach.
        given = _with_zeros(sources, given)
    return given


def _with_zeros(sources: Any, gradients: Any) -> Any:
    pairs = zip(tf.nest.flatten(sources), tf.nest.flatten(gradients), strict=True)
    flat = [tf.zeros_like(source) if gradient is None else gradient for source, gradient in pairs]
    return tf.nest.pack_sequence_as(gradients, flat)


def _note_for(tape: Any, log: TapeLog, target: Any, sources: Any) -> BackwardNote | None:
    weights = [w for w in map(as_weight, tf.nest.flatten(sources)) if w is not None]
    if not weights and log.graph is None:
        for listener in HOOKS.listeners:
            listener.steps.suspect(_ONLY_TENSORS)
    if not weights or log.graph is not functions.current_graph() or replicas.out_of_reach():
        return None
    _, token = log.targets.setdefault(id(target), (target, object()))
    is_enclosed = any(other is not tape for other in this_thread.tapes)
    return BackwardNote(weights, log.token, token, is_enclosed)


def _extra_sources(log: TapeLog) -> list[Any]:
    values = [
        value
        for call in log.calls
        if call.subject is not TARGET
        for output in call.outputs.values()
        for value in (forward.carrier(output), keras_compat.logits_of(output))
        if value is not None and forward.has_gradient(value)
    ]
    return list({id(value): value for value in values}.values())


def _light_output(
    note: BackwardNote, log: TapeLog, target: Any, output_gradients: Any, gradients: list[Any]
) -> StepOutput:
    """What every step sends, recorded or not: the loss, probes, norms, and a recipe's values."""
    scalars = _scalars(log, target, output_gradients)
    step_output = StepOutput(note, scalars, samples.probed(note.weights, gradients))
    with HOOKS.guard("taking the gradient's norm"):
        step_output.extras[norms.OWN] = norms.halved_squares(gradients)
    if log.forward_log:
        with HOOKS.guard("noting how to take a pass again"):
            loss = next((x.loss for x in log.scales if x.scaled is target), target)
            recipe = Recipe.of(log.forward_log, (loss, output_gradients), note.weights, gradients)
            step_output.extras |= recipe.symbolic()
            note.recipe = recipe
    return step_output


def _scalars(log: TapeLog, target: Any, output_gradients: Any) -> dict[str, Any]:
    scalars: dict[str, Any] = {}
    if log.scales:
        scaled, scale, loss = next((x for x in log.scales if x.scaled is target), log.scales[-1])
        scalars["scale"] = scale
        if scaled is target:  # in float16 it overflows though the loss is finite
            target = _wide(loss) * _wide(scale)
    terms = tf.nest.flatten(target)
    seeds = [None] * len(terms) if output_gradients is None else tf.nest.flatten(output_gradients)
    if not any(term.dtype.is_complex for term in terms):
        # A pass from given gradients differentiates the sum of the products with them.
        pairs = zip(terms, seeds, strict=True)
        terms = [_total(x if seed is None else _wide(x) * _wide(seed)) for x, seed in pairs]
        scalars["loss"] = terms[0] if len(terms) == 1 else tf.add_n(list(map(_wide, terms)))
    return scalars


def _total(term: Any) -> Any:
    if isinstance(term, tf.Tensor) and term.shape.rank == 0:
        return term
    return tf.reduce_sum(_wide(term))


def _wide(term: Any) -> Any:
    return tf.cast(term, tf.float64)


def _register_gradients(note: BackwardNote, sources: Any, given: Any) -> list[Any]:
    """Remember which weights the pass reached, for their update. Returns their gradients."""
    pairs = zip(tf.nest.flatten(sources), tf.nest.flatten(given), strict=True)
    gradients = [gradient for source, gradient in pairs if as_weight(source) is not None]
    reached = [pair for pair in zip(note.weights, gradients, strict=True) if pair[1] is not None]
    note.reached = frozenset(id(weight) for weight, _ in reached)
    awaiting_update.update((weight, None) for weight in note.weights)
    _origins.update((gradient, weakref.ref(note)) for _, gradient in reached)
    samples.choose_probes(note.weights, gradients)
    return gradients


def _full_output(
    light: StepOutput,
    note: BackwardNote,
    log: TapeLog,
    gradients: list[Any],
    found: dict[int, Any],
) -> StepOutput:
    """The light output plus a recorded step's tensors. `found` has gradients by a tensor's id."""
    step_output = StepOutput(note, light.scalars, light.probes, light.extras)
    put = step_output.put
    note.gradients = [None if gradient is None else put(gradient) for gradient in gradients]
    note.hidden = list(log.hidden)

    def gradient_of(value: Any) -> Place | None:
        gradient = found.get(id(forward.carrier(value)))
        if gradient is not None and isinstance(value, tf.SparseTensor):
            gradient = value.with_values(tf.convert_to_tensor(gradient))
        return None if gradient is None else put(gradient)

    def store(call: Call, is_input: bool, part: str) -> Output:
        if is_input:
            return Output(part, put(call.inputs[part]))
        output = Output(part, put(value := call.outputs[part]), gradient_of(value))
        # Logits belong to the head, and only where the loss has read them in place of its output.
        logits = keras_compat.logits_of(value)
        is_layer = not (call.subject is TARGET or layers.is_model(call.subject))
        if output.gradient is None and id(logits) in found and is_layer:
            gradient = gradient_of(logits)
            output.logits = None if gradient is None else Output(part, put(logits), gradient)
        return output

    for call in log.calls:
        is_root = any(each.names.is_root(call.subject) for each in HOOKS.listeners)
        call.keeps_inputs = is_root or (call.is_outermost and not is_plain_layer(call.subject))
    for call, wired in wire(log.calls, store):
        if (loop := call.loop) and not wired.is_input:
            given = {"mask": loop.given["mask"]} if loop.stacks else loop.given
            wired.loop = Loop(tf.nest.map_structure(put, given), loop.training)
            wired.loop.stacks = loop.stacks and tf.nest.map_structure(put, loop.stacks)
        note.calls.append(wired)
    return step_output


def _warn_of_missing_gradients(op_types: list[str]) -> None:
    if op_types:
        hook_set.warn(
            "no gradient function",
            f"TensorFlow has no gradient for {listing(dict.fromkeys(op_types))}, so whatever comes "
            "before gets none. If that is only preprocessing, leave its layers out with exclude=.",
        )
