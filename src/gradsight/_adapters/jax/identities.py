"""Tells which optimizer takes a step, where there are only functions and values."""

import math
from dataclasses import dataclass
from typing import Any

from gradsight._capture.step_counter import IDLE_AFTER
from .marks import TreeNote


@dataclass(eq=False)
class Optimizer:
    """One transformation's work on one tree of weights."""

    tree: object
    transformation: Any  # a weak reference, or None for updates by hand
    is_fleeting: bool = False  # the loop makes its transformation anew, at each step or trace
    count: float = math.nan  # its state's own, at its last step
    steps: int = 0
    last_turn: int = 0
    is_accumulating: bool = False  # its last call was a micro-batch that ended no step


class Optimizers:
    def __init__(self) -> None:
        self._known: list[Optimizer] = []  # the latest first
        self._turn = 0

    def active(self) -> list[Optimizer]:
        return [each for each in self._known if self._turn - each.last_turn < IDLE_AFTER]

    def taking_step(self, weights: TreeNote, note: TreeNote | None, count: float) -> Optimizer:
        """`note` is of the transformation, and `count` from its state, or NaN if it keeps none."""
        tree = weights.paths, weights.shapes, note and note.label
        transformation = note.transformation if note else None
        alike = [each for each in self._known if each.tree == tree]
        same = [each for each in alike if each.transformation is transformation]
        orphans = [each for each in alike if _is_gone(each)]
        if math.isfinite(count):
            found = _going_on_to(count, same, orphans)
        else:
            found = same or [each for each in orphans if each.is_fleeting or each.steps < 2]
        optimizer = found[0] if found else Optimizer(tree, transformation)
        if optimizer.transformation is not transformation or _is_gone(optimizer):
            optimizer.is_fleeting = True
        self._turn += 1
        optimizer.transformation, optimizer.count = transformation, count
        optimizer.last_turn = self._turn
        self._known = [optimizer, *(each for each in self._known if each is not optimizer)]
        return optimizer


def _going_on_to(count: float, same: list[Optimizer], orphans: list[Optimizer]) -> list[Optimizer]:
    """The likeliest first. A count stands still for a micro-batch, and leaps at a restore."""
    accumulating = [each for each in same if count == each.count and each.is_accumulating]
    one_behind = [each for each in same + orphans if count == each.count + 1]
    restored = [each for each in same if count > each.count or count == each.count > 0]
    return accumulating + one_behind + restored


def _is_gone(optimizer: Optimizer) -> bool:
    """Whether the program has dropped the optimizer's transformation."""
    return optimizer.transformation is not None and optimizer.transformation() is None
