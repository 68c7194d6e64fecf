"""One fused pass over a tensor's memory.

The sums assume finite numbers, which lets them run as vector code. A NaN or Inf still spoils them,
and then the caller is told to take the careful path. Compiled functions that call one another share
a file, since Numba's cache notices a change only in a function's own.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from gradsight._core.tensors import Array
from .compiling import compiled

kernel = compiled(fastmath={"reassoc", "contract", "nsz"})

LARGE = 2**15  # from this size on, a float32 tensor is summed mostly in float32
_LEAST_NARROW_SQUARE = 1e-28  # above this mean square, those that underflow float32 do not matter
_MOST_NARROW_MEAN = 2  # in standard deviations. Beyond it the variance would lose digits
_SAFE = (1e-140, 1e140)  # between these magnitudes no sum of squares leaves float64's range
_LEAST_VARIANCE = 1e-6  # with this share of the mean square, ten digits of the variance are good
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
MomentFields = tuple[int, float, float, float, float, float, int, int, int]


def measure(
    values: Array, before: Array | None, neurons: int, inner: int, scale: float, out: Array
) -> MomentFields | None:
    """Of `(values - before) / scale`, which is flat and stands for (outer, neurons, inner).

    `out` gets a row each of the neurons' means, RMS and zeros. To return arrays would cost more
    than a small tensor's sums. None if they would not be exact, as with a NaN, an Inf or a square
    beyond float64's range.
    """
    is_narrow = values.size >= LARGE and values.itemsize == 4 and inner == 1
    if is_narrow and (found := _narrow(values, before, neurons, scale, out)):
        return found
    return _wide(values, neurons, inner, scale, out) if values.size and before is None else None


def flat(array: Array) -> Array:
    """A contiguous, read-only view, so that one compiled kernel serves all memory."""
    view = array.ravel()
    view.setflags(write=False)
    return view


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
def sum_of_squares(values: Array) -> float:
    total = 0.0
    for i in range(values.size):
        total += np.float64(values[i]) ** 2
    return total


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


@kernel
def _centred_sums(values: Array, mean: float) -> tuple[float, float]:
    total = squares = 0.0
    for i in range(values.size):
        offset = values[i] - mean
        total += offset
        squares += offset * offset
    return total, squares


@compiled()
def _narrow(
    values: Array, before: Array | None, neurons: int, scale: float, out: Array
) -> MomentFields | None:
    """The fastest way, where it is good to six digits."""
    found = narrow_sums(values, before, neurons)
    if not _are_in_range(found, values.size, _LEAST_NARROW_SQUARE):
        return None
    mean, variance = _mean_and_variance(found, values.size)
    if mean * mean > _MOST_NARROW_MEAN**2 * variance:
        return None
    return _measures(found, values.size, mean, variance, scale, out)


@compiled()
def _wide(values: Array, neurons: int, inner: int, scale: float, out: Array) -> MomentFields | None:
    inner = values.size if neurons == 1 else inner
    if inner == 1:
        found = column_sums(values.reshape(-1, neurons))
    else:
        found = channel_sums(values.reshape(-1, neurons, inner))
    if not _are_in_range(found, values.size, _SAFE[0] ** 2):
        return None
    mean, variance = _mean_and_variance(found, values.size)
    if variance < _LEAST_VARIANCE * mean * mean:  # as in a normalisation's scale, which is near 1
        total, squares = _centred_sums(values, mean)
        variance = max(squares - total * total / values.size, 0) / values.size
    return _measures(found, values.size, mean, variance, scale, out)


@compiled()
def _are_in_range(found: ColumnSums, size: int, least_square: float) -> bool:
    """One neuron's squares can vanish while the tensor's do not."""
    _, squares, zeros, low, high = found
    if not math.isfinite(squares.sum()) or max(-low, high) >= _SAFE[1]:
        return False
    each, faint = size // squares.size, 0
    for i in range(squares.size):
        faint += (zeros[i] < each) & (squares[i] < least_square * each)
    return not faint


@compiled()
def _mean_and_variance(found: ColumnSums, size: int) -> tuple[float, float]:
    total, squares, _, low, high = found
    if low == high:  # which the sums' rounding would hide
        return np.float64(low), 0.0
    mean = total.sum() / size
    return mean, squares.sum() / size - mean * mean


@compiled()
def _measures(
    found: ColumnSums, size: int, mean: float, variance: float, scale: float, out: Array
) -> MomentFields:
    total, squares, zeros, low, high = found
    each = size // total.size
    for i in range(out.shape[1]):
        out[0, i], out[1, i] = total[i] / each / scale, math.sqrt(squares[i] / each) / scale
        out[2, i] = zeros[i]
    std, norm = math.sqrt(variance) / scale, math.sqrt(squares.sum()) / scale
    return size, mean / scale, std, low / scale, high / scale, norm, zeros.sum(), 0, 0
