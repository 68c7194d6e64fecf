"""The watchers that are listening. The hooks are shared by them all."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from gradsight._adapters.torch import compat
from gradsight._core.observer import Guard

if TYPE_CHECKING:
    from gradsight._adapters.torch.record.listener import Listener

listeners: list["Listener"] = []
_working: list[None] = []  # not by thread: autograd runs an accelerator's hooks on its own

if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=listeners.clear)  # a DataLoader's worker records nothing


@compat.uncompiled
def at_work() -> bool:
    """Whether the code now running is ours, and no part of the step."""
    return bool(_working)


class _Work(Guard):
    def __enter__(self) -> None:
        _working.append(None)

    def __exit__(self, *failure: Any) -> bool:
        try:
            return super().__exit__(*failure)
        finally:
            _working.pop()


def work(listener: "Listener", task: str) -> Guard:
    return _Work(listener.observer, task)


@contextmanager
def at_rest() -> Iterator[None]:
    """The debugger's prompt runs inside our own hooks, and may ask for a step to be taken."""
    interrupted, _working[:] = list(_working), []
    try:
        yield
    finally:
        _working[:] = interrupted


@compat.uncompiled
def broadcast(task: str, event: Callable[["Listener"], None]) -> None:
    for listener in list(listeners):
        with work(listener, task):
            event(listener)
