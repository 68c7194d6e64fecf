"""Keras `fit` that trains well."""

import keras
from keras import layers
from keras.optimizers import SGD, Adam, RMSprop

from benchmarks.diagnosis.held_out import _common as sets
from benchmarks.diagnosis.held_out._tensorflow import fit, mlp, seeded, stack
from benchmarks.diagnosis.registry import healthy


@healthy
def convolutions_on_padded_digits(watch):
    data = seeded(sets.digits(8, 8, 1))
    features = layers.ZeroPadding2D(), layers.Conv2D(8, 3, activation="relu"), layers.MaxPool2D()
    head = layers.Flatten(), layers.Dropout(0.25), layers.Dense(10, "softmax")
    model, held_out = stack(data, *features, *head), (data.test_x, data.test_y)
    loss = "sparse_categorical_crossentropy"
    return fit(watch, model, data, Adam(0.01), loss, validation_data=held_out)


@healthy
def attention_over_token_ids(watch):
    data, tokens = seeded(sets.reviews(1000)), keras.Input((10,), dtype="int32")
    x = layers.Embedding(1000, 16)(tokens)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 8)(x, x))
    model = keras.Model(tokens, layers.Dense(2)(layers.GlobalAveragePooling1D()(x)))
    return fit(watch, model, data, Adam(), steps=150)


@healthy
def autoencoder_with_a_linear_bottleneck(watch):
    data = seeded(sets.digits())
    data = data._replace(y=data.x, test_y=data.test_x)
    encoder = layers.Dense(32, "relu"), layers.Dense(8)
    model = stack(data, *encoder, layers.Dense(32, "relu"), layers.Dense(64, "sigmoid"))
    return fit(watch, model, data, Adam(5e-3), "binary_crossentropy", steps=300)


@healthy
def raw_inputs_through_a_normalization_layer(watch):
    data = seeded(sets.table("breast_cancer", is_scaled=False).targets(sets.column))
    scale = layers.Normalization(mean=data.x.mean(0), variance=data.x.var(0))
    model = stack(data, scale, layers.Dense(16, "relu"), layers.Dense(1, "sigmoid"))
    return fit(watch, model, data, RMSprop(3e-3), "binary_crossentropy", steps=140)


@healthy
def frozen_features(watch):
    data = seeded(sets.digits())
    parts = layers.Dense(96, "relu", trainable=False), layers.Dense(10)
    return fit(watch, stack(data, *parts), data, Adam(0.02))


@healthy
def noisy_regression_with_mild_l2(watch):
    data = seeded(sets.diabetes())
    model = mlp(data, 16, 1, kernel_regularizer=keras.regularizers.L2(1e-3))
    return fit(watch, model, data, SGD(0.02), "mse", steps=150)


@healthy
def lstm_on_digit_rows(watch):
    data = seeded(sets.digits(8, 8))
    model = stack(data, layers.LSTM(24), layers.Dense(10))
    return fit(watch, model, data, Adam(0.02, clipnorm=1.0))
