"""What an adapter says: this layer gave this tensor, this backward pass ran, this update was made.

Tensors go by name. An output or its gradient is reduced to a draft at once, so the framework may
overwrite or free it as soon as the call returns.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple, SupportsFloat

from gradsight._core.facts import LayerFacts, LossFacts, OptimizerFacts, WeightFacts
from gradsight._core.measures import Measures
from gradsight._core.observer import Again, Draft, MicroBatch, Observer
from gradsight._core.ops import OpGraph
from gradsight._core.tensors import TARGET, Array, Tensor, Values, as_real, is_complex

next_turn = count(1).__next__  # puts calls in forward order

_ROUNDING = 1e-5
_LEAST_LOSS_SCALE = 16  # a smaller factor may be a number of micro-batches


def numbered(name: str, call: int) -> str:
    """`name` for a layer's first call, then `name#2`, `name#3`..."""
    return f"{name}#{call}" if call > 1 else name


def target_name(place: int, losses: int) -> str:
    """`:target`, or where a pass has several losses `:target:0`, `:target:1`..."""
    return f"{TARGET}:{place}" if losses > 1 else TARGET


def rate_name(group: int) -> str:
    return f"learning_rate:{group}" if group else "learning_rate"


def scalars_of_factor(factor: float, loss_scale: float) -> dict[str, float]:
    """For a gradient that was applied at this many times its true size."""
    is_scale = loss_scale >= _LEAST_LOSS_SCALE and any(
        math.isclose(factor, x, rel_tol=1e-3) for x in (loss_scale, 1 / loss_scale)
    )
    if is_scale:
        return {"applied_scale": factor}
    return {"clip_factor": factor} if factor < 1 - _ROUNDING else {}


class Axes(NamedTuple):
    """The roles of a tensor's axes."""

    feature: int = -1
    batch: int | None = None

    def of_pairs(self) -> "Axes":
        """For complex numbers, which are recorded with a last axis for their two parts."""
        return self._replace(feature=self.feature - 1) if self.feature < 0 else self


@dataclass(eq=False, slots=True)
class LayerCall:
    """One call of a layer, a tap or a loss, or the input of a model. `ForwardPass` makes them."""

    layer: str
    name: str  # numbered within its forward pass. The assembler numbers it within the step
    turn: int
    draft: Draft
    facts: LayerFacts | LossFacts | None
    inputs: Sequence[tuple["LayerCall", str]] | None  # the outputs that it was given, if known
    axes: dict[str, Axes] = field(default_factory=dict)  # of each output, by its part
    measures: tuple[Callable[[], Measures], ...] = ()
    ids: Callable[[], Array] | None = None  # a matrix that it looked up, or a loss's class numbers

    def add_output(self, values: Values, part: str = "", axes: Axes = Axes()) -> None:  # noqa: B008
        """`part` tells several outputs apart, as in ":0" or ":logits"."""
        if is_complex(values):
            values, axes = as_real(values), axes.of_pairs()
        self.axes[part] = axes
        self.draft.add(Tensor(self.name + part, "activation", values, axes.feature))


class ForwardPass:
    """Some calls that belong together, such as all that one call of a model made."""

    def __init__(self, observer: Observer) -> None:
        self.calls: list[LayerCall] = []
        self.is_replica = False  # it ran on a part of the batch, and shares the names of the rest
        self._observer = observer
        self._counts: dict[str, int] = {}

    def add_call(
        self,
        layer: str,
        facts: LayerFacts | LossFacts | None = None,
        inputs: Sequence[tuple[LayerCall, str]] | None = None,
        turn: int | None = None,
    ) -> LayerCall:
        """Add it when it returns. `turn` is for a call that is run again later than its place."""
        count = self._counts[layer] = self._counts.get(layer, 0) + 1
        name, draft = numbered(layer, count), self._observer.draft()
        self.calls.append(LayerCall(layer, name, turn or next_turn(), draft, facts, inputs))
        return self.calls[-1]


class BackwardPass:
    """One differentiation of a loss, with the forward passes that it went back through."""

    def __init__(
        self,
        observer: Observer,
        loss: SupportsFloat | None,
        scale: SupportsFloat = 1.0,
        is_recorded: bool = True,
    ) -> None:
        self.loss, self.scale = loss, scale  # the loss and its gradients still hold the scale
        self.is_recorded = is_recorded  # if not, it has its loss and nothing else
        self.micro_batches = 1  # that it stands for. `StepAssembler.combine` makes more
        self.forwards: dict[ForwardPass, None] = {}
        self.gradients: dict[LayerCall, Draft] = {}
        self.hidden: list[str] = []  # layers that ran where the adapter cannot see
        self.sees_layers = True  # if not, the adapter has warned by itself of what is missing
        self.tensors: Draft | None = None  # any that belong to no call, under their final names
        self.called: set[str] = set()  # the layers that gave those
        self._observer = observer

    def add_gradient(
        self, call: LayerCall, values: Values, part: str = "", scale: SupportsFloat | None = None
    ) -> None:
        """The gradient that reached one output of a call. `scale` overrules the pass's own."""
        axis, scale = call.axes[part].feature, self.scale if scale is None else scale
        values = as_real(values)
        self.draft_of(call).add(Tensor(call.name + part, "activation_grad", values, axis, scale))

    def draft_of(self, call: LayerCall) -> Draft:
        """Holds what this pass found out about a call, such as its gradient through time."""
        if call not in self.gradients:
            self.gradients[call] = self._observer.draft()
        return self.gradients[call]


class NamedWeight(NamedTuple):
    name: str
    facts: WeightFacts
    gates: tuple[str, ...] = ()  # equal parts along its unit axis


class WeightUpdate(NamedTuple):
    """What an update did to one weight."""

    weight: NamedWeight
    before: Values
    change: Values
    gradient: Values | None = None  # as the backward pass gave it, before any clipping
    scale: SupportsFloat = 1.0  # that is still in the gradient
    reduced_gradient: Draft | None = None  # in its place, from `StepAssembler.reduce_gradient`


@dataclass
class Update:
    """This optimizer applied the gradients of these passes. Their losses add up."""

    optimizer: object  # as `StepAssembler.count_steps` was given it
    passes: Sequence[BackwardPass]
    weights: Iterable[WeightUpdate] | None = None  # None if they were not read
    scalars: Mapping[str, SupportsFloat] = field(default_factory=dict)
    # For an optimizer that accumulates by itself: of how many micro-batches, and which this is.
    micro_batches: int = 1
    micro_batch: int = 0
    facts: OptimizerFacts | None = None
    ops: Callable[[], OpGraph] | None = None
    again: Again = lambda: None  # as `Observer.on_ops` takes it
    # Where its numbers are on their way from a device: whether they have arrived.
    is_ready: Callable[[], bool] | None = None
    on_arrival: Callable[[], object] = lambda: None  # may still choose among `passes`
    # Given a trained layer that gave no output, and those that did: the cause, if there is a fault.
    why_unseen: Callable[[str, set[str]], str | None] | None = None
    # Given if the step can be taken again after its update. Else the adapter has had it examined.
    to_replay: Callable[[], Sequence[MicroBatch]] | None = None


def numbered_calls(passes: Sequence[BackwardPass]) -> dict[LayerCall, str]:
    """Calls are counted within each pass, so micro-batches share their names. So do replicas."""
    names: dict[LayerCall, str] = {}
    for each in passes:
        counts: Counter[object] = Counter()
        calls = ((call, forward) for forward in each.forwards for call in forward.calls)
        for call, forward in sorted(calls, key=lambda pair: pair[0].turn):
            counts[key := (call.layer, forward.is_replica and forward)] += 1
            names.setdefault(call, numbered(call.layer, counts[key]))
    return names


def seen_in_some(passes: Sequence[BackwardPass]) -> set[str]:
    """Layers that ran out of sight in some micro-batches. The others cannot stand for the step."""
    if len(passes) < 2 or not any(each.hidden for each in passes):
        return set()
    seen = [{call.layer for forward in x.forwards for call in forward.calls} for x in passes]
    anywhere, found = set[str]().union(*seen), set[str]()
    for each, own in zip(passes, seen, strict=True):
        if not (anywhere - own).isdisjoint(each.hidden):
            found |= anywhere - own
    return found
