"""Takes a micro-batch again, op by op, and checks the result against what training saw."""

import math
import random
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gradsight._core.errors import GradsightError
from gradsight._core.guard import FAILURE
from gradsight._core.observer import MicroBatch
from gradsight._core.snapshot import Snapshot
from gradsight._core.tensors import Array, Tensor, dense
from gradsight._stats.summary import Summary
from ..allowance import Allowance
from ..collector import Collector, Key, WholeDraft
from .examples import Layout

MEMORY = 128 * 2**20  # for the values of a snapshot. Of the rest it has statistics
_SAME_LOSS = 2e-3  # eager kernels round in another way than fused ones
_SAME_IN_HALF = 2e-2
_FIRST_NON_FINITE = 4  # tensors that are kept though they do not fit


@dataclass
class Replay:
    snapshot: Snapshot | None = None
    # Each layer's output and its gradient, as a norm for each example.
    norms: dict[Key, Array] = field(default_factory=dict)
    obstacle: str = ""  # why it does not stand for the step, if it does not


def replay(micro_batch: MicroBatch, layout: Layout) -> Replay:
    found = Replay(obstacle=micro_batch.obstacle or "it cannot be taken again")
    for way in micro_batch.replays:
        collector, states = _Replaying(layout), (random.getstate(), np.random.get_state())
        try:
            with warnings.catch_warnings(action="ignore"):  # training has given its own
                way(collector)
        except GradsightError as refusal:
            return Replay(obstacle=str(refusal))
        except Exception as error:  # noqa: BLE001  # it runs the user's code
            found = Replay(obstacle=f"the replay failed ({type(error).__name__}: {error})"[:300])
            continue
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
        if collector.failure:  # an op that is missing would pass for a constant
            return Replay(obstacle=f"the replay {collector.failure}"[:300])
        for snapshot, norms in zip(collector.snapshots, collector.norms, strict=True):
            if _is_same(snapshot, micro_batch.loss):
                return Replay(snapshot, norms)
            found = Replay(snapshot, obstacle=f"a replay gave the loss {snapshot.loss or 0:.4g}")
    return found


def _is_same(snapshot: Snapshot, loss: float | None) -> bool:
    if snapshot.loss is None or loss is None:
        return False
    if not math.isfinite(loss):
        return not math.isfinite(snapshot.loss)
    specs = snapshot.ops.specs.values() if snapshot.ops else ()
    is_half = any(spec.dtype.endswith("float16") for spec in specs)
    return math.isclose(snapshot.loss, loss, rel_tol=_SAME_IN_HALF if is_half else _SAME_LOSS)


class _Draft(WholeDraft):
    """Also keeps each example's norm of every activation and gradient, even past the allowance."""

    def __init__(self, allowance: Allowance, layout: Layout) -> None:
        super().__init__(allowance)
        self._layout, self.norms = layout, dict[Key, Array]()

    def add(self, tensor: Tensor) -> None:
        if tensor.kind in ("activation", "activation_grad"):
            tensor = replace(tensor, values=(values := dense(tensor.values)))
            if (norms := self._layout.norms(values)) is not None:
                self.norms[tensor.name, tensor.kind] = norms / float(tensor.scale)
        if tensor.kind != "update":
            super().add(tensor)

    def absorb(self, later: WholeDraft, rename: Callable[[str], str] = str) -> None:
        super().absorb(later, rename)
        assert isinstance(later, _Draft)
        self.norms |= {(rename(name), kind): x for (name, kind), x in later.norms.items()}


class _Replaying(Collector):
    """Collects a replay, and notes its first failure in place of a warning."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(ops=True, memory=MEMORY)
        self._layout, self._spare = layout, _FIRST_NON_FINITE
        self.norms: list[dict[Key, Array]] = []  # of each snapshot
        self.failure = ""

    def warn(self, topic: str, message: str) -> None:
        if topic.startswith(FAILURE) and not self.failure:
            self.failure = message.partition(". Training goes on")[0]

    def wants_insides(self) -> bool:
        return False

    def draft(self) -> _Draft:
        return _Draft(self._allowance, self._layout)

    def offer(self, values: Array) -> Array | Summary:
        kept = super().offer(values)
        if isinstance(kept, Summary) and kept.moments.nans and self._spare:
            self._spare -= 1
            return values
        return kept

    def on_step(self, optimizer: str, step: int, scalars: Mapping[str, float], draft: Any) -> None:
        self.norms += [draft.norms] if draft else []
        super().on_step(optimizer, step, scalars, draft)
