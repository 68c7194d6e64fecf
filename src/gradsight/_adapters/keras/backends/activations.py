"""Turns the calls of one pass into named tensors, and says what is missing."""

from collections import Counter
from collections.abc import Iterator

from gradsight._adapters.keras import layers
from gradsight._adapters.keras.backends import compat
from gradsight._adapters.keras.backends.notes import Call, Output
from gradsight._adapters.keras.names import Names
from gradsight._core.errors import listing
from gradsight._core.observer import Draft, Observer
from gradsight._core.tensors import INPUT, OUTPUT, TARGET, Tensor


class Activations:
    def __init__(self, names: Names, observer: Observer) -> None:
        self._names, self._observer = names, observer

    def draft_of(self, calls: list[Call], scale: float) -> Draft:
        draft = self._observer.draft()
        named: dict[Output, str] = {}
        hidden = []
        counts: Counter[str] = Counter()
        losses = sum(call.subject is TARGET for call in calls)
        for stem, call, outputs in self._in_forward_order(calls, counts):
            if call and call.subject is TARGET and losses > 1:
                stem = f"{TARGET}:{counts[TARGET] - 1}"
            for output in outputs:
                name = named[output] = stem + output.part
                if not self._observer.wants_name(name):
                    continue
                axis = output.feature_axis
                draft.add(Tensor(name, "activation", output.value.array(), axis))
                if output.gradient.tensor is not None:
                    draft.add(Tensor(name, "activation_grad", output.gradient.array(), axis, scale))
                if call:
                    is_layer = not isinstance(call.subject, str)
                    facts = layers.layer_facts(call.subject) if is_layer else call.facts
                    inputs = [named[feed] for feed in call.fed_by if feed in named]
                    self._observer.describe(name, **facts, inputs=inputs)
            if call and self._names.wants(call.subject):
                hidden += [] if outputs else [stem]
                self._report_limits(stem, call)
        if hidden:
            self._observer.warn(
                "not captured",
                f"the activations of {listing(hidden, 20)} are not captured. A layer is out of "
                "sight outside the loss's own computation, and on JAX inside scan, cond, remat or "
                "a jit of its own. Weights and their gradients are still recorded. Call the layer "
                "directly, or leave it out with exclude=.",
            )
        return draft

    def _in_forward_order(
        self, calls: list[Call], counts: Counter[str]
    ) -> Iterator[tuple[str, Call | None, list[Output]]]:
        for call in calls:
            subject = call.subject
            name = subject if isinstance(subject, str) else self._names.of(subject)
            if name is None:
                yield from self._in_forward_order(call.calls, counts)
                continue
            counts[name] += 1
            repeat = f"#{counts[name]}" if counts[name] > 1 else ""
            if self._names.is_root(subject):
                yield name + INPUT + repeat, None, call.inputs
                name += OUTPUT
            yield from self._in_forward_order(call.calls, counts)
            logits = [x.logits for x in call.outputs if x.logits and x.read_as_probability]
            yield name + repeat, call, [*logits, *call.outputs]

    def _report_limits(self, name: str, call: Call) -> None:
        is_tap = isinstance(call.subject, str) and call.subject is not TARGET
        if layers.is_a(call.subject, "RNN"):
            self._observer.warn(
                "time",
                f"the states of recurrent layers such as {name!r} are not recorded through time "
                f"on {compat.backend()}. Their outputs and gates are. For time profiles, run "
                "with KERAS_BACKEND=tensorflow.",
            )
        elif is_tap and compat.backend() == "jax":
            self._observer.warn(
                "taps",
                f"on JAX a tap such as {name!r} is recorded without its gradient. For that, pass "
                "the tensor through a keras.layers.Identity.",
            )
