"""Turns step outputs into events, for one observer."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from gradsight._adapters.keras.compat import inner_optimizer
from gradsight._capture.events import BackwardPass, Update, WeightUpdate
from gradsight._core.identity import IdentityMap
from gradsight._core.observer import MANUAL, Observer
from gradsight._core.ops import OpGraph
from gradsight._core.tensors import Change
from ..framework import TAPE
from ..ops.eager import step_calls
from ..ops.eager.op_graph import TapeGraphBuilder
from ..ops.eager.op_log import OpLog
from .activations import add_activations
from .grad_accumulation import TapeGradients, WaitingPasses
from .hook_set import HOOKS, Receiver
from .left_out import LeftOut
from .names import Names
from .step_outputs import BackwardNote, Note, StepOutput, UpdateNote


class TapeListener(Receiver):
    def __init__(self, observer: Observer, targets: Sequence[Any], optimizers: Sequence[Any]):
        super().__init__(Names(observer, targets), optimizers, TAPE)
        self._assigned: list[StepOutput] = []  # of an unfinished step by hand
        self._trained: IdentityMap[None] = IdentityMap()
        self._passes = WaitingPasses(self.steps)
        self._left_out = LeftOut(self.names, self.steps)
        for optimizer in self.only:
            self.steps.expect_optimizer(optimizer, is_certain=True)

    def new_op_log(self) -> OpLog:
        return OpLog()

    def wants(self, notes: Sequence[Note]) -> bool:
        updates = [x for x in notes if isinstance(x, UpdateNote) and x.optimizer is not None]
        if not updates:
            weights = [weight for note in notes for weight in note.weights]
            new = (self.names.concern([x]) and x not in self._trained for x in weights)
            return self.names.concern(weights) and (self.steps.is_due or any(new))
        ahead: Counter[int] = Counter()
        for note in updates:
            optimizer = inner_optimizer(note.optimizer)
            is_wanted = self.steps.wants_step(optimizer, ahead[id(optimizer)])
            if is_wanted and self.follows(optimizer, note.weights):
                return True
            ahead[id(optimizer)] += 1
        # A pass in this call may serve an optimizer that steps in another.
        return sum(isinstance(x, BackwardNote) for x in notes) > len(updates) and self.steps.is_due

    def receive(self, step_output: StepOutput) -> None:
        note = step_output.note
        if isinstance(note, BackwardNote):
            self.flush()
            if self.names.concern(note.weights):
                self._passes.add(note.weights, self._read_pass(step_output, note), note.enclosed)
        elif note.optimizer is None:
            if (
                not self.only
                and self.names.concern(note.weights)
                and self._passes.awaits(*note.weights)
            ):
                self._assigned.append(step_output)
        elif self.follows(note.optimizer, note.weights):
            self.flush()
            read = {name: float(value) for name, value in step_output.scalars.items()}
            self._report(self.new_update(note.optimizer, read), [step_output], note.origin)
        else:
            self._passes.take(note.weights, note.origin)

    def flush(self) -> None:
        if self._assigned:
            assigned, self._assigned = self._assigned, []
            self.steps.count_steps(MANUAL, MANUAL)
            self._report(Update(MANUAL, []), assigned, None)

    def _read_pass(self, step_output: StepOutput, note: BackwardNote) -> TapeGradients:
        scale = float(step_output.scalars.get("scale", 1))
        is_recorded = bool(step_output.tensors) and self.wants([note])
        replicas = step_output.replicas()
        events = [BackwardPass(self.observer, None, scale, is_recorded) for _ in replicas]
        if "loss" in step_output.scalars:
            total = sum(float(each.scalars["loss"]) for each in replicas)
            events[0].loss = total / (len(replicas) if note.over_replicas == "mean" else 1)
        if note.over_replicas == "sum":
            self.observer.describe("", rank_losses="sum")
        new = TapeGradients(note.origin, events, scale)
        if is_recorded:
            outermost = (call.subject for call in note.calls if call.is_outermost)
            self.names.discover(list(outermost), note.weights)
            for event, replica in zip(events, replicas, strict=True):
                add_activations(event, replica, self.names, self.steps)
            for index, weight in enumerate(note.weights):
                if self.wanted(weight) and (gradient := step_output.gradient(index)) is not None:
                    new.gradients[id(weight)] = gradient
        if step_output.tensors:
            self._trained.update((weight, None) for weight in note.weights)
        return new

    def _report(self, update: Update, step_outputs: list[StepOutput], origin: object) -> None:
        weights = [weight for each in step_outputs for weight in each.note.weights]
        passes = self._passes.take(weights, origin)
        # A tape may be asked for one loss's gradients in several parts.
        distinct = {id(each.origin): each for each in passes}.values()
        update.passes = [event for each in distinct for event in each.events]
        if all(each.tensors for each in step_outputs) and self.steps.wants_step(update.optimizer):
            self.names.discover([], weights)
            update.weights = self._weight_updates(update, step_outputs, passes)
            self._left_out.report()
        optimizer, log = None if update.optimizer is MANUAL else update.optimizer, HOOKS.op_log
        if log:
            update.ops, update.again = (
                lambda: self._ops(log, optimizer, update),
                step_calls.under_way,
            )
        is_over = True
        try:
            is_over = self.steps.update(update)
        finally:
            if log and is_over:
                log.end_step(optimizer)
            HOOKS.sync_op_recording()

    def _weight_updates(
        self, update: Update, step_outputs: list[StepOutput], passes: list[TapeGradients]
    ) -> list[WeightUpdate]:
        # Keras 3 is handed scaled gradients, and tf_keras unscaled ones.
        is_scaled = hasattr(update.optimizer, "scale_loss")
        handed_scale = update.scalars.get("loss_scale", 1.0) if is_scaled else 1.0
        found: dict[int, WeightUpdate] = {}
        for step_output in step_outputs:
            note = step_output.note
            assert isinstance(note, UpdateNote)
            for index, variable in enumerate(note.weights):
                if (weight := self.wanted(variable)) is None:
                    continue
                self._left_out.note_held(variable, weight.name)
                earlier = found.get(id(variable))  # a step by hand may assign to it twice
                before: Any = earlier.before if earlier else step_output.get(note.before[index])
                after: Any = step_output.get(note.after[index])
                own = [each for each in passes if id(variable) in each.gradients]
                # Of several passes, only the user knows how they were combined.
                found[id(variable)] = WeightUpdate(
                    weight,
                    before,
                    Change(before, after),
                    own[0].gradients[id(variable)]
                    if len(own) == 1
                    else step_output.gradient(index),
                    own[0].scale if len(own) == 1 else handed_scale,
                )
        return list(found.values())

    def _ops(self, log: OpLog, optimizer: Any, update: Update) -> OpGraph:
        ops = TapeGraphBuilder(log, self.names, log.updates.get(id(optimizer), ())).build()
        before: dict[str, Any] = {each.weight.name: each.before for each in update.weights or ()}
        ops.values |= {name: before[name] for name in ops.weights if name in before}
        return ops
