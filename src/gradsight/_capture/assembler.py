"""Makes training steps of an adapter's events. It is the only place that knows what a step is."""

import gc
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import SupportsFloat

from gradsight._core.errors import listing
from gradsight._core.facts import AnyFacts, OptimizerFacts, TensorFacts, optimizer_key, stored_form
from gradsight._core.framework import Framework
from gradsight._core.guard import FAILURE
from gradsight._core.observer import Draft, Examination, MicroBatch, Observer, StepHint
from gradsight._core.tensors import (
    OUTPUT,
    Array,
    Kind,
    Tensor,
    Values,
    as_real,
    change_since,
    divided,
    split,
    total,
)
from . import labels
from .events import (
    BackwardPass,
    LayerCall,
    NamedWeight,
    Update,
    WeightUpdate,
    numbered_calls,
    seen_in_some,
)
from .provenance import choose_probes
from .step_counter import StepCounter

_SMALL_WEIGHT = 2**16  # elements, in one that may be kept alive after its model has gone


class StepAssembler:
    """Serves one observer and one adapter. Any thread may call it."""

    def __init__(self, observer: Observer, framework: Framework) -> None:
        self.observer, self.framework = observer, framework
        self.recorded_last = False  # whether the latest step was recorded
        self._counter = StepCounter(observer)
        self._lock = threading.RLock()
        self._micro_batches: dict[str | None, list[Update]] = {}  # of unfinished steps, by name
        self._described: set[object] = set()
        self._weights: dict[str, NamedWeight] = {}  # as they were last described
        self._taps: dict[str, bool] = {}  # whether each was seen in a step
        self._missing: set[str] = set()  # the layers that were warned of
        self._suspected = ""  # the likely cause, if a step or a pass is missed
        self._dropped: Counter[str] = Counter()  # batches since each optimizer's last step
        self._latest = "", 0  # the latest optimizer, and its next step
        self._logged: set[str] = set()  # the metrics of the latest step
        self._model_began = 0  # all optimizers' steps before the current model's first

    # What an adapter asks, to spare the work for a step that nobody records.

    @property
    def is_due(self) -> bool:
        """Whether the next step may be recorded, whichever optimizer takes it."""
        return self._counter.is_due

    def wants_step(self, optimizer: object, ahead: int = 0) -> bool:
        return self._counter.wants_step(optimizer, ahead)

    def wants_weight(self, weight: NamedWeight) -> bool:
        wants = self.observer.wants_name
        return wants(weight.name) or any(map(wants, _gate_names(weight)))

    def is_counting(self, optimizer: object) -> bool:
        return self._counter.name_of(optimizer) is not None

    # What an adapter tells.

    def expect_optimizer(self, optimizer: object, is_certain: bool = False) -> None:
        """Note an optimizer that has yet to step: any forward pass may be for its first."""
        with self._lock:
            self._counter.expect(optimizer, is_certain)

    def go_on_to_model(self, is_certain: bool) -> bool:
        """A new model is being trained. Returns whether it follows the others, as in a sweep.

        It does if they have taken steps, and their optimizers are gone or the adapter is certain.
        """
        if self._counter.total == self._model_began:
            return False
        gc.collect()
        if self._counter.has_living() and not is_certain:
            return False
        self._model_began, self._described = self._counter.total, set()
        self.observer.begin_model()
        return True

    def forget_optimizer(self, optimizer: object) -> None:
        with self._lock:
            self._counter.forget(optimizer)

    def count_steps(
        self, optimizer: object, name: str, own_count: int | StepHint | None = None
    ) -> None:
        """Call before its first update. `own_count` is how many steps it says that it has taken."""
        with self._lock:
            if not self.is_counting(optimizer):
                losses = self.framework.micro_batch_losses
                self.observer.describe("", framework=self.framework.name, micro_batch_losses=losses)
            self._counter.start(optimizer, name, own_count)

    def remember_weights(
        self,
        optimizer: object,
        sizes: Mapping[str, int],
        reader_of: Callable[[str], Callable[[], Array]],
    ) -> None:
        """Let the observer read a few small weights, by which a resumed job is known."""
        small = [name for name, size in sizes.items() if size <= _SMALL_WEIGHT]
        chosen = choose_probes(small, [sizes[name] for name in small])
        readers = {name: reader_of(name) for name in chosen}
        self.observer.remember_weights(self._counter.name_of(optimizer) or "", readers)

    def is_first_step(self, optimizer: object) -> bool:
        return self._counter.is_new(optimizer)

    def suspect(self, cause: str) -> None:
        """The program does what we cannot follow. Say so if a step or a pass is missed."""
        self._suspected = cause

    def warn_of_unknown_passes(self, optimizer: object) -> None:
        self.observer.warn(
            "provenance",
            f"several backward passes came before a step of {self._counter.name_of(optimizer)!r}, "
            "and the gradient that it applied is no weighted sum of theirs. So it is not known "
            "which of them count, and such a step has no loss, activations or weight_grad. Take "
            "gradients that are only measured after the update.",
        )

    def warn_of_changed_gradients(self, optimizer: object) -> None:
        self.observer.warn(
            "changed gradients",
            f"a step of {self._counter.name_of(optimizer)!r} has no weight_grad or grad_norm, "
            "because the gradients of its backward passes were clipped or weighted before they "
            "were added up. To record them, weight the losses, and clip only the sum.",
        )

    def expect_tap(self, name: str) -> None:
        self._taps.setdefault(name, False)

    def describe(self, name: str, facts: AnyFacts) -> None:
        if (name, facts) not in self._described:
            self._described.add((name, facts))
            self.observer.describe(name, **stored_form(facts))

    def describe_settings(self, optimizer: object, settings: Mapping[str, object]) -> None:
        key = optimizer_key(self._counter.name_of(optimizer) or "")
        self.observer.describe_settings(key, dict, settings)

    def log_metrics(self, metrics: Mapping[str, SupportsFloat]) -> None:
        """Log each metric once for a step, however often it is reported."""
        for name in [name for name in metrics if name not in self._logged]:
            self._logged.add(name)
            self.observer.log(name, float(metrics[name]))

    def reduce_gradient(self, weight: NamedWeight, values: Values, scale: SupportsFloat) -> Draft:
        """For a gradient that may be clipped in place before the update."""
        draft = self.observer.draft()
        self._add_weight_tensor(draft, weight, "weight_grad", values, scale)
        return draft

    def combine(self, passes: Sequence[BackwardPass]) -> BackwardPass:
        """Several micro-batches as one pass, which takes no more memory than one of them."""
        with_loss = [each for each in passes if each.loss is not None]
        loss = sum(map(_unscaled_loss, with_loss)) if with_loss else None
        whole = BackwardPass(self.observer, loss, 1.0, all(each.is_recorded for each in passes))
        whole.micro_batches = sum(each.micro_batches for each in with_loss)
        whole.hidden = list(dict.fromkeys(name for each in passes for name in each.hidden))
        if whole.is_recorded:
            whole.tensors = self.observer.draft()
            whole.called = self._add_passes(whole.tensors, passes)
        return whole

    def update(self, update: Update) -> bool:
        """Returns whether it ended a step, which a micro-batch before the last does not."""
        with self._lock:
            name, is_last = self._counter.name_of(update.optimizer), True
            if update.to_replay and self.observer.wants_incidents:
                self._examine_updates([*self._micro_batches.get(name, ()), update])
            if update.micro_batches > 1:
                if update.scalars.get("skipped"):
                    return False  # the optimizer has dropped this one, and waits for another
                is_wanted = update.weights is not None and self.wants_step(update.optimizer)
                update = replace(update, weights=list(update.weights or ()) if is_wanted else None)
                is_last = update.micro_batch == update.micro_batches - 1
            self._micro_batches.setdefault(name, []).append(update)
            if is_last:
                self._end_step(self._micro_batches.pop(name))
            else:
                self._fold(self._micro_batches[name])
            return is_last

    def examine(self, optimizer: object | None, seen: Examination) -> None:
        """None stands for the latest optimizer, as for a batch that was dropped at the end."""
        with self._lock, self.observer.guard("examining a step"):
            name, step = self._latest
            if optimizer is not None:
                name = self._counter.name_of(optimizer) or ""
                step = self._counter.next_step(optimizer)
            self._dropped[name] += seen.is_dropped
            if self.observer.wants_incidents:
                self.observer.examine(name, step, seen)

    def _examine_updates(self, updates: list[Update]) -> None:
        def micro_batches() -> list[MicroBatch]:
            return [each for update in updates if update.to_replay for each in update.to_replay()]

        scalars, last = self._scalars(updates), updates[-1]
        numbers: dict[str, float] = {
            name: scalars[name] for name in ("loss", "grad_norm") if name in scalars
        }
        seen = Examination(numbers, micro_batches, is_scaled="loss_scale" in scalars)
        seen.is_complete = last.micro_batch == last.micro_batches - 1
        self.examine(last.optimizer, seen)

    def close(self) -> None:
        if dropped := self._dropped[self._latest[0]]:
            self.observer.on_dropped_at_end(*self._latest, dropped)
        if self._suspected and not self._counter.total:
            self.observer.warn("suspect", f"no training step was recorded. {self._suspected}")
        unused = [x for x, seen in self._taps.items() if not seen and self.observer.wants_name(x)]
        if unused and self._counter.total:
            self.observer.warn(
                "taps",
                f"{listing(unused)} was tapped, but not in a recorded step, so it is not recorded. "
                + self.framework.wording.unused_tap,
            )

    # Putting a step together.

    def _fold(self, updates: list[Update]) -> None:
        """Keep one sum of the gradients so far, in the latest update, in place of each one's."""
        if len(updates) > 1 and updates[-2].weights and updates[-1].weights:
            weights = {each.weight.name: each for each in updates[-2].weights}
            for later in updates[-1].weights:
                earlier = weights.get(later.weight.name)
                weights[later.weight.name] = _accumulated(earlier, later) if earlier else later
            updates[-2].weights, updates[-1].weights = [], list(weights.values())

    def _end_step(self, updates: list[Update]) -> None:
        last, draft = updates[-1], None
        has_weights = all(each.weights is not None for each in updates)
        is_whole = len(updates) == last.micro_batches and has_weights
        if is_whole and self.wants_step(last.optimizer):
            with self.observer.guard("putting a step together"):
                self._fold(updates)
                self._fill(draft := self.observer.draft(), updates)
            if draft is not None and last.ops and self.observer.wants_ops():
                with self.observer.guard("listing a step's ops"):
                    ops = last.ops()
                    for each in (ops, ops.outline or ops):
                        each.traits = self.framework
                    self.observer.on_ops(ops, last.again)
        if self._counter.is_new(last.optimizer):
            with self.observer.guard("finding the step at which the job resumes"):
                self._counter.settle(last.optimizer, draft)
            draft = draft if self.wants_step(last.optimizer) else None
        optimizer, step = self._counter.advance(last.optimizer)
        self._describe_optimizer(optimizer, last)
        self.recorded_last, self._logged = draft is not None, set()
        self._latest, dropped = (optimizer, step + 1), self._dropped.pop(optimizer, 0)

        def report() -> None:
            with self.observer.guard("finding a step's backward passes"):
                last.on_arrival()
            with self.observer.guard("ending a step"):
                scalars = self._scalars(updates) | ({"dropped_batches": dropped} if dropped else {})
                if not is_deferred:  # after our own wait for the device, theirs take no time
                    self.observer.backlog.flush()
                self.observer.on_step(optimizer, step, scalars, draft)

        is_deferred = last.is_ready is not None
        try:
            if is_deferred:
                self.observer.backlog.add(report, last.is_ready)
            else:
                report()
        finally:
            self._counter.look_ahead()

    def _describe_optimizer(self, optimizer: str, update: Update) -> None:
        if update.facts:
            self.describe(optimizer_key(optimizer), update.facts)
        if optimizer != self._latest[0]:
            first_seen = optimizer_key(optimizer), OptimizerFacts(alternates=False)
            is_back = first_seen in self._described  # so the two take turns
            for name in (optimizer, self._latest[0]) if is_back else [optimizer]:
                self.describe(optimizer_key(name), OptimizerFacts(alternates=is_back))

    def _scalars(self, updates: list[Update]) -> dict[str, float]:
        is_mean = self.framework.micro_batch_losses == "mean"
        losses = [
            sum(_unscaled_loss(each) / (each.micro_batches if is_mean else 1) for each in passes)
            for update in updates
            if (passes := [each for each in update.passes if each.loss is not None])
        ]
        scalars = {"loss": sum(losses) / (len(losses) if is_mean else 1)} if losses else {}
        return scalars | {name: float(value) for name, value in updates[-1].scalars.items()}

    def _fill(self, draft: Draft, updates: list[Update]) -> None:
        passes = [each for update in updates for each in update.passes]
        called = self._add_passes(draft, passes)
        self._taps |= dict.fromkeys(called.intersection(self._taps), True)
        averaged = len(updates) if self.framework.micro_batch_losses == "mean" else 1
        trained = []
        for each in updates[-1].weights or ():
            with self.observer.guard(f"recording {each.weight.name!r}"):
                self._add_weight(draft, each, averaged)
            if each.reduced_gradient is not None or each.gradient is not None:
                trained.append(each.weight.facts.layer)
        self._report_gaps(updates, called, trained)

    def _add_weight(self, draft: Draft, update: WeightUpdate, averaged: int) -> None:
        weight, before, change, gradient, scale, reduced = update
        self._add_weight_tensor(draft, weight, "weight", before)
        if reduced is not None:
            draft.absorb(reduced)
        elif gradient is not None:
            scale = float(scale) * averaged if averaged > 1 else scale
            self._add_weight_tensor(draft, weight, "weight_grad", gradient, scale)
        self._add_weight_tensor(draft, weight, "update", change)
        if self._weights.get(weight.name) is not weight:
            self._weights[weight.name] = weight
            for name in filter(self.observer.wants_name, [weight.name, *_gate_names(weight)]):
                self.describe(name, weight.facts)

    def _add_passes(self, draft: Draft, passes: Sequence[BackwardPass]) -> set[str]:
        """Add their tensors in forward order. Returns the layers that were called."""
        gradients: dict[LayerCall, tuple[Draft, ...]] = defaultdict(tuple)
        for each in passes:
            for call, gradient in each.gradients.items():
                gradients[call] += (gradient,)
        names = numbered_calls(passes)
        if partial_layers := seen_in_some(passes):
            names = {call: name for call, name in names.items() if call.layer not in partial_layers}
        for call, name in names.items():
            rename = str if name == call.name else partial(_renamed, call.name, name)
            for part in (call.draft, *gradients[call]):
                draft.absorb(part, rename)
            self._describe_call(call, names)
        draft.readings += tuple((call.layer, read) for call in names for read in call.measures)
        for each in passes:
            draft.readings += tuple(labels.readings_of(each))
            if each.tensors is not None:
                draft.absorb(each.tensors)
        return {call.layer for call in names}.union(*(each.called for each in passes))

    def _describe_call(self, call: LayerCall, names: Mapping[LayerCall, str]) -> None:
        known = ((names.get(source), part) for source, part in call.inputs or ())
        inputs = None if call.inputs is None else tuple(name + part for name, part in known if name)
        for part, axes in call.axes.items():
            name = names[call] + part
            if (key := (name, call.facts, inputs, axes)) not in self._described:
                self._described.add(key)
                if self.observer.wants_name(name):
                    for facts in filter(None, [call.facts, TensorFacts(inputs, *axes)]):
                        self.observer.describe(name, **stored_form(facts))

    def _add_weight_tensor(
        self,
        draft: Draft,
        weight: NamedWeight,
        kind: Kind,
        values: Values,
        scale: SupportsFloat = 1,
    ) -> None:
        values = as_real(values)
        draft.add(Tensor(weight.name, kind, values, scale=scale))
        if weight.gates:
            parts = split(values, len(weight.gates), weight.facts.unit_axis or 0)
            for name, part in zip(_gate_names(weight), parts, strict=True):
                draft.add(Tensor(name, kind, part, scale=scale, is_gate=True))

    def _report_gaps(
        self, updates: list[Update], called: set[str], trained: list[str | None]
    ) -> None:
        """Warn of the passes and layers that a step lacks. `trained` are its weights' layers."""
        passes, wording = [each for u in updates for each in u.passes], self.framework.wording
        optimizer = self._counter.name_of(updates[-1].optimizer)
        if trained and not all(update.passes for update in updates):
            self.observer.warn(
                "pass",
                f"the optimizer {optimizer!r} applied gradients from a backward pass that was not "
                "seen, so that step has no loss and no activations, and its gradients are those "
                f"that it was handed. {self._suspected or wording.unseen_pass}",
            )
        elif not all(each.is_recorded for each in passes):
            if any(topic.startswith(FAILURE) for topic in self.observer.warned):
                return  # which is the likelier cause
            self.observer.warn(
                "pass",
                f"the optimizer {optimizer!r} began without notice, so that step lacks its "
                "activations. Make it before the first forward pass, or pass it as optimizer=.",
            )
        elif passes and all(each.sees_layers for each in passes):
            unseen = [x for x in trained if x and x not in called and x + OUTPUT not in called]
            hidden = [name for each in passes for name in each.hidden]
            self._taps |= dict.fromkeys(self._taps.keys() & hidden, True)  # one warning will do
            missing = (x for x in dict.fromkeys(unseen + hidden) if x not in self._missing)
            by_cause, why = defaultdict(list), updates[-1].why_unseen
            for name in list(filter(self.observer.wants_layer, missing)):
                self._missing.add(name)
                by_cause[why(name, called) if why else wording.hidden_layers].append(name)
            for cause in filter(None, by_cause):
                self.observer.warn(
                    f"not captured: {by_cause[cause]}",
                    f"the activations of {listing(by_cause[cause], 20)} are not captured. Weights "
                    f"and their gradients are still recorded. {cause}",
                )


def _renamed(old: str, new: str, name: str) -> str:
    """For a call's name and all its parts."""
    return new + name.removeprefix(old)


def _gate_names(weight: NamedWeight) -> Iterator[str]:
    return (f"{weight.name}:{gate}" for gate in weight.gates)


def _unscaled_loss(backward: BackwardPass) -> float:
    return 0.0 if backward.loss is None else float(backward.loss) / float(backward.scale)


def _accumulated(earlier: WeightUpdate, later: WeightUpdate) -> WeightUpdate:
    """Two micro-batches' whole change of one weight, with the sum of their gradients."""
    terms = [
        divided(x.gradient, float(x.scale)) for x in (earlier, later) if x.gradient is not None
    ]
    change = change_since(earlier.before, later.change)
    return WeightUpdate(
        later.weight, earlier.before, change, reduce(total, terms) if terms else None
    )
