"""What eager frameworks share in making an `OpGraph`: their tensors come with no names."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from gradsight._core.ops import Op, OpGraph, Role, Spec
from gradsight._core.source import Frame
from gradsight._core.tensors import Array


class Logged(Protocol):
    """One tensor in the log of a step's ops."""

    spec: Spec
    array: Array | None
    summary: Any
    escapes: list[Frame | None]


V = TypeVar("V", bound=Logged)


class EagerGraphMaker(Generic[V]):
    def __init__(self, graph: OpGraph) -> None:
        self.graph = graph
        self._tensors: dict[V, str] = {}
        self._counts: Counter[str] = Counter()

    def _is_taken(self, name: str) -> bool:
        return name in self.graph.ops

    def _claim(self, label: str) -> str:
        name = label
        while self._is_taken(name):
            self._counts[label] += 1
            name = f"{label}_{self._counts[label]}"
        return name

    def _keep(self, value: V, name: str) -> str:
        self._tensors[value], self.graph.specs[name] = name, value.spec
        if value.array is not None:
            self.graph.values[name] = value.array
        elif value.summary:
            self.graph.summaries[name] = value.summary
        if value.escapes:
            self.graph.escapes[name] = value.escapes[0]
        return name

    def _add_leaf(self, value: V, name: str, type: str, role: Role) -> None:
        self.graph.ops[name] = Op(name, type, role, outputs=[self._keep(value, name)])

    def _add_argument(self, label: str, values: Sequence[V]) -> None:
        """`values` are the tensors that stand for one of the step's arguments."""
        for value in values:
            if value not in self._tensors:
                self._add_leaf(value, self._claim(label), "Input", "input")
        self.graph.arguments[label] = [self._tensors[value] for value in values]

    def _keep_outputs(self, values: Sequence[V], op: str) -> list[str]:
        return [self._keep(x, f"{op}:{i}" if i else op) for i, x in enumerate(values)]

    def _keep_iterations(self, repeats: Iterable[Sequence[str]]) -> None:
        """`repeats` holds, for each place in the code, the tensors that were made there."""
        for names in repeats:
            if len(names) > 1 and all(name in self.graph.values for name in names):
                values = [self.graph.values[name] for name in names]
                self.graph.iterations |= dict.fromkeys(names, values)


def scope_of(layer: str | None, is_backward: bool, differentiates: str | None) -> str:
    """What an op's name starts with, as it would in a TensorFlow graph."""
    if is_backward:
        return f"gradients/{differentiates}_grad/" if differentiates else "gradients/"
    return f"{layer}/" if layer else ""


def was_made_from(value: Logged, given: Array) -> bool:
    if value.array is None or value.array.shape != given.shape:
        return False
    with np.errstate(all="ignore"):
        return np.array_equal(value.array, given.astype(value.array.dtype), value.spec.is_float)
