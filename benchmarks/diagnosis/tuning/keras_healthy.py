"""Healthy programs that use Keras's `fit`."""

import keras
from keras import layers
from keras.layers import Dense
from keras.optimizers import SGD, Adam

from benchmarks.diagnosis.registry import healthy
from benchmarks.diagnosis.tuning import _common as sets
from benchmarks.diagnosis.tuning._keras import classifier, fit, seeded, stack


@healthy
@seeded
def embedding_of_token_ids(watch):
    data = sets.reviews()
    model = classifier(data, layers.Embedding(2000, 8), layers.GlobalAveragePooling1D())
    return fit(watch, model, data, Adam(1e-2), steps=210, validation_split=0.1)


@healthy
@seeded
def attention_with_a_key_bias(watch):
    data, rows = sets.digits((8, 8)), keras.Input((8, 8))
    h = Dense(16)(rows)
    h = layers.LayerNormalization()(h + layers.MultiHeadAttention(2, 8)(h, h))
    model = keras.Model(rows, Dense(10, "softmax")(layers.Flatten()(h)))
    return fit(watch, model, data, Adam(5e-3), steps=210)


@healthy
@seeded
def blank_borders_batch_norm_and_dropout(watch):
    data = sets.digits((8, 8, 1))
    block = [layers.Conv2D(8, 3), layers.BatchNormalization(momentum=0.9), layers.ReLU()]
    model = classifier(
        data,
        layers.ZeroPadding2D(2),
        *block,
        layers.MaxPool2D(),
        layers.Flatten(),
        layers.Dropout(0.3),
    )
    return fit(watch, model, data, Adam(5e-3), steps=210)


@healthy
@seeded
def lstm(watch):
    data = sets.digits((8, 8))
    return fit(watch, classifier(data, layers.LSTM(24)), data, Adam(1e-2, clipnorm=1.0))


@healthy
@seeded
def frozen_layer_and_mild_penalty(watch):
    data = sets.cancer()
    hidden = Dense(16, "relu", kernel_regularizer=keras.regularizers.L2(1e-3))
    model = stack(data, Dense(32, "relu", trainable=False), hidden, Dense(1, "sigmoid"))
    return fit(watch, model, data, "rmsprop", "binary_crossentropy", validation_split=0.2)


@healthy
@seeded
def linear_bottleneck(watch):
    data = sets.digits()
    data = data._replace(y=data.x, y_test=data.x_test)
    model = stack(data, Dense(32, "relu"), Dense(8), Dense(32, "relu"), Dense(64, "sigmoid"))
    return fit(watch, model, data, Adam(5e-3), "mse")


@healthy
@seeded
def raw_inputs_normalised_inside(watch):
    data, normalise = sets.cancer(scaled=False), layers.Normalization()
    normalise.adapt(data.x)
    model = stack(data, normalise, Dense(16, "tanh"), Dense(1, "sigmoid"))
    return fit(watch, model, data, SGD(0.05, momentum=0.9), "binary_crossentropy", steps=200)
