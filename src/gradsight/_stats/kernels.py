"""One fused pass over a tensor's memory.

The kernels assume finite numbers, which lets them run as vector code. A NaN or Inf still spoils the
sums that they return, and that is how the caller knows to take the careful path.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from gradsight._core.tensors import Array

kernel = numba.njit(nogil=True, cache=True, fastmath=True, error_model="numpy")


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
def column_sums(values: Array) -> tuple[Array, Array, Array, float, float]:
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
def channel_sums(values: Array) -> tuple[Array, Array, Array, float, float]:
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


def readable(array: Array) -> Array:
    """A contiguous, read-only view, so that one compiled kernel serves all memory."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view
