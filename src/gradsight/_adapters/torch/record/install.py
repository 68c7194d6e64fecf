"""Puts all the hooks in place."""

from gradsight._adapters.torch.record import backward, forward, updates
from gradsight._capture.patches import Patches


def install(patches: Patches) -> None:
    for hooks in (forward, backward, updates):
        hooks.install(patches)
