"""The observer that keeps whole steps in memory."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from gradsight._core.findings import Finding
from gradsight._core.measures import Reading, pooled
from gradsight._core.observer import Again, Observer
from gradsight._core.ops import OpGraph
from gradsight._core.snapshot import Snapshot
from gradsight._core.tensors import Array, OnDevice, Tensor, joined_batches
from gradsight._rules.evidence.step.breaks import why_refused
from gradsight._stats.summary import Summary, summarize, summarize_kept
from gradsight._stats.tallies import summarize_later
from .allowance import Allowance, require_bytes

Key = tuple[str, str]  # a name and a kind


def summary_of_tensor(tensor: Tensor) -> Summary:
    if isinstance(tensor.values, OnDevice):
        return summarize_later(tensor, tensor.values)()
    return summarize(tensor)


class WholeDraft:
    """A step's tensors as whole arrays, or as summaries where the allowance has run out."""

    def __init__(self, allowance: Allowance) -> None:
        self.tensors: dict[Key, Array | Summary] = {}
        self.feature_axes: dict[str, int] = {}
        self.readings: tuple[Reading, ...] = ()
        self._allowance = allowance

    def add(self, tensor: Tensor) -> None:
        self.feature_axes[tensor.name] = tensor.feature_axis
        key = tensor.name, tensor.kind
        # A sparse gradient may be too large even to be written out once. No float is under 4 bytes.
        whole = tensor.whole() if self._allowance.fits(4 * math.prod(tensor.values.shape)) else None
        if whole is not None and self._allowance.fits(whole.nbytes):
            self._join(key, self._allowance.count(whole))
        else:
            self._join(key, summary_of_tensor(tensor))

    def absorb(self, later: "WholeDraft", rename: Callable[[str], str] = str) -> None:
        self.readings += later.readings
        for (name, kind), values in later.tensors.items():
            self.feature_axes[rename(name)] = later.feature_axes[name]
            self._join((rename(name), kind), values)

    def _join(self, key: Key, later: Array | Summary) -> None:
        earlier = self.tensors.get(key)
        if earlier is None:
            self.tensors[key] = later
        elif isinstance(earlier, Summary) or isinstance(later, Summary):
            axis = self.feature_axes[key[0]]
            self.tensors[key] = summarize_kept(earlier, key[1], axis).pooled(
                summarize_kept(later, key[1], axis)
            )
        else:
            self.tensors[key] = self._allowance.count(joined_batches(earlier, later))


class Collector(Observer):
    """Makes a snapshot of every step. Subclasses may do something else with it than keep it."""

    def __init__(self, ops: bool, memory: float = math.inf) -> None:
        super().__init__()
        self._memory = require_bytes(memory)
        self._allowance = Allowance(memory)
        self.snapshots: list[Snapshot] = []
        self.again: Again = lambda: None  # for the latest step with ops
        self.refusal: Finding | None = None  # why the framework would not take a step
        self._wants_ops = ops
        self._ops: OpGraph | None = None
        self._facts: dict[str, dict[str, Any]] = {}

    def wants_ops(self) -> bool:
        return self._wants_ops

    def wants_insides(self) -> bool:
        return self._wants_ops

    def draft(self) -> WholeDraft:
        return WholeDraft(self._allowance)

    def offer(self, values: Array) -> Array | Summary:
        return self._allowance.offer(values)

    def describe(self, name: str, **facts: Any) -> None:
        self._facts.setdefault(name, {}).update(facts)

    def on_no_gradient(self, ops: OpGraph | None, weight: str) -> None:
        self.refusal = why_refused(ops, weight)

    def on_ops(self, ops: OpGraph, again: Again) -> None:
        self._ops, self.again = ops, again

    def on_step(
        self, optimizer: str, step: int, scalars: Mapping[str, float], draft: WholeDraft | None
    ) -> None:
        ops, self._ops = self._ops, None
        allowance, self._allowance = self._allowance, self._next_allowance()
        if draft is None:
            return
        kept = {key: None if isinstance(x, Summary) else x for key, x in draft.tensors.items()}
        unkept: dict[Key, Summary | None] = {
            key: x for key, x in draft.tensors.items() if isinstance(x, Summary)
        }
        if ops:
            gradients = allowance.trim(ops)
            for kind, found in (("activation", ops.summaries), ("activation_grad", gradients)):
                names = (x for x in found if x not in ops.weights and (x, kind) not in kept)
                unkept |= {(name, kind): found[name] for name in names}
        measures = {}
        with self.guard("measuring attention, routing and labels"):
            measures = pooled(draft.readings)
        snapshot = Snapshot(
            optimizer,
            step,
            scalars,
            kept,
            draft.feature_axes,
            self._facts,
            ops,
            self._memory,
            unkept,
            _measures=measures,
            _summarize=summarize_kept,
        )
        self.on_snapshot(snapshot)

    def on_snapshot(self, snapshot: Snapshot) -> None:
        self.snapshots.append(snapshot)

    def _next_allowance(self) -> Allowance:
        return Allowance(self._memory)
