"""The adapter for PyTorch.

A module's output is summarised as it is made (calls.py), and its gradient by a hook on that tensor.
Each backward pass leaves its mark on the parameters that it reached (passes.py). An optimizer's
step (updates.py) gathers the passes whose gradients it applies, for each observer's listener.
"""

from collections.abc import Sequence
from typing import Any

import torch

from gradsight._adapters.torch.ops.dry_run import dry_run, trace
from gradsight._adapters.torch.record import install, names
from gradsight._adapters.torch.record.forward import note_compiled_tap, tap
from gradsight._adapters.torch.record.listener import Listener
from gradsight._adapters.torch.restrict.step_hooks import restrict
from gradsight._adapters.torch.tensors.sharding import rank_and_world_size
from gradsight._core.errors import GradsightError
from gradsight._core.observer import Attachment, Observer

__all__ = [
    "attach",
    "claims",
    "count_optimizers",
    "dry_run",
    "note_compiled_tap",
    "rank_and_world_size",
    "restrict",
    "tap",
    "trace",
]


def claims(target: object) -> bool:
    return names.is_module(target) or isinstance(target, torch.Tensor)


def attach(observer: Observer, targets: Sequence[Any], optimizers: Sequence[Any]) -> Attachment:
    # Lightning and Accelerate hand out wrappers, which do not step by themselves.
    optimizers = [getattr(optimizer, "optimizer", optimizer) for optimizer in optimizers]
    for optimizer in optimizers:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise GradsightError(
                f"optimizer= takes the torch optimizers that train the model, not {optimizer!r}. "
                "Leave it out to have them discovered."
            )
    listener = Listener(observer, targets, optimizers)
    if shapes := listener.names.shapes():
        observer.announce(shapes)
    install.add(listener)

    def close() -> None:
        install.remove(listener)
        listener.calls.report_unused_taps()

    return Attachment(close, listener.flush)


def count_optimizers() -> int:
    return len(names.living(torch.optim.Optimizer))
