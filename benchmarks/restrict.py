"""Times an Adam step on 1,024 rows of a 1,000,000 x 64 table, with and without `gs.restrict`.

Run it with `python benchmarks/restrict.py`. Each figure is a median, with new rows at every step.
"""

import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import torch

import gradsight as gs

SHAPE = (1_000_000, 64)
BATCHES = np.random.default_rng(0).integers(SHAPE[0], size=(100, 1024))
GRADIENT = np.random.default_rng(1).normal(size=(1024, SHAPE[1])).astype("float32")
WARM_UP = 3
PATIENCE = 1.5  # seconds of steps, after which a slow case has been timed enough


def median_step(step: Callable[[Any], Any], convert: Callable[[Any], Any]) -> float:
    seconds: list[float] = []
    for rows in map(convert, BATCHES):
        start = time.perf_counter()
        step(rows)
        seconds.append(time.perf_counter() - start)
        if sum(seconds[WARM_UP:]) > PATIENCE:
            break
    return float(np.median(seconds[WARM_UP:]))


def block(index: str | None, optimizer: Any, table: Any, rows: Any) -> Any:
    if index is None:
        return nullcontext()
    return gs.restrict(optimizer, (table, rows if index == "rows" else index))


def keras_adam(index: str | None, eager: bool = False) -> float:
    table, optimizer = keras.Variable(tf.ones(SHAPE)), keras.optimizers.Adam()
    values = tf.constant(GRADIENT)

    def step(rows: Any) -> None:
        with block(index, optimizer, table, rows):
            optimizer.apply([tf.IndexedSlices(values, rows, tf.constant(SHAPE))], [table])

    return median_step(step if eager else tf.function(step), tf.constant)


def keras_fit(index: str | None) -> float:
    """The whole step, forward and backward too. A copy of the table would show here."""
    embedding = keras.layers.Embedding(*SHAPE, embeddings_initializer="ones")
    model = keras.Sequential([keras.Input((), dtype="int64"), embedding])
    model.compile("adam", "mse")
    rows = BATCHES[: 100 if index else 10].ravel()
    ends: list[float] = []
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: ends.append(time.perf_counter())
    )
    with block(index, model, embedding.embeddings, None):
        model.fit(rows, np.zeros((len(rows), 1)), len(GRADIENT), verbose=0, callbacks=[clock])
    return float(np.median(np.diff(ends)[WARM_UP:]))


def v1_adam(index: str | None) -> float:
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        table, optimizer = v1.Variable(tf.ones(SHAPE)), v1.train.AdamOptimizer()
        rows = v1.placeholder(tf.int64, [None])
        with block(index, optimizer, table, rows):
            gradient = tf.IndexedSlices(tf.constant(GRADIENT), rows, tf.constant(SHAPE))
            train = optimizer.apply_gradients([(gradient, table)])
        session.run(v1.global_variables_initializer())
        return median_step(lambda fed: session.run(train, {rows: fed}), np.asarray)


def torch_step(make: Callable[[Any], Any], index: str | None) -> float:
    table = torch.nn.Parameter(torch.ones(SHAPE))
    optimizer, values = make([table]), torch.from_numpy(GRADIENT)

    def step(rows: Any) -> None:
        table.grad = torch.sparse_coo_tensor(rows[None], values, SHAPE, check_invariants=False)
        with block(index, optimizer, table, rows):
            optimizer.step()

    return median_step(step, torch.from_numpy)


CASES = {
    'restrict "touched", tf.function': partial(keras_adam, "touched"),
    "restrict rows, tf.function": partial(keras_adam, "rows"),
    'restrict "touched", eager': partial(keras_adam, "touched", eager=True),
    "restrict rows, eager": partial(keras_adam, "rows", eager=True),
    'restrict "touched", v1 Adam': partial(v1_adam, "touched"),
    "restrict rows, v1 Adam": partial(v1_adam, "rows"),
    'restrict "touched", torch Adam': partial(torch_step, torch.optim.Adam, "touched"),
    "restrict rows, torch Adam": partial(torch_step, torch.optim.Adam, "rows"),
    "Keras Adam, fit": partial(keras_fit, None),
    'restrict "touched", fit': partial(keras_fit, "touched"),
}


def main() -> None:
    plain, peer = keras_adam(None), torch_step(torch.optim.SparseAdam, None)

    def report(name: str, seconds: float) -> None:
        print(f"{name:32}{seconds * 1e3:9.2f}{plain / seconds:22.1f}{seconds / peer:22.1f}")

    print(f"{'':32}{'ms':>9}{'Keras Adam / this':>22}{'this / SparseAdam':>22}")
    report("Keras Adam, tf.function", plain)
    report("torch.optim.SparseAdam", peer)
    for name, case in CASES.items():
        report(name, case())


if __name__ == "__main__":
    main()
