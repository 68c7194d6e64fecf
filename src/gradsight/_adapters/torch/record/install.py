"""Puts all the hooks in place."""

from gradsight._capture.patches import Patches
from .. import compat
from . import backward, forward, scaling, updates
from .listener import FORWARD_LOG


def install(patches: Patches) -> None:
    compat.allow_swapping(patches)
    for hooks in (forward, backward, scaling, updates, FORWARD_LOG):
        hooks.install(patches)
