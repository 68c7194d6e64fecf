"""The elements of a parameter that one step may update."""

import math
from typing import Any

import numpy as np
import torch

from gradsight._core.parts import Part
from gradsight._core.tensors import Array


def part_of(name: str, parameter: Any, index: Any) -> Part:
    return Part.of(name, tuple(parameter.shape), index, _as_array)


class ChosenElements:
    """Positions on a parameter's leading axes, each named once. The other axes go whole."""

    def __init__(self, part: Part, parameter: Any) -> None:
        self.shape = part.shape
        gradient = parameter.grad
        if part.is_touched:
            lines, points = {0: _touched_rows(gradient)}, dict[int, Array]()
        else:
            lines, points = _lines_and_points(part)
        # A sparse gradient is looked up by all of its sparse axes.
        least = gradient.sparse_dim() if gradient is not None and gradient.is_sparse else 1
        for axis in range(len(lines) + len(points), least):
            lines[axis] = np.arange(self.shape[axis])
        self.is_grid = not points  # if so, the block has the parameter's axes, in their order
        index = _crossed(lines, points)
        self.index = tuple(torch.as_tensor(at, device=parameter.device) for at in index)

    def covers(self, value: Any) -> bool:
        """Whether this piece of optimizer state has an entry for each element, row or column."""
        return (
            isinstance(value, torch.Tensor)
            and value.ndim == len(self.shape)
            and all(own in (1, size) for own, size in zip(value.shape, self.shape, strict=True))
        )

    def take(self, tensor: Any) -> Any:
        """A copy of the chosen block."""
        if tensor.is_sparse:
            return self._look_up(tensor)[0]
        return tensor.detach()[self._index_into(tensor)].contiguous()

    def put(self, tensor: Any, block: Any) -> None:
        tensor.detach()[self._index_into(tensor)] = block

    def sparse_block(self, gradient: Any) -> Any:
        """The chosen block, with entries only where the sparse gradient has them."""
        block, is_named = self._look_up(gradient)
        return _sparse(is_named.nonzero().T, block[is_named], block.shape)

    def sparse_whole(self, gradient: Any) -> Any:
        """The sparse gradient without the entries that are not chosen."""
        block, is_named = self._look_up(gradient)
        positions = torch.stack([at.expand_as(is_named)[is_named] for at in self.index])
        return _sparse(positions, block[is_named], self.shape)

    def _index_into(self, tensor: Any) -> tuple[Any, ...]:
        """Factored state has one entry on some axis, which all positions there share."""
        return tuple(
            at if own == size else at.new_zeros([min(length, 1) for length in at.shape])
            for at, own, size in zip(self.index, tensor.shape, self.shape, strict=False)
        )

    def _look_up(self, sparse: Any) -> tuple[Any, Any]:
        """The chosen block, and where in it the tensor has entries. Nothing else is made dense."""
        sparse = sparse.detach().coalesce()
        depth, values = sparse.sparse_dim(), sparse.values()
        strides = [math.prod(self.shape[axis + 1 : depth]) for axis in range(depth)]
        have, want = (
            sum(at * stride for at, stride in zip(index, strides, strict=False))
            for index in (sparse.indices(), self.index)
        )
        # One entry is added at the end, of zeros, for all that is not found.
        keys = torch.nn.functional.pad(have, (0, 1), value=math.prod(self.shape[:depth]))
        values = torch.cat([values, values.new_zeros((1, *values.shape[1:]))])
        slots = torch.searchsorted(keys, want)
        is_named = keys[slots] == want
        block = values[(torch.where(is_named, slots, len(keys) - 1), *self.index[depth:])]
        return block.contiguous(), is_named.expand(block.shape[: self.index[0].ndim])


def _as_array(item: Any) -> Any:
    if not isinstance(item, torch.Tensor):
        return item
    # Floats are refused as an index, but NumPy must first be able to hold them.
    return (item.float() if item.is_floating_point() else item).numpy(force=True)


def _touched_rows(gradient: Any) -> Array:
    if gradient is None:
        return np.zeros(0, np.int64)
    if gradient.is_sparse:
        return gradient.detach().coalesce().indices()[0].unique_consecutive().numpy(force=True)
    return (gradient != 0).unsqueeze(-1).flatten(1).any(1).nonzero()[:, 0].numpy(force=True)


def _lines_and_points(part: Part) -> tuple[dict[int, Array], dict[int, Array]]:
    """By axis: positions that go with all others, and the coordinates of scattered points."""
    lines = {axis: np.arange(*at.indices(part.shape[axis])) for axis, at in part.slices.items()}
    if not part.picks:
        return lines, {}
    axes = part.picked_axes
    sizes = [part.shape[axis] for axis in axes]
    flat = np.unique(np.ravel_multi_index([pick.values for pick in part.picks], sizes))
    points = dict(zip(axes, np.unravel_index(flat, sizes), strict=True))
    sides = {axis: np.unique(at) for axis, at in points.items()}
    if math.prod(map(len, sides.values())) == len(flat):
        return lines | sides, {}
    return lines, points


def _crossed(lines: dict[int, Array], points: dict[int, Array]) -> list[Array]:
    """An index for each axis, shaped so that every point meets every position of each line."""
    axes = sorted(lines)
    crossed = np.ix_(*(lines[axis] for axis in axes), *list(points.values())[:1])
    index = dict(zip(axes, crossed, strict=False))
    index |= {axis: at.reshape(crossed[-1].shape) for axis, at in points.items()}
    return [np.ascontiguousarray(index[axis]) for axis in sorted(index)]


def _sparse(positions: Any, values: Any, shape: Any) -> Any:
    return torch.sparse_coo_tensor(positions, values, shape, check_invariants=False)
