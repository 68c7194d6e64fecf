"""What a framework's adapter offers. It is an `Adapter`, and the other protocols are optional."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from .observer import Observer, StepCall
from .ops import OpGraph
from .snapshot import Objective

# Gives a function that takes the step. On leaving, all that those steps changed is put back.
DryRun = AbstractContextManager[Callable[[], object]]


class Attachment(NamedTuple):
    """An adapter's hooks, in place for one observer."""

    close: Callable[[], None]  # undoes every hook
    flush: Callable[[], None] = lambda: None  # finishes a step whose end could not be told


class Adapter(Protocol):
    """Records training."""

    def claims(self, target: object) -> bool:
        """Whether this adapter is the one to watch the target."""

    def is_optimizer(self, thing: object) -> bool:
        """Whether it may be given as `optimizer=`."""
        return True

    def attach(
        self, observer: Observer, targets: Sequence[Any], optimizers: Sequence[Any]
    ) -> Attachment:
        """Report the targets' steps. With no targets, those of whatever the program trains."""


class Taps(Protocol):
    """For `tap`."""

    def tap(self, value: object, name: str) -> Any:
        """Note a tensor of this framework. Returns None, or an equal one to go on with."""


class DryRuns(Protocol):
    """For `snapshot`, `check` and `why_none`: saves and restores state, and captures ops."""

    def dry_run(self, observer: Observer, call: StepCall) -> DryRun | None:
        """Report this step to this observer alone. None if it cannot be this framework's."""

    def trace(self, observer: Observer, loss: Any, x: Any) -> tuple[OpGraph, str] | None:
        """The ops behind a loss, and the name of `x` among them. None for another's `x`."""

    def count_optimizers(self) -> int:
        """How many optimizers the program has made so far."""


class Restricts(Protocol):
    """For `restrict`."""

    def restrict(
        self, optimizer: Any, parts: Sequence[tuple[Any, Any]], on_update: Callable[[], None]
    ) -> AbstractContextManager[None] | None:
        """Hooks that keep updates to these parts. None for another framework's optimizer."""


class Ranks(Protocol):
    """For a job of several processes."""

    def rank_and_world_size(self) -> tuple[int, int] | None:
        """None unless the framework has joined such a job."""


class ReadsGraphs(Protocol):
    """For `objectives` and `gradients` on a static graph, where nothing has to run."""

    def objectives(self, graph_or_op: Any) -> list[Objective] | None:
        """None for what is not a graph or a part of one."""

    def gradients(self, loss: Any, tensors: Sequence[Any]) -> list[Any | None]:
        """None for each tensor that has no path to the loss."""
