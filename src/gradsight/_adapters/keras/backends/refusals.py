"""What these backends cannot do is refused before anything is changed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from gradsight._capture.patches import Patches
from gradsight._core.adapter import DryRun
from gradsight._core.errors import GradsightError
from gradsight._core.observer import Observer, StepCall
from . import compat

_ONE_STEP = "snapshot, objective or check"


def refusal(feature: str) -> GradsightError:
    return GradsightError(
        f"Keras on {compat.backend()} has no {feature}. Run the same model with "
        "KERAS_BACKEND=tensorflow, or record fit with gs.watch and read the run with gs.diagnose."
    )


def dry_run(observer: Observer, call: StepCall) -> DryRun | None:
    for thing in (call.step, getattr(call.step, "__self__", None), *call.optimizers):
        if compat.is_ours(thing, "Layer", "Optimizer"):
            raise refusal(_ONE_STEP)
    return _without_keras(call) if compat.backend() and callable(call.step) else None


def trace(observer: Observer, loss: Any, x: Any) -> None:
    if compat.is_ours(x, "Variable"):
        raise refusal("why_none")


def restrict(
    optimizer: Any, parts: Sequence[tuple[Any, Any]], on_update: Callable[[], None]
) -> None:
    if compat.is_ours(optimizer, "Model", "Optimizer"):
        raise refusal("restrict")


@contextmanager
def _without_keras(call: StepCall) -> Iterator[Callable[[], object]]:
    """A function may be another framework's. It is stopped where it turns out to use Keras."""

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise refusal(_ONE_STEP)

    keras = compat.keras()
    entrances = [(keras.Layer, "__call__"), (keras.Model, "fit"), (keras.Model, "train_on_batch")]
    with Patches() as patches:
        for owner, name in (*entrances, *compat.optimizer_methods("apply")):
            patches.wrap(owner, name, refuse)
        yield call.call_function
