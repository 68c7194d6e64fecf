"""One step, from when its optimizer begins it until it has become an `Update`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch

from gradsight._capture.assembler import StepAssembler
from gradsight._capture.events import NamedWeight, Update, WeightUpdate
from gradsight._core.facts import OptimizerFacts, WeightFacts
from gradsight._core.tensors import Array, Change, dense
from ..restrict.step_hooks import RESTRICTED
from ..tensors import fused, sharding
from ..tensors.values import (
    as_number,
    change_of,
    fetch_all_later,
    fetch_later,
    is_awaited,
    values_of,
)
from .applied import Applied
from .passes import Differentiation, with_heads, with_sums

Wanted = Callable[[Any], NamedWeight | None]

_SHORT_STEP = (
    "a step has no weight_grad, because it had fewer micro-batches than the one before, and its "
    "gradients were changed by more than a factor before they could be read. From now on they are "
    "read after each micro-batch."
)


@dataclass
class Step:
    parameters: list[Any]
    before: dict[int, Any] | None  # copies, by the parameters' ids. None if it is not recorded
    scalars: dict[str, Any] = field(default_factory=dict)
    applied: Applied | None = None  # None if a closure is yet to run
    scale: Any = 1.0  # that is still in `.grad`
    versions: Sequence[int] = ()  # of the parameters, as a step with a closure began
    successors: dict[int, Any] = field(default_factory=dict)  # new tensors, by the old ones' ids
    facts: OptimizerFacts | None = None
    scaler: Any = None  # that is taking the step

    @cached_property
    def norm_scalars(self) -> dict[str, float]:
        """`grad_norm` and `clip_factor`. Reading them waits for the device."""
        assert self.applied
        return self.applied.norm_scalars(self.parameters, float(self.scale))

    def fill(self, update: Update, steps: StepAssembler, wanted: Wanted, skipped: Any) -> None:
        """Give the update its passes, scalars and weights. Some are added as they arrive."""
        assert self.applied
        found = self.applied.attribution
        optimizer = update.optimizer  # a cycle would keep the step until a garbage collection

        def add_norms() -> None:
            if found.passes is None:
                steps.warn_of_unknown_passes(optimizer)
            elif "grad_norm" not in self.norm_scalars:
                steps.warn_of_changed_gradients(optimizer)
            self.scalars |= self.norm_scalars

        passes: list[Differentiation] = []

        def add_passes_and_norms() -> None:
            passes.extend(with_heads(found.passes or []))
            add_norms()

        candidates = with_heads(found.candidates)
        self._add_loss_scale(candidates, skipped)
        if self.facts:
            penalties = {each.has_penalty for each in candidates} - {None}
            update.facts = replace(self.facts, has_penalty=any(penalties) if penalties else None)
        if self.before is not None and steps.wants_step(update.optimizer):
            update.passes = with_sums(with_heads(found.passes or []), steps.observer)
            update.on_arrival = add_norms
            update.weights = self._weight_updates(self.applied, steps, wanted)
            if steps.observer.wants_incidents and is_awaited(self.applied.awaited()):
                update.is_ready = fetch_all_later()  # it has had its one wait, to be examined
        else:
            numbers = [number for each in candidates for number in (each.loss, each.scale)]
            numbers += [*self.scalars.values(), self.scale]
            update.is_ready = fetch_later([*numbers, *self.applied.awaited()])
            update.passes, update.on_arrival = passes, add_passes_and_norms

    def _add_loss_scale(self, passes: Sequence[Differentiation], skipped: Any) -> None:
        if scaled := [x for x in passes if isinstance(x.scale_as_given, torch.Tensor)]:
            self.scalars |= {"loss_scale": scaled[-1].scale, "skipped": as_number(skipped > 0)}
        elif self.scaler and passes:
            self.scalars["applied_scale"] = 1 / self.scaler.get_scale()

    def _weight_updates(
        self, applied: Applied, steps: StepAssembler, wanted: Wanted
    ) -> Iterator[WeightUpdate]:
        """One at a time, since to read a tensor may be to copy it."""
        with fused.gathering():
            for parameter in self.parameters:
                copy = (self.before or {}).pop(id(parameter), None)
                if copy is None or not (weight := wanted(parameter)):
                    continue
                update = None
                with steps.observer.guard(f"reading {weight.name!r}"):
                    _describe(weight.name, parameter, steps)
                    update = self._weight_update(weight, parameter, copy, applied, steps)
                if update:
                    yield update

    def _weight_update(
        self, weight: NamedWeight, parameter: Any, copy: Any, applied: Applied, steps: StepAssembler
    ) -> WeightUpdate:
        before = sharding.local(copy)
        change = change_of(before, sharding.local(self.successors.get(id(parameter), parameter)))
        weights = change.before if isinstance(change, Change) else values_of(before)
        found = applied.gradient(parameter)
        if isinstance(found, float):
            if parameter.grad is not None:
                return WeightUpdate(weight, weights, change, values_of(parameter.grad), found)
        elif found is not None:
            return WeightUpdate(weight, weights, change, None, 1.0, found)
        elif applied.is_postponed(parameter):
            steps.observer.warn("short step", _SHORT_STEP)
        return WeightUpdate(weight, weights, change)

    def introduce(self, optimizer: object, steps: StepAssembler, wanted: Wanted) -> None:
        """Tell the assembler of the weights, at the optimizer's first step."""
        plain = [each for each in self.parameters if not sharding.is_distributed(each)]
        if len(plain) < len(self.parameters):
            steps.observer.describe("", grad_norm_is_split=True)
        named = {weight.name: x.detach() for x in plain if (weight := wanted(x))}
        sizes = {name: tensor.numel() for name, tensor in named.items()}
        steps.remember_weights(optimizer, sizes, lambda name: partial(_read, named[name]))


def _describe(name: str, parameter: Any, steps: StepAssembler) -> None:
    if parameter in RESTRICTED:
        steps.describe(name, WeightFacts(restricted=True))
    if parameter.element_size() < 4:
        dtype = str(parameter.dtype).removeprefix("torch.")
        steps.describe(name, WeightFacts(half_precision=dtype))


def _read(tensor: Any) -> Array:
    return dense(values_of(tensor))
