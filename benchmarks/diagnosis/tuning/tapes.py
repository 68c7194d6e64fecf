"""Faulty and healthy loops with `tf.GradientTape`."""

import numpy as np
import tensorflow as tf
from keras import initializers, layers
from keras.layers import Dense
from keras.losses import sparse_categorical_crossentropy
from keras.optimizers import SGD, Adam

import gradsight as gs
from benchmarks.diagnosis.registry import faulty, healthy
from benchmarks.diagnosis.tuning import _common as sets
from benchmarks.diagnosis.tuning._keras import classifier, seeded, stack


def cross_entropy(y, output):
    return tf.reduce_mean(sparse_categorical_crossentropy(y, output))


def loop(watch, model, data, optimizer, loss=cross_entropy):
    variables = model.trainable_variables

    @tf.function
    def step(x, y):
        with tf.GradientTape() as tape:
            value = loss(y, model(x, training=True))
        optimizer.apply_gradients(zip(tape.gradient(value, variables), variables, strict=True))

    with watch(model):
        for x, y in data.batches(250):
            step(x, y)
    return data.error(model(data.x_test))


@faulty("no-gradient", "encoder*", repair="round")
@seeded
def rounded_code(watch, faulty):
    data = sets.digits()

    def quantise(h):
        return tf.round(h) if faulty else h + tf.stop_gradient(tf.round(h) - h)

    model = classifier(data, Dense(24, "tanh", name="encoder"), layers.Lambda(quantise))
    return loop(watch, model, data, Adam(3e-3))


@faulty("shape-broadcast", repair="same shape")
@seeded
def flat_targets_minus_a_column(watch, faulty):
    data = sets.surface()
    data = data._replace(y=data.y[:, 0])

    def loss(y, output):
        return tf.reduce_mean(tf.square(y - (output if faulty else output[:, 0])))

    return loop(watch, stack(data, Dense(32, "relu"), Dense(1)), data, Adam(1e-2), loss)


@faulty("exploding-gradients", repair="he_normal")
@seeded
def deep_stack_of_unit_normal_weights(watch, faulty):
    data = sets.digits()
    starts = [initializers.RandomNormal(stddev=1.0) if faulty else "he_normal" for _ in range(6)]
    model = stack(data, *(Dense(32, "relu", kernel_initializer=each) for each in starts), Dense(10))

    def loss(y, logits):
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits))

    return loop(watch, model, data, Adam(), loss)


@faulty("stalled", repair="paired")
@seeded
def labels_sorted_apart_from_their_inputs(watch, faulty):
    data = sets.cancer()
    if faulty:
        data = data._replace(y=np.sort(data.y, axis=0))

    def loss(y, output):
        return tf.reduce_mean(tf.square(y - output))

    return loop(watch, stack(data, Dense(8, "tanh"), Dense(1, "sigmoid")), data, SGD(0.1), loss)


@healthy
@seeded
def restricted_rows(watch):
    data = sets.digits()
    model, optimizer = classifier(data, Dense(32, "relu")), Adam(5e-3)
    with gs.restrict(optimizer, (model.layers[0].kernel, np.s_[16:32])):
        return loop(watch, model, data, optimizer)


@healthy
@seeded
def factorised_layer(watch):
    data = sets.digits()
    model = classifier(data, Dense(8, use_bias=False), Dense(48, "relu"))
    return loop(watch, model, data, SGD(0.05, momentum=0.9))


@healthy
@seeded
def zero_initialised_head(watch):
    data = sets.wine()
    model = stack(data, Dense(16, "gelu"), Dense(3, "softmax", kernel_initializer="zeros"))
    return loop(watch, model, data, Adam(3e-3))
