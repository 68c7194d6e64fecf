"""One fused pass over a tensor's memory, or over many small tensors that lie end to end.

The sums assume finite numbers, which lets them run as vector code. A NaN or Inf still spoils them,
and then the caller is told to take the careful path.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from gradsight._core.tensors import Array
from .compiling import compiled

kernel = compiled(fastmath={"reassoc", "contract", "nsz"})

LARGE = 2**15  # from this size on, a float32 tensor is summed mostly in float32
_LEAST_NARROW_SQUARE = 1e-28  # above this mean square, those that underflow float32 do not matter
_MOST_NARROW_MEAN = 2.0  # in standard deviations. Beyond it the variance would lose digits
_SAFE = 1e140  # up to this magnitude, and down to its inverse, float64 holds any sum of squares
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
_at = np.uint64  # an index. The check for a negative one would stop vectorising


class Measured(NamedTuple):
    moments: Array  # a row for each tensor, with the fields of `Moments`. NaN if not exact
    neurons: Array  # rows of means, RMS and zeros, with the tensors' neurons end to end


def measure_each(values: Array, layouts: Array, scales: Array) -> Measured:
    """A row of `layouts` is a tensor's size, its neurons, and the elements after their axis.

    A tensor is not exact if it has a NaN, an Inf, or a square beyond float64's range.
    """
    found = Measured(np.empty((len(layouts), 9)), np.zeros((3, layouts[:, 1].sum())))
    _wide_sums(flat(values), layouts, *found)
    _finish(layouts, scales, _SAFE**-2, math.inf, *found)
    return found


def measure(
    values: Array, before: Array | None, width: int, inner: int, scale: float
) -> Measured | None:
    """Of one flat tensor, less `before`. None if that would not be exact."""
    layout, scales = np.array([[values.size, width, inner]]), np.array([scale])
    if values.size >= LARGE and values.itemsize == 4 and (inner == 1 or width == 1):
        found = Measured(np.empty((1, 9)), np.zeros((3, width)))
        taken = (values, np.float32(0)) if before is None else (before, np.float32(1))
        _narrow_sums(values, *taken, *_lanes(values.size, width), *found)
        if _finish(layout, scales, _LEAST_NARROW_SQUARE, _MOST_NARROW_MEAN, *found):
            return found
    if before is not None or not values.size:
        return None
    found = measure_each(values, layout, scales)
    return None if math.isnan(found.moments[0, 0]) else found


def flat(array: Array) -> Array:
    """A contiguous, read-only view, so that one compiled kernel serves all memory."""
    view = array.ravel()
    view.setflags(write=False)
    return view


@kernel
def sum_of_squares(values: Array) -> float:
    total = 0.0
    for i in range(values.size):
        total += np.float64(values[i]) * values[i]
    return total


# The sums fill `neurons` with totals, squares and zeros. The first columns of `moments` get the
# total and the squares of the distances from some value, then the minimum and the maximum.


@kernel
def _wide_sums(values: Array, layouts: Array, moments: Array, neurons: Array) -> None:
    end = first = 0
    for tensor in range(len(layouts)):
        size, width, inner = layouts[tensor, 0], layouts[tensor, 1], layouts[tensor, 2]
        start, end = end, end + size
        low = high = values[start]
        while start < end and inner == 1:
            for neuron in range(width):
                value, place = values[_at(start + neuron)], _at(first + neuron)
                neurons[0, place] += value
                neurons[1, place] += np.float64(value) * value
                neurons[2, place] += value == 0
                low, high = _lesser(low, value), _greater(high, value)
            start += width
        while start < end:
            for neuron in range(first, first + width):
                total, squares, zeros = 0.0, 0.0, 0
                for i in range(inner):
                    value = values[_at(start + i)]
                    total, squares = total + value, squares + np.float64(value) * value
                    low, high = _lesser(low, value), _greater(high, value)
                    zeros += value == 0
                neurons[0, neuron] += total
                neurons[1, neuron] += squares
                neurons[2, neuron] += zeros
                start += inner
        total = squares = 0.0
        for neuron in range(first, first + width):
            total, squares = total + neurons[0, neuron], squares + neurons[1, neuron]
        mean = total / size
        if squares < (1 + _LEAST_VARIANCE) * mean * total:  # as in a normalisation's scale
            total = squares = 0.0
            for i in range(end - size, end):
                offset = values[_at(i)] - mean
                total, squares = total + offset, squares + offset * offset
        moments[tensor, 0], moments[tensor, 1] = total, squares
        moments[tensor, 3], moments[tensor, 4] = low, high
        first += width


def _lanes(size: int, width: int) -> tuple[Array, Array]:
    """Room for the sums in float32 and in float64. Short rows are read side by side."""
    while width < min(_LANES, size // _RUN**2):
        width *= 2
    return np.zeros((3, width), np.float32), np.zeros((3, width))


@kernel
def _narrow_sums(
    values: Array,
    before: Array,
    share: Any,
    narrow: Array,
    wide: Array,
    moments: Array,
    neurons: Array,
) -> None:
    """Of `values - share * before`, with most of the work in float32."""
    lanes, width = wide.shape[1], neurons.shape[1]
    low = high = values[0] - share * before[0]
    start = tiles = 0
    while start < values.size:
        if start + _RUN * lanes <= values.size:
            for lane in range(lanes):  # anything wider than float32 here would halve the vectors
                total = squares = zeros = np.float32(0)
                for row in range(_RUN):
                    place = _at(start + row * lanes + lane)
                    value = values[place] - share * before[place]
                    total, squares = total + value, squares + value * value
                    zeros += np.float32(value == 0)
                    low, high = _lesser(low, value), _greater(high, value)
                narrow[0, lane] += total
                narrow[1, lane] += squares
                narrow[2, lane] += zeros
            start += _RUN * lanes
        else:
            for lane in range(lanes if start + lanes < values.size else values.size - start):
                value = values[_at(start + lane)] - share * before[_at(start + lane)]
                narrow[0, lane] += value
                narrow[1, lane] += value * value
                narrow[2, lane] += np.float32(value == 0)
                low, high = _lesser(low, value), _greater(high, value)
            start += lanes
        tiles += 1
        if tiles % _RUN == 0 or start >= values.size:
            for row in range(3):
                for lane in range(lanes):
                    wide[row, lane] += narrow[row, lane]
                    narrow[row, lane] = 0
    for row in range(3):
        half = lanes // 2
        while half >= width:
            for lane in range(half):
                wide[row, lane] += wide[row, _at(half + lane)]
            half //= 2
        whole = 0.0
        for neuron in range(width):
            neurons[row, neuron] = wide[row, neuron]
            whole += wide[row, neuron]
        moments[0, row] = whole
    moments[0, 3], moments[0, 4] = low, high


@compiled(fastmath={"reassoc"})
def _finish(
    layouts: Array,
    scales: Array,
    least_square: float,
    most_mean: float,
    moments: Array,
    neurons: Array,
) -> bool:
    """Turn the sums into statistics. Returns whether the last tensor's are exact."""
    first, is_exact = 0, True
    for i in range(len(layouts)):
        size, width, scale = layouts[i, 0], layouts[i, 1], scales[i]
        each, low, high = size / width, moments[i, 3], moments[i, 4]
        total = squares = zeros = 0.0
        is_faint = False  # one neuron's squares can vanish while the tensor's do not
        for neuron in range(width):
            place = _at(first + neuron)
            total, squares = total + neurons[0, place], squares + neurons[1, place]
            zeros += neurons[2, place]
            is_faint |= (neurons[2, place] < each) & (neurons[1, place] < least_square * each)
            neurons[0, place] /= each * scale
            neurons[1, place] = math.sqrt(neurons[1, place] / each) / scale
        offset = moments[i, 0] / size
        mean, variance = total / size, moments[i, 1] / size - offset * offset
        if low == high:  # which the sums' rounding would hide
            mean, variance, offset = low, 0.0, 0.0
        std = math.sqrt(variance)
        is_in_range = (squares < math.inf) & (low > -_SAFE) & (high < _SAFE) & (std >= 0)
        is_exact = is_in_range & (not is_faint) & (not abs(offset) > most_mean * std)
        moments[i, 0] = size if is_exact else math.nan
        moments[i, 1], moments[i, 2], moments[i, 3] = mean / scale, std / scale, low / scale
        moments[i, 4], moments[i, 5] = high / scale, math.sqrt(squares) / scale
        moments[i, 6], moments[i, 7], moments[i, 8] = zeros, 0.0, 0.0
        first += width
    return is_exact
