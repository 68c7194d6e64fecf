"""One fused pass over a tensor's memory.

The kernels assume finite numbers, which lets them run as vector code. A NaN or Inf still spoils the
sums that they return, and that is how the caller knows to take the careful path.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from gradsight._core.tensors import Array
from gradsight._stats.compiling import compiled

kernel = compiled(fastmath=True)

_RUN = 8  # float32 adds this many numbers, then this many such sums, and errs by under 1e-6
_LANES = 2048  # rows this long are fetched from memory ahead of their use


def _vector_op(name: str) -> Any:
    """One of LLVM's own operations on two floats. Python's `min` and `max` stop vectorising."""

    @intrinsic
    def operation(typing_context: Any, first: Any, second: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            number = values[0].type
            function_type = ir.FunctionType(number, [number, number])
            function = builder.module.declare_intrinsic(name, [number], function_type)
            return builder.call(function, values, fastmath=("fast",))

        return first(first, first), build

    return operation


_lesser, _greater = _vector_op("llvm.minnum"), _vector_op("llvm.maxnum")

Sums = tuple[float, float, float, float, int]  # sum, sum of squares, min, max, zeros
ColumnSums = tuple[Array, Array, Array, float, float]


@kernel
def sums(values: Array) -> Sums:
    total, squares, zeros = 0.0, 0.0, 0
    low = high = values[0]
    for i in range(values.size):
        value = values[i]
        wide = np.float64(value)
        total += wide
        squares += wide * wide
        low = _lesser(low, value)
        high = _greater(high, value)
        zeros += value == 0
    return total, squares, low, high, zeros


@kernel
def column_sums(values: Array) -> ColumnSums:
    """Each column's sum, sum of squares and zeros, then the min and max of the whole matrix."""
    rows, columns = values.shape
    total, squares = np.zeros(columns), np.zeros(columns)
    zeros = np.zeros(columns, np.int64)
    low = high = values[0, 0]
    for row in range(rows):
        for column in range(columns):
            value = values[row, column]
            wide = np.float64(value)
            total[column] += wide
            squares[column] += wide * wide
            zeros[column] += value == 0
            low = _lesser(low, value)
            high = _greater(high, value)
    return total, squares, zeros, low, high


@kernel
def channel_sums(values: Array) -> ColumnSums:
    """As `column_sums`, for the middle axis of three."""
    outer, channels, _ = values.shape
    total, squares = np.zeros(channels), np.zeros(channels)
    zeros = np.zeros(channels, np.int64)
    low = high = values[0, 0, 0]
    for item in range(outer):
        for channel in range(channels):
            part = sums(values[item, channel])
            total[channel] += part[0]
            squares[channel] += part[1]
            low = _lesser(low, part[2])
            high = _greater(high, part[3])
            zeros[channel] += part[4]
    return total, squares, zeros, low, high


@kernel
def _element(values: Array, before: Array | None, place: int) -> Any:
    unsigned = np.uint64(place)  # the check for a negative index would stop vectorising
    if before is None:
        return values[unsigned]
    return values[unsigned] - before[unsigned]


@kernel
def narrow_sums(values: Array, before: Array | None, columns: int) -> ColumnSums:
    """As `column_sums`, of flat float32 `values - before`, with most of the work in float32."""
    lanes = columns
    while lanes < min(_LANES, values.size // _RUN**2):  # short rows are read side by side
        lanes *= 2
    total, squares, zeros = np.zeros(lanes), np.zeros(lanes), np.zeros(lanes, np.int64)
    low = high = _element(values, before, 0)
    narrow_total, narrow_squares = np.zeros(lanes, np.float32), np.zeros(lanes, np.float32)
    narrow_zeros, tile = np.zeros(lanes, np.float32), _RUN * lanes
    whole = values.size - values.size % tile
    for start in range(0, whole, tile):
        for lane in range(lanes):  # anything wider than float32 in here would halve the vectors
            run_total = run_squares = run_zeros = np.float32(0)
            for row in range(_RUN):
                value = _element(values, before, start + row * lanes + lane)
                run_total += value
                run_squares += value * value
                run_zeros += np.float32(1) if value == 0 else np.float32(0)
                low, high = _lesser(low, value), _greater(high, value)
            narrow_total[lane] += run_total
            narrow_squares[lane] += run_squares
            narrow_zeros[lane] += run_zeros
        if (whole - start) // tile % _RUN == 1:  # which the last tile is too
            for lane in range(lanes):
                total[lane] += narrow_total[lane]
                squares[lane] += narrow_squares[lane]
                zeros[lane] += np.int32(narrow_zeros[lane])
                narrow_total[lane] = narrow_squares[lane] = narrow_zeros[lane] = 0
    for start in range(whole, values.size, lanes):
        for lane in range(min(lanes, values.size - start)):
            value = _element(values, before, start + lane)
            total[lane] += value
            squares[lane] += value * value
            zeros[lane] += value == 0
            low, high = _lesser(low, value), _greater(high, value)
    while lanes > columns:
        lanes //= 2
        for lane in range(lanes):
            twin = np.uint64(lanes + lane)
            total[lane] += total[twin]
            squares[lane] += squares[twin]
            zeros[lane] += zeros[twin]
    return total[:columns], squares[:columns], zeros[:columns].copy(), low, high


@compiled()
def gathered(
    total: Array, squares: Array, zeros: Array, each: int
) -> tuple[tuple[float, float, int], float, tuple[Array, Array, Array, Array]]:
    """From columns of `each` elements: the sums of all, the least mean square of a column that is
    not all zeros, and each column's mean, RMS, zeros and size."""
    mean, rms = np.empty(total.size), np.empty(total.size)
    least = np.inf
    for i in range(total.size):
        mean[i], rms[i] = total[i] / each, np.sqrt(squares[i] / each)
        if zeros[i] < each:
            least = min(least, squares[i] / each)
    whole = total.sum(), squares.sum(), zeros.sum()
    return whole, least, (mean, rms, zeros, np.full(total.size, each))


@kernel
def squares_by_channel(values: Array) -> Array:
    """For the middle axis of three."""
    squares = np.zeros(values.shape[1])
    for item in range(values.shape[0]):
        for channel in range(values.shape[1]):
            part = 0.0
            for i in range(values.shape[2]):
                part += np.float64(values[item, channel, i]) ** 2
            squares[channel] += part
    return squares


def readable(array: Array) -> Array:
    """A contiguous, read-only view, so that one compiled kernel serves all memory."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view
