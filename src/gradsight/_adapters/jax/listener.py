"""Makes steps of the programs' reports. A report waits until the device has made it."""

import math
import time
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import zip_longest
from typing import Any

from gradsight._capture import provenance
from gradsight._capture.events import NamedWeight, Update, WeightUpdate
from gradsight._capture.hook_set import Listener
from gradsight._core.facts import WeightFacts
from gradsight._core.observer import MANUAL, PATIENCE, MicroBatch, Observer
from gradsight._core.tensors import dense
from . import float64, scalars
from .backward import Differentiation, read_numbers
from .device import change_of, values_of
from .framework import JAX
from .harvest import Event
from .identities import Optimizer, Optimizers
from .journal import Call, batch_of
from .marks import TreeNote
from .optimizers import NUMBERS
from .programs import Report

_MOST_WAITING = 8  # reports, each of which may hold the weights of its step
_MOST_PASSES = 256  # that wait for an update
_NO_UPDATE = (
    "Gradients were taken, but no update was seen. Apply it with optax.apply_updates, by that "
    "name, or by hand in the same jitted function as the gradient."
)
_SEVERAL_BY_HAND = (
    "several gradients were taken before an update by hand, so it is not known which of them it "
    "applied, and such a step has no loss, activations or weight_grad. Hand their sum to an optax "
    "transformation, such as optax.sgd."
)


class JaxListener(Listener):
    def __init__(self, observer: Observer, only: Sequence[Any] = ()) -> None:
        super().__init__(observer, JAX)
        self._only = [each[1] if isinstance(each, tuple) else each for each in only]
        self._waiting: deque[tuple[Report, float]] = deque()
        self._open: Differentiation | None = None
        self._passes: deque[Differentiation] = deque(maxlen=_MOST_PASSES)
        self._handed: Event | None = None  # by the optimizer whose updates are yet to be applied
        self._optimizers = Optimizers()

    def wants_recording(self, updates: int) -> bool:
        """Whether one of the next updates is to be recorded. It waits only if that may be so."""

        def wants(count: int) -> bool:
            recent = self._optimizers.active()
            return not recent or any(
                self.steps.wants_step(x, i) for x in recent for i in range(count)
            )

        if wants(updates + sum(report.plan.updates for report, _ in self._waiting)):
            self.flush()
            return wants(updates)
        return False

    def receive(self, report: Report) -> None:
        self._waiting.append((report, time.monotonic() + PATIENCE))
        while self._waiting:
            first, due = self._waiting[0]
            is_late = len(self._waiting) > _MOST_WAITING or time.monotonic() > due
            if not (report.is_recorded or is_late or first.is_ready()):
                return
            self._read(self._waiting.popleft()[0])

    def flush(self) -> None:
        while self._waiting:
            self._read(self._waiting.popleft()[0])

    def _read(self, report: Report) -> None:
        for event in report.events():
            self._read_event(event, report)

    def _read_event(self, event: Event, report: Report) -> None:
        if event.what == "begin":
            self._open = Differentiation(event, report.is_recorded, report.origin)
            if not self._optimizers.active():
                self.steps.suspect(_NO_UPDATE)
        elif event.what == "optimizer":
            self._handed = event
        elif event.what == "apply":
            self._apply(event, report.is_recorded)
        elif self._open and event.what == "end":
            self._open.end(event, self.steps)
            self._passes.append(self._open)
            self._open = None
        elif self._open:
            self._open.events.append(event)

    def _apply(self, event: Event, is_recorded: bool) -> None:
        """Report an update, with the passes whose gradients it applied."""
        note: TreeNote = event.note
        handed, self._handed = self._handed, None
        handed = handed if handed and handed.note.shapes == note.shapes else None
        passes = self._take_passes(note)
        if not (handed or passes):
            return  # as for an average of the weights
        if self._only and not (handed and handed.note.transformation() in self._only):
            return
        numbers = dict(zip(NUMBERS, handed.numbers.tolist(), strict=False)) if handed else {}
        optimizer = self._optimizer(note, handed, numbers.get("count", math.nan))
        passes, is_plain = self._applied(passes, handed, optimizer)

        sole = _sole_pass(passes, note)
        known = scalars.of_rate(numbers)
        gradients: Sequence[Any] = ()
        if sole:
            norm = _norm_of(handed) if handed else sole.norm
            known |= scalars.of_gradient(sole.norm, norm, numbers)
            gradients = sole.gradients
        elif handed and is_plain:
            known |= scalars.of_gradient(_norm_of(handed), _norm_of(handed), numbers)
            gradients = handed.tensors

        scale = known.get("loss_scale", 1.0)
        backwards = [each.scaled(scale) for each in passes]
        if len(backwards) > 1:
            backwards = [self.steps.combine(backwards)]
        update = Update(optimizer, backwards, None, known)
        if numbers.get("micro_batches", 0) > 1:
            update.micro_batches = int(numbers["micro_batches"])
            update.micro_batch = int(numbers["micro_batch"])
        update.facts = handed.note.facts if handed else None
        update.to_replay = lambda: [_micro_batch(each) for each in passes]
        is_recorded = is_recorded and all(each.is_recorded for each in passes)
        if is_recorded and self.steps.wants_step(optimizer):
            weights = self._weight_updates(event, passes, gradients, scale)
            if handed and handed.note.freezes:
                weights = list(map(_excused_if_still, weights))
            update.weights, update.ops = weights, lambda: float64.op_graph(weights, sole)
        optimizer.is_accumulating = not self.steps.update(update)
        if not optimizer.is_accumulating:
            optimizer.steps += 1

    def _take_passes(self, note: TreeNote) -> list[Differentiation]:
        """The passes for this tree, or else the last for a larger one. Others go on waiting."""
        own = [x for x in self._passes if x.note.shapes == note.shapes]
        if own:
            self._passes = deque((x for x in self._passes if x not in own), _MOST_PASSES)
            return own
        return [x for x in self._passes if not Counter(note.shapes) - Counter(x.note.shapes)][-1:]

    def _applied(
        self, passes: list[Differentiation], handed: Event | None, optimizer: Optimizer
    ) -> tuple[list[Differentiation], bool]:
        """The passes that were applied, and whether the optimizer was handed their plain sum."""
        if len(passes) < 2:
            return passes, True
        if handed is None:
            self.observer.warn("passes by hand", _SEVERAL_BY_HAND)
            return [], False
        samples = read_numbers(handed.note, handed.numbers[len(NUMBERS) :])[2]
        try:
            found = provenance.match(
                [x.samples for x in passes], samples, provenance.rounding_of(4)
            )
        except provenance.Mismatch:
            self.steps.warn_of_unknown_passes(optimizer)
            return [], False
        if found is None:
            return passes, True
        if not found.is_plain and found.passes[1:]:
            self.steps.warn_of_changed_gradients(optimizer)
        return [passes[place] for place in found.passes], found.is_plain

    def _optimizer(self, note: TreeNote, handed: Event | None, count: float) -> Optimizer:
        own: TreeNote | None = handed.note if handed else None
        optimizer = self._optimizers.taking_step(note, own, count)
        if not self.steps.is_counting(optimizer):
            self.steps.go_on_to_model(is_certain=True)
        self.steps.count_steps(
            optimizer, own.label if own else MANUAL, int(count) if count > 0 else None
        )
        if own and not optimizer.steps:
            self.steps.describe_settings(optimizer, own.settings)
        return optimizer

    def _weight_updates(
        self, event: Event, passes: list[Differentiation], gradients: Sequence[Any], scale: float
    ) -> list[WeightUpdate]:
        note, count = event.note, len(event.note.shapes)
        named = (
            passes[0].named(note) if passes else [NamedWeight(x, WeightFacts()) for x in note.paths]
        )
        self.observer.announce({x.name: shape for x, shape in zip(named, note.shapes, strict=True)})
        rows = zip_longest(named, event.tensors[:count], event.tensors[count:], gradients)
        updates = []
        for weight, before, after, gradient in rows:
            if self.steps.wants_weight(weight):
                if before.dtype.itemsize <= 2:
                    facts = replace(weight.facts, half_precision=before.dtype.name)
                    weight = weight._replace(facts=facts)
                values = None if gradient is None else values_of(gradient)
                change = change_of(before, after)
                updates.append(WeightUpdate(weight, values_of(before), change, values, scale))
        return updates

    def replay(self, report: Report, note: TreeNote, loss: float) -> None:
        """Report the pass that gave this loss as a step of its own, with no update."""

        def distance(each: Differentiation) -> float:
            return abs(each.loss - loss) if math.isfinite(loss) else math.isfinite(each.loss)

        for event in report.events():
            if event.what not in ("optimizer", "apply"):
                self._read_event(event, report)
                own = (each for each in self._passes if each.note is note)
                self._passes = deque(sorted(own, key=distance)[:1])
        [chosen] = self._passes
        self.steps.count_steps(MANUAL, MANUAL)
        event = Event(note, "apply", None, [*chosen.weights, *chosen.weights])
        weights = self._weight_updates(event, [chosen], chosen.gradients, 1)
        self.steps.update(Update(MANUAL, [chosen.scaled(1)], weights))


def _sole_pass(passes: list[Differentiation], weights: TreeNote) -> Differentiation | None:
    """The pass that gave an update's whole gradient, if there is one."""
    if len(passes) == 1 and passes[0].note.shapes == weights.shapes and not passes[0].is_mapped:
        return passes[0]
    return None


def _norm_of(handed: Event) -> float:
    return float(handed.numbers[len(NUMBERS)])


def _excused_if_still(update: WeightUpdate) -> WeightUpdate:
    """optax freezes a weight by zeroing its updates, so it still has a gradient."""
    if dense(update.change).any():
        return update
    facts = replace(update.weight.facts, restricted=True)
    return update._replace(weight=update.weight._replace(facts=facts))


def _micro_batch(each: Differentiation) -> MicroBatch:
    if not isinstance(call := each.origin, Call):
        return MicroBatch(
            each.loss, obstacle="it ran outside jit, or its donated state is too large to copy"
        )
    report = cache(lambda: call.program.run(call.arguments(), True)[1])

    def replay(observer: Observer) -> None:
        JaxListener(observer).replay(report(), each.note, each.loss)

    return MicroBatch(each.loss, lambda: batch_of(report(), call), [replay])
