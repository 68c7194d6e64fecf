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
    is_fleeting: bool  # the loop makes its transformation anew, at each step or trace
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
        tree = weights.paths, weights.shapes, note and note.label
        own = note.transformation if note else None
        alike = [each for each in self._known if each.tree == tree]
        same = [each for each in alike if each.transformation is own]
        if math.isfinite(count):  # it stands still for a micro-batch, and leaps at a restore
            is_open = [x for x in same if count == x.count and x.is_accumulating]
            found = [
                x for x in (*same, *alike) if count == x.count + 1 and (x in same or _is_gone(x))
            ]
            found = is_open + found + [x for x in same if count > x.count or count == x.count > 0]
        else:
            found = same or [x for x in alike if _is_gone(x) and (x.is_fleeting or x.steps < 2)]
        optimizer = found[0] if found else Optimizer(tree, own, own is not None and own() is None)
        optimizer.is_fleeting |= optimizer.transformation is not own
        self._turn += 1
        optimizer.transformation, optimizer.count, optimizer.last_turn = own, count, self._turn
        self._known = [optimizer, *(each for each in self._known if each is not optimizer)]
        return optimizer


def _is_gone(optimizer: Optimizer) -> bool:
    return optimizer.transformation is not None and optimizer.transformation() is None
