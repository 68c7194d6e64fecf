"""What a program knows of its step's number, where its optimizer keeps none, as SGD does not."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gradsight._core.observer import StepHint
from gradsight._core.source import live_frames, locals_of
from .names import living


def optimizer_step_count(optimizer: Any) -> int | None:
    counts = [state["step"] for state in optimizer.state.values() if "step" in state]
    return int(max(counts)) if counts else None


def running_trainer() -> Any | None:
    """Hugging Face's or Lightning's, if one is calling the optimizer now."""
    if not any(name in sys.modules for name in ("transformers", "lightning", "pytorch_lightning")):
        return None
    for frame in live_frames():
        caller = locals_of(frame).get("self") if "train" in frame.f_code.co_filename else None
        for kind in (each for each in type(caller).__mro__ if each.__name__ == "Trainer"):
            if kind.__module__.startswith("transformers.") or "lightning" in kind.__module__:
                return caller
    return None


def trainer_step_count(trainer: Any | None) -> StepHint | None:
    if trainer is None or len(getattr(trainer, "optimizers", ())) > 1:
        return None
    counter = trainer if hasattr(trainer, "global_step") else trainer.state
    return StepHint(counter.global_step, "the Trainer says so", True)


def scheduler_step_count(optimizer: Any) -> Callable[[], int] | None:
    """Reads how often the optimizer's scheduler has been stepped, if it has one."""
    if "initial_lr" not in optimizer.param_groups[0]:
        return None
    found: Sequence[Any] = living(torch.optim.lr_scheduler.LRScheduler)
    own = [vars(each) for each in found if vars(each).get("optimizer") is optimizer]
    return (lambda: max(int(each.get("last_epoch", 0)) for each in own)) if own else None
