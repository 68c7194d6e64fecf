"""Adds a backward pass's layers to its event, with the states of the recurrent ones."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from gradsight._adapters.keras import layers
from gradsight._adapters.keras.calls import WiredCall, add_calls
from gradsight._capture.assembler import StepAssembler
from gradsight._capture.events import BackwardPass
from gradsight._core.facts import LayerFacts
from gradsight._core.tensors import Tensor
from ..rnn import keras_loop
from ..rnn.replay import through_time
from .names import Names
from .step_outputs import BackwardNote, StepOutput, Through


def add_activations(
    backward: BackwardPass, step_output: StepOutput, names: Names, steps: StepAssembler
) -> None:
    note, observer = step_output.note, steps.observer
    assert isinstance(note, BackwardNote)

    def read(place: Any) -> Any:
        return None if place is None else step_output.values(place)

    events = add_calls(backward, note.calls, names, observer, read)
    for call, event in events.items():
        if layers.is_a(call.subject, "RNN") and observer.wants_layer(event.name):
            with observer.guard(f"following {event.name!r} through time"):
                for tensor in _states(event.name, call, step_output, names, steps):
                    backward.draft_of(event).add(tensor)
    reached = {names.of(call.subject) for call in events if _has_gradient(call)}
    trained = (w for w, g in zip(note.weights, note.gradients, strict=True) if g is not None)
    owners = (weight.facts.layer for weight in map(names.weight, trained) if weight)
    unreached = (owner for owner in owners if owner not in reached)
    hidden = (each if isinstance(each, str) else names.of(each) for each in note.hidden)
    backward.hidden += filter(None, [*unreached, *hidden])


def _has_gradient(call: WiredCall) -> bool:
    return any(output.gradient is not None or output.logits for output in call.outputs)


def _states(
    name: str, call: WiredCall, step_output: StepOutput, names: Names, steps: StepAssembler
) -> Iterator[Tensor]:
    layer, scale = call.subject, float(step_output.scalars.get("scale", 1))
    if (through := _through(call, step_output)) is None:
        steps.observer.warn(
            f"time: {name}",
            f"the states of {name!r} are not recorded, because its steps cannot be run again "
            "as they were. Pad and mask ragged input, and let a custom cell draw random "
            "numbers only through Keras 3's seed generators or its dropout= arguments.",
        )
        return
    repeat = name.removeprefix(names.of(layer) or "")
    states = layers.state_names(
        layer.cell,
        name,
        count=lambda sizes: len(tf.nest.flatten(sizes)),
        name_of=lambda cell: f"{names.of(cell)}{repeat}",
    )
    mask = None
    if places := call.loop.given["mask"]:
        mask = np.asarray(step_output.tensor(places[0]), bool)
        mask = mask.T if getattr(layer, "time_major", False) else mask
    facts = LayerFacts(type(layer).__name__, "recurrent", backwards=layer.go_backwards)
    for state, values, gradient in zip(states, *through, strict=True):
        steps.describe(state, facts)
        yield Tensor(state, "state", values, mask=mask)
        if _has_gradient(call):
            yield Tensor(state, "state_grad", gradient, scale=scale, mask=mask)


def _through(call: WiredCall, step_output: StepOutput) -> Through | None:
    """A recurrent layer's states, from its backward loop or else a side pass. None if neither."""
    layer, loop, tensor = call.subject, call.loop, step_output.tensor
    if loop is None:
        return None
    if loop.stacks:
        return keras_loop.read(layer, tf.nest.map_structure(step_output.get, loop.stacks))
    results = [tensor(output.value) for output in call.outputs]
    upstream = [None if x.gradient is None else tensor(x.gradient) for x in call.outputs]
    given = tf.nest.map_structure(tensor, loop.given)
    return through_time(layer, given, loop.training, results, upstream)
