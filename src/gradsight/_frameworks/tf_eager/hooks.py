"""Puts the hooks in place while anyone listens."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from gradsight._core.patches import Patches
from gradsight._frameworks.keras.private import flavours
from gradsight._frameworks.tf_eager import (
    audience,
    backward,
    distribute,
    fit,
    forward,
    functions,
    loops,
    losses,
    oplog,
    private,
    recurrent,
    updates,
)
from gradsight._frameworks.tf_eager.listener import Listener

_hooks: list[Patches] = []


def add(listener: Listener, modules: Iterable[type]) -> None:
    if not _hooks:
        _hooks.append(Patches())
        for part in (forward, losses, backward, loops, updates, functions, distribute):
            part.install(_hooks[0])
        follow_keras()
    audience.listeners.append(listener)
    for module in modules:
        forward.follow_module(_hooks[0], module)
    oplog.keep(audience.wants_ops())


def remove(listener: Listener) -> None:
    audience.listeners.remove(listener)
    oplog.keep(audience.wants_ops())
    if not audience.listeners:
        _hooks.pop().undo()
        with listener.observer.guard("resetting Keras's training step"):
            fit.forget_callbacks()


@contextmanager
def alone(listener: Listener, modules: Iterable[type]) -> Iterator[None]:
    """Let no one else hear what happens in the block."""
    audience.settle()
    others, log = list(audience.listeners), oplog.current
    oplog.keep(False)
    audience.listeners.clear()
    add(listener, modules)
    try:
        # The debugger's prompt runs inside our own hooks, and may have asked for this.
        with audience.working(False), private.recording_allowed():
            yield
    finally:
        audience.listeners[:0] = others
        remove(listener)
        oplog.keep(False)
        oplog.keep(log is not None, log)


def follow_keras() -> None:
    """Hook into each Keras that has been imported by now."""
    for keras in flavours() if _hooks else ():
        on_tensorflow = keras.backend.backend() == "tensorflow"
        if on_tensorflow and not _hooks[0].has(keras.layers.Layer, "__call__"):
            for part in (forward, losses, recurrent, loops, updates, fit):
                part.install_keras(_hooks[0], keras)
