"""The part of a variable that an index chooses, as NumPy reads the index."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .errors import GradsightError

TOUCHED = "touched"


class Late(NamedTuple):
    """An index whose values are known only when the step runs."""

    tensor: Any
    dtype: str
    shape: tuple[int | None, ...] | None


@dataclass(frozen=True)
class Pick:
    """Positions along one axis, or a mask over one axis or several."""

    axes: tuple[int, ...]
    values: Any  # a NumPy array of positions from 0 up, or a framework's tensor
    is_mask: bool = False


@dataclass(frozen=True)
class Part:
    """Some elements of a variable: the points that the picks name, times all of each slice."""

    name: str
    shape: tuple[int, ...]
    picks: tuple[Pick, ...]
    slices: dict[int, slice]  # by axis, up to the last axis that is narrowed
    is_touched: bool = False

    @classmethod
    def of(
        cls, name: str, shape: tuple[int, ...], index: Any, classify: Callable[[Any], Any]
    ) -> "Part":
        """`classify` makes a framework's tensor an array or a `Late`, and leaves all else."""
        if isinstance(index, str):
            if index != TOUCHED or not shape:
                raise _refusal(name, shape, f"{index!r} is no index for it", "Use 'touched' rows")
            return cls(name, shape, (), {}, is_touched=True)
        given = index if isinstance(index, tuple) else (index,)
        items = [_item(classify(item), name, shape) for item in given if item is not None]
        picks: list[Pick] = []
        slices: dict[int, slice] = {}
        axis = 0
        for item, width in zip(items, _widths(items, name, shape), strict=True):
            axes = tuple(range(axis, axis + width))
            axis += width
            if isinstance(item, slice):
                slices[axes[0]] = item
            elif item is not ...:
                picks += _picks(item, axes, name, shape)
        _require_broadcast(picks, name, shape)
        picked = [axis for pick in picks for axis in pick.axes]
        narrowed = [axis for axis, part in slices.items() if not _is_all(part)]
        leading = range(max([*picked, *narrowed], default=-1) + 1)
        slices = {axis: slices.get(axis, slice(None)) for axis in leading if axis not in picked}
        return cls(name, shape, tuple(picks), slices)

    @property
    def picked_axes(self) -> list[int]:
        return [0] if self.is_touched else [axis for pick in self.picks for axis in pick.axes]

    @property
    def is_whole(self) -> bool:
        return not (self.picked_axes or self.slices)


def _item(item: Any, name: str, shape: tuple[int, ...]) -> Any:
    if isinstance(item, slice) or item is ...:
        return item
    if not isinstance(item, Late):
        item = np.asarray(item)
        item = item if item.size or item.dtype == bool else item.astype(np.int64)
    is_mask = str(item.dtype) == "bool" and item.shape != ()
    if not (is_mask or "int" in str(item.dtype)):
        cause = f"its index holds {item.dtype} values"
        raise _refusal(name, shape, cause, "Use integers, slices, or a boolean mask like m > 0")
    return item


def _widths(items: list[Any], name: str, shape: tuple[int, ...]) -> list[int]:
    """How many axes each item stands for. `...` and a mask of unknown rank take the rest."""

    def width(item: Any) -> int | None:
        if item is ... or (_is_mask(item) and item.shape is None):
            return None
        return len(item.shape) if _is_mask(item) else 1

    widths = list(map(width, items))
    rest = len(shape) - sum(filter(None, widths))
    if rest < 0 or widths.count(None) > 1:
        raise _refusal(name, shape, "its index has too many axes", "Give one item for each axis")
    return [rest if each is None else each for each in widths]


def _picks(item: Any, axes: tuple[int, ...], name: str, shape: tuple[int, ...]) -> list[Pick]:
    sizes = tuple(shape[axis] for axis in axes)
    if _is_mask(item):
        if any(own not in (None, size) for own, size in zip(item.shape or (), sizes, strict=False)):
            cause = f"its mask has shape {item.shape}"
            raise _refusal(name, shape, cause, f"Give a mask of shape {sizes} there")
        if isinstance(item, Late):
            return [Pick(axes, item.tensor, is_mask=True)]
        return [Pick((axis,), at) for axis, at in zip(axes, item.nonzero(), strict=True)]
    if isinstance(item, Late):
        return [Pick(axes, item.tensor)]
    [size], positions = sizes, item.astype(np.int64)
    outside = positions[(positions < -size) | (positions >= size)]
    if len(outside):
        cause = f"the index {outside[0]} is out of range on axis {axes[0]}"
        raise _refusal(name, shape, cause, f"Keep it from {-size} to {size - 1}")
    return [Pick(axes, np.where(positions < 0, positions + size, positions))]


def _require_broadcast(picks: list[Pick], name: str, shape: tuple[int, ...]) -> None:
    shapes = [pick.values.shape for pick in picks if isinstance(pick.values, np.ndarray)]
    try:
        np.broadcast_shapes(*shapes)
    except ValueError:
        cause = f"its index arrays, of shapes {shapes}, do not pair up"
        raise _refusal(name, shape, cause, "For rows by columns, use np.ix_") from None


def _is_mask(item: Any) -> bool:
    return isinstance(item, Late | np.ndarray) and str(item.dtype) == "bool"


def _is_all(part: slice) -> bool:
    return part.start is None and part.stop is None and part.step is None


def _refusal(name: str, shape: tuple[int, ...], cause: str, cure: str) -> GradsightError:
    return GradsightError(f"Cannot restrict {name!r}, of shape {shape}: {cause}. {cure}.")


def untrained(name: str) -> GradsightError:
    return GradsightError(
        f"Cannot restrict {name!r}: the optimizer does not train it. Name the variable itself, "
        "and give it to the optimizer with its gradient."
    )
