"""The module calls and the backward pass that are under way on this thread."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from gradsight._core.guard import is_own_code
from gradsight._core.measures import Measures
from .. import compat


@dataclass(eq=False)
class Backward:
    """One call of `backward` or `autograd.grad`."""

    roots: list[Any]
    seeds: list[Any | None]  # the roots' own gradients, where the caller gave them
    keeps_graph: bool
    inputs: Sequence[Any] | None = None  # of `autograd.grad`, which leaves `.grad` alone
    scale: Any = 1.0  # that is yet to be divided out. A GradScaler's is a tensor
    in_pipeline: bool = False
    noted: Any = None  # what stands for the roots and the seeds in the forward log

    @property
    def has_outside_seed(self) -> bool:
        """Whether it may only carry on a gradient that another pass has brought to its roots."""
        pairs = zip(self.roots, self.seeds, strict=True)
        return any(seed is not None and root.ndim > 0 for root, seed in pairs)


@dataclass(eq=False, slots=True)
class ModuleCall:
    module: Any
    called: set[int] = field(default_factory=set)  # the ids of the modules that it has called
    measures: list[Callable[[], Measures]] = field(default_factory=list)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.calls: list[ModuleCall] = []  # the outermost first
        self.step_frame: Any = None  # of the outermost `optimizer.step`
        self.side_pass: object = None  # the `Calls` whose side pass is running
        self.steps_begun = 0
        self.scaler: Any = None  # whose `step` is under way

    @property
    def modules(self) -> list[Any]:
        return [call.module for call in self.calls]


this_thread = _Thread()
backward_passes: dict[int, Backward] = {}  # by the thread that began each


def backward_pass() -> Backward | None:
    """The pass under way, also from the thread on which autograd runs an accelerator's part."""
    own = backward_passes.get(threading.get_ident())
    if own is None and compat.is_in_backward():
        return next(reversed(list(backward_passes.values())), None)
    return own


def is_capturing() -> bool:
    """While a CUDA graph is captured no op runs, and to wait for the device would break it."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def is_off_limits() -> bool:
    return is_own_code() or is_capturing()
