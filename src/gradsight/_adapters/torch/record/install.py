"""Puts the hooks in place while anyone listens."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from gradsight._adapters.torch.ops import op_log
from gradsight._adapters.torch.record import backward, forward, hook_set, updates
from gradsight._adapters.torch.record.listener import Listener
from gradsight._capture.patches import Patches

_hooks = ExitStack()


def add(listener: Listener) -> None:
    if not hook_set.listeners:
        patches = Patches()
        _hooks.callback(patches.undo)
        forward.install(patches)
        backward.install(patches)
        updates.install(patches, _hooks)
    hook_set.listeners.append(listener)
    op_log.sync_op_recording()


def remove(listener: Listener) -> None:
    if listener in hook_set.listeners:  # a forked child has none
        hook_set.listeners.remove(listener)
    op_log.sync_op_recording()
    if not hook_set.listeners:
        _hooks.close()


@contextmanager
def alone(listener: Listener) -> Iterator[None]:
    """Let no one else hear what happens in the block, which keeps a log of ops by itself."""
    others, log = list(hook_set.listeners), op_log.current
    add(listener)
    op_log.keep(False)
    hook_set.listeners[:] = [listener]
    try:
        with hook_set.at_rest():
            yield
    finally:
        hook_set.listeners[:0] = others
        remove(listener)
        op_log.keep(False)
        op_log.keep(log is not None, log)
