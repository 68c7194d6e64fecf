"""Ways to train the reference network under a strategy. Each returns its weights step by step."""

import numpy as np
import tensorflow as tf

from tests.conformance import keras_network
from tests.conformance.reference import BATCH, LEARNING_RATE, X, Y


def batches(x=X, y=Y):
    return tf.data.Dataset.from_tensor_slices((np.concatenate(x), np.concatenate(y))).batch(BATCH)


def shares(strategy, batch):
    """Each replica's part of a global batch."""

    def share(replica):
        return np.array_split(batch, replica.num_replicas_in_sync)[replica.replica_id_in_sync_group]

    return strategy.experimental_distribute_values_from_function(lambda x: tf.constant(share(x)))


def fit(strategy, watch, keras, optimizer=None, **options):
    with strategy.scope():
        model = keras_network.sequential(keras)
        optimizer = optimizer() if optimizer else keras.optimizers.SGD(LEARNING_RATE)
        model.compile(optimizer, "mse", **options)
    history = {0: keras_network.weights_of(model)}

    class Look(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            history[int(optimizer.iterations.numpy())] = keras_network.weights_of(model)

    with watch(model):
        model.fit(batches(), verbose=0, shuffle=False, callbacks=[Look()])
    return history


def gradients_of(model, x, y, count=Y[0].size):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum((model(x, training=True) - y) ** 2) / count
    return tape.gradient(loss, model.trainable_weights)


def plain_step(model, optimizer, x, y):
    optimizer.apply_gradients(zip(gradients_of(model, x, y), model.trainable_weights, strict=True))


def clipping_step(model, optimizer, x, y):
    clipped = [tf.clip_by_value(each, -0.01, 0.01) for each in gradients_of(model, x, y)]
    optimizer.apply_gradients(zip(clipped, model.trainable_weights, strict=True))


def averaging_step(model, optimizer, x, y):
    """Each replica has a mean loss of its own, and the user averages the gradients."""
    own = gradients_of(model, x, y, count=Y[0].size / 2)
    mean = tf.distribute.get_replica_context().all_reduce("MEAN", own)
    pairs = zip(mean, model.trainable_weights, strict=True)
    optimizer.apply_gradients(pairs, skip_gradients_aggregation=True)


def step_by_hand(model, optimizer, x, y):
    for weight, gradient in zip(model.trainable_weights, gradients_of(model, x, y), strict=True):
        weight.assign_sub(LEARNING_RATE * gradient)


def loop(strategy, watch, keras, step=plain_step, compiled=tf.function, **options):
    with strategy.scope():
        model = keras_network.sequential(keras)
        optimizer = keras.optimizers.SGD(LEARNING_RATE, **options)
    take = compiled(lambda x, y: strategy.run(lambda *xy: step(model, optimizer, *xy), (x, y)))
    history = {0: keras_network.weights_of(model)}
    with watch(model):
        for x, y in zip(X, Y, strict=True):
            take(shares(strategy, x), shares(strategy, y))
            history[len(history)] = keras_network.weights_of(model)
    return history


def eagerly(function):
    return function
