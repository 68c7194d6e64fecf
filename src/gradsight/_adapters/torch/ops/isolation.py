"""Keeps a module that is run once more from being noticed by the program, or by other ranks."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.utils.checkpoint import CheckpointFunction, checkpoint

from gradsight._capture.patches import Patches
from gradsight._core.errors import GradsightError
from gradsight._core.source import is_users
from .. import compat


@contextmanager
def in_isolation(modules: Sequence[Any], runs_hooks: bool) -> Iterator[None]:
    with ExitStack() as afterwards:
        afterwards.enter_context(_attributes_kept(modules))
        afterwards.enter_context(Patches()).replace(CheckpointFunction, "apply", _checkpoint)
        if not runs_hooks:
            afterwards.enter_context(_without_users_hooks(modules))
        yield


def _checkpoint(function: Any, keeps_draws: bool, *args: Any) -> Any:
    """In place of the reentrant form, whose backward ops cannot be traced to their lines."""
    return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=keeps_draws)


def without_collectives(op: Any, args: Any, kwargs: Any) -> Any:
    if "c10d" in op.namespace:
        raise GradsightError("its forward pass holds a collective, which needs the other ranks")
    return op(*args, **kwargs)


@contextmanager
def _attributes_kept(modules: Sequence[Any]) -> Iterator[None]:
    """Restore the modules' attributes afterwards, such as a count of calls or a list."""
    kept = [(vars(each), dict(vars(each))) for each in modules]
    lists = [(x, list(x)) for _, saved in kept for x in saved.values() if type(x) is list]
    try:
        yield
    finally:
        for attributes, saved in kept:
            for name in attributes.keys() - saved.keys():
                del attributes[name]
            attributes.update(saved)
        for held, items in lists:
            held[:] = items


@contextmanager
def _without_users_hooks(modules: Sequence[Any]) -> Iterator[None]:
    def is_theirs(hook: Any) -> bool:
        function = getattr(hook, "func", hook)
        code = getattr(function, "__code__", None) or getattr(
            type(function).__call__, "__code__", None
        )
        return code is not None and is_users(code.co_filename)

    with ExitStack() as afterwards:
        for hooks in compat.hooks_around(modules):
            afterwards.callback(hooks.update, dict(hooks))
            afterwards.callback(hooks.clear)
            for key in [key for key, hook in hooks.items() if is_theirs(hook)]:
                del hooks[key]
        yield
