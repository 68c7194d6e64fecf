"""Has each step examined before its update, while the weights are still those that made it."""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, SupportsFloat

import torch

from gradsight._capture import rerun
from gradsight._capture.assembler import StepAssembler
from gradsight._capture.rerun import Held, Work
from gradsight._core.observer import Examination, MicroBatch, Observer
from gradsight._core.tensors import Array
from .. import compat
from ..tensors import sharding
from ..tensors.values import array_of, as_number, size_in_bytes
from .forward_log import ForwardLog, Loss
from .passes import Differentiation

MOST_HELD = 256 * 2**20  # bytes of batches, between two steps
_MOST_WAITING = 256  # passes and unused losses

# Given the roots and their seeds, the loss scale, whether to run the user's hooks, and an observer.
Replay = Callable[[Any, Any, bool, Observer], None]
_Dropped = tuple[int, Examination]  # with its batch's turn


class Examiner:
    """Gives the observer an `Examination` of each step, and of each batch that was dropped."""

    def __init__(self, steps: StepAssembler, log: ForwardLog, replay: Replay | None) -> None:
        self._steps, self._log, self._replay = steps, log, replay
        self._holding: deque[tuple[Differentiation, int]] = deque()  # with their batches' bytes
        self._unused: deque[tuple[Any, SupportsFloat]] = deque(maxlen=_MOST_WAITING)
        self.obstacle = ""  # why no step can be replayed, if none can

    def hold(self, new: Differentiation, roots: Any) -> None:
        """Keep the works behind a pass's roots. Over the limits, the oldest are let go."""
        new.roots, new.works = roots, rerun.works_behind(roots)
        for work in new.works:
            work.is_differentiated = True
        size = sum(size_in_bytes(each.tensor) for each in rerun.held_by(new.works))
        self._holding.append((new, size))
        while len(self._holding) > _MOST_WAITING or sum(x for _, x in self._holding) > MOST_HELD:
            _let_go(self._holding.popleft()[0])

    def note_unused(self, loss: Loss) -> None:
        value = None if sharding.is_distributed(loss.value) else as_number(loss.value)
        if value is not None and not (isinstance(value, float) and math.isfinite(value)):
            self._unused.append((loss.result, value))

    def may_have_dropped(self, passes: Sequence[Differentiation]) -> bool:
        numbers = (x for each in passes for x in (each.unscaled_loss() or 0, each.gradient_norm()))
        return bool(self._unused) or not all(map(math.isfinite, numbers))

    def examine_dropped(self, optimizer: object, passes: Sequence[Differentiation]) -> None:
        """Examine what is not finite among these unapplied passes and the unused losses."""
        found = [*self._non_finite_passes(passes), *self._non_finite_losses()]
        for _, seen in sorted(found, key=lambda pair: pair[0]):
            seen.is_dropped = True
            self._steps.examine(optimizer, seen)

    def _non_finite_passes(self, passes: Sequence[Differentiation]) -> list[_Dropped]:
        found = []
        for earlier, each in zip([None, *passes], passes, strict=False):
            is_inherited = earlier and each.before and not math.isfinite(earlier.gradient_norm())
            loss = each.unscaled_loss() or 0
            if each.is_returned or each.is_examined:
                continue
            if math.isfinite(loss) and (is_inherited or math.isfinite(each.gradient_norm())):
                continue
            each.is_examined = True
            scalars = {"loss": loss, "grad_norm": each.gradient_norm()}
            found.append((each.turn, self._examination(scalars, [each])))
        return found

    def _non_finite_losses(self) -> list[_Dropped]:
        """Of the losses that had no backward pass, which are forgotten afterwards."""
        found = []
        while self._unused:
            result, loss = self._unused.popleft()
            if math.isfinite(float(loss)):
                continue
            works = rerun.works_behind(roots := ([result], [None]))
            if not any(work.is_differentiated for work in works):
                again = partial(self._micro_batches, [(float(loss), roots, works, 1.0)])
                found.append((result.work.turn, Examination({"loss": float(loss)}, again)))
        return found

    def examine(
        self,
        optimizer: object,
        passes: Sequence[Differentiation],
        norm: float | None,
        obstacle: str,
    ) -> None:
        losses = [loss for each in passes if (loss := each.unscaled_loss()) is not None]
        scalars = {"loss": sum(losses)} if losses else {}
        scalars |= {} if norm is None else {"grad_norm": norm}
        for each in passes:
            each.is_examined = True
        self._steps.examine(optimizer, self._examination(scalars, passes, obstacle))

    def end_step(self, passes: Sequence[Differentiation]) -> None:
        """Let go of the passes' batches, which a running total of the losses would keep alive."""
        for each in passes:
            if not all(map(_is_unchanged, rerun.held_by(each.works))):
                self._log.copies_batches = True
            if not each.keeps_graph:
                _let_go(each)
        self._holding = deque(pair for pair in self._holding if pair[0] not in passes)

    def _examination(
        self, scalars: Mapping[str, float], passes: Sequence[Differentiation], obstacle: str = ""
    ) -> Examination:
        def micro_batches() -> list[MicroBatch]:
            with_loss = [each for each in passes if each.loss is not None]
            parts = [(x.unscaled_loss(), x.roots, x.works, x.scale_as_given) for x in with_loss]
            return self._micro_batches(parts, obstacle)

        is_scaled = any(isinstance(each.scale_as_given, torch.Tensor) for each in passes)
        return Examination(scalars, micro_batches, is_scaled)

    def _micro_batches(self, parts: Sequence[Any], obstacle: str = "") -> list[MicroBatch]:
        """Each of `parts` is a pass's loss, roots, works and loss scale."""
        found, seen = [], set[Work]()
        for loss, roots, works, scale in parts:
            new = MicroBatch(loss, obstacle=_obstacle(works))
            if not new.obstacle:
                is_shared = not seen.isdisjoint(work for work in works if work.model is not None)
                new.batch = dict if is_shared else partial(rerun.batch_of, works, _read)
                new.obstacle = obstacle or self.obstacle or _obstacle_in_models(works)
            if self._replay and not new.obstacle:
                new.replays = [partial(self._replay, roots, scale, x) for x in (False, True)]
            seen.update(works)
            found.append(new)
        return found


def _obstacle(works: Sequence[Work]) -> str:
    if not works:
        return "its loss was made in compiled code, or in another way that cannot be followed"
    if not all(work.arguments for work in works):
        return f"its batch is no longer held, as it is for one step and {MOST_HELD >> 20} MiB"
    if not all(map(_is_unchanged, rerun.held_by(works))):
        return "the program has changed its batch in place since"
    return ""


def _obstacle_in_models(works: Sequence[Work]) -> str:
    weights = (each for work in works if work.model is not None for each in work.model.parameters())
    if any(sharding.is_distributed(each) or compat.is_flattened(each) for each in weights):
        return "its weights are sharded, so a replay would need the other ranks"
    return ""


def _is_unchanged(held: Held) -> bool:
    return compat.version_or_none(held.tensor) == held.mark


def _let_go(backward: Differentiation) -> None:
    for work in backward.works:
        work.arguments, work.model = (), None


def _read(leaf: Any) -> Array | None:
    if not isinstance(leaf, Held) or leaf.is_cut:
        return None
    return array_of(leaf.tensor)
