"""Puts the hooks in place while anyone listens."""

from contextlib import ExitStack

from gradsight._core.patches import Patches
from gradsight._frameworks.pytorch import audience, backward, forward, updates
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


def remove(listener: Listener) -> None:
    if listener in audience.listeners:  # a forked child has none
        audience.listeners.remove(listener)
    if not audience.listeners:
        _hooks.close()
