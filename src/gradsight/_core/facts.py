"""What a recorded name stands for. None means that it is not known. docs/format.md lists them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypeVar

from .framework import Framework
from .roles import LayerRole

Loss = Literal["binary", "categorical", "sparse", "likelihood", "distance"]


@dataclass(frozen=True, slots=True)
class LayerFacts:
    """Of an activation or a state: the layer, or in a graph the op, that gave it."""

    type: str | None = None  # its class, to show. Rules read `role`
    role: LayerRole | None = None
    is_library: bool | None = None  # its class is the framework's, and not the user's
    activation: str | None = None  # the function that it ends with
    then: str | None = None  # the activation function that is applied next, outside any layer
    backwards: bool | None = None  # a recurrent layer reads its input from the end


@dataclass(frozen=True, slots=True)
class TensorFacts:
    """Of an activation or a target: the roles of its axes, and what feeds its layer or loss."""

    inputs: tuple[str, ...] | None = None  # the recorded tensors that were given to it as they are
    feature_axis: int | None = None
    batch_axis: int | None = None
    neuron_shards: bool | None = None  # each tensor-parallel rank has some of its neurons
    # The nearest recorded tensors that it is computed from, through any ops.
    sources: tuple[str, ...] | None = None
    side_pass: bool | None = None  # it is inside compiled code, and was computed once more


@dataclass(frozen=True, slots=True)
class LossFacts:
    """Of a target: the loss that it was given to."""

    loss: str | None = None  # its name, to show. Rules read `loss_kind`
    loss_kind: Loss | None = None
    from_logits: bool | None = None
    prediction: str | None = None  # the last function before the loss, or "linear"
    broadcast: bool | None = None  # the loss expanded its arguments
    classes: int | None = None
    is_summed: bool | None = None  # over the batch, and not averaged


@dataclass(frozen=True, slots=True)
class WeightFacts:
    layer: str | None = None  # the layer that owns it
    purpose: Literal["bias", "recurrent"] | None = None
    unit_axis: int | None = None  # the axis of the layer's neurons, and of any gates
    held: bool | None = None  # by an optimizer
    cut_off: bool | None = None  # an op between it and the trained layers stops its gradient
    restricted: bool | None = None
    penalized: bool | None = None  # its layer has a regularizer for it
    half_precision: str | None = None  # its dtype, if that has 16 bits or fewer
    in_library: bool | None = None  # a published model's class made it, and not the user's code


@dataclass(frozen=True, slots=True)
class OptimizerFacts:
    """Under the name that `optimizer_key` gives."""

    is_adaptive: bool | None = None  # it divides the gradient by its usual size, as Adam does
    weight_decay: float | None = None  # the largest of its groups'
    has_penalty: bool | None = None  # its loss has a term of the weights alone
    alternates: bool | None = None  # with another optimizer's steps


def optimizer_key(optimizer: str) -> str:
    return f":optimizer:{optimizer}"


@dataclass(frozen=True, slots=True)
class ShardFacts:
    """Of a weight of which this rank holds a part."""

    sharded: bool = False
    shard: int = 0
    shards: int = 1
    shard_axis: int | None = 0  # None if there are several
    shape: tuple[int, ...] = ()  # of the whole


AnyFacts = LayerFacts | TensorFacts | LossFacts | WeightFacts | OptimizerFacts | ShardFacts
F = TypeVar("F", bound=AnyFacts)


def stored_form(facts: AnyFacts) -> dict[str, Any]:
    """As JSON values. What is not known is left out, so that partial facts add up."""
    values = ((each, getattr(facts, each.name)) for each in fields(facts))
    return {
        each.name: list(value) if isinstance(value, tuple) else value
        for each, value in values
        if value is not None or each.default is not None
    }


@dataclass(frozen=True)
class Facts:
    """All the facts of a run or a snapshot."""

    stored: Mapping[str, Mapping[str, Any]]
    framework: Framework = field(default_factory=Framework)
    _read: dict[tuple[str, type], Any] = field(default_factory=dict, repr=False)

    def of(self, name: str, kind: type[F]) -> F:
        if (name, kind) not in self._read:
            known = self.stored.get(name, {})
            own = {each.name: known[each.name] for each in fields(kind) if each.name in known}
            self._read[name, kind] = kind(**own)
        return self._read[name, kind]
