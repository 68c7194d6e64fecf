"""`gs.watch` and `gs.tap`."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NoReturn, SupportsFloat, TypeVar

from gradsight._adapters import registry
from gradsight._core.errors import GradsightError
from gradsight._core.findings import Finding
from gradsight._core.launch import Launch
from gradsight._core.patterns import Patterns
from gradsight._recording.recorder import Recorder
from gradsight._recording.schedule import Every, Schedule
from gradsight._recording.selection import Selection
from . import termination
from .attachments import WHATEVER_TRAINS, Observing
from .outputs import Outputs, PathLike, folder

T = TypeVar("T")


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
        run: Callable[[Launch], Path | None],
        outputs: Outputs,
        is_lazy: bool = False,
    ) -> None:
        super().__init__(recorder)
        self._recorder = recorder
        with ExitStack() as on_failure:
            on_failure.push(self)
            self._attachments.attach(WHATEVER_TRAINS if target is None else target, optimizer)
            if complaints := recorder.selection.unmatched_elements():
                raise GradsightError(" ".join(complaints))
            recorder.open(run, registry.launch, outputs.sinks, is_lazy)
            termination.close_on_sigterm(self.close)
            on_failure.pop_all()

    @property
    def dir(self) -> Path:
        """The run's folder, or its URL."""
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
        try:
            self._recorder.close(complain)
        finally:
            termination.forget(self.close)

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
    target: Any = None,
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
    log_to: str | Sequence[str] | None = None,
    on_finding: Callable[[Finding], object] | None = None,
) -> Watcher:
    """Record the weights, activations, gradients and updates of training, from now until `close`.

    Args:
        target: A Keras model, a `tf.Module` or `nn.Module`, variables, a list, or a session.
            Left out, whatever trains is recorded. A Flax module or a dict of JAX arrays only
            says that JAX is meant: any JAX step is recorded.
        optimizer: One or a list, whose steps alone are recorded. Discovered when left out. In
            JAX, an optax transformation.
        dir: The run's folder or a bucket's URL, by default a new one under `runs/`. In an existing
            run a new attempt begins, which hides the earlier rows from its first step on.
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
        log_to: "wandb", "mlflow" or both: also log to the run that the program has open there.
        on_finding: Is given each new warning or error as training goes on, on another thread.

    >>> with gs.watch(model, dir="runs/b", elements="2.weight[0, :2]"):
    ...     train_step(x, y)
    >>> gs.load("runs/b").elements("2.weight").element.tolist()
    ['[0, 0]', '[0, 1]']
    """
    selection = Selection(include, exclude, elements, tensors)
    recorder = Recorder(Schedule(every), selection, start_step, incidents, inside_compiled)
    run = None if dir is None else folder(dir, "dir")
    outputs = Outputs(tensorboard, log_to, on_finding)
    return Watcher(target, optimizer, recorder, lambda _: run, outputs)


def tap(x: T, name: str) -> T:
    """Return `x`, and record it and its gradient under `name` if something is watching.

    On JAX the gradient is that of the result, so go on with the result.

    >>> def step_with_tap(x, y):
    ...     optimizer.zero_grad()
    ...     gs.tap(model(x) - y, "error").sum().backward()
    ...     optimizer.step()
    >>> gs.snapshot(step_with_tap, x, y)["error", "activation_grad"].sum().item()
    16.0
    """
    if not isinstance(name, str) or not name:
        raise GradsightError(f"tap() takes a tensor and then a name, not {name!r} second.")
    return registry.tap(x, name)


setattr(tap, "autograph_info__", None)  # noqa: B010  # tracers need not rewrite our code
