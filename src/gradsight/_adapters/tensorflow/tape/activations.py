"""Turns the calls of one backward pass into named tensors, and says which layers are missing."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from gradsight._adapters.keras import layers, recurrent
from gradsight._adapters.tensorflow.rnn import keras_loop
from gradsight._adapters.tensorflow.rnn.replay import through_time
from gradsight._adapters.tensorflow.tape.names import Names
from gradsight._adapters.tensorflow.tape.step_outputs import Backward, Call, Output, StepOutput
from gradsight._core.errors import listing
from gradsight._core.observer import Draft, Observer
from gradsight._core.tensors import INPUT, OUTPUT, TARGET, Array, Tensor


class Activations:
    def __init__(self, names: Names, observer: Observer) -> None:
        self._names, self._observer = names, observer
        self._reported: set[str] = set()

    def draft_of(self, step_output: StepOutput, note: Backward) -> Draft:
        draft = self._observer.draft()
        scale = float(step_output.scalars.get("scale", 1))
        named: dict[int, str] = {}
        for stem, call, outputs in self._in_forward_order(note):
            for output in outputs:
                name = named[id(output)] = stem + output.part
                if not self._observer.wants_name(name):
                    continue
                axis = output.feature_axis
                draft.add(Tensor(name, "activation", step_output.get(output.value), axis))
                if output.gradient is not None:
                    draft.add(
                        Tensor(
                            name, "activation_grad", step_output.get(output.gradient), axis, scale
                        )
                    )
                if call is not None:
                    inputs = [named[id(feed)] for feed in call.fed_by if id(feed) in named]
                    self._observer.describe(name, **_facts(call), inputs=inputs)
            if call and layers.is_a(call.subject, "RNN") and self._observer.wants_layer(stem):
                with self._observer.guard(f"following {stem!r} through time"):
                    for tensor in self._through_time(stem, call, step_output, scale):
                        draft.add(tensor)
        self._report_missing(note)
        return draft

    def _in_forward_order(self, note: Backward) -> Iterator[tuple[str, Call | None, list[Output]]]:
        """A model's call ends after those of its layers, so its input is moved ahead of them."""
        calls: Counter[str] = Counter()
        losses = sum(call.subject is TARGET for call in note.calls)
        waiting: list[tuple[str, Call | None, list[Output]]] = []
        for call in note.calls:
            if (name := self._name(call.subject)) is None:
                continue
            calls[name] += 1
            repeat = f"#{calls[name]}" if calls[name] > 1 else ""
            if is_root := self._names.is_root(call.subject):
                yield name + INPUT + repeat, None, call.inputs
                name += OUTPUT
            elif call.subject is TARGET and losses > 1:
                repeat = f":{calls[name] - 1}"
            waiting.append((name + repeat, call, [x for x in call.outputs if _is_named(x, call)]))
            if call.outermost or is_root:
                yield from waiting
                waiting = []
        yield from waiting

    def _through_time(
        self, name: str, call: Call, step_output: StepOutput, scale: float
    ) -> Iterator[Tensor]:
        layer, through = call.subject, None
        outputs = [output for output in call.outputs if not output.is_logits]
        given = tf.nest.map_structure(step_output.tensor, call.loop.given) if call.loop else {}
        if call.loop and call.loop.stacks:
            through = keras_loop.read(
                layer, tf.nest.map_structure(step_output.get, call.loop.stacks)
            )
        elif call.loop:
            results = [step_output.tensor(output.value) for output in outputs]
            upstream = [
                None if x.gradient is None else step_output.tensor(x.gradient) for x in outputs
            ]
            through = through_time(layer, given, call.loop.training, results, upstream)
        if through is None:
            self._observer.warn(
                f"time: {name}",
                f"the states of {name!r} are not recorded, because its steps cannot be run again "
                "as they were. Pad and mask ragged input, and let a custom cell draw random "
                "numbers only through Keras 3's seed generators or its dropout= arguments.",
            )
            return
        repeat = name.removeprefix(self._names.of(layer) or "")
        names = recurrent.state_names(
            layer.cell,
            name,
            count=lambda sizes: len(tf.nest.flatten(sizes)),
            name_of=lambda cell: f"{self._names.of(cell)}{repeat}",
        )
        mask = _mask(layer, given["mask"][0]) if given["mask"] else None
        for state, values, gradient in zip(names, *through, strict=True):
            self._observer.describe(state, type=type(layer).__name__, backwards=layer.go_backwards)
            yield Tensor(state, "state", values, mask=mask)
            if any(output.gradient is not None for output in outputs):
                yield Tensor(state, "state_grad", gradient, scale=scale, mask=mask)

    def _name(self, subject: Any) -> str | None:
        return subject if isinstance(subject, str) else self._names.of(subject)

    def _report_missing(self, note: Backward) -> None:
        reached = {
            self._name(call.subject)
            for call in note.calls
            if any(output.gradient is not None for output in call.outputs)
        }
        trained = [w for w, g in zip(note.weights, note.gradients, strict=True) if g is not None]
        missing = [name for name in map(self._names.owner, trained) if name not in reached]
        missing += map(self._name, note.hidden)
        wanted = [
            name for name in dict.fromkeys(missing) if name and self._observer.wants_name(name)
        ]
        if new := [name for name in wanted if name not in self._reported]:
            self._reported.update(new)
            self._observer.warn(
                f"not captured: {new}",
                f"the activations of {listing(new, 20)} are not captured, or not their gradients. "
                "A layer is out of the tape's sight inside tf.while_loop, tf.cond, "
                "tf.recompute_grad or a tf.function of its own, and when its weights are used "
                "without calling it. Weights and their gradients are still recorded. Call the "
                "layer directly under the tape, or mark its result with gs.tap.",
            )


def _mask(layer: Any, mask: Any) -> Array:
    """As (batch, time)."""
    real = np.asarray(mask, bool)
    return real.T if getattr(layer, "time_major", False) else real


def _facts(call: Call) -> dict[str, Any]:
    return call.facts if isinstance(call.subject, str) else layers.layer_facts(call.subject)


def _is_named(output: Output, call: Call) -> bool:
    """Logits belong to the head, and only where the loss has read them in place of its output."""
    return not output.is_logits or (
        output.gradient is not None and not layers.is_model(call.subject)
    )
