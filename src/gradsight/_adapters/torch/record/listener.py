"""Turns backward passes and optimizer steps into events, for one observer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gradsight._capture.events import NamedWeight, Update, WeightUpdate
from gradsight._capture.hook_set import HookSet, Listener
from gradsight._core.facts import WeightFacts
from gradsight._core.identity import IdentityMap
from gradsight._core.observer import MANUAL, Draft, Observer
from gradsight._core.source import live_frames
from .. import compat
from ..framework import TORCH
from ..ops.op_graph import TorchGraphBuilder
from ..ops.op_log import OpLog
from ..restrict.step_hooks import RESTRICTED
from ..tensors import sharding
from ..tensors.values import as_number, change_of, fetch_later, values_of
from . import targets
from .calls import Calls
from .grad_accumulation import GradAccumulation
from .manual_updates import ManualUpdate
from .names import Names, living
from .running import Backward, this_thread


@dataclass
class _BegunStep:
    parameters: list[Any]
    before: dict[int, Any] | None  # copies, by the parameters' ids. None if it is not recorded
    scalars: dict[str, Any]
    versions: Sequence[int] = ()


class TorchListener(Listener):
    def __init__(self, observer: Observer, targets: Sequence[Any], optimizers: Sequence[Any]):
        super().__init__(observer, TORCH)
        self.names = Names(targets)
        # Lightning and Accelerate hand out wrappers, which do not step by themselves.
        self.only = [getattr(optimizer, "optimizer", optimizer) for optimizer in optimizers]
        self._gradients = GradAccumulation(self.steps, self._wanted)
        self.calls = Calls(self.steps, self.names, self._gradients, self._begin_forward)
        self._manual: ManualUpdate | None = None
        self._begun: IdentityMap[_BegunStep] = IdentityMap()  # by optimizer
        self._held: set[int] = set()  # the parameters of all optimizers, by their ids
        for optimizer in living(torch.optim.Optimizer):
            self.expect(optimizer)

    @property
    def is_awake(self) -> bool:
        """Whether calls of modules matter: one may be recorded, or may follow a step by hand."""
        return self.steps.is_due or self._manual is not None

    def new_op_log(self) -> OpLog:
        return OpLog(HOOKS)

    def expect(self, optimizer: Any) -> None:
        if "param_groups" in vars(optimizer):  # a wrapper has none of its own
            self._held.update(map(id, _parameters_of(optimizer)))
            if self._follows(optimizer):
                self.steps.expect_optimizer(optimizer)

    def lose(self, optimizer: Any) -> None:
        """Its hooks will not fire, so its steps are noticed as steps by hand are."""
        if self._follows(optimizer):
            self.steps.forget_optimizer(optimizer)
            self._held.difference_update(map(id, _parameters_of(optimizer)))
            self.observer.warn(
                "compiled step",
                f"{type(optimizer).__name__}.step runs inside torch.compile, where optimizer hooks "
                f"do not fire, so this step is not recorded. The later ones are, as steps of "
                f"{MANUAL!r}, if optimizer= is left out. Call step outside compiled code to have "
                "them all.",
            )

    def begin_backward(self, backward: Backward) -> None:
        self.flush()
        if self._is_reevaluating():
            return
        if self.steps.is_due:
            if self.names.discovering:  # bare tensors and compiled code call no module in sight
                self.names.discover(targets.leaves(backward.roots), self._held)
            self.names.refresh()
        if backward.inputs is None or any(self.names.of(x) is not None for x in backward.inputs):
            self._gradients.begin(backward, self.names.weights, self.calls.take_loose())

    def end_backward(self, backward: Backward, results: Any) -> None:
        reached = self._gradients.end(backward, results, self.names.withheld())
        unheld = [each for each in reached if id(each) not in self._held]
        if unheld and not self.only:
            earlier = self._manual.parameters if self._manual else []
            known = list({id(each): each for each in (*earlier, *unheld)}.values())
            self._manual = ManualUpdate(known, self._copies(known) if self.steps.is_due else None)

    def begin_update(self, optimizer: Any) -> None:
        self.flush()
        own = [each for each in _parameters_of(optimizer) if each.requires_grad]
        if not self._follows(optimizer):
            self._gradients.take(own)
            return
        if not self.steps.is_counting(optimizer):
            self.expect(optimizer)
            self.steps.count_steps(optimizer, type(optimizer).__name__, _own_count(optimizer))
        # What the optimizer was not given is recorded too, so that it is seen not to move.
        unheld, self._manual = self._manual.parameters if self._manual else [], None
        parameters, before = [*own, *unheld], None
        if self.steps.wants_step(optimizer):
            before = self._copies(parameters)
            for each in unheld:
                self.steps.describe(self.names.of(each) or "", WeightFacts(held=False))
        rate = optimizer.param_groups[0].get("lr")
        scalars = {} if rate is None else {"learning_rate": as_number(rate)}
        versions = list(map(compat.version, own))
        self._begun[optimizer] = _BegunStep(parameters, before, scalars, versions)

    def end_update(self, optimizer: Any, skipped: Any) -> None:
        if step := self._begun.pop(optimizer, None):
            self._report(optimizer, step, _parameters_of(optimizer), skipped)

    def flush(self) -> None:
        if (manual := self._manual) and manual.has_moved():
            self._manual = None
            self.steps.count_steps(MANUAL, MANUAL)
            self._report(
                MANUAL, _BegunStep(manual.parameters, manual.before, {}), manual.parameters
            )

    def _begin_forward(self, module: Any | None) -> bool:
        """Whether to record an outermost call."""
        self.flush()
        if self.steps.is_due and module is not None:
            self.names.discover([module], self._held)
        return self.steps.is_due and not self._is_reevaluating()

    def _follows(self, optimizer: Any) -> bool:
        is_chosen = not self.only or any(optimizer is each for each in self.only)
        if not is_chosen or "param_groups" not in vars(optimizer):
            return False
        known = (self.names.of(each) is not None for each in _parameters_of(optimizer))
        return self.names.discovering or any(known)

    def _is_reevaluating(self) -> bool:
        """LBFGS calls its closure again after it has moved the weights. The first call counts."""
        return is_stepping() and any(
            list(map(compat.version, step.parameters[: len(step.versions)])) != step.versions
            for step in self._begun.values()
        )

    def _wanted(self, parameter: Any) -> NamedWeight | None:
        weight = self.names.weight(parameter)
        if weight and compat.is_flattened(parameter):
            self.observer.warn(
                "flattened",
                "weights inside FullyShardedDataParallel are not recorded, since a rank's part "
                "cannot be told from the whole. Use fully_shard to see them.",
            )
            return None
        if weight and sharding.is_distributed(parameter):
            weight = weight._replace(gates=())  # they do not line up with the shards
            if facts := sharding.facts(parameter):
                self.steps.describe(weight.name, facts)
        return weight if weight and self.steps.wants_weight(weight) else None

    def _copies(self, parameters: list[Any]) -> dict[int, Any]:
        return {id(each): each.detach().clone() for each in filter(self._wanted, parameters)}

    def _report(self, optimizer: Any, step: _BegunStep, held: list[Any], skipped: Any = 0) -> None:
        scalars = step.scalars
        # `zero_grad` never reaches what the optimizer was not given, which is another fault.
        if (leftover := self._gradients.leftover(held)) is not None:
            scalars["leftover_gradient"] = as_number(leftover)
        passes, gradients = self._gradients.take(step.parameters)
        if passes and passes[-1].is_scaled:
            scalars |= {"loss_scale": passes[-1].scale, "skipped": as_number(skipped > 0)}
        update = Update(optimizer, passes, scalars=scalars)
        if step.before is not None and self.steps.wants_step(optimizer):
            self._gradients.add_sums(update, passes)
            update.weights = self._weight_updates(step.parameters, step.before, gradients)
        else:
            numbers = (number for each in passes for number in (each.loss, each.scale))
            update.is_ready = fetch_later([*scalars.values(), *numbers])
        if log := HOOKS.op_log:
            update.ops = TorchGraphBuilder(log, self.names, held).build
        try:
            self.steps.update(update)
        finally:
            if log:
                log.end_step()
            HOOKS.sync_op_recording()

    def _weight_updates(
        self, parameters: list[Any], copies: dict[int, Any], gradients: dict[int, Draft]
    ) -> Iterator[WeightUpdate]:
        """One at a time, since to read a tensor may be to copy it."""
        for parameter in parameters:
            if id(parameter) in copies and (weight := self._wanted(parameter)):
                if parameter in RESTRICTED:
                    self.steps.describe(weight.name, WeightFacts(restricted=True))
                before, after = sharding.local(copies[id(parameter)]), sharding.local(parameter)
                reduced, left = gradients.get(id(parameter)), parameter.grad
                # Without a backward pass, a gradient was set by hand or is left from before.
                gradient = None if reduced or left is None else values_of(left)
                change = change_of(before, after.detach())
                yield WeightUpdate(weight, values_of(before), change, gradient, 1.0, reduced)


HOOKS: HookSet[TorchListener] = HookSet()


def is_stepping() -> bool:
    """A step is known by its frame, since one that raises runs no closing hook."""
    return this_thread.step_frame is not None and this_thread.step_frame in live_frames()


def _parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _own_count(optimizer: Any) -> int | None:
    counts = [state["step"] for state in optimizer.state.values() if "step" in state]
    return int(max(counts)) if counts else None
