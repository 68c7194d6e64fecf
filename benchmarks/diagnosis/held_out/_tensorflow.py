"""Models and the loops that the Keras and tape cases share."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

FROM_LOGITS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def seeded(data):
    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(0)
    return data


def stack(data, *parts):
    return keras.Sequential([keras.Input(data.x.shape[1:]), *parts])


def mlp(data, *widths, activation="relu", head=None, **options):
    hidden = [layers.Dense(width, activation, **options) for width in widths[:-1]]
    return stack(data, *hidden, layers.Dense(widths[-1], head, **options))


def fit(watch, model, data, optimizer, loss=FROM_LOGITS, steps=200, **options):
    """Trains for the whole epochs that come nearest to `steps`."""
    model.compile(optimizer, loss)
    epochs = round(steps / np.ceil(len(data.x) / 32))
    rows = tf.data.Dataset.from_tensor_slices((data.x, data.y)).shuffle(2000).batch(32)
    with watch(model):
        model.fit(rows, epochs=epochs, shuffle=False, verbose=0, **options)
    return data.error(model(data.test_x))


def loop(watch, model, data, step, steps=200):
    step = tf.function(step)
    with watch(model):
        for x, y in data.batches(steps):
            step(x, y)
    return data.error(model(data.test_x))


def descend(model, optimizer, loss=FROM_LOGITS):
    def step(x, y):
        with tf.GradientTape() as tape:
            value = loss(y, model(x, training=True))
        weights = model.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(value, weights), weights, strict=True))

    return step
