"""What the rest of gradsight calls."""

import gc
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax

from gradsight._capture.patches import temporarily
from gradsight._core.adapter import Adapter, Attachment, DryRun, DryRuns, Restricts, Taps
from gradsight._core.errors import GradsightError
from gradsight._core.observer import Observer, StepCall
from . import compat, layers
from .hooks import HOOKS, install, this_thread
from .listener import JaxListener


class JaxAdapter(Adapter, Taps, DryRuns, Restricts):
    def claims(self, target: object) -> bool:
        """A step is a function of values, so a target only says that JAX is meant."""
        homes = {each.__module__.partition(".")[0] for each in type(target).__mro__}
        is_tree = isinstance(target, dict | jax.Array) and _has_arrays(target)
        return is_tree or ("keras" not in homes and not homes.isdisjoint(("flax", "equinox")))

    def is_optimizer(self, thing: object) -> bool:
        transformation = getattr(thing, "tx", thing)
        return type(transformation).__module__.startswith("optax")

    def attach(
        self, observer: Observer, targets: Sequence[Any], optimizers: Sequence[Any]
    ) -> Attachment:
        return HOOKS.attach(
            JaxListener(observer, [getattr(x, "tx", x) for x in optimizers]), install
        )

    def tap(self, value: Any, name: str) -> Any:
        if layers.this_thread.marker:
            for listener in HOOKS.listeners:
                listener.steps.expect_tap(name)
        return layers.tap(value, name)

    def dry_run(self, observer: Observer, call: StepCall) -> DryRun | None:
        is_ours = _has_arrays((call.args, call.kwargs)) or hasattr(call.step, "lower")
        is_function = inspect.isroutine(call.step) or isinstance(call.step, partial)
        if callable(call.step) and (is_ours or (is_function and compat.has_started())):
            return _dry_run(observer, call, is_ours)
        return None

    def trace(self, observer: Observer, loss: Any, x: Any) -> None:
        if _has_arrays(x):
            raise _refusal("why_none")

    def restrict(
        self, optimizer: Any, parts: Sequence[tuple[Any, Any]], on_update: Callable[[], None]
    ) -> None:
        if self.is_optimizer(optimizer):
            raise _refusal("restrict", "Use optax.partition, or mask the updates.")

    def count_optimizers(self) -> int:
        return 0  # a transformation is not known until it is used


def _refusal(feature: str, cure: str = "Use gs.snapshot, gs.check or gs.watch.") -> GradsightError:
    return GradsightError(f"JAX has no {feature}. {cure}")


def _has_arrays(tree: Any) -> bool:
    """JAX sorts a dict's keys, which those of another framework, as in a feed, do not allow."""
    leaves = jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, dict))
    return any(
        _has_arrays(list(leaf.values())) if isinstance(leaf, dict) else isinstance(leaf, jax.Array)
        for leaf in leaves
    )


@contextmanager
def _dry_run(observer: Observer, call: StepCall, is_ours: bool) -> Iterator[Callable[[], object]]:
    """Nothing is donated, and NNX's variables, which a step changes in place, are put back."""
    nnx, args = sys.modules.get("flax.nnx"), list(call.args)
    variables = [x for x in gc.get_objects() if issubclass(type(x), nnx.Variable)] if nnx else []
    saved = [(each, each.get_raw_value()) for each in variables]
    listener = JaxListener(observer, [getattr(x, "tx", x) for x in call.optimizers])

    def take() -> None:
        result = call.step(*args, **call.kwargs) if is_ours else call.call_function()
        listener.flush()
        if is_ours:
            _carry(result, args)

    try:
        with HOOKS.alone(listener, install), temporarily(this_thread, donates=False):
            yield take
    finally:
        for variable, value in saved:
            if variable.get_raw_value() is not value:
                variable.set_raw_value(value)


def _carry(result: Any, args: list[Any]) -> None:
    """The next step goes on from the state that this one returned, as the user's loop would."""

    def outline(tree: Any) -> object:
        return jax.tree.structure(tree), [jax.numpy.shape(x) for x in jax.tree.leaves(tree)]

    news, carried = list(result) if type(result) in (tuple, list) else [], set[int]()
    for new in [result, *news]:
        for place, arg in enumerate(args):
            if place not in carried and outline(new) == outline(arg) and _has_arrays(new):
                args[place] = new
                carried.add(place)
                break


ADAPTER = JaxAdapter()
