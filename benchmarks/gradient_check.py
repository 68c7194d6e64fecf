"""Times `gs.check` on networks of a million parameters, beside `tf.test.compute_gradient`.

Run it with `python benchmarks/gradient_check.py`.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import gradsight as gs

BATCH = 16
PEER_SHAPE = (64, 32)  # it runs the loss twice for each element, so a million would take too long


def dense() -> Any:
    hidden = [layers.Dense(size, "relu") for size in (768, 512, 128)]
    return keras.Sequential([keras.Input((784,)), *hidden, layers.Dense(10, "softmax")])


def convolutional() -> Any:
    model = keras.Sequential([keras.Input((32, 32, 3))])
    for filters in (32, 64, 128):
        model.add(layers.Conv2D(filters, 3, padding="same"))
        for kind in (layers.BatchNormalization, layers.ReLU, layers.MaxPool2D):
            model.add(kind())
    for layer in (layers.Flatten(), layers.Dense(448, "relu"), layers.Dense(10, "softmax")):
        model.add(layer)
    return model


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def main() -> None:
    keras.utils.set_random_seed(0)
    x = tf.random.normal((BATCH, PEER_SHAPE[0]), dtype=tf.float64)
    kernel = tf.random.normal(PEER_SHAPE, dtype=tf.float64)
    peer, _ = timed(lambda: tf.test.compute_gradient(lambda w: tf.norm(tf.tanh(x @ w)), [kernel]))
    each = peer / kernel.numpy().size
    print(f"tf.test.compute_gradient  {kernel.numpy().size:>9,} parameters  {peer:5.1f} s")
    for build in (dense, convolutional):
        model = build()
        model.compile("adam", "sparse_categorical_crossentropy")
        batch = np.random.normal(size=(BATCH, *model.input_shape[1:])).astype("float32")
        seconds, report = timed(partial(gs.check, model, batch, np.arange(BATCH) % 10))
        count = model.count_params()
        print(
            f"gs.check, {build.__name__:<15} {count:>9,} parameters  {seconds:5.1f} s  "
            f"{each * count / seconds:,.0f} times as fast for each parameter"
        )
        print(report)


if __name__ == "__main__":
    main()
