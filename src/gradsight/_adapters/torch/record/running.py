"""The module calls and the backward pass that are under way on this thread."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .. import compat


@dataclass(eq=False)
class Backward:
    """One call of `backward` or `autograd.grad`."""

    roots: list[Any]
    is_weighted: bool  # the caller gave the roots' gradients, so their sum is no loss
    keeps_graph: bool
    scale: Any
    inputs: Sequence[Any] | None = None  # of `autograd.grad`, which leaves `.grad` alone


class _Thread(threading.local):
    def __init__(self) -> None:
        self.modules: list[Any] = []  # the outermost first
        self.latest_scale: Any = 1.0  # of a loss that has yet to be differentiated
        self.step_frame: Any = None  # of the outermost `optimizer.step`
        self.steps_begun = 0


this_thread = _Thread()
backward_passes: dict[int, Backward] = {}  # by the thread that began each


def backward_pass() -> Backward | None:
    """Autograd runs an accelerator's part of a pass on a thread of its own."""
    own = backward_passes.get(threading.get_ident())
    if own is None and compat.is_in_backward():
        return next(reversed(list(backward_passes.values())), None)
    return own
