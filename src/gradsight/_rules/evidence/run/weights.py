"""Whether a weight got a gradient in a run, and whether it moved."""

import numpy as np

from .history import History, Series

# What lies before a zero-initialised layer waits a step for each, and a warm-up may start at 0.
FEWEST_STEPS = 8


def trained_in_full(history: History) -> list[str]:
    return [name for name in history.names("weight") if not history.weight(name).restricted]


def series_of(history: History, name: str, kind: str) -> Series:
    series = history.series(name, kind)
    assert series is not None
    return series


def is_fed(history: History, name: str) -> bool:
    gradient = history.series(name, "weight_grad")
    return gradient is not None and bool(gradient.norm.any())


def is_steady(weight: Series) -> bool:
    return not np.ptp([weight.mean, weight.norm, weight.min, weight.max], axis=1).any()
