"""Keras `fit` with one fault each."""

import keras
import numpy as np
from keras import layers
from keras.optimizers import SGD, Adam

from benchmarks.diagnosis.held_out import _common as sets
from benchmarks.diagnosis.held_out._tensorflow import fit, mlp, seeded, stack
from benchmarks.diagnosis.registry import faulty


@faulty("output-loss-mismatch", repair="a sigmoid")
def softmax_over_one_unit(watch, faulty):
    data = seeded(sets.table("breast_cancer").targets(sets.column))
    model = mlp(data, 16, 1, head="softmax" if faulty else "sigmoid")
    return fit(watch, model, data, Adam(3e-3), "binary_crossentropy", steps=140)


@faulty("output-loss-mismatch", repair="Remove the last sigmoid")
def sigmoid_head_for_a_regression(watch, faulty):
    data = seeded(sets.surface().targets(lambda y: 3 * y + 5))
    model = mlp(data, 32, 1, head="sigmoid" if faulty else None)
    return fit(watch, model, data, Adam(0.01), "mse")


@faulty("output-loss-mismatch", repair="End the model with a softmax")
def cross_entropy_of_a_linear_head(watch, faulty):
    data = seeded(sets.digits(8, 8, 1))
    head = layers.Dense(10, None if faulty else "softmax")
    model = stack(data, layers.Conv2D(8, 3, activation="relu"), layers.Flatten(), head)
    return fit(watch, model, data, Adam(3e-3), "sparse_categorical_crossentropy")


@faulty("unscaled-inputs", repair="mean 0")
def prices_fed_to_an_lstm(watch, faulty):
    data = seeded(sets.waves(10).inputs(lambda x: 40 * x + 300 if faulty else x))
    model = stack(data, layers.LSTM(12), layers.Dense(1))
    return fit(watch, model, data, Adam(5e-3), "mse", steps=130)


@faulty("unscaled-inputs", repair="once")
def pixels_divided_by_255_twice(watch, faulty):
    data = seeded(sets.digits().inputs(lambda x: x / 255 if faulty else x))
    return fit(watch, mlp(data, 32, 10), data, SGD(0.2))


@faulty("linear-stack", repair="activation")
def dense_layers_with_the_default_activation(watch, faulty):
    data = seeded(sets.surface())
    model = mlp(data, 32, 16, 1, activation=None if faulty else "relu")
    return fit(watch, model, data, Adam(0.01), "mse")


@faulty("learning-rate-high", repair="Divide")
def momentum_with_a_rate_of_one(watch, faulty):
    data = seeded(sets.digits())
    return fit(watch, mlp(data, 32, 32, 10), data, SGD(1.0 if faulty else 0.05, momentum=0.9))


@faulty("learning-rate-low", repair="Multiply")
def sgd_at_a_fine_tuning_rate(watch, faulty):
    data = seeded(sets.digits(8, 8))
    parts = layers.Conv1D(16, 3, activation="relu"), layers.Flatten(), layers.Dense(10)
    return fit(watch, stack(data, *parts), data, SGD(1e-4 if faulty else 0.2))


@faulty("vanishing-gradients", repair="in place of sigmoids")
def seven_sigmoid_layers(watch, faulty):
    data = seeded(sets.digits())
    model = mlp(data, *[24] * 7, 10, activation="sigmoid" if faulty else "tanh")
    return fit(watch, model, data, SGD(0.1))


@faulty("dead-neurons", repair="weights around 0")
def relu_after_negative_weights(watch, faulty):
    """A slip in the initialiser's upper bound."""
    data = seeded(sets.digits())
    start = keras.initializers.RandomUniform(-0.2, 0.02 if faulty else 0.2)
    parts = layers.Dense(32, "relu", kernel_initializer=start), layers.Dense(10)
    return fit(watch, stack(data, *parts), data, Adam(3e-3))


@faulty("penalty-dominates", repair="Divide")
def l2_strength_from_a_linear_model(watch, faulty):
    data = seeded(sets.digits())
    model = mlp(data, 32, 32, 10, kernel_regularizer=keras.regularizers.L2(0.5 if faulty else 1e-4))
    return fit(watch, model, data, Adam(3e-3))


@faulty("stopped-early", repair="longer")
def three_epochs(watch, faulty):
    data = seeded(sets.digits(8, 8))
    model = stack(data, layers.SimpleRNN(24), layers.Dense(10))
    return fit(watch, model, data, Adam(), steps=129 if faulty else 400)


@faulty("overfitting", repair="Stop near")
def memorises_noisy_labels(watch, faulty):
    data = seeded(sets.reviews(2000))
    data = data.targets(lambda y: y ^ (np.random.default_rng(0).random(len(y)) < 0.2))
    model = stack(data, layers.Embedding(2000, 8), layers.Flatten(), layers.Dense(2))
    held_out, steps = (data.test_x, data.test_y), 380 if faulty else 38
    return fit(watch, model, data, Adam(0.01), steps=steps, validation_data=held_out)
