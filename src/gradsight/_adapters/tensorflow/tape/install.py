"""Puts the hooks in place while anyone listens."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from gradsight._adapters.keras.compat import flavours
from gradsight._adapters.tensorflow.distribute import strategy
from gradsight._adapters.tensorflow.ops.eager import op_log
from gradsight._adapters.tensorflow.rnn import keras_calls, keras_loop
from gradsight._adapters.tensorflow.tape import (
    backward,
    compat,
    fit,
    forward,
    functions,
    hook_set,
    losses,
    updates,
)
from gradsight._adapters.tensorflow.tape.listener import Listener
from gradsight._capture.patches import Patches

_hooks: list[Patches] = []


def add(listener: Listener, modules: Iterable[type]) -> None:
    if not _hooks:
        _hooks.append(Patches())
        for part in (forward, losses, backward, keras_loop, updates, functions, strategy):
            part.install(_hooks[0])
        follow_keras()
    hook_set.listeners.append(listener)
    for module in modules:
        forward.follow_module(_hooks[0], module)
    op_log.keep(hook_set.wants_ops())


def remove(listener: Listener) -> None:
    hook_set.listeners.remove(listener)
    op_log.keep(hook_set.wants_ops())
    if not hook_set.listeners:
        _hooks.pop().undo()
        with listener.observer.guard("resetting Keras's training step"):
            fit.forget_callbacks()


@contextmanager
def alone(listener: Listener, modules: Iterable[type]) -> Iterator[None]:
    """Let no one else hear what happens in the block."""
    hook_set.settle()
    others, log = list(hook_set.listeners), op_log.current
    op_log.keep(False)
    hook_set.listeners.clear()
    add(listener, modules)
    try:
        # The debugger's prompt runs inside our own hooks, and may have asked for this.
        with hook_set.working(False), compat.recording_allowed():
            yield
    finally:
        hook_set.listeners[:0] = others
        remove(listener)
        op_log.keep(False)
        op_log.keep(log is not None, log)


def follow_keras() -> None:
    """Hook into each Keras that has been imported by now."""
    for keras in flavours() if _hooks else ():
        on_tensorflow = keras.backend.backend() == "tensorflow"
        if on_tensorflow and not _hooks[0].has(keras.layers.Layer, "__call__"):
            for part in (forward, losses, keras_calls, keras_loop, updates, fit):
                part.install_keras(_hooks[0], keras)
