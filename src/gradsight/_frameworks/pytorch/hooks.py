"""Puts the hooks in place while anyone listens."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from gradsight._core.patches import Patches
from gradsight._frameworks.pytorch import audience, backward, forward, oplog, updates
from gradsight._frameworks.pytorch.listener import Listener

_hooks = ExitStack()


def add(listener: Listener) -> None:
    if not audience.listeners:
        patches = Patches()
        _hooks.callback(patches.undo)
        forward.install(patches)
        backward.install(patches)
        updates.install(patches, _hooks)
    audience.listeners.append(listener)
    oplog.follow_wishes()


def remove(listener: Listener) -> None:
    if listener in audience.listeners:  # a forked child has none
        audience.listeners.remove(listener)
    oplog.follow_wishes()
    if not audience.listeners:
        _hooks.close()


@contextmanager
def alone(listener: Listener) -> Iterator[None]:
    """Let no one else hear what happens in the block, which keeps a log of ops by itself."""
    others, log = list(audience.listeners), oplog.current
    add(listener)
    oplog.keep(False)
    audience.listeners[:] = [listener]
    try:
        with audience.at_rest():
            yield
    finally:
        audience.listeners[:0] = others
        remove(listener)
        oplog.keep(False)
        oplog.keep(log is not None, log)
