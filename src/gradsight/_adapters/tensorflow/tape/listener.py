"""Puts step outputs together into steps, for one observer."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from gradsight._adapters.keras.compat import inner_optimizer, optimizer_name
from gradsight._adapters.tensorflow.ops.eager import op_log, step_calls
from gradsight._adapters.tensorflow.ops.eager.op_graph import GraphMaker
from gradsight._adapters.tensorflow.tape import hook_set
from gradsight._adapters.tensorflow.tape.activations import Activations
from gradsight._adapters.tensorflow.tape.grad_accumulation import Pass, Passes, distinct, total_loss
from gradsight._adapters.tensorflow.tape.left_out import LeftOut
from gradsight._adapters.tensorflow.tape.names import Names
from gradsight._adapters.tensorflow.tape.step_outputs import Backward, Note, StepOutput, Update
from gradsight._core.errors import listing
from gradsight._core.identity import IdentityMap
from gradsight._core.observer import IDLE_AFTER, MANUAL, Clock, Observer
from gradsight._core.tensors import Change, Values, divided, of_weight, total


@dataclass
class _Step:
    """What is known of an optimizer's next step. Dictionaries are keyed by the weights' names."""

    losses: list[float] = field(default_factory=list)
    drafts: list[Any] = field(default_factory=list)
    gradients: dict[str, Values] = field(default_factory=dict)
    before: dict[str, Any] = field(default_factory=dict)
    after: dict[str, Any] = field(default_factory=dict)
    batches: int = 0
    whole: bool = True  # no micro-batch came without its tensors


@dataclass
class _Trainer:
    """One optimizer."""

    clock: Clock
    last_heard: int
    step: _Step = field(default_factory=_Step)


class Listener:
    def __init__(self, observer: Observer, targets: Sequence[Any], optimizers: Sequence[Any]):
        self.observer = observer
        self.names = Names(observer, targets)
        self._only = [inner_optimizer(optimizer) for optimizer in optimizers]
        self._expected: IdentityMap[None] = IdentityMap()  # optimizers that have yet to step
        self._trainers: IdentityMap[_Trainer] = IdentityMap()
        self._by_hand: _Trainer | None = None
        self._assigned: dict[int, Any] = {}  # the weights of an unfinished step by hand
        self._trained: IdentityMap[None] = IdentityMap()
        self._passes = Passes()
        self._left_out = LeftOut(self.names, observer)
        self._activations = Activations(self.names, observer)
        self._heard = 0
        self._taps: dict[str, bool] = {}  # whether each was seen in a step
        self._logged: dict[str, int] = {}
        self.recorded_last = False
        self.fits = False  # the steps come from Keras's own loop
        for optimizer in optimizers:
            self.expect(optimizer)

    def expect(self, optimizer: Any) -> None:
        if inner_optimizer(optimizer) not in self._trainers:
            self._expected[inner_optimizer(optimizer)] = None

    def expect_tap(self, name: str) -> None:
        self._taps.setdefault(name, False)

    def may_record(self) -> bool:
        trainers = [*self._trainers.values(), *filter(None, [self._by_hand])]
        active = [each for each in trainers if self._heard - each.last_heard < IDLE_AFTER]
        due = (self.observer.wants_step(trainer.clock.step) for trainer in active)
        return not active or bool(self._expected) or any(due)

    def wants(self, notes: Sequence[Note]) -> bool:
        updates = [
            note for note in notes if isinstance(note, Update) and note.optimizer is not None
        ]
        if not updates:
            weights = [weight for note in notes for weight in note.weights]
            new = (self._is_ours(weight) and weight not in self._trained for weight in weights)
            return self.names.concern(weights) and (self.may_record() or any(new))
        ahead: Counter[int] = Counter()
        for note in updates:
            trainer = self._trainers.get(inner_optimizer(note.optimizer))
            if trainer is None:
                if self._follows(note):
                    return True
            elif self.observer.wants_step(trainer.clock.step + ahead[id(trainer)]):
                return True
            ahead[id(trainer)] += 1
        # A pass in this call may serve an optimizer that steps in another.
        return (
            sum(isinstance(note, Backward) for note in notes) > len(updates) and self.may_record()
        )

    def receive(self, step_output: StepOutput) -> None:
        note = step_output.note
        if isinstance(note, Backward):
            self.flush()
            self._receive_backward(step_output, note)
        elif note.optimizer is None:
            self._receive_assignment(step_output, note)
        elif inner_optimizer(note.optimizer) in self._trainers or self._follows(note):
            self.flush()
            self._receive_update(step_output, note)
        else:
            self._passes.take(note.weights, note.origin)

    def flush(self) -> None:
        """End a step by hand, which has no call that marks its end."""
        if self._assigned and self._by_hand:
            weights, self._assigned = list(self._assigned.values()), {}
            with hook_set.work(self, "reading a training step"):
                self._add_passes(self._by_hand, weights, self._passes.take(weights, None), {})
                self._finish(self._by_hand, None, {})

    def log_metrics(self, metrics: dict[str, Any]) -> None:
        for name, value in metrics.items():
            if self._logged.get(name) != self._heard:
                self._logged[name] = self._heard
                self.observer.log(name, float(value))

    def report_unused_taps(self) -> None:
        unused = [name for name, seen in self._taps.items() if not seen]
        if self._heard and (unused := list(filter(self.observer.wants_name, unused))):
            self.observer.warn(
                "taps",
                f"{listing(unused)} was tapped, but not under the tape of a recorded step, so it "
                "is not recorded. Call gs.tap on a real tensor, inside the tape's block.",
            )

    def _is_ours(self, weight: Any) -> bool:
        return self.names.concern([weight])

    def _follows(self, note: Update) -> bool:
        chosen = not self._only or any(inner_optimizer(note.optimizer) is o for o in self._only)
        return chosen and self.names.concern(note.weights)

    def _receive_backward(self, step_output: StepOutput, note: Backward) -> None:
        if not self.names.concern(note.weights):
            return
        scale = float(step_output.scalars.get("scale", 1))
        new = Pass(note.origin, _loss(step_output, note, scale), draft=None)
        if note.over_replicas == "sum":
            self.observer.describe("", rank_losses="sum")
        if step_output.tensors and self.wants([note]):
            self.names.discover(
                [call.subject for call in note.calls if call.outermost], note.weights
            )
            subjects = [*(call.subject for call in note.calls), *note.hidden]
            self._taps |= {subject: True for subject in subjects if isinstance(subject, str)}
            new.draft = self._activations.draft_of(step_output, note)
            for other in step_output.others:
                assert isinstance(other.note, Backward)
                new.draft.absorb(self._activations.draft_of(other, other.note))
            new.gradients = {
                id(weight): divided(gradient, scale)
                for index, weight in enumerate(note.weights)
                if self._name(weight) and (gradient := step_output.gradient(index)) is not None
            }
        for weight in note.weights if step_output.tensors else ():
            self._trained[weight] = None
        self._passes.add(note.weights, new, note.enclosed)

    def _receive_assignment(self, step_output: StepOutput, note: Update) -> None:
        [weight] = note.weights
        if not self._only and self._is_ours(weight) and self._passes.awaits(weight):
            if self._by_hand is None:
                self.observer.describe("", framework="tensorflow")
                self._by_hand = _Trainer(self.observer.new_clock(MANUAL, None), self._heard)
            self._assigned[id(weight)] = weight
            self._add_weights(self._by_hand, step_output, note)

    def _receive_update(self, step_output: StepOutput, note: Update) -> None:
        optimizer = inner_optimizer(note.optimizer)
        scalars = {name: float(value) for name, value in step_output.scalars.items()}
        batches = getattr(optimizer, "gradient_accumulation_steps", None) or 1
        counter = int(scalars.pop("counter", 0))
        trainer = self._trainer(optimizer, counter // batches)
        skipped = scalars.pop("next_loss_scale", 1) < scalars.get("loss_scale", 1)
        passes = self._passes.take(note.weights, note.origin)
        if skipped and batches > 1:
            return  # the optimizer has dropped this micro-batch, and waits for another
        if "loss_scale" in scalars:
            scalars["skipped"] = float(skipped)

        handed = {}
        if self._add_weights(trainer, step_output, note):
            # Keras 3 is handed scaled gradients, and tf_keras unscaled ones.
            scale = scalars.get("loss_scale", 1) if hasattr(optimizer, "scale_loss") else 1
            handed = {id(weight): (step_output, i, scale) for i, weight in enumerate(note.weights)}
        self._add_passes(trainer, note.weights, passes, handed)
        if (counter + 1) % batches == 0:
            trainer.step.whole &= trainer.step.batches == batches
            self._finish(trainer, optimizer, scalars)

    def _trainer(self, optimizer: Any, counter: int) -> _Trainer:
        if optimizer not in self._trainers:
            name = optimizer_name(optimizer)
            self.observer.describe("", framework="keras" if self.fits else "tensorflow")
            self._trainers[optimizer] = _Trainer(
                self.observer.new_clock(name, counter), self._heard
            )
            self._expected.pop(optimizer, None)
        trainer = self._trainers[optimizer]
        if self.observer.start_step is None:  # a checkpoint may have been restored since
            trainer.clock.step = max(trainer.clock.step, counter)
        return trainer

    def _name(self, weight: Any) -> str | None:
        name = self.names.of(weight)
        return name if name is not None and self.observer.wants_name(name) else None

    def _add_weights(self, trainer: _Trainer, step_output: StepOutput, note: Update) -> bool:
        step = trainer.step
        step.whole &= bool(step_output.tensors) and self.observer.wants_step(trainer.clock.step)
        if step.whole:
            self.names.discover([], note.weights)
            for weight, before, after in zip(note.weights, note.before, note.after, strict=True):
                if name := self._name(weight):
                    step.before.setdefault(name, step_output.get(before))
                    step.after[name] = step_output.get(after)
                    for part in (name, *(f"{name}:{g}" for g in self.names.gates.get(name, ()))):
                        self.observer.describe(part, layer=self.names.owner(weight))
                    self._left_out.note_held(weight, name)
        return step.whole

    def _add_passes(
        self, trainer: _Trainer, weights: Sequence[Any], passes: list[Pass], handed: dict[int, Any]
    ) -> None:
        step = trainer.step
        step.batches += 1
        if (loss := total_loss(passes)) is not None:
            step.losses.append(loss)
        if not step.whole:
            return
        drafts = [each.draft for each in distinct(passes)]
        step.drafts += filter(None, drafts)
        if not drafts or None in drafts:
            self._report_unseen_pass(trainer, seen=bool(drafts))
        for weight in weights:
            if (name := self._name(weight)) is None:
                continue
            own = [each.gradients for each in passes if id(weight) in (each.gradients or ())]
            if len(own) == 1 and own[0]:
                gradient = own[0][id(weight)]
            elif id(weight) in handed:  # accumulated by the user, who alone knows how
                step_output, index, scale = handed[id(weight)]
                if (given := step_output.gradient(index)) is None:
                    continue
                gradient = divided(given, scale)
            else:
                continue
            known = step.gradients.get(name)
            step.gradients[name] = gradient if known is None else total(known, gradient)

    def _report_unseen_pass(self, trainer: _Trainer, seen: bool) -> None:
        cause = (
            "began without notice, so that step has no activations. Pass it to watch as optimizer="
            if seen
            else "got gradients that no watched tf.GradientTape gave, so its steps have no loss "
            "and no activations, and their gradients are those that it was handed. Use a tape, and "
            "call watch before the function that holds it is first called"
        )
        self.observer.warn("pass", f"the optimizer {trainer.clock.optimizer!r} {cause}.")

    def _finish(self, trainer: _Trainer, optimizer: Any, scalars: dict[str, float]) -> None:
        step, trainer.step = trainer.step, _Step()
        if step.losses:
            scalars = {"loss": sum(step.losses) / len(step.losses), **scalars}
        draft = self.observer.draft() if step.whole else None
        if draft:
            for part in step.drafts:
                draft.absorb(part)
            for name, before in step.before.items():
                change, gates = Change(before, step.after[name]), self.names.gates.get(name, ())
                for part in of_weight(name, change, step.gradients.get(name), step.batches, gates):
                    draft.add(part)
            self._left_out.report()
        if log := op_log.current:
            if draft and self.observer.wants_ops():
                self._report_ops(log, optimizer, step)
            log.end_step(optimizer)
        self._heard += 1
        trainer.last_heard, self.recorded_last = self._heard, step.whole
        self.observer.finish_step(trainer.clock, scalars, draft)
        op_log.keep(hook_set.wants_ops())

    def _report_ops(self, log: op_log.OpLog, optimizer: Any, step: _Step) -> None:
        with hook_set.guard("listing a step's ops"):
            ops = GraphMaker(log, self.names, log.updates.get(id(optimizer), ())).make()
            ops.values |= {name: step.before[name] for name in ops.weights if name in step.before}
            self.observer.on_ops(ops, step_calls.under_way)


def _loss(step_output: StepOutput, note: Backward, scale: float) -> float | None:
    if "loss" not in step_output.scalars:
        return None
    losses = [float(part.scalars["loss"]) / scale for part in step_output.replicas()]
    return sum(losses) / (len(losses) if note.over_replicas == "mean" else 1)
