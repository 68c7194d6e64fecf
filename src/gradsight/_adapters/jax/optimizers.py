"""Marks what an optax transformation is handed, and the weights that its updates are added to."""

import math
import operator
import re
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial, update_wrapper
from types import FunctionType, MethodType
from typing import Any

import jax
from jax import numpy as jnp

from gradsight._adapters.settings import settings_of
from gradsight._capture.hook_set import HookSet
from gradsight._capture.patches import Original, Patches, temporarily
from gradsight._core.facts import OptimizerFacts
from gradsight._core.walk import reachable
from . import compat, layers
from .marks import TreeNote, mark

# What an "optimizer" mark has before the gradients. NaN stands for what is not known.
NUMBERS = "count", "learning_rate", "clip_norm", "micro_batch", "micro_batches", "accumulated"
_ADAPTIVE = re.compile(
    r"scale_by_(ada\w*|amsgrad|belief|lion|muon|novograd|radam|\w*rms|rss|yogi)$"
)
_WORDS = {"b1": "beta_1", "b2": "beta_2", "decay": "momentum"}


class _Thread(threading.local):
    is_updating = False


_this_thread = _Thread()
_references: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def is_nested() -> bool:
    """Inside a loss or a transformation, a gradient or an update is not the step's."""
    return _this_thread.is_updating or layers.this_thread.marker is not None


def hook(hooks: HookSet[Any], patches: Patches, optax: Any) -> None:
    """A transformation is a tuple of closures, so we hook how its `update` is looked up."""

    def look_up(transformation: Any) -> Callable[..., Any]:
        function = transformation[1]
        return function if is_nested() else _Hooked(partial(_update, hooks), function)

    patches.replace(optax.GradientTransformation, "update", property(look_up))
    patches.wrap(
        optax.MultiSteps,
        "update",
        lambda update, self, *args, **kwargs: _update(hooks, update.__get__(self), *args, **kwargs),
    )
    patches.wrap(optax, "apply_updates", partial(apply, hooks))


class _Hooked:
    """Equal to the function that it stands for, which may be a static argument of `jit`."""

    __name__: str

    def __init__(self, around: Callable[..., Any], function: Any) -> None:
        update_wrapper(self, function, updated=())
        self._around, self.__wrapped__ = around, function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._around(self.__wrapped__, *args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return bool(self.__wrapped__ == getattr(other, "__wrapped__", other))

    def __hash__(self) -> int:
        return hash(self.__wrapped__)


def _update(hooks: HookSet[Any], update: Any, /, *args: Any, **kwargs: Any) -> Any:
    if is_nested() or not hooks.listeners:
        return update(*args, **kwargs)
    with temporarily(_this_thread, is_updating=True):
        with hooks.guard("marking an optimizer's update"):
            given = dict(zip(("updates", "state"), args, strict=False)) | kwargs
            _mark_update(update, given["updates"], given["state"])
        return update(*args, **kwargs)


def _describe(update: Any, stages: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """The fields of a `TreeNote`. `stages` has each stage's settings, by the name of its maker."""
    found = (match[1] for match in map(_ADAPTIVE.match, stages) if match)
    label = next(found, "sgd").replace("rms", "rmsprop").replace("rss", "adagrad")
    settings = {_WORDS.get(x, x): y for its in stages.values() for x, y in its.items()}
    decay = stages.get("add_decayed_weights", {}).get("weight_decay", 0.0)
    itself = getattr(update, "__self__", update)
    return {
        "label": label,
        "facts": OptimizerFacts(label != "sgd", decay if isinstance(decay, float) else None),
        "settings": settings_of(settings),
        "transformation": _references.setdefault(itself, weakref.ref(itself)),
        "freezes": "set_to_zero" in stages,
    }


def _mark_update(update: Any, gradients: Any, state: Any) -> None:
    parts = reachable([update], _made_of)
    functions = (each for each in parts if isinstance(each, FunctionType))
    stages = {each.__qualname__.partition(".")[0]: compat.closure(each) for each in functions}
    note, leaves = TreeNote.of(gradients, **_describe(update, stages))
    fields = _fields(state)
    numbers = {
        "count": fields.get("gradient_step", fields.get("count")),
        "learning_rate": _rate(parts, fields),
        "clip_norm": stages.get("clip_by_global_norm", {}).get("max_norm"),
    }
    if steps := next((x.__self__ for x in parts if _is_accumulating(x)), None):
        own = next(x for x in _states(state) if hasattr(x, "mini_step"))
        pairs = zip(TreeNote.of(own.acc_grads)[1], leaves, strict=True)
        means = [so_far + (new - so_far) / (own.mini_step + 1) for so_far, new in pairs]
        numbers |= {"micro_batch": own.mini_step, "micro_batches": compat.micro_batches(steps, own)}
        numbers["accumulated"] = norm_of(means)
    known = [jnp.nan if (x := numbers.get(name)) is None else x for name in NUMBERS]
    mark(note, "optimizer", *(jnp.asarray(each, jnp.float32) for each in known), *leaves)


def norm_of(leaves: list[Any]) -> Any:
    wide = (x.astype(jnp.promote_types(x.dtype, jnp.float32)) for x in leaves)
    return jnp.sqrt(sum(jnp.vdot(x, x).real for x in wide))


def _is_accumulating(part: Any) -> bool:
    return type(getattr(part, "__self__", None)).__name__ == "MultiSteps"


def _made_of(part: Any) -> Iterator[Any]:
    """The functions inside a transformation, in the order in which they are applied."""
    if _is_accumulating(part):
        held = [compat.inner_transformation(part.__self__)]
    else:
        held = [part.__wrapped__] if isinstance(part, _Hooked) else list(compat.contents(part))
    while held:
        if isinstance(each := held.pop(0), tuple | list | dict):
            held[:0] = each.values() if isinstance(each, dict) else each
        elif isinstance(each, _Hooked | FunctionType | MethodType) and "init" not in each.__name__:
            yield each


def _states(state: Any) -> Iterator[Any]:
    """A state and its parts. Not those inside SAM's, whose inner optimizer skips some steps."""
    inner: Iterable[Any] = ()
    if hasattr(state, "_fields"):
        yield state
        inner = [getattr(state, name) for name in state._fields if name.startswith("inner_")]
    elif isinstance(state, tuple | list | dict):
        inner = state.values() if isinstance(state, dict) else state
    for each in inner:
        yield from _states(each)


def _fields(state: Any) -> dict[str, Any]:
    """The fields of a state and its parts. Of several with one name, the outermost and first."""
    return {x: getattr(each, x) for each in reversed(list(_states(state))) for x in each._fields}


def _rate(parts: list[Any], fields: dict[str, Any]) -> Any | None:
    """A stage scales by minus the rate. With several such stages there is no one rate."""
    if (injected := fields.get("hyperparams", {}).get("learning_rate")) is not None:
        return injected
    closures = [compat.closure(x) for x in parts if isinstance(x, FunctionType)]
    schedules = [x["step_size_fn"] for x in closures if "step_size_fn" in x]
    factors = [x["step_size"] for x in closures if "step_size" in x]
    rates = [x for x in factors if not (isinstance(x, int | float) and abs(x) == 1)]
    if len(schedules) + len(rates) > 1 or not (schedules or factors):
        return None
    if schedules and "count" not in fields:
        return None
    return -math.prod([*factors, *(each(fields["count"]) for each in schedules)])


def apply(hooks: HookSet[Any], original: Original, /, *args: Any, **kwargs: Any) -> Any:
    """In the place of optax's `apply_updates`, or of Equinox's."""
    result = original(*args, **kwargs)
    if hooks.listeners and not is_nested():
        with hooks.guard("marking an update"):
            weights, updates = [*args, *kwargs.values()][:2]
            is_none = partial(operator.is_, None)  # Equinox has it where nothing is trained
            trained = (
                jax.tree.map(lambda u, x: None if u is None else x, updates, tree, is_leaf=is_none)
                for tree in (weights, result)
            )
            (note, before), (_, after) = map(TreeNote.of, trained)
            mark(note, "apply", *before, *after)
    return result
