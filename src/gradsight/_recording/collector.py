"""The observer that keeps whole steps in memory."""

from collections.abc import Callable, Mapping
from typing import Any

from gradsight._core.observer import Observer, StepCall
from gradsight._core.ops import OpGraph
from gradsight._core.snapshot import Snapshot
from gradsight._core.tensors import Array, Tensor, joined_batches


class WholeDraft:
    def __init__(self) -> None:
        self.tensors: dict[tuple[str, str], Array] = {}
        self.feature_axes: dict[str, int] = {}

    def add(self, tensor: Tensor) -> None:
        self.feature_axes[tensor.name] = tensor.feature_axis
        self._join((tensor.name, tensor.kind), tensor.whole())

    def absorb(self, later: "WholeDraft") -> None:
        self.feature_axes |= later.feature_axes
        for key, values in later.tensors.items():
            self._join(key, values)

    def _join(self, key: tuple[str, str], values: Array) -> None:
        earlier = self.tensors.get(key)
        self.tensors[key] = values if earlier is None else joined_batches(earlier, values)


class Collector(Observer):
    """Makes a snapshot of every step. Subclasses may do something else with it than keep it."""

    def __init__(self, ops: bool) -> None:
        super().__init__()
        self.snapshots: list[Snapshot] = []
        self._wants_ops = ops
        self._ops: OpGraph | None = None
        self._facts: dict[str, dict[str, Any]] = {}

    def wants_ops(self) -> bool:
        return self._wants_ops

    def draft(self) -> WholeDraft:
        return WholeDraft()

    def describe(self, name: str, **facts: Any) -> None:
        self._facts.setdefault(name, {}).update(facts)

    def on_ops(self, ops: OpGraph, again: Callable[[], StepCall | None]) -> None:
        self._ops = ops

    def on_step(
        self, optimizer: str, step: int, scalars: Mapping[str, float], draft: WholeDraft | None
    ) -> None:
        ops, self._ops = self._ops, None
        if draft is not None:
            tensors, axes = draft.tensors, draft.feature_axes
            self.on_snapshot(Snapshot(optimizer, step, scalars, tensors, axes, self._facts, ops))

    def on_snapshot(self, snapshot: Snapshot) -> None:
        self.snapshots.append(snapshot)


class QuietCollector(Collector):
    """For the rules, which read ops and not layers, and say by themselves what they lack."""

    def __init__(self) -> None:
        super().__init__(ops=True)

    def warn(self, topic: str, message: str) -> None:
        if topic == "failure":
            super().warn(topic, message)
