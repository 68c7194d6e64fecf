"""One test for every model. It is given only the train op or the model, and a batch.

Run it with `pytest examples/test_models.py`.
"""

import keras
import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import gradsight as gs

random = np.random.default_rng(0)
IMAGES, DIGITS = random.random((8, 8, 8, 1), "float32"), random.integers(10, size=8)


def keras_classifier(*layers):
    model = keras.Sequential([*layers, keras.layers.Dense(10, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy")
    return model, IMAGES, DIGITS


def convolutional():
    return keras_classifier(keras.layers.Conv2D(4, 3, activation="relu"), keras.layers.Flatten())


def recurrent():
    return keras_classifier(keras.layers.Reshape((8, 8)), keras.layers.GRU(6))


def graph_autoencoder():
    with tf.Graph().as_default():
        pixels = tf.constant(IMAGES.reshape(8, 64))
        code = tf.tanh(pixels @ tf.get_variable("encoder", [64, 4]))
        error = tf.square(tf.sigmoid(code @ tf.get_variable("decoder", [4, 64])) - pixels)
        return [tf.train.AdamOptimizer().minimize(tf.reduce_mean(error))]


@pytest.mark.parametrize("build", [convolutional, recurrent, graph_autoencoder])
def test_the_training_step(build):
    step, *batch = build()
    assert gs.objective(step, *batch).variables
    gs.check(step, *batch).assert_ok()
