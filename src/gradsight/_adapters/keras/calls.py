"""The calls that layers make of one another, kept until their tensors' values can be read.

A `Call` holds the tensors themselves, which may be symbolic. `wire` puts slots in their place, so
that a traced step can fill them each time that it runs. `add_calls` then makes the events.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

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
from . import compat, layers
from .names import Names


@dataclass(eq=False)
class Call:
    """Of a layer, a tap (by its name) or a loss (`TARGET`). Tensors are keyed by their parts."""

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

    def end(self) -> None:
        """A Functional model may run a shared layer's second call before its first."""
        self.turn = next_turn()
        for layer, places in compat.shared_calls(self.subject):
            calls = [call for call in self.calls if call.subject is layer]
            if len(calls) == len(places):
                written = [calls[places.index(place)] for place in sorted(places)]
                moved = [each for call in written for each in call.with_inner_calls()]
                for call, turn in zip(moved, sorted(each.turn for each in moved), strict=True):
                    call.turn = turn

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
    subject: Any
    is_input: bool  # its outputs are what a model was given
    is_outermost: bool
    facts: LossFacts | None
    fed_by: list[Output]
    outputs: list[Output] = field(default_factory=list)
    loop: Any = None
    is_repeated: bool = False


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
        wired.is_repeated = call.is_repeated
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
        if name is None or (call.is_input and not names.is_root(subject)):
            continue
        forward = ForwardPass(observer) if call.is_repeated else whole
        forward.is_replica, backward.forwards[forward] = call.is_repeated, None
        inputs = [sources[feed] for feed in call.fed_by if feed in sources]
        if call.is_input:
            event = forward.add_call(name + INPUT)
        elif subject is TARGET:
            event = forward.add_call(
                target_name(losses.index(call), len(losses)), call.facts, inputs
            )
        elif isinstance(subject, str):
            event = forward.add_call(name)
        else:
            name += OUTPUT if names.is_root(subject) else ""
            event = added[call] = forward.add_call(name, layers.facts(subject), inputs)
        for output in call.outputs:
            sources[output] = event, output.part
            parts = {f"{output.part}:logits": output.logits, output.part: output}
            for part, slots in parts.items():
                wanted = slots and observer.wants_name(event.name + part)
                if slots and wanted and (values := read(slots.value)) is not None:
                    event.add_output(values, part, output.axes)
                    if (gradient := read(slots.gradient)) is not None:
                        backward.add_gradient(event, gradient, part)
    return added


def _rank(tensor: Any) -> int:
    shape = tensor.shape
    return (shape.rank or 0) if hasattr(shape, "rank") else len(shape)
