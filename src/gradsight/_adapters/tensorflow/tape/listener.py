"""Turns step outputs into events, for one observer."""

import math
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from gradsight._adapters.keras import optimizers
from gradsight._adapters.keras.compat import inner_optimizer, takes_scaled_gradients
from gradsight._adapters.keras.names import short_name
from gradsight._capture.events import BackwardPass, Update, WeightUpdate
from gradsight._core.identity import IdentityMap
from gradsight._core.observer import MANUAL, Examination, MicroBatch
from gradsight._core.ops import OpGraph
from gradsight._core.tensors import OnDevice, change_since, dense
from ..framework import TAPE
from ..ops.eager import step_calls
from ..ops.eager.op_graph import TapeGraphBuilder
from ..ops.eager.op_log import OpLog
from ..ops.eager.outline_log import OutlineLog
from ..ops.graph import paths
from . import forward_log, norms, updates
from .activations import add_activations
from .examining import Kept, Recipe
from .forward_log import ForwardLog
from .grad_accumulation import Taken, TapeGradients, WaitingPasses
from .hook_set import HOOKS, Receiver
from .left_out import LeftOut
from .manual_updates import HeldAssignments
from .names import Names
from .samples import Samples
from .step_outputs import BackwardNote, Note, StepOutput, UpdateNote

_ROUNDING_BY_HAND = 1e-2
_MOST_UNUSED = 64  # non-finite losses without a backward pass, kept until the next update


class TapeListener(Receiver):
    def __init__(
        self, names: Names, only: Sequence[Any], replay: Callable[..., None] | None = None
    ) -> None:
        super().__init__(names, only, TAPE)
        self._replay_pass = replay and partial(replay, names)
        self._threads: set[int] = set()
        self._unused: list[Kept] = []  # losses that were not finite, and had no backward pass
        self._assigned: list[StepOutput] = []  # of an unfinished step by hand
        self._held = HeldAssignments(lambda: bool(updates.living_optimizers()))
        self._has_seen_tape = self._has_replicas = False
        self._trained: IdentityMap[None] = IdentityMap()
        self._passes = WaitingPasses(self.steps)
        self._left_out = LeftOut(self.names, self.steps)
        for optimizer in self.only:
            self.steps.expect_optimizer(optimizer, is_certain=True)

    def new_op_log(self) -> OpLog:
        return OpLog()

    def wants(self, notes: Sequence[Note]) -> bool:
        if self._held.may_be_steps:  # which have yet to be counted
            return True
        applies = [x for x in notes if isinstance(x, UpdateNote) and x.optimizer is not None]
        if not applies:
            weights = [weight for note in notes for weight in note.weights]
            new = (self.names.concern([x]) and x not in self._trained for x in weights)
            return self.names.concern(weights) and (self.steps.is_due or any(new))
        ahead: Counter[int] = Counter()
        for note in applies:
            optimizer = inner_optimizer(note.optimizer)
            is_wanted = self.steps.wants_step(optimizer, ahead[id(optimizer)])
            if is_wanted and self.follows(optimizer, note.weights):
                return True
            ahead[id(optimizer)] += 1
        # A pass in this call may serve an optimizer that steps in another.
        return sum(isinstance(x, BackwardNote) for x in notes) > len(applies) and self.steps.is_due

    def receive(self, step_output: StepOutput) -> None:
        note = step_output.note
        if isinstance(note, BackwardNote):
            self._end_manual_step()
            if self.names.concern(note.weights):
                new = self._read_pass(step_output, note)
                if not self._held.hold(new):
                    self._passes.add(new)
        elif note.optimizer is None:
            is_ours = not self.only and self.names.concern(note.weights)
            if is_ours and not self._held.hold(step_output):
                self._assign(step_output)
        elif self.follows(note.optimizer, note.weights):
            self._process_held(self._held.release(note.weights))
            read = {name: float(value) for name, value in step_output.scalars.items()}
            self._report(self.new_update(note.optimizer, read), [step_output])
        else:
            self._take([step_output], 1.0)

    def conclude(self) -> None:
        """Examine the last batches, which the loop may have dropped or stopped at."""
        self._note_unused(forward_log.this_thread.unused)
        self._passes.give_up()
        self._examine_dropped(None)

    def _note_unused(self, log: ForwardLog | None) -> None:
        if log and log.latest and not math.isfinite(loss := float(log.latest[1])):
            weights = [x for x in self.names.weights if id(x.handle) in log.state and x.trainable]
            if (weights or self.names.discovering) and len(self._unused) < _MOST_UNUSED:
                recipe = Recipe((log.latest[0], None), weights, list(log.state.values()))
                self._unused.append(Kept(recipe, {}, loss, 1.0))

    def _examine_dropped(self, optimizer: object | None) -> None:
        found = [({"loss": each.loss or 0}, [each], False) for each in self._unused]
        found += [(each.numbers, each.kept, each.scale != 1) for each in self._passes.dropped]
        self._unused, self._passes.dropped = [], []
        for numbers, kept, is_scaled in found:
            seen = Examination(numbers, partial(self._micro_batches, kept), is_scaled, True)
            self.steps.examine(optimizer, seen)

    def _micro_batches(self, kept: Sequence[Kept]) -> list[MicroBatch]:
        obstacle = "other threads train beside it" if len(self._threads) > 1 else ""
        if tf.distribute.has_strategy() or self._has_replicas:
            obstacle = "it ran under a tf.distribute strategy"
        return [each.micro_batch(self._replay_pass, obstacle) for each in kept]

    def note_eager_tape(self, unused: ForwardLog | None) -> None:
        self._note_unused(unused)
        if not self._has_seen_tape and HOOKS.op_log is None:
            HOOKS.record_ops(log := OutlineLog())
            log.begin_step()
        self._has_seen_tape = True

    def explain_no_gradient(self, optimizer: Any, weights: Sequence[Any], loss: Any) -> None:
        if not (weights and self.follows(optimizer, weights)):
            return
        ops, name, log = None, self.names.of(weights[-1]) or short_name(weights[-1]), HOOKS.op_log
        with self.observer.guard("following the way from a weight to the loss"):
            if log and tf.executing_eagerly():
                updated = log.updates.get(id(inner_optimizer(optimizer)), ())
                ops = TapeGraphBuilder(log, self.names, updated).build()
                name = self.names.of(weights[-1]) or name  # which the builder may have adopted
            elif traced := paths.trace(self.observer, loss, weights[-1]):
                ops, name = traced
        self.observer.on_no_gradient(ops, name)

    def settle(self) -> None:
        # A debugger must stop after the step itself. Sharpness-aware steps begin by climbing.
        is_urgent = self.observer.wants_ops() and self._passes.is_descent(self._held.moves())
        self._process_held(self._held.release() if is_urgent or self._held.is_overdue else [])

    def flush(self) -> None:
        self._process_held(self._held.release())

    def _process_held(self, held: Sequence[StepOutput | TapeGradients]) -> None:
        """Make steps by hand of the assignments and passes that were held back."""
        # With a pass among them they span several steps, which the op log cannot tell apart.
        has_ops = all(isinstance(each, StepOutput) for each in held)
        for each in held:
            if isinstance(each, StepOutput):
                self._assign(each)
            else:
                self._end_manual_step(has_ops)
                self._passes.add(each)
        self._end_manual_step(has_ops)

    def _assign(self, step_output: StepOutput) -> None:
        if self._passes.awaits(*step_output.note.weights):
            self._assigned.append(step_output)

    def _end_manual_step(self, has_ops: bool = True) -> None:
        if self._assigned:
            assigned, self._assigned = self._assigned, []
            self.steps.count_steps(MANUAL, MANUAL)
            self._report(Update(MANUAL, []), assigned, has_ops)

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
        self._threads.add(threading.get_ident())
        self._has_replicas |= note.over_replicas is not None
        loss = None if events[0].loss is None else float(events[0].loss) / scale
        kept, squares = Kept(note.recipe, step_output.extras, loss, scale), {}
        if norms.OWN in step_output.extras and note.over_replicas is None:
            squares = norms.squares_by_weight(step_output.extras[norms.OWN], note.weights, scale)
        samples = Samples((each.probes for each in replicas), scale)
        new = TapeGradients(note, events, samples, [kept], squares)
        if is_recorded:
            with self.observer.guard("reading a backward pass"):
                outermost = (call.subject for call in note.calls if call.is_outermost)
                self.names.discover(list(outermost), note.weights)
                for event, replica in zip(events, replicas, strict=True):
                    add_activations(event, replica, self.names, self.steps)
                for index, variable in enumerate(note.weights):
                    weight = self.wanted(variable)
                    if weight and (gradient := step_output.gradient(index)) is not None:
                        new.gradients[id(variable)] = weight, gradient
        if step_output.tensors:
            self._trained.update((weight, None) for weight in note.weights)
        return new

    def _take(self, step_outputs: list[StepOutput], handed_scale: float) -> Taken:
        note = step_outputs[0].note
        assert isinstance(note, UpdateNote)
        parts = [part.probes for each in step_outputs for part in each.replicas()]
        given = Samples(parts if note.sums_replicas else parts[:1], handed_scale)
        if note.optimizer is None:  # a change is rounded to the weights' last digit
            given.rounding = max(given.rounding, _ROUNDING_BY_HAND)
        weights = {id(weight) for each in step_outputs for weight in each.note.weights}
        return self._passes.take(weights, note.sources, given)

    def _report(self, update: Update, step_outputs: list[StepOutput], has_ops: bool = True) -> None:
        optimizer, log = None if update.optimizer is MANUAL else update.optimizer, HOOKS.op_log
        with self.observer.guard("reading a training step"):
            passes = self._fill(update, step_outputs)
            if log and log.keeps_values and has_ops:
                update.ops = partial(self._ops, log, optimizer, update, passes)
                update.again = step_calls.under_way
        is_over = True
        try:
            is_over = self.steps.update(update)
        finally:
            if log and is_over:
                log.end_step(optimizer)
            HOOKS.sync_op_recording()

    def _fill(self, update: Update, step_outputs: list[StepOutput]) -> list[TapeGradients]:
        """Give the update its passes, norms and weights. Returns the passes that it applied."""
        is_scaled = takes_scaled_gradients(update.optimizer)
        scale = float(update.scalars.get("loss_scale", 1)) if is_scaled else 1.0
        taken = self._take(step_outputs, scale)
        if taken.passes is None:
            self.steps.warn_of_unknown_passes(update.optimizer)
        update.passes = self._passes.events_of(taken.passes or [])
        self._examine_dropped(update.optimizer)
        by_tape = {(id(x.note.tape), x.count, x.kept[-1].loss): x for x in taken.passes or ()}
        kept = [each for backward in by_tape.values() for each in backward.kept]
        update.to_replay = partial(self._micro_batches, kept)
        update.scalars = {
            **update.scalars,
            **self._norm_scalars(update, step_outputs, taken, scale),
        }
        weights = [weight for each in step_outputs for weight in each.note.weights]
        is_read = all(getattr(each.note, "after", None) and each.tensors for each in step_outputs)
        if is_read and self.steps.wants_step(update.optimizer):
            self.names.discover([], weights)
            update.weights = self._weight_updates(update, step_outputs, taken, scale)
            self._left_out.report()
            self.remember_weights(update.optimizer, weights)
        return taken.passes or []

    def _norm_scalars(
        self, update: Update, step_outputs: list[StepOutput], taken: Taken, handed_scale: float
    ) -> dict[str, float]:
        """The gradient's norm and what clipping left of it. Empty if that cannot be told."""
        if taken.passes is None or self._has_replicas:
            return {}
        first = step_outputs[0]
        vectors = {
            stage: norms.squares_by_weight(vector, first.note.weights)
            for stage, vector in first.extras.items()
        }
        given, squares = vectors.get(norms.UNCLIPPED), {}
        for key in {id(weight) for each in step_outputs for weight in each.note.weights}:
            own = [each for each in taken.passes if key in each.note.reached]
            if len(own) == 1 and own[0].count == update.micro_batches == 1 and own[0].squares:
                squares[key] = own[0].squares[key]
            elif given is not None and (taken.is_plain or update.micro_batches > 1):
                squares[key] = given[key]
            elif own:
                self.steps.warn_of_changed_gradients(update.optimizer)
                return {}
        scale = max((each.scale for each in taken.passes), default=1.0)
        left_in = (scale / handed_scale) ** 2 if handed_scale else 1.0
        handed = vectors.get(norms.HANDED) or given or {k: left_in * x for k, x in squares.items()}
        scale = max(scale, float(update.scalars.get("loss_scale", 1)))
        return optimizers.norm_scalars(update.optimizer, squares.values(), handed.values(), scale)

    def _weight_updates(
        self, update: Update, step_outputs: list[StepOutput], taken: Taken, handed_scale: float
    ) -> list[WeightUpdate]:
        found: dict[int, WeightUpdate] = {}
        for step_output in step_outputs:
            note = step_output.note
            assert isinstance(note, UpdateNote)
            for index, variable in enumerate(note.weights):
                if (weight := self.wanted(variable)) is None:
                    continue
                self._left_out.note_held(variable, weight.name)
                key = id(variable)
                earlier = found.get(key)  # a step by hand may assign to it twice
                before: Any = earlier.before if earlier else step_output.values(note.before[index])
                after = step_output.values(note.after[index])
                new = WeightUpdate(weight, before, change_since(before, after))
                own = [each for each in taken.passes or () if key in each.note.reached]
                if len(own) == 1 and key in own[0].gradients:
                    new = new._replace(gradient=own[0].gradients[key][1], scale=own[0].scale)
                elif len(own) == 1 and key in own[0].reduced:
                    new = new._replace(reduced_gradient=own[0].reduced[key])
                elif own and (note.optimizer is None or not taken.is_plain):
                    self.steps.warn_of_changed_gradients(update.optimizer)
                elif taken.passes is not None:  # their sum or their mean, as the user has it
                    new = new._replace(gradient=step_output.gradient(index), scale=handed_scale)
                found[key] = new
        return list(found.values())

    def _ops(
        self, log: OpLog, optimizer: Any, update: Update, passes: list[TapeGradients]
    ) -> OpGraph:
        updated, notes = log.updates.get(id(optimizer), ()), [each.note for each in passes]
        ops = TapeGraphBuilder(log, self.names, updated, notes).build()
        before: dict[str, Any] = {each.weight.name: each.before for each in update.weights or ()}
        for name in before.keys() & ops.weights.keys():
            values = before[name]
            ops.values[name] = dense(values) if isinstance(values, OnDevice) else values
        return ops
