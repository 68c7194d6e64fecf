"""The contract between a framework's adapter and whatever looks at training steps."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self

from gradsight._core.backlog import Backlog
from gradsight._core.errors import GradsightError, GradsightWarning
from gradsight._core.ops import OpGraph
from gradsight._core.patterns import unique
from gradsight._core.source import depth_of_user
from gradsight._core.tensors import Array, Tensor

MANUAL = "manual"  # the optimizer's name where there is none
IDLE_AFTER = 256  # steps of other optimizers, after which one is not expected to step again


@dataclass
class Clock:
    """One optimizer's count of steps."""

    optimizer: str
    step: int  # the number that its next step will have


@dataclass(frozen=True)
class StepCall:
    """A training step as the user names one: a train op, a compiled model or a function."""

    step: Any
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    optimizers: Sequence[Any] = ()  # if any, only their steps are reported
    within: Callable[[], object] | None = None  # another adapter's way to call the function

    def call_function(self) -> object:
        return self.within() if self.within else self.step(*self.args, **self.kwargs)


# Gives a function that takes the step. On leaving, all that those steps changed is put back.
DryRun = AbstractContextManager[Callable[[], object]]


class Draft(Protocol):
    """The tensors of a step that is under way. Add them in forward order."""

    def add(self, tensor: Tensor) -> None:
        """Take what is needed now. A name and kind that come again are a further micro-batch."""

    def absorb(self, later: Self, rename: Callable[[str], str] = str) -> None:
        """Take in another draft. Names that both have are further micro-batches."""


class Observer(ABC):
    """Is told of training steps: a recorder, a snapshot or a debugger.

    An adapter gets a `Clock` for each optimizer. For a step that `wants_step`, it fills a `draft`.
    It ends every step, wanted or not, with `finish_step`. Its own work runs under `guard`.
    """

    def __init__(self, start_step: int | None = None) -> None:
        self.start_step = start_step
        self.clocks: list[Clock] = []
        self.warned: dict[str, str] = {}
        self.backlog = Backlog()

    def new_clock(self, optimizer: str, counter: int | None) -> Clock:
        """Start counting for an optimizer whose own counter, if it has one, reads `counter`."""
        name = unique(optimizer, [clock.optimizer for clock in self.clocks])
        self.clocks.append(Clock(name, self.first_step(counter)))
        return self.clocks[-1]

    def first_step(self, counter: int | None) -> int:
        return (counter or 0) if self.start_step is None else self.start_step

    def finish_step(self, clock: Clock, scalars: Mapping[str, float], draft: Any | None) -> None:
        """End a step. `scalars` holds `loss`, `learning_rate` and `skipped`, where known."""
        step, clock.step = clock.step, clock.step + 1
        self.backlog.clear()
        self.on_step(clock.optimizer, step, scalars, draft)

    def finish_step_later(
        self, clock: Clock, scalars: Callable[[], Mapping[str, float]], is_ready: Callable[[], bool]
    ) -> None:
        """End an unrecorded step whose scalars are on their way. The clock moves on at once."""
        step, clock.step = clock.step, clock.step + 1

        def report() -> None:
            with self.guard("reading the loss"):
                self.on_step(clock.optimizer, step, scalars(), None)

        self.backlog.add(report, is_ready)

    @abstractmethod
    def on_step(
        self, optimizer: str, step: int, scalars: Mapping[str, float], draft: Any | None
    ) -> None: ...

    @abstractmethod
    def draft(self) -> Draft: ...

    def wants_step(self, step: int) -> bool:
        return True

    def wants_name(self, name: str) -> bool:
        """Whether this tensor is of use. Drafts ask by themselves; adapters ask to save work."""
        return True

    def wants_layer(self, name: str) -> bool:
        """Whether any call or part of this layer's output may be of use."""
        return True

    def wants_ops(self) -> bool:
        """Whether the next step is wanted op by op. Asked before it is known whose step it is."""
        return False

    def offer(self, values: Array) -> Any:
        """An op's output, as it is made. Returns it, or a `Summary` to keep in its place."""
        return values

    def wants_insides(self) -> bool:
        """Whether the ops of a step are wanted with what its loops and branches made."""
        return False

    def on_ops(self, ops: OpGraph, again: Callable[[], "StepCall | None"]) -> None:  # noqa: B027
        """Learn the ops of the step that is about to end.

        Until it has ended, `again` gives a call that takes it once more, unless it is written
        inline in a loop. That call stays good after the program has been stopped.
        """

    def announce(self, weights: Mapping[str, tuple[int, ...]]) -> None:  # noqa: B027
        """Learn the weights' shapes before any step. Raises if a request cannot be met."""

    def describe(self, name: str, **facts: Any) -> None:  # noqa: B027
        """Learn what a name stands for, as JSON values. docs/format.md lists the facts."""

    def log(self, name: str, value: float) -> None:  # noqa: B027
        """Learn a metric of the latest step."""

    def warn(self, topic: str, message: str) -> None:
        """Say, once for each topic, what is being missed and what to do about it."""
        if topic not in self.warned:
            self.warned[topic] = message
            warnings.warn(f"gradsight: {message}", GradsightWarning, depth_of_user())

    def guard(self, task: str) -> "Guard":
        """Let training go on whatever happens in the block."""
        return Guard(self, task)


class Guard:
    """Turns a failure into a warning. It wraps each tensor, and a generator is slower."""

    def __init__(self, observer: Observer, task: str) -> None:
        self._observer, self._task = observer, task

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        # With a warning of ours raised, the user has asked for warnings to be errors.
        if not isinstance(error, Exception) or isinstance(error, GradsightWarning):
            return False
        if isinstance(error, GradsightError):
            self._observer.warn(str(error), str(error))
        else:
            self._observer.warn(
                "failure",
                f"failed while {self._task} ({type(error).__name__}: {error}). Training goes on, "
                "but the record has gaps. Leave the tensor out with exclude=, and please report "
                "this.",
            )
        return True


class Attachment(NamedTuple):
    """An adapter's hooks, in place for one observer."""

    close: Callable[[], None]  # undoes every hook
    flush: Callable[[], None] = lambda: None  # finishes a step whose end could not be told


class Adapter(Protocol):
    """What a framework's folder offers, as functions of its `__init__` module."""

    def claims(self, target: object) -> bool:
        """Whether this adapter is the one to watch the target."""

    def attach(
        self, observer: Observer, targets: Sequence[Any], optimizers: Sequence[Any]
    ) -> Attachment:
        """Report the targets' steps. With no targets, those of whatever the program trains."""

    def tap(self, value: object, name: str) -> None:
        """Note a tensor to be recorded. Does nothing with another framework's value."""

    def dry_run(self, observer: Observer, call: StepCall) -> DryRun | None:
        """Report this step to this observer alone. None if it cannot be this framework's."""

    def trace(self, loss: Any, x: Any) -> tuple[OpGraph, str] | None:
        """The ops behind a loss, and the name of `x` among them. None for another's `x`."""

    def restrict(
        self, optimizer: Any, parts: Sequence[tuple[Any, Any]], on_update: Callable[[], None]
    ) -> AbstractContextManager[None] | None:
        """Hooks that keep updates to these parts. None for another framework's optimizer."""

    def count_optimizers(self) -> int:
        """How many optimizers the program has made so far."""
