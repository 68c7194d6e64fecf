"""Takes a step that leaves no trace, for `snapshot`, `check` and `why_none`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from gradsight._core.adapter import DryRun
from gradsight._core.errors import GradsightError
from gradsight._core.observer import Observer, StepCall
from gradsight._core.ops import OpGraph
from ..record import names
from ..record.install import install
from ..record.listener import HOOKS, TorchListener
from . import aten
from .op_graph import TorchGraphBuilder
from .op_log import OpLog
from .undo import Undo


def dry_run(observer: Observer, call: StepCall) -> DryRun | None:
    if names.is_module(call.step):
        raise GradsightError(
            f"A {type(call.step).__name__} is a module, and has no loss and no optimizer. Pass a "
            "function that takes one training step, as in gs.check(train_step, x, y)."
        )
    homes = (cls.__module__ for each in (call.step, *call.args[:1]) for cls in type(each).__mro__)
    is_anothers = any(home.startswith(("keras.", "tf_keras.", "tensorflow.")) for home in homes)
    return _dry_run(observer, call) if callable(call.step) and not is_anothers else None


@contextmanager
def _dry_run(observer: Observer, call: StepCall) -> Iterator[Callable[[], object]]:
    listener, log = TorchListener(observer, [], call.optimizers), OpLog(HOOKS, is_dry_run=True)
    log.arguments = call.arrays(_is_array)

    def take() -> None:
        with recorded_by(listener, log, undo):
            call.call_function()

    with Undo([call.step, call.args, call.kwargs]) as undo:
        undo.callback(listener.release)
        yield take


def trace(observer: Observer, loss: Any, x: Any) -> tuple[OpGraph, str] | None:
    if not (callable(loss) and isinstance(x, torch.Tensor)):
        return None
    listener, log = TorchListener(observer, [], []), OpLog(HOOKS, is_dry_run=True)
    with Undo([loss, x]) as undo, recorded_by(listener, log, undo):
        undo.callback(listener.release)
        with log.aside():
            start, log.traced = log.read(x), x
        returned = loss()
        if returned is None:
            raise GradsightError("The function must return the loss, and it returned None.")
        terms = aten.tensors_in(returned) or [torch.as_tensor(returned)]
        with log.aside():
            losses = [log.read(term) for term in terms]
        HOOKS.record_ops(None)
        start.owner = x  # it need not be a leaf to get a gradient
        owners = (value.owner for node in log.nodes for value in node.inputs)
        listener.names.discover([x, *(each for each in owners if each is not None)], set())
        held = [x] if isinstance(x, torch.nn.Parameter) else []
        builder = TorchGraphBuilder(log, listener.names, held)
        graph, name = builder.build(losses), builder.name(start)
        if x.grad_fn is not None:
            builder.trace_back(name, x)
    return graph, name


@contextmanager
def recorded_by(listener: TorchListener, log: OpLog, undo: Undo) -> Iterator[None]:
    with (
        HOOKS.alone(listener, install),
        torch.compiler.set_stance("force_eager"),
        undo.following_writes(),
        HOOKS.dry_step(log),
    ):
        yield


def _is_array(thing: Any) -> bool:
    is_data = isinstance(thing, np.ndarray | torch.Tensor) and len(thing.shape) > 0
    return is_data and not isinstance(thing, torch.nn.Parameter)
