"""Takes a backward pass of training again, op by op, and leaves no trace of that."""

from contextlib import ExitStack
from typing import Any

import torch

from gradsight._capture import rerun
from gradsight._core.errors import GradsightError
from gradsight._core.observer import Observer
from gradsight._core.source import as_if_at
from .. import compat
from ..record import autograd_graph, scaling
from ..record.listener import HOOKS, TorchListener
from ..record.names import Names
from .dry_run import recorded_by
from .isolation import in_isolation, without_collectives
from .op_log import OpLog
from .undo import Undo


def replay(names: Names, roots: Any, scale: Any, runs_hooks: bool, observer: Observer) -> None:
    """`runs_hooks` is for a model that needs the user's hooks. Others may only count calls."""
    works = rerun.works_behind(roots)
    modules = [each for work in works if work.model is not None for each in work.model.modules()]
    listener, log = TorchListener(observer, [], [], names), OpLog(HOOKS, is_dry_run=True)
    with ExitStack() as afterwards:
        undo = afterwards.enter_context(Undo(modules))
        afterwards.enter_context(in_isolation(modules, runs_hooks))
        with (
            recorded_by(listener, log, undo),
            compat.OnEachOp(without_collectives),
            torch.enable_grad(),
        ):
            losses, seeds = rerun.run_again(roots, _value_of)
            weights = [each for each in autograd_graph.leaves(losses) if names.of(each) is not None]
            if not weights:
                raise GradsightError("the way from its weights to its loss could not be followed")
            scaling.mark(losses, scale)
            with compat.without_hooks_on(weights):
                as_if_at(None, _differentiate, losses, seeds, weights)
            listener.report_replay(weights)


def _value_of(held: rerun.Held) -> Any:
    with compat.without_dispatch():
        return held.tensor.clone().requires_grad_(held.is_cut)


def _differentiate(losses: list[Any], seeds: list[Any], weights: list[Any]) -> None:
    """Fill each `.grad` by `autograd.grad`, which DistributedDataParallel does not notice.

    Reentrant checkpointing allows only `backward`.
    """
    for weight in weights:
        weight.grad = None
    if any(map(autograd_graph.is_reentrant, autograd_graph.nodes_of(losses))):
        torch.autograd.backward(losses, seeds)
        return
    gradients = torch.autograd.grad(losses, weights, seeds, allow_unused=True)
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = gradient
