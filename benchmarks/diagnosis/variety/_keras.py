"""The small transformer and the call of `fit` that the Keras cases share."""

import pydoc_data.topics

import keras
import numpy as np
from keras import layers

TEXT = np.frombuffer("".join(pydoc_data.topics.topics.values()).encode("ascii", "ignore"), "u1")


def characters(count=4800, shift=1):
    at = np.random.randint(len(TEXT) - 18, size=(count, 1)) + np.arange(16)
    return TEXT[at].astype("int32"), TEXT[at + shift].astype("int32")


def writer(causal=True):
    ids = keras.Input((16,), dtype="int32")
    x = layers.Conv1D(32, 2, padding="causal")(layers.Embedding(128, 32)(ids))
    x = layers.LayerNormalization()(
        x + layers.MultiHeadAttention(2, 16)(x, x, use_causal_mask=causal)
    )
    return keras.Model(ids, layers.Dense(128, "softmax")(x + layers.Dense(32, "gelu")(x)))


def fit(watch, model, x, y, loss="sparse_categorical_crossentropy", optimizer="adam", **options):
    model.compile(optimizer, loss)
    with watch(model):
        return model.fit(x, y, verbose=0, **options).history["loss"][-1]
