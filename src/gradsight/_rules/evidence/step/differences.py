"""Compares a gradient with how the loss really moves, along a few directions.

Steps are chosen by how far they move the loss, so a small gradient is measured as well as a large.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from gradsight._core.budget import OverBudget
from gradsight._core.errors import GradsightError
from gradsight._core.ops import Float64Step, OpGraph, tensors_of
from gradsight._core.tensors import Array


class Precision(NamedTuple):
    noise: float  # rounding in the loss, as a share of its magnitude
    signal: float  # how far a step should move it, likewise
    tolerance: float  # as a share of the gradient
    shortest: float  # a step, as a share of the tensor's typical value
    longest: float
    jitter: float  # likewise


DOUBLE = Precision(4e-15, 5e-10, tolerance=2e-4, shortest=1e-12, longest=1e-3, jitter=1e-3)
SINGLE = Precision(1e-7, 5e-4, tolerance=4e-3, shortest=1e-4, longest=1e-2, jitter=3e-2)

_ALIGNED = (True, False, False)  # along the gradient for its size, at random for its direction
_RETRIES = (1, 1 / 8, 8, 1 / 64, 64, 1 / 512)  # shorter to miss a kink, longer to outgrow noise
_CAUTION = 1e-2  # of the longest step, where length is not needed
_ROUNDED_ZERO = 1e-5  # a gradient this small may be a true zero, in float32
_MARGIN = 4  # a mismatch is this many times the doubt about it
_SMALLEST_SCALE = 1e-2


@dataclass(frozen=True)
class Verdict:
    """Whether a gradient agrees with finite differences.

    It cannot be told if it is too small ("faint"), if the loss has kinks or noise ("rough"), or if
    the time ran out ("late").
    """

    kind: Literal["right", "wrong", "faint", "rough", "late"]
    claimed: float = 0.0  # the slope, by backpropagation
    measured: float = 0.0


class _Direction(NamedTuple):
    vector: Array  # its elements are about as large as the tensor's
    claimed: float
    size: float  # what the slope along such a direction typically is


class _Sample(NamedTuple):
    step: float
    slope: float
    bend: float  # half the difference between the slopes on the two sides


class Point:
    """One setting of the weights, with the tensors that pass no gradient held as they are there."""

    def __init__(
        self,
        ops: OpGraph,
        float64: Float64Step,
        weights: Mapping[str, Array],
        held: Sequence[str],
        precisions: Mapping[str, Precision],
    ) -> None:
        self._ops, self._float64, self._precisions = ops, float64, precisions
        self._random = np.random.default_rng(0)
        self._values: dict[str, Array] = {}
        self._gradients: dict[str, Array] = {}
        self._given = dict(weights)
        self._given.update(self._load(weights, held))
        self._loss = self._loss_at({})
        # Terms may cancel in the loss, and leave their rounding errors behind.
        terms = [np.linalg.norm(self._gradients[w] * self._values[w]) for w in weights]
        self._magnitude = abs(self._loss) + float(np.linalg.norm(terms))
        self.is_finite = bool(np.isfinite(self._magnitude))
        if abs(self._loss_at({}) - self._loss) > SINGLE.noise * self._magnitude:
            raise GradsightError("the loss differs between two runs, even with random ops frozen")

    def sift(self, weights: Sequence[str]) -> dict[str, Verdict]:
        """Judge many weights, all at once while they are right."""
        verdicts: dict[str, Verdict] = {}
        with suppress(OverBudget):
            for caution in (_CAUTION, 1):
                open_ = (name for name in weights if name not in verdicts)
                self._sift([x for x in open_ if self._can_join(x, caution)], caution, verdicts)
            for name in [name for name in weights if name not in verdicts]:
                verdicts[name] = self.judge(name)
        return {name: verdicts.get(name, Verdict("late")) for name in weights}

    def judge(self, tensor: str) -> Verdict:
        if tensor not in self._gradients:
            self._load([tensor])
        verdicts = []
        for aligned in _ALIGNED:
            verdicts.append(self._judge_along(tensor, self._direction(tensor, aligned)))
            if verdicts[-1].kind == "wrong":
                return verdicts[-1]
        return verdicts[0]  # the aligned direction has the strongest signal

    def is_flat(self, tensor: str, results: Sequence[str]) -> bool:
        """Whether these results stay where they are when the tensor moves a little."""
        step = self._precisions[tensor].longest * _CAUTION
        moved = self._values[tensor] + step * self._direction(tensor, aligned=False).vector
        before = self._float64.evaluate(results, self._given)
        after = self._float64.evaluate(results, {**self._given, tensor: moved})
        changed = sum(np.count_nonzero(before[name] != after[name]) for name in results)
        return bool(changed <= 0.05 * sum(np.size(before[name]) for name in results))

    def _load(self, tensors: Collection[str], others: Sequence[str] = ()) -> dict[str, Array]:
        terms = tensors_of(term for name in tensors for term in self._ops.gradients[name])
        found = self._float64.evaluate([*tensors, *terms, *others], self._given)
        for name in tensors:
            gradient = self._ops.add_up(self._ops.gradients[name], name, found)
            if gradient is None or np.shape(gradient) != np.shape(found[name]):
                raise GradsightError(f"the gradient of {name!r} cannot be had in its shape")
            self._values[name], self._gradients[name] = found[name], gradient
        return {name: found[name] for name in others}

    def _sift(self, group: Sequence[str], caution: float, verdicts: dict[str, Verdict]) -> None:
        if len(group) <= 1:
            verdicts |= {name: self.judge(name) for name in group}
        elif all(self._agree(group, aligned, caution) for aligned in _ALIGNED):
            verdicts |= dict.fromkeys(group, Verdict("right"))
        else:
            self._sift(group[: len(group) // 2], caution, verdicts)
            self._sift(group[len(group) // 2 :], caution, verdicts)

    def _can_join(self, weight: str, caution: float) -> bool:
        """Whether so short a step gives it its full share of the signal, or it claims none."""
        precision = self._precisions[weight]
        size = np.linalg.norm(self._gradients[weight]) * scale_of(self._values[weight])
        effect = size * precision.longest
        return precision.signal == DOUBLE.signal and bool(
            effect * caution >= precision.signal * self._magnitude
            or (effect <= precision.noise * self._magnitude and self._claims_none(weight))
        )

    def _claims_none(self, tensor: str) -> bool:
        """Whether a tiny gradient is a rounded zero.

        Such a one differs by far from the real step's, which was rounded in another dtype.
        """
        real = self._ops.add_up(self._ops.gradients[tensor], tensor, self._ops.values)
        size = np.linalg.norm(self._gradients[tensor])
        return real is None or not size / 10 < np.linalg.norm(np.asarray(real, float)) < size * 10

    def _agree(self, group: Iterable[str], aligned: bool, caution: float) -> bool:
        """Whether the group's gradients are right along one joint direction.

        Each weight moves the loss equally, and together they are allowed the error of one.
        """
        moves, claimed, tolerance = {}, 0.0, 1.0
        for name in group:
            precision, direction = self._precisions[name], self._direction(name, aligned)
            step = self._step(precision, direction, precision.longest * caution)
            moves[name] = step * direction.vector
            claimed += step * direction.claimed
            tolerance = min(tolerance, precision.tolerance)
        allowed = tolerance * DOUBLE.signal * self._magnitude
        return abs(self._sample(moves, 1.0).slope - claimed) <= allowed

    def _judge_along(self, tensor: str, direction: _Direction) -> Verdict:
        precision = self._precisions[tensor]
        noise, allowed = precision.noise * self._magnitude, precision.tolerance * direction.size
        first = self._step(precision, direction, precision.longest)
        samples: list[_Sample] = []
        for step in (first * factor for factor in _RETRIES):
            if step > precision.longest:
                continue
            sample = self._sample({tensor: direction.vector}, step)
            error = abs(sample.slope - direction.claimed)
            is_still = abs(sample.slope) * step <= noise
            if is_still and direction.size <= _ROUNDED_ZERO * self._magnitude:
                return Verdict("right" if self._claims_none(tensor) else "faint")
            if max(error, noise / step) <= allowed:
                return Verdict("right", direction.claimed, sample.slope)
            if error * step <= noise and step == precision.longest:
                is_enough = noise / step <= SINGLE.tolerance * direction.size
                return Verdict("right" if is_enough else "faint", direction.claimed, sample.slope)
            doubt = min((_doubt(sample, other) for other in samples), default=np.inf)
            if error > allowed and error > _MARGIN * (doubt + noise / step):
                return Verdict("wrong", direction.claimed, 0.0 if is_still else sample.slope)
            samples.append(sample)
        return Verdict("faint" if direction.size and first == precision.longest else "rough")

    def _direction(self, tensor: str, aligned: bool) -> _Direction:
        gradient, scale = self._gradients[tensor], scale_of(self._values[tensor])
        if aligned:
            vector = np.copysign(self._random.uniform(0.5, 1.5, np.shape(gradient)), gradient)
        else:
            vector = self._random.standard_normal(np.shape(gradient))
        claimed = float(np.vdot(gradient, vector)) * scale
        size = claimed if aligned else float(np.linalg.norm(gradient)) * scale
        return _Direction(vector * scale, claimed, size)

    def _step(self, precision: Precision, direction: _Direction, longest: float) -> float:
        signal = precision.signal * self._magnitude
        if direction.size * longest <= signal:
            return longest
        return max(signal / direction.size, precision.shortest)

    def _sample(self, moves: Mapping[str, Array], step: float) -> _Sample:
        up, down = (
            self._loss_at({name: self._values[name] + by * move for name, move in moves.items()})
            for by in (step, -step)
        )
        return _Sample(step, (up - down) / (2 * step), (up + down - 2 * self._loss) / (2 * step))

    def _loss_at(self, moved: Mapping[str, Array]) -> float:
        losses = self._float64.evaluate(self._ops.losses, {**self._given, **moved})
        return float(sum(np.sum(losses[name]) for name in self._ops.losses))


def scale_of(value: Array) -> float:
    """A typical element's size. Zeros, as in a new bias, need one too."""
    typical = float(np.linalg.norm(value)) / max(np.size(value), 1) ** 0.5
    return max(typical, _SMALLEST_SCALE)


def _doubt(one: _Sample, other: _Sample) -> float:
    """How far a slope may be off. Curvature's bend shrinks with the step, and a kink's stays."""
    kink = (one.bend * other.step - other.bend * one.step) / (other.step - one.step)
    return abs(one.slope - other.slope) + abs(kink)
