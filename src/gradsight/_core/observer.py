"""What looks at finished training steps: a recorder, a snapshot's collector or the debugger."""

import inspect
import re
import time
import warnings
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self

from .errors import GradsightError, GradsightWarning
from .guard import Guard
from .measures import Reading
from .ops import OpGraph
from .source import depth_of_user
from .tensors import Array, Tensor
from .walk import leaves

PATIENCE = 1.0  # seconds after which a report is made, even if that means waiting for a device


class Backlog:
    """Reports that wait for numbers from a device, and those that must not overtake them.

    It has no thread: a call to CUDA from one would break the capture of a graph in another.
    """

    def __init__(self) -> None:
        self._reports: deque[tuple[Callable[[], None], Callable[[], bool], float]] = deque()

    def add(self, report: Callable[[], None], is_ready: Callable[[], bool] | None = None) -> None:
        """Queue a report. Make those that are ready or overdue, in order."""
        now = time.monotonic()
        self._reports.append((report, is_ready or (lambda: True), now + PATIENCE))
        while self._reports:
            _, is_first_ready, due = self._reports[0]
            if now < due and not is_first_ready():
                return
            self._reports.popleft()[0]()

    def flush(self) -> None:
        """Make every report, waiting where need be."""
        while self._reports:
            self._reports.popleft()[0]()


MANUAL = "manual"  # the optimizer's name where weights are updated without one
_HELD_OUT = "(val|valid|validation|eval|test|dev)"
VALIDATION_LOSS = re.compile(rf"{_HELD_OUT}[\W_]?loss|loss[\W_]{_HELD_OUT}", re.IGNORECASE)


@dataclass(frozen=True)
class StepCall:
    """A training step as the user names one: a train op, a compiled model or a function."""

    step: Any
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    optimizers: Sequence[Any] = ()  # if any, only their steps are reported
    within: Callable[[], object] | None = None  # another adapter's way to call the function

    def arrays(self, is_array: Callable[[Any], bool]) -> dict[str, Any]:
        """Its arguments that hold data, by the user's names for them."""
        function = getattr(self.step, "python_function", self.step)
        try:
            given = inspect.signature(function).bind(*self.args, **self.kwargs).arguments
        except TypeError as error:
            raise GradsightError(f"The step's arguments must follow it ({error}).") from None
        return {label: leaf for label, leaf in leaves(given) if is_array(leaf)}

    def call_function(self) -> object:
        return self.within() if self.within else self.step(*self.args, **self.kwargs)


Again = Callable[[], StepCall | None]  # gives a call that takes a step once more, if there is one


class StepHint(NamedTuple):
    """The number of the first step of an optimizer that has no count of its own."""

    step: int
    reason: str
    is_certain: bool = False  # it is a trainer's count, where a scheduler's may be of epochs


@dataclass
class MicroBatch:
    """One backward pass of a step, as it can be looked at again."""

    loss: float | None
    batch: Callable[[], Mapping[str, Array]] = dict
    # Ways to take it again for an observer, which leave no trace. The likeliest comes first.
    replays: Sequence[Callable[["Observer"], None]] = ()
    obstacle: str = ""  # why there is none


@dataclass
class Examination:
    """A step's numbers, at a time when its micro-batches can still be taken again."""

    scalars: Mapping[str, float]  # `loss` and `grad_norm`, as far as they are known
    micro_batches: Callable[[], Sequence[MicroBatch]]
    is_scaled: bool = False  # loss scaling skips it if its gradient overflows
    is_dropped: bool = False  # the loop went on without applying it
    is_complete: bool = True  # no further micro-batch is to come


class Draft(Protocol):
    """Some tensors of a step that is under way, reduced to what the observer keeps of them."""

    readings: tuple[Reading, ...]

    def add(self, tensor: Tensor) -> None:
        """Take what is needed now. A name and kind that come again are a further micro-batch."""

    def absorb(self, later: Self, rename: Callable[[str], str] = str) -> None:
        """Take in another draft. Names that both have are further micro-batches."""


class Observer(ABC):
    """Says what it wants of each step, and is given the steps by a `StepAssembler`."""

    wants_inside_compiled = False  # the layers there, from a side pass

    def __init__(self, start_step: int | None = None) -> None:
        self.start_step = start_step  # of each optimizer, in place of its own count
        self.optimizers: list[str] = []  # the names given so far
        self.warned: dict[str, str] = {}
        self.backlog = Backlog()
        self.models = 1  # that have been trained in turn
        self._with_settings: set[str] = set()

    @abstractmethod
    def on_step(
        self, optimizer: str, step: int, scalars: Mapping[str, float], draft: Any | None
    ) -> None:
        """Learn of a step. `draft` is None unless the step was wanted."""

    @abstractmethod
    def draft(self) -> Draft: ...

    def wants_step(self, step: int, first: int = 0) -> bool:
        """`first` is the step at which its optimizer was first seen."""
        return True

    def first_step(self, optimizer: str, draft: Any | None, hint: StepHint | None) -> int:
        """The number of the step in this draft, if its optimizer says that it has taken none."""
        return hint.step if hint and hint.is_certain else 0

    def remember_weights(  # noqa: B027
        self, optimizer: str, readers: Mapping[str, Callable[[], Array]]
    ) -> None:
        """Learn how to read a few small weights, even after their model is gone."""

    def on_no_gradient(self, ops: OpGraph | None, weight: str) -> None:  # noqa: B027
        """Learn of a step that its framework refuses, since no weight has a gradient."""

    @property
    def wants_incidents(self) -> bool:
        """Whether to keep each step's batch until it has been examined."""
        return False

    def examine(self, optimizer: str, step: int, seen: Examination) -> None:  # noqa: B027
        """Look at a step that is about to end, and take it again if it went wrong."""

    def on_dropped_at_end(self, optimizer: str, step: int, count: int) -> None:  # noqa: B027
        """Learn of non-finite batches that the loop dropped, and that no step followed."""

    def wants_name(self, name: str) -> bool:
        """Whether this tensor is of use. Drafts ask by themselves; adapters ask to save work."""
        return True

    def wants_layer(self, name: str) -> bool:
        """Whether any call or part of this layer's output may be of use."""
        return True

    def wants_ops(self) -> bool:
        """Whether the next step is wanted op by op. Asked before it is known whose step it is."""
        return False

    def wants_more_ops(self, count: int, has_gradients: bool) -> bool:
        """After so many of one step. `has_gradients` says that a whole backward pass is there."""
        return True

    def offer(self, values: Array) -> Any:
        """An op's output, as it is made. Returns it, or a `Summary` to keep in its place."""
        return values

    def wants_insides(self) -> bool:
        """Whether the ops of a step are wanted with what its loops and branches made."""
        return False

    def on_ops(self, ops: OpGraph, again: Again) -> None:  # noqa: B027
        """Learn the ops of the step that is about to end.

        Until it has ended, `again` gives a call that takes it once more, unless it is written
        inline in a loop. That call stays good after the program has been stopped.
        """

    def announce(self, weights: Mapping[str, tuple[int, ...]]) -> None:  # noqa: B027
        """Learn the weights' shapes before any step. Raises if a request cannot be met."""

    def describe(self, name: str, **facts: Any) -> None:  # noqa: B027
        """Learn some facts about a name, in their stored form."""

    def begin_model(self) -> None:
        """The program has gone on to another model, whose names may mean other things."""
        self.models += 1
        self._with_settings.clear()

    def describe_settings(self, name: str, read: Callable[[Any], Any], subject: Any) -> None:
        """Learn a layer's or an optimizer's settings, as they are when it is first seen."""
        if name not in self._with_settings:
            self._with_settings.add(name)
            if settings := read(subject):
                self.describe(name, settings=settings)

    def log(self, name: str, value: float) -> None:  # noqa: B027
        """Learn a metric of the latest step."""

    def warn(self, topic: str, message: str) -> None:
        """Say, once for each topic, what is being missed and what to do about it."""
        if topic not in self.warned:
            self.warned[topic] = message
            warnings.warn(f"gradsight: {message}", GradsightWarning, depth_of_user())

    def guard(self, task: str) -> Guard:
        """Let training go on whatever happens in the block."""
        return Guard(self.warn, task)
