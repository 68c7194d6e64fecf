"""The calls that layers make of one another, kept until their tensors' values can be read.

A `Call` holds the tensors themselves, which may be symbolic. `wire` puts slots in their place, so
that a traced step can fill them each time that it runs. `add_calls` then makes the events.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np

from gradsight._capture.events import (
    Axes,
    BackwardPass,
    ForwardPass,
    LayerCall,
    next_turn,
    target_name,
)
from gradsight._capture.names import parts_of
from gradsight._core.facts import LossFacts
from gradsight._core.observer import Observer
from gradsight._core.tensors import INPUT, OUTPUT, TARGET, Values
from . import compat, layers, measures
from .names import Names


@dataclass(eq=False)
class Call:
    """A call of a layer, a tap (by its name) or a loss (`TARGET`). Tensors are keyed by part."""

    subject: Any
    outputs: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, Any] = field(default_factory=dict)  # its first argument
    arguments: Any = ()  # all of them, as they came
    facts: LossFacts | None = None
    keeps_inputs: bool = False  # it may be a whole model
    is_outermost: bool = False
    is_repeated: bool = False  # it is one of the time steps of a TimeDistributed
    loop: Any = None  # of a recurrent layer
    calls: list["Call"] = field(default_factory=list)  # that it made
    aliases: dict[int, Any] = field(default_factory=dict)  # by an output's id: what it stands for
    began: int = field(default_factory=next_turn)
    turn: int = 0
    is_in_inference: bool = False  # dropout or batch normalisation that was not told to train

    def end(self) -> None:
        """Give the call its turn, and put a shared layer's calls in the order they were written.

        A Functional model may run a shared layer's second call before its first.
        """
        self.turn = next_turn()
        for layer, places in compat.shared_calls(self.subject):
            calls = [call for call in self.calls if call.subject is layer]
            if len(calls) == len(places):
                written = [calls[places.index(place)] for place in sorted(places)]
                moved = [each for call in written for each in call.with_inner_calls()]
                for call, turn in zip(moved, sorted(each.turn for each in moved), strict=True):
                    call.turn = turn

    def note_mode(self, outer: Sequence["Call"]) -> None:
        """Set `is_in_inference`. Keras hands `training` down from outer calls, or earlier ones."""
        if layers.facts(self.subject).role in ("dropout", "batch_norm"):
            args, kwargs = self.arguments
            is_told = kwargs.get("training") is not None or len(args) > 1
            around = [] if is_told else [x for call in outer for x in (call, *call.calls)]
            given = (x for x in (self, *around) if x.arguments)
            flags = [measures.argument(x.subject, "training", *x.arguments) for x in given]
            self.is_in_inference = measures.is_in_inference(self.subject, flags)

    def with_inner_calls(self) -> list["Call"]:
        inner = (each for call in self.calls for each in call.with_inner_calls())
        return sorted([*inner, self], key=lambda call: call.turn)


@dataclass(eq=False)
class Output:
    """One tensor that a call took or gave. Its value and its gradient are slots."""

    part: str
    value: Any
    gradient: Any = None
    logits: "Output | None" = None  # behind a softmax or sigmoid, where the loss depends on them
    axes: Axes = field(default_factory=Axes)


@dataclass(eq=False)
class WiredCall:
    """A `Call` with slots for its tensors, and with the outputs of other calls that fed it."""

    subject: Any
    is_input: bool  # its outputs are what a model was given
    is_outermost: bool
    facts: LossFacts | None
    fed_by: list[Output]
    outputs: list[Output] = field(default_factory=list)
    loop: Any = None
    is_repeated: bool = False
    is_in_inference: bool = False
    is_causal: bool = False


def wire(
    calls: Iterable[Call], store: Callable[[Call, bool, str], Output]
) -> Iterator[tuple[Call, WiredCall]]:
    """In forward order. `store(call, is_input, part)` puts one of a call's tensors in a slot."""
    ends = [(call.turn, call, False) for call in calls]
    starts = [(call.began, call, True) for _, call, _ in ends if call.keeps_inputs]
    makers: dict[int, Output] = {}  # by the tensor's id

    def if_made(thing: Any) -> Any | None:
        return thing if id(thing) in makers else None

    for _, call, is_input in sorted(starts + ends, key=lambda entry: entry[0]):
        given = parts_of([call.inputs, call.arguments], if_made).values()
        feeds = {makers[id(tensor)]: _rank(tensor) for tensor in given}
        wired = WiredCall(call.subject, is_input, call.is_outermost, call.facts, list(feeds))
        wired.is_repeated, wired.is_in_inference = call.is_repeated, call.is_in_inference
        if call.arguments and layers.is_a(call.subject, "MultiHeadAttention"):
            flag = measures.argument(call.subject, "use_causal_mask", *call.arguments)
            wired.is_causal = flag is True
        if call.facts and call.facts.loss_kind in ("sparse", "categorical"):
            wired.facts = replace(call.facts, classes=_classes(call))
        for part, tensor in (call.inputs if is_input else call.outputs).items():
            output, rank = store(call, is_input, part), _rank(tensor)
            maker = makers.get(id(call.aliases.get(id(tensor), tensor)))
            like = maker or next((feed for feed in feeds if feeds[feed] == rank), output)
            output.axes = layers.axes(None if is_input else call.subject, rank, like.axes.feature)
            is_handed_on = is_input or call.calls
            makers[id(tensor)] = maker if maker and is_handed_on else output
            wired.outputs.append(output)
        yield call, wired


def add_calls(
    backward: BackwardPass,
    calls: list[WiredCall],
    names: Names,
    observer: Observer,
    read: Callable[[Any], Values | None],
) -> dict[WiredCall, LayerCall]:
    """Add the calls that have a name, with their gradients. `read` gives a slot's values."""
    whole, added = ForwardPass(observer), {}
    losses = [call for call in calls if call.subject is TARGET]
    sources: dict[Output, tuple[LayerCall, str]] = {}
    for call in calls:
        subject = call.subject
        name = subject if isinstance(subject, str) else names.of(subject)
        if subject is measures.MASK or name is None:
            continue
        if call.is_input and not names.is_root(subject):
            continue
        forward = ForwardPass(observer) if call.is_repeated else whole
        forward.is_replica, backward.forwards[forward] = call.is_repeated, None
        inputs = [sources[feed] for feed in call.fed_by if feed in sources]
        if call.is_input:
            event = forward.add_call(name + INPUT)
        elif subject is TARGET:
            name = target_name(losses.index(call), len(losses))
            event = forward.add_call(name, call.facts, inputs)
            if call.facts and call.facts.loss_kind == "sparse" and call.outputs:
                _keep_ids(event, read(call.outputs[0].value))
        elif isinstance(subject, str):
            event = forward.add_call(name)
        else:
            if names.is_root(subject):
                name += OUTPUT
            event = added[call] = forward.add_call(name, layers.facts(subject), inputs)
            _measure(event, call, calls, read)
            if observer.wants_layer(name):
                observer.describe_settings(name, layers.settings, subject)
        for output in call.outputs:
            sources[output] = event, output.part
            parts = {f"{output.part}:logits": output.logits, output.part: output}
            for part, slots in parts.items():
                if slots is None or not observer.wants_name(event.name + part):
                    continue
                if (values := read(slots.value)) is not None:
                    event.add_output(values, part, output.axes)
                    if (gradient := read(slots.gradient)) is not None:
                        backward.add_gradient(event, gradient, part)
    return added


def _measure(
    event: LayerCall, call: WiredCall, calls: list[WiredCall], read: Callable[[Any], Any]
) -> None:
    layer = call.subject
    if call.is_in_inference:
        event.measures += (partial(dict, measures.of_inference(layer)),)
    elif layers.is_a(layer, "Embedding"):
        # A cast hides what it was given. That may be the model's input, if there is just one.
        given = call.fed_by or [x for each in calls if each.is_input for x in each.outputs]
        if len(given) == 1 and len(getattr(ids := read(given[0].value), "shape", ())) == 2:
            _keep_ids(event, ids)
    elif layers.is_a(layer, "MultiHeadAttention"):
        inner = list(takewhile(_is_no_attention, reversed(calls[: calls.index(call)])))
        query, key, mask = (
            next((read(x.outputs[0].value) for x in inner if x.subject is part and x.outputs), None)
            for part in (*compat.projections(layer), measures.MASK)
        )
        if key is not None and layer.__class__.__module__.startswith(("keras.", "tf_keras.")):
            found = measures.of_attention(query, key, mask, call.is_causal)
            event.measures += (partial(dict, found),)


def _is_no_attention(call: WiredCall) -> bool:
    return not layers.is_a(call.subject, "MultiHeadAttention")


def _keep_ids(event: LayerCall, values: Values | None) -> None:
    if (ids := measures.as_ids(values)) is not None:
        event.ids = partial(np.asarray, ids)


def _classes(loss: Call) -> int | None:
    """How many classes the predictions have. Keras squeezes a last axis of 1 that targets lack."""
    shapes = [tuple(x.shape) for x in loss.inputs.values() if _rank(x) > 1]
    if len(shapes) != 1 or not isinstance(classes := shapes[0][-1], int):
        return None
    is_squeezed = classes == 1 and [_rank(x) for x in loss.outputs.values()] == [len(shapes[0]) - 1]
    is_dense = loss.facts and loss.facts.loss_kind == "categorical"
    return shapes[0][-2] if is_squeezed and is_dense and len(shapes[0]) > 2 else classes


def _rank(tensor: Any) -> int:
    shape = tensor.shape
    return (shape.rank or 0) if hasattr(shape, "rank") else len(shape)
