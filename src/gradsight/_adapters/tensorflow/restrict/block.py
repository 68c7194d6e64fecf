"""The chosen elements of a variable, as a dense block that can be read and written.

XLA needs shapes that do not depend on values. So there a block keeps a place for every index, and
points those that repeat or lie outside past the variable's end, where a write is dropped.
"""

import math
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from gradsight._core.parts import Late, Part, Pick
from .. import compat
from ..shapes import static_shape


def classify(item: Any) -> Any:
    """An item of an index for `Part.of`: a tensor becomes an array, or in a graph a `Late`."""
    if not tf.is_tensor(item):
        return item
    if tf.executing_eagerly() or (isinstance(item, tf.Tensor) and not tf.is_symbolic_tensor(item)):
        return item.numpy()
    tensor = tf.convert_to_tensor(item)
    return Late(tensor, tensor.dtype.name, static_shape(tensor))


class Block:
    """The elements that a `Part` chooses. Its `checks` must run before anything is updated."""

    def __init__(self, part: Part, gradient: Any | None) -> None:
        self._part, self._is_padded = part, compat.is_tracing_for_xla()
        self._sizes = [part.shape[axis] for axis in part.picked_axes]
        self.checks: list[Any] = []
        self.keeps_axes = len(self._sizes) <= 1
        self._valid: Any | None = None  # under XLA: which points are no padding
        self._slots: Any | None = None  # where each row of a sparse gradient lies in the block
        positions = {axis: _range(part.shape[axis])[cut] for axis, cut in part.slices.items()}
        if self._sizes:
            points = self._touched(gradient) if part.is_touched else self._points()
            positions |= dict(zip(part.picked_axes, self._unravelled(points), strict=True))
        self.coordinates = self._crossed(positions)
        # Whole rows are the common case, and in eager code slicing costs more than reading them.
        self._rows = positions[0] if list(positions) == [0] else None

    def read(self, variable: Any) -> Any:
        if self._rows is not None:
            values = tf.gather(variable, self._rows)
        else:
            source = tf.convert_to_tensor(variable) if self._is_padded else variable
            values = tf.gather_nd(source, self.coordinates)
        return self._without_padding(values)

    def write(self, variable: Any, values: Any) -> Any:
        if self._rows is not None:
            return variable.scatter_update(tf.IndexedSlices(values, self._rows))
        return variable.scatter_nd_update(self.coordinates, values)

    def of_gradient(self, gradient: Any) -> Any:
        if not isinstance(gradient, tf.IndexedSlices):
            return self.read(gradient)
        if self._slots is not None:
            return tf.math.unsorted_segment_sum(gradient.values, self._slots, tf.size(self._rows))
        rows = tf.cast(gradient.indices, tf.int64)
        if self._rows is not None and not self._is_padded:
            # Our rows are distinct and come first, so `unique` numbers them by their places.
            count = tf.size(self._rows)
            slots = tf.unique(tf.concat([self._rows, rows], 0))[1][count:]
            slots = tf.where(slots < count, slots, -1)
            return tf.math.unsorted_segment_sum(gradient.values, slots, count)
        # Sum each row's slices at its first place in sorted order, without making the whole.
        ordered = tf.concat([tf.sort(rows), [self._part.shape[0] + 1]], 0)
        count = tf.size(ordered)
        sums = tf.math.unsorted_segment_sum(gradient.values, tf.searchsorted(ordered, rows), count)
        wanted = tf.reshape(self.coordinates[..., 0], [-1])
        places = tf.searchsorted(ordered, wanted)
        places = tf.where(tf.equal(tf.gather(ordered, places), wanted), places, count - 1)
        places = tf.reshape(tf.cast(places, tf.int64), tf.shape(self.coordinates[..., :1]))
        return self._without_padding(
            tf.gather_nd(sums, tf.concat([places, self.coordinates[..., 1:]], -1))
        )

    def masked(self, gradient: Any) -> Any:
        """The whole gradient, dense, with zeros outside the block."""
        whole = tf.convert_to_tensor(gradient)
        return tf.where(self.mask, whole, tf.zeros_like(whole))

    @cached_property
    def mask(self) -> Any:
        """True at the chosen elements, in the variable's shape."""
        shape, depth = self._part.shape, int(self.coordinates.shape[-1])
        ones = tf.ones(tf.shape(self.coordinates)[:-1], tf.int32)
        leading = tf.scatter_nd(self.coordinates, ones, tf.constant(shape[:depth], tf.int64))
        return tf.broadcast_to(leading[(..., *[None] * (len(shape) - depth))] > 0, shape)

    def _touched(self, gradient: Any | None) -> Any:
        if gradient is None:
            return _range(0)
        if not isinstance(gradient, tf.IndexedSlices):
            axes = list(range(1, len(self._part.shape)))
            return self._where(tf.reduce_any(tf.not_equal(gradient, 0), axes))
        rows = tf.cast(gradient.indices, tf.int64)
        if self._is_padded:
            return self._distinct(rows, (rows >= 0) & (rows < self._sizes[0]))
        rows, self._slots = tf.unique(rows)
        return rows

    def _points(self) -> Any:
        """Each chosen point once, as its place in the picked axes flattened."""
        picks = self._part.picks
        if all(isinstance(pick.values, np.ndarray) for pick in picks):
            flat = np.ravel_multi_index([pick.values for pick in picks], self._sizes)
            return tf.constant(np.unique(flat), tf.int64)
        if len(picks) == 1 and picks[0].is_mask:
            return self._where(self._checked_mask(picks[0]))
        flat, inside = tf.constant(0, tf.int64), tf.constant(True)
        along = [positions for pick in picks for positions in self._along_each_axis(pick)]
        for axis, size, positions in zip(self._part.picked_axes, self._sizes, along, strict=True):
            fits = (positions >= -size) & (positions < size)
            self._require(fits, f"an index is out of range on axis {axis}:", positions)
            flat, inside = flat * size + positions % size, inside & fits
        return self._distinct(tf.reshape(flat, [-1]), tf.reshape(inside, [-1]))

    def _along_each_axis(self, pick: Pick) -> list[Any]:
        if pick.is_mask:
            return tf.unstack(tf.where(self._checked_mask(pick)), len(pick.axes), axis=1)
        return [tf.cast(pick.values, tf.int64)]

    def _checked_mask(self, pick: Pick) -> Any:
        sizes, shape = [self._part.shape[axis] for axis in pick.axes], tf.shape(pick.values)
        mask, is_last = pick.values, pick.axes[-1] == len(self._part.shape) - 1
        if mask.shape.rank is None and is_last and len(self._part.picks) == 1:
            rest = tf.constant(sizes)[tf.rank(mask) :]  # it may turn out to cover fewer axes
            mask = tf.reshape(mask, tf.concat([shape, tf.ones_like(rest)], 0))
            mask = tf.broadcast_to(mask, tf.concat([shape, rest], 0))
        padded = tf.concat([tf.shape(mask), [-1] * (len(sizes) + 1)], 0)[: len(sizes) + 1]
        self._require(tf.equal(padded, [*sizes, -1]), "the mask has the shape", shape)
        with tf.control_dependencies(self.checks):
            # From a reshape, Grappler would infer that the shape is right, and drop the check.
            return tf.reshape(mask, sizes) if self._is_padded else tf.identity(mask)

    def _require(self, holds: Any, complaint: str, evidence: Any) -> None:
        if not self._is_padded:  # XLA drops assertions
            heading = f"Cannot restrict {self._part.name}, of shape {self._part.shape}:"
            self.checks.append(tf.Assert(tf.reduce_all(holds), [heading, complaint, evidence], 10))

    def _where(self, mask: Any) -> Any:
        flat = tf.reshape(mask, [-1])
        if not self._is_padded:
            return tf.where(flat)[:, 0]
        self._valid = flat
        return _range(math.prod(self._sizes))

    def _distinct(self, points: Any, inside: Any) -> Any:
        if not self._is_padded:
            return tf.unique(points)[0]
        end = tf.constant(math.prod(self._sizes), tf.int64)
        points = tf.sort(tf.concat([tf.where(inside, points, end), [end]], 0))
        self._valid = (points < end) & tf.not_equal(points, tf.concat([[end], points[:-1]], 0))
        return points

    def _unravelled(self, points: Any) -> list[Any]:
        along = []
        for size in reversed(self._sizes[1:]):
            along.append(points % size)
            points //= size
        if self._valid is not None:
            points = tf.where(self._valid, points, tf.constant(self._sizes[0], tf.int64))
        return [points, *reversed(along)]

    def _crossed(self, positions: dict[int, Any]) -> Any:
        """The coordinates for `gather_nd`, shaped (*the block's leading axes, the variable's).

        The picked axes together make one axis of the block, in the place of the first.
        """
        picked = self._part.picked_axes
        leaders = [axis for axis in sorted(positions) if axis not in picked[1:]]

        def along(axis: int, values: Any) -> Any:
            if len(leaders) == 1:
                return values
            leader = picked[0] if axis in picked else axis
            return values[tuple(slice(None) if other == leader else None for other in leaders)]

        if self._valid is not None:
            self._valid = along(picked[0], self._valid)
        columns = [along(axis, positions[axis]) for axis in sorted(positions)]
        if len(leaders) > 1:
            zeros = sum(0 * column for column in columns)
            columns = [column + zeros for column in columns]
        return tf.stack(columns, -1)

    def _without_padding(self, values: Any) -> Any:
        if self._valid is None:
            return values
        valid = self._valid[(..., *[None] * (values.shape.rank - self._valid.shape.rank))]
        return tf.where(valid, values, tf.zeros_like(values))


def _range(size: int) -> Any:
    return tf.range(size, dtype=tf.int64)
