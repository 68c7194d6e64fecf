"""A training step op by op, in words that are the same for every framework."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from .framework import Framework
from .roles import LayerRole, Role
from .source import Frame, Stack
from .tensors import Array
from .walk import reachable


class Spec(NamedTuple):
    shape: tuple[int | None, ...] | None  # None for what is not known
    dtype: str

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype


@dataclass(eq=False)
class Op:
    """Its first output bears its name, and the others are `name:1`, `name:2`..."""

    name: str
    type: str  # in the framework's own words
    role: Role
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    stack: Stack = ()  # the user's frames only
    layer: str | None = None  # the innermost layer that ran it
    layer_type: str | None = None
    is_backward: bool = False
    differentiates: str | None = None  # the forward op, of a backward one
    is_taped: bool = True  # False if automatic differentiation was not looking
    controls: Sequence[str] = ()  # ops that it waits for, and takes nothing from
    attributes: Mapping[str, Any] = field(default_factory=dict, repr=False)
    within: str | None = None  # the "call" op whose function holds it
    layer_role: LayerRole | None = None

    @property
    def source(self) -> str | None:
        return str(self.stack[-1]) if self.stack else None


class Term(NamedTuple):
    """One summand of a gradient. With `rows`, the values belong to those rows only."""

    values: str
    rows: str | None = None


@dataclass
class Weight:
    """A trainable variable that the step reads, or that belongs to a model that it runs."""

    variable: Any = field(repr=False)  # the framework's own object
    model: str | None = None  # the same for the weights of one model; None for a bare variable
    is_held: bool = False  # this step's optimizer was given it, with a gradient or with None
    is_held_elsewhere: bool = False  # another optimizer trains it
    is_restricted: bool = False  # `restrict` chose which of its elements may move
    applied: tuple[Term, ...] = ()  # the gradient that the optimizer was given


class Float64Step(Protocol):
    """The forward and backward pass as a pure function, in float64, with random draws frozen."""

    coarse: Sequence[str]  # ops between the weights and the loss that still run in float32
    stopping: Sequence[str]  # calls between them that stop or bypass a gradient inside

    def evaluate(self, wanted: Sequence[str], given: Mapping[str, Array]) -> dict[str, Array]:
        """Compute some tensors, with others replaced. The rest are as in the real step."""


@dataclass
class OpGraph:
    """The ops of one step, in the order in which they ran. Tensors are known by name."""

    ops: dict[str, Op]
    specs: dict[str, Spec]
    losses: list[str]  # their elements add up to what was differentiated, loss scale included
    weights: dict[str, Weight]
    # Whether the framework carries a gradient from the op's outputs to the input at this place.
    passes: Callable[[Op, int], bool] = field(repr=False)
    # Raises GradsightError, with the reason, where there can be no float64 step.
    in_float64: Callable[["OpGraph"], AbstractContextManager[Float64Step]] = field(repr=False)
    values: dict[str, Array] = field(default_factory=dict, repr=False)  # those that could be had
    gradients: dict[str, tuple[Term, ...]] = field(default_factory=dict, repr=False)
    loss_scale: float = 1.0
    traits: Framework = field(default_factory=Framework, repr=False)
    # Each array that the step was given, as the user knows it, and the tensors that stand for it.
    arguments: dict[str, list[str]] = field(default_factory=dict)
    escapes: dict[str, Frame | None] = field(default_factory=dict)  # tensors read out as NumPy
    # A tensor that a loop made more than once, with its value at each iteration.
    iterations: dict[str, Sequence[Array]] = field(default_factory=dict, repr=False)
    # When each value inside a loop or branch was made, on one clock.
    times: dict[str, list[int]] = field(default_factory=dict, repr=False)
    # The step without what is inside its loops and branches, where that was captured too.
    outline: "OpGraph | None" = field(default=None, repr=False)
    # For each value that did not fit in memory, a `Summary` of it.
    summaries: dict[str, Any] = field(default_factory=dict, repr=False)
    passes_left_out: int = 0  # backward passes that came after the observer had had enough ops

    @property
    def framework(self) -> str:
        return self.traits.name

    @cached_property
    def producers(self) -> dict[str, Op]:
        return {tensor: op for op in self.ops.values() for tensor in op.outputs}

    @cached_property
    def consumers(self) -> Mapping[str, list[Op]]:
        found = defaultdict(list)
        for op in self.ops.values():
            for tensor in dict.fromkeys(op.inputs):
                found[tensor].append(op)
        return found

    @cached_property
    def forward(self) -> list[str]:
        """All that the loss is computed from, each tensor after its sources."""
        return self.upstream(self.losses)

    def upstream(self, tensors: Iterable[str]) -> list[str]:
        """These tensors, and all whose values they depend on."""

        def sources(tensor: str) -> Sequence[str]:
            op = self.producers[tensor]
            return () if op.role == "shape" else op.inputs

        return reachable(tensors, sources)

    def downstream(self, tensors: Iterable[str]) -> set[str]:
        """These tensors, and all that depend on their values."""

        def results(tensor: str) -> Iterable[str]:
            users = (op for op in self.consumers[tensor] if op.role != "shape")
            return (output for op in users for output in op.outputs)

        return set(reachable(tensors, results))

    def gradient(self, tensor: str) -> Array | None:
        """dLoss/dTensor, dense and with the loss scale divided out, if it is known."""
        whole = self.add_up(self.gradients.get(tensor, ()), tensor, self.values)
        return whole if whole is None or self.loss_scale == 1 else whole / self.loss_scale

    def add_up(
        self, terms: Sequence[Term], tensor: str, values: Mapping[str, Array]
    ) -> Array | None:
        """The dense sum of a gradient's terms, whose values may also be the float64 step's."""
        shape = self.specs[tensor].shape
        if not terms or not all(name in values for name in tensors_of(terms)):
            return None
        if len(terms) == 1 and terms[0].rows is None:
            return values[terms[0].values]
        if shape is None or None in shape:
            return None
        whole = np.zeros([size or 0 for size in shape])
        with np.errstate(invalid="ignore", over="ignore"):
            for term in terms:
                if term.rows is None:
                    whole += values[term.values]
                else:
                    rows = values[term.rows].ravel()
                    np.add.at(whole, rows, values[term.values].reshape(len(rows), *whole.shape[1:]))
        return whole


def tensors_of(terms: Iterable[Term]) -> list[str]:
    return [name for term in terms for name in term if name is not None]
