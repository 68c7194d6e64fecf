"""Puts all the hooks in place."""

from gradsight._capture.patches import Patches
from . import backward, forward, updates


def install(patches: Patches) -> None:
    for hooks in (forward, backward, updates):
        hooks.install(patches)
