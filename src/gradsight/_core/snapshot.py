"""One training step, held in memory."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gradsight._core.errors import GradsightError, listing
from gradsight._core.ops import OpGraph
from gradsight._core.patterns import select_one
from gradsight._core.tensors import KINDS, Array, require_kind


@dataclass(repr=False, eq=False)
class Snapshot:
    """Every tensor of one training step. `snap[name, kind]` is a NumPy array."""

    optimizer: str
    step: int
    scalars: Mapping[str, float]
    _tensors: Mapping[tuple[str, str], Array]
    _feature_axes: Mapping[str, int]
    facts: Mapping[str, Mapping[str, Any]]
    """What each name stands for, as in a run's description."""
    ops: OpGraph | None = None
    """With `ops=True`: each op, with its inputs, its outputs and the line that made it."""

    @property
    def loss(self) -> float | None:
        return self.scalars.get("loss")

    def names(self, kind: str | None = None) -> list[str]:
        """The names that have a tensor of this kind, in forward order: layers, then ops."""
        if kind is not None:
            require_kind(kind)
        names = [name for name, its_kind in self._tensors if kind in (None, its_kind)]
        if self.ops and kind in (None, "activation", "activation_grad"):
            known = self.ops.gradients if kind == "activation_grad" else self.ops.values
            outputs = (name for name in self.ops.values if name not in self.ops.weights)
            names += [name for name in outputs if name in known]
        return list(dict.fromkeys(names))

    def feature_axis(self, name: str) -> int:
        """The axis on which the neurons of an activation lie."""
        return self._feature_axes.get(name, -1)

    def __contains__(self, key: tuple[str, str]) -> bool:
        return self._find(*key) is not None

    def __getitem__(self, key: tuple[str, str]) -> Array:
        if not (isinstance(key, tuple) and len(key) == 2):
            raise GradsightError(f"Give a name and a kind, as in snap[{key!r}, 'activation'].")
        name, kind = key
        require_kind(kind)
        if (found := self._find(name, kind)) is not None:
            return found
        if kinds := [other for other in KINDS if (name, other) in self]:
            raise GradsightError(f"{name!r} has no {kind} in this step, only {listing(kinds)}.")
        if (found := self._find(select_one(name, self.names(kind)), kind)) is None:
            raise GradsightError(f"The {kind} of {name!r} was not kept.")
        return found

    def _find(self, name: str, kind: str) -> Array | None:
        if (name, kind) in self._tensors or not self.ops:
            return self._tensors.get((name, kind))
        if name not in self.ops.specs or name in self.ops.weights:
            return None
        if kind == "activation_grad":
            return self.ops.gradient(name)
        return self.ops.values.get(name) if kind == "activation" else None

    def __repr__(self) -> str:
        loss = "" if self.loss is None else f", loss {self.loss:.4g}"
        return f"<Snapshot of {self.optimizer}, step {self.step}{loss}, {len(self.names())} names>"


@dataclass(frozen=True, eq=False)
class Objective:
    """What one optimizer minimises, and by changing which variables."""

    loss: Any
    """The graph's tensor for a train op, else the value."""
    variables: list[Any]
    optimizer: str
    train_op: Any = None
    alternatives: list[Any] = field(default_factory=list)
    """Tensors that fit as well as `loss`."""
