"""`gs.watch` and `gs.tap`."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NoReturn, SupportsFloat, TypeVar

from gradsight._adapters import registry
from gradsight._core.errors import GradsightError
from gradsight._core.patterns import Patterns
from gradsight._export.tensorboard import EventWriter
from gradsight._recording.recorder import Recorder
from gradsight._recording.schedule import Every, Schedule
from gradsight._recording.selection import Selection
from .attachments import WHATEVER_TRAINS, Observing

T = TypeVar("T")
PathLike = str | os.PathLike[str]


class Watcher(Observing):
    """A recording in progress. `gs.watch` makes one.

    >>> with gs.watch(model) as watcher:
    ...     train_step(x, y)
    ...     watcher.log("val_loss", 0.25)
    >>> gs.load(watcher.dir).scalars("val_loss").value.tolist()
    [0.25]
    """

    def __init__(
        self,
        target: Any,
        optimizer: Any,
        recorder: Recorder,
        dir: PathLike | None,
        tensorboard: bool | PathLike,
    ) -> None:
        super().__init__(recorder)
        self._recorder = recorder
        with ExitStack() as on_failure:
            on_failure.push(self)
            self._attachments.attach(target, optimizer)
            if complaints := recorder.selection.unmatched_elements():
                raise GradsightError(" ".join(complaints))
            events = None if isinstance(tensorboard, bool) else _path(tensorboard, "tensorboard")
            events = Path("tensorboard") if tensorboard is True else events
            run = None if dir is None else _path(dir, "dir")
            recorder.open(run, EventWriter(events) if events else None, registry.launch)
            on_failure.pop_all()

    @property
    def dir(self) -> Path:
        """The run's folder."""
        return self._recorder.dir

    def log(self, name: str, value: SupportsFloat) -> None:
        """Record a number of your own at the latest step."""
        if self._attachments.is_closed:
            raise GradsightError("This watch is closed. Log before close(), or inside the block.")
        if not isinstance(name, str) or not name:
            raise GradsightError(f"log() takes a name and then a number, not {name!r} first.")
        try:
            number = float(value)
        except (TypeError, ValueError):
            raise GradsightError(
                f"log({name!r}, ...) takes one number, and got a {type(value).__name__} that is "
                "not one. Reduce it first, outside any compiled function."
            ) from None
        self._attachments.flush()
        self._recorder.log(name, number)

    def flush(self) -> None:
        """Return when everything so far is on disk."""
        if not self._attachments.is_closed:
            self._attachments.flush()
            self._recorder.flush()

    def _finish(self, complain: bool) -> None:
        self._recorder.close(complain)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith(("on_", "set_", "_implements_")) or name in ("setup", "state_key"):
            raise GradsightError(
                "A watch is no callback, and needs none. Take it out of the callbacks, and train "
                "inside `with gs.watch(model):`."
            )
        raise AttributeError(f"'Watcher' object has no attribute {name!r}")

    def __repr__(self) -> str:
        return f"<Watcher '{self.dir}'{', closed' if self._attachments.is_closed else ''}>"


def watch(
    target: Any,
    optimizer: Any = None,
    *,
    dir: PathLike | None = None,
    every: Every = "auto",
    include: Patterns | None = None,
    exclude: Patterns | None = None,
    elements: Patterns | None = None,
    tensors: Patterns | None = None,
    tensorboard: bool | PathLike = False,
    start_step: int | None = None,
    incidents: int = 3,
    inside_compiled: bool = False,
) -> Watcher:
    """Record the weights, activations, gradients and updates of training, from now until `close`.

    Args:
        target: A Keras model, a `tf.Module` or `nn.Module`, variables, a list, or a session.
        optimizer: One or a list, whose steps alone are recorded. Discovered when left out.
        dir: The run's folder, by default a new one under `runs/`. In an existing run a new attempt
            begins, which hides the earlier rows from its first step on, and deletes nothing.
        every: A stride in steps. "auto" is every step up to 64, then a stride that doubles as the
            step count does, up to 128. The loss is recorded at every step.
        include: Patterns of names to record. A layer's name covers all below it.
        exclude: Patterns of names to leave out.
        elements: Patterns of single weights, such as "out/kernel[2, 0]", to record as curves.
        tensors: Patterns of tensors to store whole.
        tensorboard: True also writes event files under `dir`. A path writes them there.
        start_step: The first step's number, by default the optimizer's own count.
        incidents: How many steps that went non-finite or spiked to keep whole, with their batch.
            0 keeps none, holds no batch, and never waits for a device.
        inside_compiled: Also record the layers inside a module that torch.compile has compiled,
            by running it once more, eagerly, on recorded steps.

    >>> with gs.watch(model, dir="runs/b", elements="2.weight[0, :2]"):
    ...     train_step(x, y)
    >>> gs.load("runs/b").elements("2.weight").element.tolist()
    ['[0, 0]', '[0, 1]']
    """
    selection = Selection(include, exclude, elements, tensors)
    recorder = Recorder(Schedule(every), selection, start_step, incidents, inside_compiled)
    return Watcher(target, optimizer, recorder, dir, tensorboard)


def is_first_rank(watcher: Watcher) -> bool:
    return watcher._recorder.launch.rank == 0


def watch_program(**options: Any) -> Watcher:
    """As `watch`, for every model and session that this process goes on to train."""
    return watch(WHATEVER_TRAINS, **options)


def tap(x: T, name: str) -> T:
    """Return `x`, and record it and its gradient under `name` if something is watching.

    >>> def step_with_tap(x, y):
    ...     optimizer.zero_grad()
    ...     gs.tap(model(x) - y, "error").sum().backward()
    ...     optimizer.step()
    >>> gs.snapshot(step_with_tap, x, y)["error", "activation_grad"].sum().item()
    16.0
    """
    if not isinstance(name, str) or not name:
        raise GradsightError(f"tap() takes a tensor and then a name, not {name!r} second.")
    registry.tap(x, name)
    return x


setattr(tap, "autograph_info__", None)  # noqa: B010  # tracers need not rewrite our code


def _path(value: PathLike, argument: str) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise GradsightError(f"{argument}= takes a folder's path, not {value!r}.")
    return Path(value).expanduser().absolute()  # the program may change directory later
