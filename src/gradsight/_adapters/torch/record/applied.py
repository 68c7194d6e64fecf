"""What a step applied: the passes behind each parameter's gradient, and that gradient's norm."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from gradsight._capture.events import scalars_of_factor
from gradsight._core.observer import Draft
from .. import compat
from ..tensors import sharding
from ..tensors.norms import Norms
from .attribution import Attribution
from .passes import Differentiation, in_order

Mark = tuple[int, ...] | None  # tells one state of a parameter's `.grad` from another


@dataclass(slots=True)
class GradHistory:
    """The passes that reached one parameter since its last step."""

    stored: list[Differentiation] = field(default_factory=list)  # since `.grad` was None
    others: Sequence[Differentiation] = ()  # returned, or thrown away
    mark: Mark = None  # as the last stored one left it
    is_whole: bool = True  # the first stored one was added to nothing, or to a leftover
    total: Any | None = None  # of the stored ones, whatever was done to `.grad` between them
    leftover: Any | None = None  # the norm of what the first stored one was added to

    def has_samples_of(self, parameter: Any) -> bool:
        return all(id(parameter) in each.after for each in (*self.stored, *self.others))


@dataclass
class Habits:
    """How earlier steps accumulated, so that gradients can be read after the last pass only.

    If a step comes sooner than expected, `.grad` is read instead. That is right as long as the loop
    only scales `.grad` before the update.
    """

    passes: dict[int | None, int] = field(default_factory=dict)  # in each optimizer's last step
    only_scales: bool = True

    @property
    def accumulates(self) -> bool:
        return any(count > 1 for count in list(self.passes.values()))


@dataclass
class Applied:
    """The gradients that one update applied, and the passes that they came from."""

    attribution: Attribution
    histories: dict[int, GradHistory]  # by the parameters' ids
    is_summed: set[int]  # those whose micro-batches we added up by ourselves
    habits: Habits
    rounding: float  # of a gradient's norm, when it is scaled
    norms: Norms | None = None  # of each `.grad` as it was applied, where that may differ

    def is_as_left(self, parameters: Sequence[Any]) -> bool:
        """Whether each `.grad` is as its last pass left it, as far as its mark shows."""
        marks = ((self.histories.get(id(each)), mark_of(each)) for each in parameters)
        return all(mark == (history and history.mark) for history, mark in marks)

    def awaited(self) -> list[object]:
        """All that may be on its way from a device."""
        passes, found = self.attribution.candidates, self.attribution.samples()
        found += [x for each in passes for x in (each.loss, each.scale, *each.norms.awaited)]
        return found + (self.norms.awaited if self.norms else [])

    def leftover(self, parameters: Sequence[Any]) -> Any | None:
        """The norm of one gradient that an earlier step applied, and this step's was added to."""
        found = (self.histories[id(x)].leftover for x in parameters if id(x) in self.histories)
        return next((each for each in found if each is not None), None)

    def gradient(self, parameter: Any) -> Draft | float | None:
        """The parameter's gradient as its passes gave it, already reduced.

        A float means to read `.grad`, and to divide by that. None means that it is not known.
        """
        source, fitted = self._source(id(parameter)), self.attribution.fitted
        if isinstance(source, bool):
            return 1.0 if source else None
        if reduced := source.reduced.get(id(parameter)):
            return reduced
        if fitted or not self.is_postponed(parameter):
            return 1.0 if fitted and fitted.is_plain else None
        factor = self._factor
        if factor is None and not math.isfinite(source.gradient_norm()):
            factor = 1.0 if self.is_as_left([parameter]) else None
        return factor and factor * float(source.scale)

    def is_postponed(self, parameter: Any) -> bool:
        source = self._source(id(parameter))
        return not isinstance(source, bool) and source.is_postponed

    @cached_property
    def _factor(self) -> float | None:
        """The factor by which every `.grad` has changed since its last pass, if they share one.

        Reading it waits for the device, and updates `habits.only_scales`.
        """
        ratios = []
        squares = self.norms.squares if self.norms else {}
        for key, handed in squares.items():
            source = self._source(key)
            if isinstance(source, Differentiation) and (own := source.norms.squares.get(key)):
                ratios.append(math.sqrt(handed / own))
        if not all(map(math.isfinite, ratios)):
            return None
        low, high = min(ratios, default=1.0), max(ratios, default=1.0)
        is_even = high - low <= self.rounding * high and (len(ratios) > 1 or high == 1)
        self.habits.only_scales &= is_even
        return (low + high) / 2 if is_even and high else None

    def norm_scalars(self, parameters: Sequence[Any], scale: float) -> dict[str, float]:
        """`grad_norm` and `clip_factor`, if they are known. `scale` is still in each `.grad`."""
        handed = self.norms.squares if self.norms else {}
        total = before = after = 0.0
        if len(self.attribution.stored) > 1:
            _ = self._factor  # for its update of the habits
        for key, share in zip(map(id, parameters), sharding.shares(parameters), strict=True):
            source = self._source(key)
            if source is False:
                return {}
            square = handed.get(key, 0) / scale**2
            if isinstance(source, Differentiation):
                square = source.norms.squares.get(key, 0) / float(source.scale) ** 2
            total += share * square
            if key in handed:
                before, after = before + square, after + handed[key] / scale**2
        scalars = {"grad_norm": math.sqrt(total)}
        if not math.inf > before > 0:
            return scalars
        loss_scale = max((float(each.scale) for each in self.attribution.passes or ()), default=1)
        return scalars | scalars_of_factor(math.sqrt(after / before), loss_scale)

    def _source(self, key: int) -> Differentiation | bool:
        """The pass that has the whole gradient. Else whether `.grad` can stand for it."""
        history, found = self.histories.get(key), self.attribution
        if history is None or found.passes is None:
            return found.passes is not None
        if len(found.candidates) == 1:
            return found.candidates[0]
        own = [each for each in (*history.others, *history.stored) if each in found.passes]
        if not own:
            return True
        if found.fitted is None:
            is_right = not found.is_edited or key in self.is_summed
        else:
            is_right = len(own) == 1 and not own[0].before
        return in_order(own)[-1] if is_right else bool(found.fitted and found.fitted.is_plain)


def mark_of(parameter: Any) -> Mark:
    gradient = parameter.grad
    if gradient is None:
        return None
    if type(gradient) is torch.Tensor:
        return id(gradient), compat.version(gradient), 0
    # `fully_shard` adds to the local tensor, which counts its versions apart.
    return id(gradient), compat.version(gradient), compat.version(sharding.local(gradient))
