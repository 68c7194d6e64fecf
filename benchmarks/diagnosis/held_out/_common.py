"""Data sets and error measures, with no framework."""

from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
from sklearn import datasets


class Data(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    test_x: np.ndarray
    test_y: np.ndarray

    def inputs(self, change):
        return self._replace(x=change(self.x), test_x=change(self.test_x))

    def targets(self, change):
        return self._replace(y=change(self.y), test_y=change(self.test_y))

    def batches(self, steps, size=32):
        for rows in np.random.default_rng(1).integers(len(self.x), size=(steps, size)):
            yield self.x[rows], self.y[rows]

    def error(self, output):
        """Of the output for `test_x`: squared error, or for integer labels the share missed."""
        output = np.asarray(output)
        if not np.isfinite(output).all():
            return np.inf
        if self.test_y.dtype.kind == "f":
            return np.mean((output.reshape(self.test_y.shape) - self.test_y) ** 2)
        return np.mean(output.argmax(-1) != self.test_y)


def split(x, y):
    x, y = (a.astype("float32") if a.dtype.kind == "f" else a for a in (x, y))
    train, test = np.split(np.random.default_rng(0).permutation(len(x)), [len(x) * 3 // 4])
    return Data(x[train], y[train], x[test], y[test])


def standard(x):
    return (x - x.mean(0)) / x.std(0)


def column(y):
    return y.reshape(-1, 1).astype("float32")


def table(name, is_scaled=True):
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    return split(standard(x) if is_scaled else x, y)


def diabetes():
    x, y = datasets.load_diabetes(return_X_y=True)
    return split(standard(x), column(standard(y)))


def digits(*shape):
    x, y = datasets.load_digits(return_X_y=True)
    return split(x.reshape(-1, *shape or (64,)) / 16, y)


def circles():
    x, y = datasets.make_circles(800, noise=0.08, factor=0.5, random_state=0)
    return split(standard(x), y)


def surface():
    x = np.random.default_rng(2).normal(size=(1200, 4))
    return split(x, column(standard(np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2] + x[:, 3])))


def waves(length=16):
    """The next value of a noisy sine."""
    rng = np.random.default_rng(3)
    angle = rng.uniform(0.2, 0.6, (800, 1)) * np.arange(length + 1) + rng.uniform(0, 7, (800, 1))
    series = np.sin(angle) + rng.normal(0, 0.05, angle.shape)
    return split(series[:, :-1, None], series[:, -1:])


def reviews(vocabulary=200, length=10):
    """Token ids from 1 up. Three tokens of each row, all below 11, give its sentiment away."""
    rng = np.random.default_rng(4)
    y, x = rng.integers(2, size=1600), rng.integers(11, vocabulary, size=(1600, length))
    x[:, :3] = rng.integers(1, 6, size=(1600, 3)) + 5 * y[:, None]
    return split(rng.permuted(x, axis=1), y)


def recall(length):
    """One-hot sequences, labelled by their first symbol."""
    symbols = np.random.default_rng(5).integers(4, size=(1200, length))
    return split(np.eye(4)[symbols], symbols[:, 0])


def text():
    """Rows of tokens, and each one's successor: nine times in ten it follows from the token."""
    rng = np.random.default_rng(6)
    successor, tokens = rng.permutation(60), rng.integers(60, size=(1000, 11))
    for time in range(10):
        follows = rng.random(1000) < 0.9
        tokens[follows, time + 1] = successor[tokens[follows, time]]
    return split(tokens[:, :-1], tokens[:, 1:])


def unwatched(_):
    return nullcontext()
