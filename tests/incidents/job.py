"""One small job that every framework trains, and the faults that a batch can bring out in it.

Its model scales a layer by `log(10 + x0)`, which fails forwards if x0 is -20. It adds that layer's
norm, whose gradient fails if an example is all zeros.
"""

import linecache
from dataclasses import dataclass

import numpy as np

STEPS, BATCH, BAD_STEP, BAD_EXAMPLE = 48, 8, 43, 5


def data(fault=None):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(STEPS, BATCH, 4)).astype("float32")
    y = x[..., 1:3] + rng.normal(size=(STEPS, BATCH, 2)).astype("float32")
    at = BAD_STEP, BAD_EXAMPLE
    if fault == "input":
        x[at][2] = np.nan
    elif fault == "target":
        y[at][1] = np.inf
    elif fault == "forward":
        x[at][0] = -20
    elif fault == "backward":
        x[at] = 0
    elif fault == "spike":
        y[at] = 500
    return x, y


@dataclass
class Mode:
    """`train(x, y, watch)` returns the weights and any other state, as arrays."""

    train: object
    has_ops: bool = True
    is_exact: bool = True  # no compiler stands between a watched run and an unwatched one


def line_of(source):
    file, _, number = source.rpartition(":")
    return linecache.getline(file, int(number))
