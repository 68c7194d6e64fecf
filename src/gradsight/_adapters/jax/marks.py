"""A primitive that computes nothing, and says what its operands are.

An output's mark hands its operand on, so that differentiation leaves another at the gradient. All
other marks have no result.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from gradsight._core.facts import LayerFacts, LossFacts, OptimizerFacts
from .compat import is_float

Shape = tuple[int, ...]
What = Literal["begin", "given", "output", "tangent", "gradient", "end", "optimizer", "apply"]
OF_THE_STEP = frozenset({"begin", "end", "optimizer", "apply"})  # needed also when not recording


@dataclass(eq=False)
class Root:
    """An outermost module."""

    label: str
    weights: dict[str, Shape]  # by path


@dataclass(eq=False)
class CallNote:
    """Describes a call of a module, a tap or a loss."""

    path: str
    root: Root | None = None
    facts: LayerFacts | LossFacts | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    inputs: list["PartNote"] | None = None


@dataclass(eq=False)
class PartNote:
    """Describes one tensor that a call gave."""

    call: CallNote
    part: str = ""
    then: str | None = None  # the activation function that is applied to it


@dataclass(eq=False)
class TreeNote:
    """Describes a tree of weights, and for an optimizer's mark the transformation too."""

    paths: list[str]
    shapes: tuple[Shape, ...]
    label: str = ""  # the optimizer's
    transformation: Any = None  # a weak reference
    freezes: bool = False  # it zeroes some weights' updates
    facts: OptimizerFacts | None = None
    settings: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, tree: Any, **known: Any) -> tuple["TreeNote", list[Any]]:
        """The note, and the tree's floats."""
        found = [x for x in jax.tree.leaves_with_path(tree) if is_float(x[1])]
        paths, leaves = [path_of(path) for path, _ in found], [leaf for _, leaf in found]
        return cls(paths, tuple(tuple(leaf.shape) for leaf in leaves), **known), leaves


def path_of(keys: Sequence[Any]) -> str:
    """A weight's name: its keys, less linen's collection and the box around a variable."""
    parts = jax.tree_util.keystr(tuple(keys), simple=True, separator="\0").split("\0")
    parts = parts[:-1] if parts[-1].lstrip(".") == "value" and parts[:-1] else parts
    return "/".join(part for part in parts if part != "params") or "params"


MARK = Primitive("gradsight_mark")
MARK.multiple_results = True
on_eager_mark: list[Callable[[Any, What, Sequence[Any]], None]] = []  # outside any jit


def mark(note: Any, what: What, *values: Any) -> list[Any]:
    return MARK.bind(*values, note=note, what=what)


def results(what: What, values: Sequence[Any]) -> list[Any]:
    return list(values) if what in ("output", "tangent", "gradient") else []


def _run(*values: Any, note: Any, what: What) -> list[Any]:
    for receive in on_eager_mark:
        receive(note, what, values)
    return results(what, values)


def _differentiate(primals: Any, tangents: Any, *, note: Any, what: What) -> tuple[Any, Any]:
    """A gradient that is itself differentiated, as in a penalty, is not the step's."""
    if what == "output":
        return mark(note, what, *primals), mark(note, "tangent", *tangents)
    if what == "given":
        mark(note, what, *primals)
    return results(what, primals), results(what, tangents)


def _transpose(cotangents: Any, *_: Any, note: Any, what: What) -> Any:
    is_zero = type(cotangents[0]) is ad.Zero
    return cotangents if is_zero or what != "tangent" else mark(note, "gradient", *cotangents)


def _map(values: Any, axes: Any, *, note: Any, what: What) -> tuple[Any, Any]:
    """The mapped axis comes first, as a batch's does."""
    pairs = zip(values, axes, strict=True)
    moved = [x if axis is None else jax.numpy.moveaxis(x, axis, 0) for x, axis in pairs]
    return mark(note, what, *moved), results(what, [None if x is None else 0 for x in axes])


MARK.def_impl(_run)
MARK.def_abstract_eval(lambda *values, note, what: results(what, values))
mlir.register_lowering(MARK, lambda _, *values, note, what: results(what, values))
ad.primitive_jvps[MARK] = _differentiate
ad.primitive_transposes[MARK] = _transpose
batching.primitive_batchers[MARK] = _map
