"""Puts backward passes and updates together into steps, for one observer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gradsight._adapters.torch import compat
from gradsight._adapters.torch.ops import op_log
from gradsight._adapters.torch.ops.op_graph import GraphMaker
from gradsight._adapters.torch.record import hook_set, scalars, targets, updates
from gradsight._adapters.torch.record.backward import Backward
from gradsight._adapters.torch.record.calls import Calls
from gradsight._adapters.torch.record.grad_accumulation import Pass, Passes
from gradsight._adapters.torch.record.manual_updates import ManualUpdate
from gradsight._adapters.torch.record.names import Names, living
from gradsight._adapters.torch.record.weights import Weights
from gradsight._core.errors import listing
from gradsight._core.identity import IdentityMap
from gradsight._core.observer import IDLE_AFTER, MANUAL, Clock, Draft, Observer
from gradsight._core.tensors import OUTPUT


@dataclass
class _Trainer:
    """One optimizer. It has no clock before its first step."""

    last_heard: int
    clock: Clock | None = None


@dataclass
class _Update:
    """A step that has begun."""

    trainer: _Trainer
    parameters: list[Any]
    before: dict[int, Any] | None  # copies, by the parameters' ids. None if it is not recorded
    scalars: dict[str, Any]
    versions: Sequence[int] = ()


class Listener:
    def __init__(self, observer: Observer, targets: Sequence[Any], optimizers: Sequence[Any]):
        self.observer = observer
        self.names = Names(targets)
        self._weights = Weights(observer, self.names)
        self.passes = Passes(observer, self._weights)
        self.calls = Calls(self)
        self._only = list(optimizers)
        self._trainers: IdentityMap[_Trainer] = IdentityMap()
        self._manual: _Trainer | None = None
        self._by_hand: ManualUpdate | None = None
        self._updating: IdentityMap[_Update] = IdentityMap()
        self._parameters = self.names.parameters()
        self._held: set[int] = set()  # the parameters of all optimizers, by their ids
        self._missing: set[str] = set()
        self._heard = 0
        self._is_due = True
        for optimizer in living(torch.optim.Optimizer):
            self.expect(optimizer)

    @property
    def is_awake(self) -> bool:
        """Whether calls of modules matter: one may be recorded, or may follow a step by hand."""
        return self._is_due or self._by_hand is not None

    def expect(self, optimizer: Any) -> None:
        if "param_groups" in vars(optimizer):  # a wrapper has none of its own
            self._trainers.setdefault(optimizer, _Trainer(self._heard))
            self._held.update(map(id, _parameters_of(optimizer)))
            self._look_ahead()

    def lose(self, optimizer: Any) -> None:
        """Its steps will not be heard, so they are noticed as steps by hand are."""
        if self._trainers.pop(optimizer, None) and self._follows(optimizer):
            self._held.difference_update(map(id, _parameters_of(optimizer)))
            self.observer.warn(
                "compiled step",
                f"torch.compile has taken in the whole of {type(optimizer).__name__}.step, so this "
                f"step is not recorded. The later ones are, as steps of {MANUAL!r}, if "
                "optimizer= is left out. Call step outside compiled code to have them all.",
            )

    def begin_forward(self, module: Any | None) -> bool:
        """Whether to record an outermost call."""
        self._end_step_by_hand()
        if self._is_due and module is not None:
            self.names.discover([module], self._held)
        return self._is_due and not self._is_reevaluating()

    def begin_backward(self, news: Backward) -> None:
        self._end_step_by_hand()
        if self._is_reevaluating():
            return
        if self._is_due:
            self._find_parameters(news)
        if news.inputs is None or any(self.names.of(each) is not None for each in news.inputs):
            new = self.passes.begin(news, self._parameters, self._is_due)
            new.forwards |= dict.fromkeys(self.calls.loose.values())
            self.calls.loose.clear()

    def end_backward(self, news: Backward, results: Any) -> None:
        reached = self.passes.end(news, results, self.names.withheld())
        unheld = [each for each in reached if id(each) not in self._held]
        if unheld and not self._only:
            earlier = self._by_hand.parameters if self._by_hand else []
            known = {id(each): each for each in (*earlier, *unheld)}
            wanted = filter(self._weights.is_wanted, known.values()) if self._is_due else ()
            self._by_hand = ManualUpdate(list(known.values()), list(wanted))

    def begin_update(self, optimizer: Any) -> None:
        self._end_step_by_hand()
        if optimizer not in self._trainers:
            self.expect(optimizer)
        own = [each for each in _parameters_of(optimizer) if each.requires_grad]
        if optimizer not in self._trainers or not self._follows(optimizer):
            self.passes.take(own)
            return
        trainer = self._trainers[optimizer]
        if trainer.clock is None:
            trainer.clock = self._new_clock(type(optimizer).__name__, _counter(optimizer))
        # What the optimizer was not given is recorded too, so that it is seen not to move.
        unheld, self._by_hand = self._by_hand.parameters if self._by_hand else [], None
        parameters, before = [*own, *unheld], None
        if self.observer.wants_step(trainer.clock.step):
            wanted = filter(self._weights.is_wanted, parameters)
            before = {id(each): each.detach().clone() for each in wanted}
            for each in unheld:
                self.observer.describe(self.names.of(each) or "", held=False)
        rate = optimizer.param_groups[0].get("lr")
        known = {} if rate is None else {"learning_rate": rate * 1}  # a tensor may be changed later
        versions = list(map(compat.version, own))
        self._updating[optimizer] = _Update(trainer, parameters, before, known, versions)

    def end_update(self, optimizer: Any, skipped: Any) -> None:
        if update := self._updating.pop(optimizer, None):
            self._finish(update, optimizer, skipped)

    def flush(self) -> None:
        with hook_set.work(self, "reading a training step"):
            self._end_step_by_hand()

    def _follows(self, optimizer: Any) -> bool:
        if self._only and not any(optimizer is each for each in self._only):
            return False
        known = (self.names.of(each) is not None for each in _parameters_of(optimizer))
        return self.names.discovering or any(known)

    def _is_reevaluating(self) -> bool:
        """LBFGS calls its closure again after it has moved the weights. The first call counts."""
        return updates.is_stepping() and any(
            list(map(compat.version, update.parameters[: len(update.versions)])) != update.versions
            for update in self._updating.values()
        )

    def _find_parameters(self, news: Backward) -> None:
        if self.names.discovering:  # bare tensors and compiled code call no module in sight
            self.names.discover(targets.leaves(news.roots), self._held)
        self.names.refresh()
        self._parameters = self.names.parameters()

    def _new_clock(self, name: str, counter: int | None) -> Clock:
        self.observer.describe("", framework="torch")
        return self.observer.new_clock(name, counter)

    def _end_step_by_hand(self) -> None:
        if (moved := self._by_hand) and moved.has_moved():
            self._by_hand = None
            self._manual = self._manual or _Trainer(self._heard, self._new_clock(MANUAL, None))
            assert self._manual.clock
            before = moved.before if self.observer.wants_step(self._manual.clock.step) else None
            self._finish(_Update(self._manual, moved.parameters, before, {}), None, skipped=0)

    def _finish(self, update: _Update, optimizer: Any | None, skipped: Any) -> None:
        known = dict(update.scalars)
        # `zero_grad` never reaches what the optimizer was not given, which is another fault.
        held = update.parameters if optimizer is None else _parameters_of(optimizer)
        if (leftover := self.passes.leftover(held)) is not None:
            known["leftover_gradient"] = leftover
        passes, gradients = self.passes.take(update.parameters)
        if losses := [each.loss for each in passes if each.loss is not None]:
            known = {"loss": sum(losses[1:], losses[0]), **known}
        if passes and isinstance(passes[-1].scale, torch.Tensor):
            known |= {"loss_scale": passes[-1].scale, "skipped": skipped > 0}
        draft = None if update.before is None else self._draft(update, passes, gradients)
        self._heard += 1
        update.trainer.last_heard = self._heard
        assert update.trainer.clock
        if log := op_log.current:
            if draft is not None and self.observer.wants_ops():
                with log.aside():
                    self.observer.on_ops(GraphMaker(log, self.names, held).make(), lambda: None)
            log.end_step()
        try:
            scalars.finish(self.observer, update.trainer.clock, known, draft)
        finally:
            self._look_ahead()
            op_log.sync_op_recording()

    def _draft(self, update: _Update, passes: list[Pass], gradients: dict[int, Draft]) -> Draft:
        draft = self.observer.draft()
        called = self.passes.fill(draft, passes)
        self.calls.mark_seen(called)
        for parameter in update.parameters:
            if (before := (update.before or {}).get(id(parameter))) is None:
                continue
            gradient = gradients.get(id(parameter))
            if gradient is None and parameter.grad is not None:  # set by hand, or left from before
                gradient = self._weights.of_gradient(parameter, parameter.grad, 1.0)
            self._weights.add(draft, parameter, before, gradient)
        if passes and all(each.draft for each in passes):
            self._report_missing([p for p in update.parameters if id(p) in gradients], called)
        elif any(each.grad is not None for each in update.parameters):
            self.observer.warn(
                "pass",
                "an optimizer applied gradients from a backward pass that was not seen, so that "
                "step lacks its activations, and has its gradients as they were at the step. Call "
                "watch before the forward pass, and take gradients with backward or autograd.grad.",
            )
        return draft

    def _report_missing(self, trained: Sequence[Any], called: set[str]) -> None:
        owners = dict.fromkeys(self.names.layer(each) for each in trained if self.names.of(each))
        unseen = (x for x in owners if x and called.isdisjoint([x, x + OUTPUT]))
        if new := [x for x in unseen if x not in self._missing and self.observer.wants_layer(x)]:
            self._missing.update(new)
            self.observer.warn(
                f"not captured: {new}",
                f"the activations of {listing(new)} are not captured. Modules and taps are out of "
                "sight inside torch.compile or TorchScript, where reading them would change the "
                "results. So is a module whose forward or weights are used directly. Weights and "
                "their gradients are still recorded. Leave it uncompiled to see inside it.",
            )

    def _look_ahead(self) -> None:
        trainers = [t for each, t in self._trainers.items() if t.clock or self._follows(each)]
        trainers += filter(None, [self._manual])
        active = [each for each in trainers if self._heard - each.last_heard < IDLE_AFTER]
        due = (not each.clock or self.observer.wants_step(each.clock.step) for each in active)
        self._is_due = not active or any(due)


def _parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _counter(optimizer: Any) -> int | None:
    counts = [state["step"] for state in optimizer.state.values() if "step" in state]
    return int(max(counts)) if counts else None
