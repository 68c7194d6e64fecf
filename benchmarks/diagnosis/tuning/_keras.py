"""The models and the call of `fit` that the Keras and tape cases share."""

from functools import wraps

import keras
from keras.layers import Dense


def seeded(train):
    @wraps(train)
    def seeded_train(*args):
        keras.backend.clear_session()
        keras.utils.set_random_seed(0)
        return train(*args)

    return seeded_train


def stack(data, *layers):
    return keras.Sequential([keras.Input(data.x.shape[1:], dtype=data.x.dtype.name), *layers])


def classifier(data, *body):
    return stack(data, *body, Dense(int(data.y.max()) + 1, "softmax", name="out"))


def fit(
    watch,
    model,
    data,
    optimizer="adam",
    loss="sparse_categorical_crossentropy",
    steps=300,
    **options,
):
    model.compile(optimizer, loss)
    epochs = round(steps * 32 / len(data.x))
    with watch(model):
        model.fit(data.x, data.y, epochs=epochs, verbose=0, **options)
    return data.error(model(data.x_test))
