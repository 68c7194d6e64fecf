"""The precision that numbers were computed in, told from their digits.

Tensors are kept as float32 or float64 whatever they were, and a float32 one may hold the result of
a bfloat16 op. So the digits say more than a dtype would.
"""

import numpy as np

from gradsight._core.tensors import Array

# Bits of mantissa, with the leading one.
BFLOAT16, FLOAT16, FLOAT32 = 8, 11, 24
NAMES = {BFLOAT16: "bfloat16", FLOAT16: "float16", FLOAT32: "float32"}
_SIMPLE = 5  # bits. Numbers such as 0.75 or 1/32 fit any precision, and so say nothing
_SAMPLE = 2048  # elements
_SOME = 0.2  # the share of numbers in half precision that marks a mixed-precision model


def bits_of(values: Array) -> int:
    """The fewest bits of mantissa that hold a sample of the tensor. FLOAT32 if in doubt."""
    sample = values.flat[:: max(values.size // _SAMPLE, 1) | 1].astype(np.float64)
    sample = sample[np.isfinite(sample)]
    if fits(sample, _SIMPLE).all() or (sample == sample.round()).all():
        return FLOAT32
    return next((bits for bits in (BFLOAT16, FLOAT16) if fits(sample, bits).all()), FLOAT32)


def bits_of_some(numbers: Array) -> int:
    """The precision that a good share of these numbers have.

    They come from many tensors, and a mixed-precision model keeps some of those in float32.
    """
    telling = numbers[np.isfinite(numbers) & ~fits(numbers, _SIMPLE)]
    shares = {
        bits: fits(telling, bits).sum() / max(len(telling), 1) for bits in (BFLOAT16, FLOAT16)
    }
    if shares[FLOAT16] < _SOME:
        return FLOAT32
    return BFLOAT16 if shares[BFLOAT16] > shares[FLOAT16] / 2 else FLOAT16


def fits(values: Array, bits: int) -> Array:
    return rounded(values, bits) == values


def rounded(values: Array, bits: int) -> Array:
    mantissas, exponents = np.frexp(values)
    return np.ldexp(np.rint(mantissas * 2.0**bits), exponents - bits)


def unit(bits: int) -> float:
    """The most that rounding changes a number by, as a share of it."""
    return 2.0**-bits
