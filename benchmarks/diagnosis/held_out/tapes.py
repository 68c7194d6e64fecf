"""`tf.GradientTape` loops, faulty and healthy."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from keras.optimizers import SGD, Adam

import gradsight as gs
from benchmarks.diagnosis.held_out import _common as sets
from benchmarks.diagnosis.held_out._tensorflow import FROM_LOGITS, descend, loop, mlp, seeded, stack
from benchmarks.diagnosis.registry import faulty, healthy


@faulty("no-gradient", "hidden*", repair="round")
def rounding_with_no_estimator(watch, faulty):
    def quantise(x):
        rounded = tf.round(4 * x) / 4
        return rounded if faulty else x + tf.stop_gradient(rounded - x)

    data = seeded(sets.digits())
    model = stack(
        data, layers.Dense(16, "tanh", name="hidden"), layers.Lambda(quantise), layers.Dense(10)
    )
    optimizer = Adam(5e-3)

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = FROM_LOGITS(y, model(x))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    return loop(watch, model, data, step)


@faulty("not-updated", "dense/*", repair="to both the tape and the optimizer")
def only_the_last_gradients_are_applied(watch, faulty):
    """A slice left over from fine-tuning."""
    data = seeded(sets.surface())
    model, optimizer = mlp(data, 24, 1), Adam(0.01)

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x) - y) ** 2)
        pairs = list(zip(tape.gradient(loss, model.weights), model.weights, strict=True))
        optimizer.apply_gradients(pairs[-2:] if faulty else pairs)

    return loop(watch, model, data, step)


@faulty("wrong-direction", repair="flipped sign")
def gradients_negated_twice(watch, faulty):
    """The optimizer already subtracts them."""
    data = seeded(sets.diabetes())
    model, optimizer = mlp(data, 16, 1, activation="tanh"), Adam(2e-3)

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x) - y) ** 2)
        grads = tape.gradient(loss, model.weights)
        optimizer.apply([-grad for grad in grads] if faulty else grads, model.weights)

    return loop(watch, model, data, step)


@faulty("exploding-gradients", repair="smaller weights")
def deep_stack_with_unit_variance_weights(watch, faulty):
    def start(shape, dtype=None):
        return tf.random.normal(shape, stddev=1.0 if faulty else (2 / shape[0]) ** 0.5)

    data = seeded(sets.digits())
    model = mlp(data, *[32] * 7, 10, kernel_initializer=start)
    return loop(watch, model, data, descend(model, Adam(2e-3)))


@faulty("stalled", repair="paired")
def labels_from_the_previous_batch(watch, faulty):
    data = seeded(sets.reviews())
    data = data._replace(y=np.roll(data.y, 32 if faulty else 0))
    pooled = layers.Embedding(200, 8), layers.GlobalAveragePooling1D()
    model = stack(data, *pooled, layers.Dense(8, "relu"), layers.Dense(2))
    return loop(watch, model, data, descend(model, Adam()))


@healthy
def factorised_layer(watch):
    data = seeded(sets.digits())
    model = stack(
        data, layers.Dense(12, use_bias=False), layers.Dense(48, "relu"), layers.Dense(10)
    )
    return loop(watch, model, data, descend(model, Adam(5e-3)))


@healthy
def restricted_to_some_rows(watch):
    data = seeded(sets.reviews())
    model = stack(data, layers.Embedding(200, 8), layers.GlobalAveragePooling1D(), layers.Dense(2))
    optimizer = Adam(0.02)
    update = descend(model, optimizer)

    def step(x, y):
        with gs.restrict(optimizer, (model.weights[0], np.arange(20))):
            update(x, y)

    return loop(watch, model, data, step)


@healthy
def iris_in_centimetres(watch):
    data = seeded(sets.table("iris", is_scaled=False))
    model = mlp(data, 16, 3)
    rate = keras.optimizers.schedules.CosineDecay(0.02, 300)
    return loop(watch, model, data, descend(model, SGD(rate, momentum=0.9)), steps=300)
