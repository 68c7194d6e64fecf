"""How far the weights move, and how the gradient is spread over the layers."""

import warnings
from collections.abc import Callable, Sequence

import numpy as np

from gradsight._core.observer import MANUAL
from gradsight._core.tensors import Array
from .history import Curve, History

# Smaller weights are measured against this, the smallest usual initialisation.
_LEAST_SCALE = 0.01

# The first recorded steps, before the weights settle, and the fewest that show a habit.
OPENING, FEWEST = 32, 3
LEAST_WORKING_RATE = 1e-7  # below it, float32 weights round most updates away
# An L2 penalty's gradient has a cosine of 1 with its weight, and an L1 penalty's about 0.8.
ALONG_WEIGHT = 0.7


def matrices(history: History) -> list[str]:
    """The weights that mix their inputs, or all if there is none. Biases have no natural scale."""
    names = history.names("weight")
    return [name for name in names if history.is_kernel(name)] or names


def grid(history: History, names: Sequence[str], kind: str, column: str) -> Array:
    """A row a name, a column for each of `history.steps`. NaN where absent or not finite."""
    values = np.full((len(names), len(history.steps)), np.nan)
    for row, name in zip(values, names, strict=True):
        if (series := history.series(name, kind)) is not None:
            known = np.where(series.is_finite, getattr(series, column), np.nan)
            row[np.searchsorted(history.steps, series.steps)] = known
    return values


def nan_reduce(reduce: Callable[..., Array], values: Array, axis: int = 0) -> Array:
    """One of NumPy's `nan` reductions, which gives NaN quietly where there is nothing."""
    if not values.shape[axis]:
        return np.full(np.delete(values.shape, axis), np.nan)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        return reduce(values, axis=axis)


def typical(values: Array) -> float:
    """The median, NaNs aside."""
    return float(nan_reduce(np.nanmedian, values))


def update_ratios(history: History) -> Array:
    """A `grid` of each matrix's update over its size, or over its first size if that is more."""
    names = matrices(history)
    sizes = grid(history, names, "weight", "rms")
    # What starts at 0 has no scale but the one that it takes on.
    least = np.where(
        sizes[:, :1] == 0, nan_reduce(np.nanmedian, sizes, axis=1)[:, None], sizes[:, :1]
    )
    sizes = np.maximum(sizes, np.fmax(least, _LEAST_SCALE))
    shares: Array = grid(history, names, "update", "rms") / sizes
    return shares


def update_ratio(history: History, reduce: Callable[..., Array]) -> Curve:
    """`update_ratios` reduced over the matrices, at the steps where it is known."""
    values = nan_reduce(reduce, update_ratios(history))
    known = np.isfinite(values)
    return Curve(history.steps[known], values[known])


def is_warming_up(history: History) -> bool:
    """Whether the rate is at its highest at the end, and still rising."""
    rates = history.scalar("learning_rate").values
    return len(rates) > 2 and bool(rates.max() == rates[-1] > rates[len(rates) * 3 // 4 - 1])


def is_clipped(history: History) -> bool:
    return len(history.scalar("clip_factor").steps) > 0


def layers(history: History) -> list[str]:
    """The outputs of the layers that own a matrix and get a gradient, in forward order."""
    owners = {history.weight(name).layer for name in matrices(history)}
    names = history.names("activation_grad")
    chosen: dict[str, str] = {}
    for name in names:
        stem, _, part = name.partition(":")
        if stem in owners and (stem not in chosen or part == "logits"):
            chosen[stem] = name
    # A graph's ops belong to no layer.
    return list(chosen.values()) or [name for name in names if not name.startswith(":")]


def at_rate(history: History) -> str:
    """A clause that gives the highest learning rate, if one was recorded."""
    rates = history.scalar("learning_rate").values
    return f", at a learning rate of up to {rates.max():.3g}" if len(rates) else ""


def rate_argument(history: History) -> str:
    """What a fix calls the learning rate."""
    name = history.wording.learning_rate
    return f"the optimizer's {name}" if history.optimizer != MANUAL else "the step size"
