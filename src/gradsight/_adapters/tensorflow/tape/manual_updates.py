"""Tells a step by hand from weights that are only moved for a while, and put back.

A sharpness-aware step does the latter. Which it is shows only at the optimizer's next update, so
assignments to weights that an optimizer may train are held until then.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradsight._core.identity import IdentityMap
from .grad_accumulation import TapeGradients
from .samples import Samples
from .step_outputs import StepOutput

_MOST_PASSES = 4  # after which the assignments are taken to be steps
_LEFT_OVER = 0.05  # the share of the moves that rounding may leave, when they cancel


class HeldAssignments:
    def __init__(self, has_optimizer: Callable[[], bool]) -> None:
        self._held: list[StepOutput | TapeGradients] = []
        self._have_cancelled = False  # whether the last assignments that were released did
        self._has_optimizer = has_optimizer
        self._is_by_hand: IdentityMap[bool] = IdentityMap()  # by weight

    @property
    def may_be_steps(self) -> bool:
        return bool(self._held) and not self._have_cancelled

    @property
    def is_overdue(self) -> bool:
        return sum(isinstance(each, TapeGradients) for each in self._held) >= _MOST_PASSES

    def moves(self) -> Samples:
        """What the assignments so far have taken off the weights."""
        return Samples(each.probes for each in self._held if isinstance(each, StepOutput))

    def hold(self, event: StepOutput | TapeGradients) -> bool:
        """Hold an assignment, or a pass that follows one. False if it need not wait."""
        if not self._held and (isinstance(event, TapeGradients) or self._is_step(event)):
            return False
        self._held.append(event)
        return True

    def release(self, trained: Sequence[Any] = ()) -> list[StepOutput | TapeGradients]:
        """All that was held, less the assignments if they cancel.

        `trained` are the weights of the optimizer's update that ends the wait, if one does.
        """
        held, self._held = self._held, []
        assignments = [each for each in held if isinstance(each, StepOutput)]
        if assignments:
            self._have_cancelled = bool(trained) and _cancel_out(assignments)
        if assignments and self._have_cancelled:
            held = [each for each in held if isinstance(each, TapeGradients)]
        elif not trained:
            self._is_by_hand.update((each.note.weights[0], True) for each in assignments)
        self._is_by_hand.update((weight, False) for weight in trained)
        return held

    def _is_step(self, assignment: StepOutput) -> bool:
        [weight] = assignment.note.weights
        if weight not in self._is_by_hand:
            is_known = any(self._is_by_hand.values())
            self._is_by_hand[weight] = is_known or not self._has_optimizer()
        return self._is_by_hand[weight]


def _cancel_out(assignments: Sequence[StepOutput]) -> bool:
    parts = [Samples([each.probes]) for each in assignments]
    moves = sum(np.abs(x).sum() for each in parts for x in each.read(each.keys()).values())
    whole = Samples(each.probes for each in assignments)
    left = sum(np.abs(x).sum() for x in whole.read(whole.keys()).values())
    return bool(moves > 0 and left <= _LEFT_OVER * moves)
