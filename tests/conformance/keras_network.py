"""The reference network in Keras 3 or tf_keras."""

import numpy as np

from tests.conformance.reference import BATCH, INITIAL, LAYERS, LEARNING_RATE, STEPS, X, Y


def dense_layers(keras, dtype=None):
    return [
        keras.layers.Dense(units, activation, name=name, dtype=dtype)
        for name, (_, units, activation) in LAYERS.items()
    ]


def sequential(keras, dtype=None):
    return initialised(keras.Sequential([keras.Input((6,)), *dense_layers(keras, dtype)]))


def functional(keras):
    h = inputs = keras.Input((6,))
    for layer in dense_layers(keras):
        h = layer(h)
    return initialised(keras.Model(inputs, h))


def subclassed(keras, base=None):
    class Network(base or keras.Model):
        def __init__(self):
            super().__init__()
            self.stack = dense_layers(keras)

        def call(self, h):
            for layer in self.stack:
                h = layer(h)
            return h

    model = Network()
    model(X[0])
    return initialised(model)


def nested(keras):
    *hidden, out = dense_layers(keras)
    encoder = keras.Sequential(hidden, name="encoder")
    return initialised(keras.Sequential([keras.Input((6,)), encoder, out]))


NESTED_NAMES = {name: f"encoder/{name}" for name in [*LAYERS, *INITIAL] if "hidden" in name}


def initialised(model):
    model.set_weights(list(INITIAL.values()))
    return model


def weights_of(model):
    return dict(zip(INITIAL, map(np.array, model.get_weights()), strict=True))


def fit(keras, model, watch, optimizer=None, micro_batches=1, **options):
    history = [weights_of(model), *[None] * STEPS]

    class Look(keras.callbacks.Callback):
        batches = 0

        def on_train_batch_end(self, batch, logs=None):
            self.batches += options.get("steps_per_execution", 1)  # `batch` differs by version
            history[-(-self.batches // micro_batches)] = weights_of(self.model)

    model.compile(optimizer or keras.optimizers.Adam(LEARNING_RATE), "mse", **options)
    with watch(model):
        x, y = np.concatenate(X), np.concatenate(Y)
        model.fit(x, y, BATCH // micro_batches, shuffle=False, verbose=0, callbacks=[Look()])
    return history
