"""Healthy programs in Keras."""

import keras
import numpy as np
from keras import layers
from keras.layers import Dense
from keras.optimizers import Adam

from benchmarks.diagnosis.registry import healthy
from benchmarks.diagnosis.tuning import _common as sets
from benchmarks.diagnosis.tuning._keras import classifier, stack
from benchmarks.diagnosis.variety._keras import characters, fit, writer


@healthy
def language_model(watch):
    return fit(watch, writer(), *characters(), optimizer=Adam(3e-3))


@healthy
def bidirectional_lstm_on_reviews(watch):
    data = sets.reviews()
    body = layers.Embedding(2000, 16), layers.Bidirectional(layers.LSTM(16)), layers.Dropout(0.3)
    model = stack(data, *body, Dense(1, "sigmoid"))
    return fit(watch, model, data.x, data.y, "binary_crossentropy", epochs=3, validation_split=0.2)


@healthy
def several_labels_an_example(watch):
    data = sets.digits()
    labels = (data.y[:, None] >> np.arange(4)) % 2
    model = stack(data, Dense(48, "relu"), Dense(4, "sigmoid"))
    return fit(watch, model, data.x, labels, "binary_crossentropy", epochs=8)


@healthy
def denoising_autoencoder(watch):
    data = sets.digits((8, 8, 1))
    model = stack(
        data, layers.GaussianNoise(0.2), layers.Conv2D(16, 3, 2, "same", activation="relu"),
        layers.Conv2DTranspose(1, 3, 2, "same", activation="sigmoid"),
    )  # fmt: skip
    return fit(watch, model, data.x, data.x, "binary_crossentropy", epochs=8)


@healthy
def a_class_and_a_quantity(watch):
    data, x = sets.digits(), keras.Input((64,))
    hidden = layers.BatchNormalization()(Dense(48, "relu")(x))
    model = keras.Model(x, [Dense(10, "softmax")(hidden), Dense(1)(hidden)])
    targets = [data.y, data.x.sum(1, keepdims=True) / 20]
    return fit(watch, model, data.x, targets, ["sparse_categorical_crossentropy", "mse"], epochs=6)


@healthy
def cosine_restarts_with_weight_decay(watch):
    data, rate = sets.digits(), keras.optimizers.schedules.CosineDecayRestarts(1e-2, 40)
    optimizer = keras.optimizers.AdamW(rate, weight_decay=0.05, global_clipnorm=0.1)
    return fit(
        watch, classifier(data, Dense(48, "gelu")), data.x, data.y, optimizer=optimizer, epochs=7
    )


@healthy
def logistic_regression(watch):
    data = sets.cancer()
    model = stack(data, Dense(1, "sigmoid", kernel_initializer="zeros"))
    return fit(watch, model, data.x, data.y, "binary_crossentropy", "sgd", epochs=15)


@healthy
def mixed_precision(watch):
    data = sets.digits()
    model = classifier(data, Dense(48, "relu", dtype="mixed_float16"), layers.Dropout(0.2))
    optimizer = keras.optimizers.LossScaleOptimizer(Adam(3e-3))
    return fit(watch, model, data.x, data.y, optimizer=optimizer, epochs=5)
