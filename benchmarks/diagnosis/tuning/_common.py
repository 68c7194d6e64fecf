"""Data and held-out errors, in NumPy, so that every framework's cases can share them."""

from typing import NamedTuple

import numpy as np
from sklearn import datasets


class Data(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray

    def batches(self, steps, size=32):
        for rows in np.random.default_rng(0).integers(len(self.x), size=(steps, size)):
            yield self.x[rows], self.y[rows]

    def error(self, output):
        """For outputs on `x_test`: the share of wrong classes, or else the mean squared error."""
        output = np.asarray(output)
        if self.y.dtype.kind == "i":
            return np.mean(output.argmax(-1) != self.y_test)
        return np.mean((output.reshape(self.y_test.shape) - self.y_test) ** 2)


def split(x, y):
    x, y = (a.astype("float32") if a.dtype.kind == "f" else a for a in (x, y))
    test, train = np.split(np.random.default_rng(0).permutation(len(x)), [len(x) // 4])
    return Data(x[train], y[train], x[test], y[test])


def standardised(x):
    return (x - x.mean(0)) / x.std(0)


def digits(shape=(64,), white=1.0):
    x, y = datasets.load_digits(return_X_y=True)
    return split(x.reshape(-1, *shape) * white / 16, y)


def cancer(scaled=True):
    """Its labels are a column of floats, for a head of one unit."""
    x, y = datasets.load_breast_cancer(return_X_y=True)
    return split(standardised(x) if scaled else x, y[:, None].astype(float))


def wine(scaled=True):
    x, y = datasets.load_wine(return_X_y=True)
    return split(standardised(x) if scaled else x, y)


def diabetes(scaled_target=True):
    x, y = datasets.load_diabetes(return_X_y=True)
    return split(standardised(x), (standardised(y) if scaled_target else y)[:, None])


def rings():
    return split(*datasets.make_circles(800, noise=0.08, factor=0.5, random_state=0))


def surface():
    """A smooth function of four inputs, far from linear."""
    x = np.random.default_rng(0).normal(size=(1600, 4))
    return split(x, np.sin(2 * x[:, :1]) + x[:, 1:2] * x[:, 2:3] + 0.5 * x[:, 3:])


def first_of_sequence(length):
    """The class shows at the first time step alone."""
    random = np.random.default_rng(0)
    x, y = random.normal(scale=0.3, size=(800, length, 4)), random.integers(4, size=800)
    x[:, 0] += 2 * np.eye(4)[y]
    return split(x, y)


def text(words=50, length=8):
    """Token ids and their successors, from a chain that mostly follows one fixed order."""
    random = np.random.default_rng(0)
    successor, ids = random.permutation(words), random.integers(words, size=(1200, length + 1))
    for time in range(length):
        follows = random.random(len(ids)) < 0.9
        ids[follows, time + 1] = successor[ids[follows, time]]
    return split(ids[:, :-1], ids[:, 1:])


def reviews(words=2000):
    """Token ids: three words of each text tell its class, and the others are filler."""
    random = np.random.default_rng(0)
    ids, y = random.integers(20, words, size=(3000, 8)), random.integers(2, size=3000)
    ids[:, :3] = random.integers(10, size=(3000, 3)) + 10 * y[:, None]
    return split(random.permuted(ids, axis=1), y)
