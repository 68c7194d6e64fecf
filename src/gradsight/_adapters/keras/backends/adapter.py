"""The adapter for Keras's `fit` and `train_on_batch` on JAX and on torch.

A dispatcher stands in for the model's `train_function` (fit.py). It takes each step in the way of
its backend (on_jax.py, on_torch.py), which notes layers' calls (forward.py), backward passes and
updates (capture.py). Each observer's listener makes steps of those notes (listener.py).
"""

from collections.abc import Sequence
from typing import Any

from gradsight._adapters.keras.backends import compat, fit
from gradsight._adapters.keras.backends.capture import tap
from gradsight._adapters.keras.backends.listener import Listener
from gradsight._adapters.keras.backends.refusals import dry_run, refusal, restrict, trace
from gradsight._core.errors import GradsightError
from gradsight._core.observer import Attachment, Observer

__all__ = ["attach", "claims", "count_optimizers", "dry_run", "restrict", "tap", "trace"]


def claims(target: object) -> bool:
    return compat.is_ours(target, "Layer", "Variable")


def attach(observer: Observer, targets: Sequence[Any], optimizers: Sequence[Any]) -> Attachment:
    if targets and observer.wants_ops():
        raise refusal("debug")
    for optimizer in optimizers:
        if not compat.is_ours(optimizer, "Optimizer"):
            raise GradsightError(
                f"optimizer= takes the Keras optimizers that train the model, not {optimizer!r}. "
                "Leave it out to have them discovered."
            )
    listener = Listener(observer, targets, optimizers)
    if targets and all(getattr(target, "built", True) for target in targets):
        observer.announce(listener.names.shapes())
    return fit.add(listener, targets)


def count_optimizers() -> int:
    """None of them takes a step that can be checked."""
    return 0
