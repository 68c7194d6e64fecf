"""Puts the notes of `train_step` together into steps, for each observer."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from gradsight._adapters.keras.backends.activations import Activations
from gradsight._adapters.keras.backends.notes import Update
from gradsight._adapters.keras.compat import inner_optimizer, optimizer_name
from gradsight._adapters.keras.metrics import metrics_in
from gradsight._adapters.keras.names import Names
from gradsight._core.identity import IdentityMap
from gradsight._core.observer import Clock, Observer
from gradsight._core.tensors import Array, Change, Values, divided, of_weight, total


@dataclass
class _Step:
    """The micro-batches so far of an optimizer's next step."""

    losses: list[float] = field(default_factory=list)
    draft: Any = None
    before: dict[str, Array] = field(default_factory=dict)
    gradients: dict[str, Values] = field(default_factory=dict)
    recorded: int = 0


class Listener:
    def __init__(self, observer: Observer, targets: Sequence[Any], optimizers: Sequence[Any]):
        self.observer = observer
        self.names = Names(observer, targets)
        self._only = {id(inner): inner for inner in map(inner_optimizer, optimizers)}
        self._activations = Activations(self.names, observer)
        self._clocks: IdentityMap[Clock] = IdentityMap()
        self._steps: dict[str, _Step] = {}
        self._logged: set[str] = set()  # the metrics of the latest step

    def wants_step(self, optimizer: Any) -> bool:
        clock = self._clocks.get(optimizer)
        return clock is not None and self.observer.wants_step(clock.step)

    def receive(self, update: Update) -> bool:
        """Whether this update ends a recorded step."""
        optimizer = inner_optimizer(update.optimizer)
        is_chosen = not self._only or id(optimizer) in self._only
        if not (is_chosen and self.names.concern(update.variables)):
            return False
        read = {name: float(box.array()) for name, box in update.scalars.items()}
        batches = optimizer.gradient_accumulation_steps or 1
        counter, scale = int(read["counter"]), read["scale"]
        clock = self._clock(update.optimizer, counter // batches)
        skipped = read["next_scale"] < scale
        if skipped and batches > 1:
            return False  # the optimizer has dropped this micro-batch, and waits for another

        step = self._steps.setdefault(clock.optimizer, _Step())
        if losses := [p.loss.array().sum() / (scale if p.scaled else 1) for p in update.passes]:
            step.losses.append(float(sum(losses)))
        else:
            self._report_unseen_pass(clock)
        if update.weights and self.observer.wants_step(clock.step):
            with self.observer.guard("reading a training step"):
                self._add(step, update, scale)
        if (counter + 1) % batches:
            return False

        del self._steps[clock.optimizer]
        scalars = {"loss": sum(step.losses) / len(step.losses)} if step.losses else {}
        scalars["learning_rate"] = read["learning_rate"]
        if optimizer is not update.optimizer:
            scalars |= {"loss_scale": scale, "skipped": float(skipped)}
        if is_whole := step.recorded == batches:
            with self.observer.guard("reading a training step"):
                self._add_weights(step, update)
        self._logged.clear()
        self.observer.finish_step(clock, scalars, step.draft if is_whole else None)
        return is_whole

    def log_metrics(self, logs: Any) -> None:
        with self.observer.guard("reading Keras's metrics"):
            for name, value in metrics_in(logs).items():
                if name not in self._logged:
                    self._logged.add(name)
                    self.observer.log(name, value.item() if hasattr(value, "item") else value)

    def _clock(self, optimizer: Any, counter: int) -> Clock:
        if optimizer not in self._clocks:
            self.observer.describe("", framework="keras")
            self._clocks[optimizer] = self.observer.new_clock(optimizer_name(optimizer), counter)
        clock = self._clocks[optimizer]
        if self.observer.start_step is None:  # a checkpoint may have been restored since
            clock.step = max(clock.step, counter)
        return clock

    def _add(self, step: _Step, update: Update, scale: float) -> None:
        self.names.discover([], update.variables)
        step.draft = step.draft or self.observer.draft()
        for each in update.passes:
            draft = self._activations.draft_of(each.calls, scale if each.scaled else 1)
            step.draft.absorb(draft)
        for weight in update.weights:
            name = self.names.of(weight.variable)
            if name is None or not self.observer.wants_name(name):
                continue
            if name not in step.before:
                step.before[name] = weight.before.array()
            if weight.gradient.tensor is not None:
                gradient = divided(weight.gradient.array(), scale if weight.scaled else 1)
                known = step.gradients.get(name)
                step.gradients[name] = gradient if known is None else total(known, gradient)
        step.recorded += 1

    def _add_weights(self, step: _Step, update: Update) -> None:
        for weight in update.weights:
            if (name := self.names.of(weight.variable)) is None or name not in step.before:
                continue
            gates = self.names.gates.get(name, ())
            change = Change(step.before[name], weight.after.array())
            for part in of_weight(name, change, step.gradients.get(name), step.recorded, gates):
                self.observer.describe(part.name, layer=self.names.owner(weight.variable))
                step.draft.add(part)

    def _report_unseen_pass(self, clock: Clock) -> None:
        self.observer.warn(
            "pass",
            f"the steps of {clock.optimizer!r} have no loss and no activations, and their "
            "gradients are those that it was handed. In train_step, get them by calling "
            "loss.backward() on torch, and jax.value_and_grad or jax.grad on JAX.",
        )


class Audience:
    """The listeners to one model's `train_function`."""

    def __init__(self, listeners: list[Listener]) -> None:
        self.listeners = listeners
        self.observer = listeners[0].observer  # answers for the work that they share
        self._optimizers: IdentityMap[None] = IdentityMap()

    def wants_step(self) -> bool:
        """The first step is always taken, because only then is its number known."""
        due = (each.wants_step(known) for each in self.listeners for known in self._optimizers)
        return not self._optimizers or any(due)

    def wants(self, subject: Any) -> bool:
        return any(listener.names.wants(subject) for listener in self.listeners)

    def warn(self, topic: str, message: str) -> None:
        for listener in self.listeners:
            listener.observer.warn(topic, message)

    def receive(self, updates: list[Update], logs: Any) -> None:
        if not updates:
            self.warn(
                "no update",
                "a call of train_step is not recorded, because it did not update through a Keras "
                "optimizer's apply or stateless_apply, outside any jax.lax.cond or scan.",
            )
        self._optimizers.update((update.optimizer, None) for update in updates)
        for listener in self.listeners:
            with listener.observer.guard("reading a training step"):
                recorded = [listener.receive(update) for update in updates]
                if any(recorded):
                    listener.log_metrics(logs)
