"""Activation functions in NumPy, for a layer that applies one where its partner leaves it out."""

import math
from collections.abc import Callable
from functools import cache, partial

import numpy as np

from gradsight._core.tensors import Array

Function = Callable[[Array], Array]
_STEP = 1e-6


def _sigmoid(x: Array) -> Array:
    return (1 + np.tanh(x / 2)) / 2


def _leaky_relu(slope: float, x: Array) -> Array:
    return np.where(x > 0, x, slope * x)


def _elu(alpha: float, x: Array) -> Array:
    return np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0)))


@cache
def _normal_cdf() -> tuple[Array, Array]:
    """A table of the normal CDF, as NumPy has no erf. Interpolation in it errs by 1e-9."""
    points = np.linspace(-8, 8, 2**17 + 1)
    return points, np.array([(1 + math.erf(x / math.sqrt(2))) / 2 for x in points.tolist()])


def _gelu_by_tanh(x: Array) -> Array:
    return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


# A name does not say which slope or approximation was used, so some have several forms.
FORMS: dict[str, list[Function]] = {
    "relu": [partial(np.maximum, 0)],
    "relu6": [lambda x: x.clip(0, 6)],
    "leaky_relu": [partial(_leaky_relu, slope) for slope in (0.01, 0.1, 0.2, 0.3)],
    "elu": [partial(_elu, 1.0)],
    "selu": [lambda x: 1.0507009873554805 * _elu(1.6732632423543772, x)],
    "gelu": [lambda x: x * np.interp(x, *_normal_cdf()), _gelu_by_tanh],
    "silu": [lambda x: x * _sigmoid(x)],
    "sigmoid": [_sigmoid],
    "tanh": [np.tanh],
    "softplus": [partial(np.logaddexp, 0)],
}


def slope(function: Function, x: Array) -> Array:
    """The derivative by finite differences, whose step keeps to one side of 0.

    At 0 it is taken from the left, as frameworks take it at a ReLU's corner.
    """
    step = np.minimum(_STEP, np.where(x == 0, _STEP, np.abs(x) / 2))
    high, low = np.where(x == 0, 0, x + step), x - step
    return (function(high) - function(low)) / (high - low)
