"""One training step, held in memory."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from . import notebook
from .errors import GradsightError, listing
from .measures import Measure
from .ops import OpGraph
from .patterns import select_one
from .tensors import KINDS, Array, require_kind

_NOTEBOOK_ROWS = 300


@dataclass(repr=False, eq=False)
class Snapshot:
    """Every tensor of one training step. `snap[name, kind]` is a NumPy array.

    >>> snap = gs.snapshot(train_step, x, y)
    >>> bool(abs(snap["0.bias", "update"] + 0.1 * snap["0.bias", "weight_grad"]).max() < 1e-6)
    True
    """

    optimizer: str
    step: int
    scalars: Mapping[str, float]
    _tensors: Mapping[tuple[str, str], Array | None]  # None for what did not fit
    _feature_axes: Mapping[str, int]
    facts: Mapping[str, Mapping[str, Any]]
    """What each name stands for, as in a run's description."""
    ops: OpGraph | None = None
    """With `ops=True`: each op, with its inputs, its outputs and the line that made it."""
    memory_limit: float = math.inf
    """The bytes that this step's values may take. Past it, only statistics are kept."""
    # A `Summary` for each tensor that did not fit, or None where none could be had.
    _summaries: Mapping[tuple[str, str], Any] = field(default_factory=dict)
    _measures: Mapping[tuple[str, Measure], Array] = field(default_factory=dict, kw_only=True)
    _summarize: Callable[[Array, str, int], Any] = field(kw_only=True)

    @property
    def loss(self) -> float | None:
        return self.scalars.get("loss")

    def names(self, kind: str | None = None) -> list[str]:
        """The names that have a tensor of this kind, in forward order: layers, then ops."""
        if kind is not None:
            require_kind(kind)
        names = [name for name, its_kind in self._tensors if kind in (None, its_kind)]
        if self.ops and kind in (None, "activation", "activation_grad"):
            ops = self.ops
            had = (name for name in ops.specs if name in ops.values or name in ops.summaries)
            outputs = (name for name in had if name not in ops.weights)
            names += [x for x in outputs if kind != "activation_grad" or x in ops.gradients]
        return list(dict.fromkeys(names))

    @property
    def unkept(self) -> list[tuple[str, str]]:
        """The name and kind of each tensor whose values did not fit under `memory_limit`."""
        return list(self._summaries)

    def summary(self, name: str, kind: str) -> Any:
        """A tensor's statistics, kept or not: `moments`, `histogram` and perhaps `neurons`."""
        name = self._resolve(name, kind)
        if (name, kind) not in self._summaries:
            return self._summarize(self[name, kind], kind, self.feature_axis(name))
        if (found := self._summaries[name, kind]) is None:
            raise GradsightError(
                f"The {kind} of {name!r} has no statistics, as the parts that it is computed from "
                f"did not fit. {self._cure()}"
            )
        return found

    def _is_summarised(self, name: str, kind: str) -> bool:
        return (name, kind) in self._summaries

    def _cure(self) -> str:
        return (
            f"A step's values may take {self.memory_limit:,.0f} bytes. Raise that with memory= "
            "or --memory, or use a smaller batch."
        )

    def _measure(self, measure: Measure) -> dict[str, Array]:
        return {layer: x for (layer, its), x in self._measures.items() if its == measure}

    def feature_axis(self, name: str) -> int:
        """The axis on which the neurons of an activation lie."""
        return self._feature_axes.get(name, -1)

    def __contains__(self, key: tuple[str, str]) -> bool:
        return key in self._summaries or self._find(*key) is not None

    def __getitem__(self, key: tuple[str, str]) -> Array:
        if not (isinstance(key, tuple) and len(key) == 2):
            raise GradsightError(f"Give a name and a kind, as in snap[{key!r}, 'activation'].")
        name, kind = self._resolve(*key), key[1]
        if (name, kind) in self._summaries:
            raise GradsightError(
                f"The {kind} of {name!r} did not fit in memory, so only its statistics were kept. "
                f"{self._cure()}"
            )
        if (found := self._find(name, kind)) is None:
            raise GradsightError(f"The {kind} of {name!r} was not kept.")
        return found

    def _resolve(self, name: str, kind: str) -> str:
        require_kind(kind)
        if (name, kind) in self:
            return name
        if kinds := [other for other in KINDS if (name, other) in self]:
            raise GradsightError(f"{name!r} has no {kind} in this step, only {listing(kinds)}.")
        return select_one(name, self.names(kind))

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
        unkept = f", {len(self.unkept)} tensors as statistics only" if self.unkept else ""
        names = f"{len(self.names())} names{unkept}"
        return f"<Snapshot of {self.optimizer}, step {self.step}{loss}, {names}>"

    def _repr_html_(self) -> str:
        kept = [(name, kind) for name in self.names() for kind in KINDS if (name, kind) in self]
        headings = ["Name", "Kind", "Shape", "RMS", "Min", "Max", "Zeros", "NaN", "Inf"]
        rows = ([*key, *self._cells(*key)] for key in kept[:_NOTEBOOK_ROWS])
        html = notebook.paragraph(repr(self)[1:-1]) + notebook.table(headings, rows)
        if (more := len(kept) - _NOTEBOOK_ROWS) > 0:
            html += notebook.paragraph(f"And {more:,} more tensors, which names() lists.")
        return html

    def _cells(self, name: str, kind: str) -> list[str | float | None]:
        values = self._find(name, kind)
        shape = "not kept" if values is None else str(values.shape)
        try:
            moments = self.summary(name, kind).moments
        except GradsightError:  # it holds no real numbers, or did not fit
            return [shape, *[None] * 6]
        sizes: list[float | None] = [None] * 3
        if moments.finite:
            sizes = [moments.norm / math.sqrt(moments.finite), moments.min, moments.max]
        return [shape, *sizes, int(moments.zeros), int(moments.nans), int(moments.infs)]


@dataclass(frozen=True, eq=False)
class Objective:
    """What one optimizer minimises, and by changing which variables.

    >>> gs.objective(train_step, x, y).variables[0] is model[0].weight
    True
    """

    loss: Any
    """The graph's tensor for a train op, else the value."""
    variables: list[Any]
    optimizer: str
    train_op: Any = None
    alternatives: list[Any] = field(default_factory=list)
    """Tensors that fit as well as `loss`."""
