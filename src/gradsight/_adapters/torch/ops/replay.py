"""Takes a backward pass of training again, op by op, and leaves no trace of that."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from gradsight._capture import rerun
from gradsight._capture.patches import Patches
from gradsight._core.errors import GradsightError
from gradsight._core.observer import Observer
from gradsight._core.source import as_if_at, is_users
from .. import compat
from ..record import scaling, targets
from ..record.listener import HOOKS, TorchListener
from ..record.names import Names
from .dry_run import recorded_by
from .op_log import OpLog
from .undo import Undo


def replay(names: Names, roots: Any, scale: Any, runs_hooks: bool, observer: Observer) -> None:
    """`runs_hooks` is for a model that needs the user's hooks. Others may only count calls."""
    works = rerun.works_behind(roots)
    modules = [each for work in works if work.model is not None for each in work.model.modules()]
    listener, log = TorchListener(observer, [], [], names), OpLog(HOOKS, is_dry_run=True)
    with ExitStack() as afterwards:
        undo = afterwards.enter_context(Undo(modules))
        afterwards.enter_context(_attributes_kept(modules))
        afterwards.enter_context(Patches()).replace(CheckpointFunction, "apply", _checkpoint)
        if not runs_hooks:
            afterwards.enter_context(_without_users_hooks(modules))
        with recorded_by(listener, log, undo), compat.OnEachOp(_alone), torch.enable_grad():
            losses, seeds = rerun.run_again(roots, _value_of)
            weights = [each for each in targets.leaves(losses) if names.of(each) is not None]
            if not weights:
                raise GradsightError("the way from its weights to its loss could not be followed")
            scaling.mark(losses, scale)
            with compat.without_hooks_on(weights):
                as_if_at(None, _differentiate, losses, seeds, weights)
            listener.report_replay(weights)


def _value_of(held: rerun.Held) -> Any:
    with compat.unheard_by_modes():
        return held.tensor.clone().requires_grad_(held.is_cut)


def _differentiate(losses: list[Any], seeds: list[Any], weights: list[Any]) -> None:
    """DistributedDataParallel hears of `backward`, but others' checkpointing allows no other."""
    for weight in weights:
        weight.grad = None
    if any(map(targets.is_reentrant, targets.nodes_of(losses))):
        torch.autograd.backward(losses, seeds)
        return
    gradients = torch.autograd.grad(losses, weights, seeds, allow_unused=True)
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = gradient


def _checkpoint(function: Any, keeps_draws: bool, *args: Any) -> Any:
    """In place of the reentrant form, whose backward ops cannot be traced to their lines."""
    return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=keeps_draws)


def _alone(op: Any, args: Any, kwargs: Any) -> Any:
    if "c10d" in op.namespace:
        raise GradsightError("its forward pass holds a collective, which needs the other ranks")
    return op(*args, **kwargs)


@contextmanager
def _attributes_kept(modules: Sequence[Any]) -> Iterator[None]:
    """Such as a count of calls, or a list of outputs."""
    kept = [(vars(each), dict(vars(each))) for each in modules]
    lists = [(x, list(x)) for _, saved in kept for x in saved.values() if type(x) is list]
    try:
        yield
    finally:
        for attributes, saved in kept:
            for name in attributes.keys() - saved.keys():
                del attributes[name]
            attributes.update(saved)
        for held, items in lists:
            held[:] = items


@contextmanager
def _without_users_hooks(modules: Sequence[Any]) -> Iterator[None]:
    def is_theirs(hook: Any) -> bool:
        function = getattr(hook, "func", hook)
        code = getattr(function, "__code__", None) or getattr(
            type(function).__call__, "__code__", None
        )
        return code is not None and is_users(code.co_filename)

    with ExitStack() as afterwards:
        for hooks in compat.hooks_around(modules):
            afterwards.callback(hooks.update, dict(hooks))
            afterwards.callback(hooks.clear)
            for key in [key for key, hook in hooks.items() if is_theirs(hook)]:
                del hooks[key]
        yield
