"""What an eager framework's log of ops is made of."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gradsight._core.ops import Spec
from gradsight._core.roles import Role
from gradsight._core.source import Frame, Stack, call_site, stack_now
from gradsight._core.tensors import Array
from .events import next_turn


@dataclass(eq=False)
class Value:
    """One version of a tensor in the op log. Holds its producer, so unused ops can be freed."""

    spec: Spec
    array: Array | None
    summary: Any = None  # in place of an array that did not fit in memory
    node: "Node | None" = None
    owner: Any = None  # the weight, or other leaf of differentiation, that held it
    is_literal: bool = False  # a number in the code, or what an earlier step left behind
    escapes: list[Frame | None] = field(default_factory=list)  # where it was read out as NumPy
    origin: Any = None  # what the adapter knows of the tensor itself

    @classmethod
    def offered(
        cls, spec: Spec, array: Array, offer: Callable[[Array], Any], origin: Any
    ) -> "Value":
        """With the array, or with a summary if `offer` finds no room for it."""
        if (kept := offer(array)) is array:
            return cls(spec, array, origin=origin)
        return cls(spec, None, kept, origin=origin)

    def note_escape(self) -> None:
        self.escapes.append(next(reversed(stack_now()), None))


@dataclass(eq=False)
class Node:
    """One op that ran."""

    type: str
    role: Role
    inputs: list[Value]
    run: Callable[..., Sequence[Any]] | None = None  # on other inputs, if the adapter can
    attributes: Mapping[str, Any] = field(default_factory=dict)
    outputs: list[Value] = field(default_factory=list)
    label: str = ""  # what its name ends with, if not its type
    stack: Stack = ()
    site: int = 0  # the same for each iteration of a loop
    layers: Sequence[Any] = ()  # the calls under way, the outermost first
    is_taped: bool = False  # automatic differentiation was on
    is_tracked: bool = False  # and an input required a gradient
    blocked: set[int] = field(default_factory=set)  # inputs to which it gives no gradient
    in_pass: Any = None  # the backward pass that ran it
    differentiates: "Node | None" = None
    turn: int = field(default_factory=next_turn)

    def locate(self, layers: Iterable[Any], in_pass: Any, differentiates: "Node | None") -> None:
        """Note where it is running now, and make it the producer of its outputs."""
        self.stack, self.layers, self.in_pass = stack_now(), list(layers), in_pass
        self.differentiates = differentiates
        self.site = hash((call_site(), differentiates and differentiates.site))
        for value in self.outputs:
            value.node, value.is_literal = self, False

    def sources(self) -> Iterable["Node"]:
        return producers(self.inputs)


def producers(values: Iterable[Value | None]) -> Iterable[Node]:
    return (value.node for value in values if value and value.node)
