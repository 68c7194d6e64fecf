"""A user's own GradientTape loop."""

import keras
import numpy as np
import tensorflow as tf

import gradsight as gs
from tests.conformance import keras_network
from tests.conformance.reference import INITIAL, LAYERS, LEARNING_RATE, X, Y
from tests.conformance.registry import mode

ACTIVATIONS = {"tanh": tf.tanh, "relu": tf.nn.relu, None: tf.identity}
COMPILERS = {
    "eager": lambda step: step,
    "function": tf.function,
    "xla": tf.function(jit_compile=True),
}


class Dense(tf.Module):
    def __init__(self, layer):
        self.kernel = tf.Variable(INITIAL[f"{layer}/kernel"])
        self.bias = tf.Variable(INITIAL[f"{layer}/bias"])
        self.activation = ACTIVATIONS[LAYERS[layer][2]]
        super().__init__()

    def __call__(self, x):
        return self.activation(x @ self.kernel + self.bias)


class Network(tf.Module):
    def __init__(self):
        super().__init__()
        self.hidden1, self.hidden2, self.out = map(Dense, LAYERS)

    def __call__(self, x):
        return self.out(self.hidden2(self.hidden1(x)))


def keras_model():
    model = keras_network.sequential(keras)
    return model, model, model.trainable_variables


def module():
    network = Network()
    layers = [getattr(network, layer) for layer in LAYERS]
    return network, network, [weight for layer in layers for weight in (layer.kernel, layer.bias)]


def bare_variables():
    weights = {name: tf.Variable(x, name=name.replace("/", "_")) for name, x in INITIAL.items()}

    def forward(h):
        for layer, (_, _, activation) in LAYERS.items():
            z = h @ weights[f"{layer}/kernel"] + weights[f"{layer}/bias"]
            h = gs.tap(ACTIVATIONS[activation](z), layer)
        return h

    return list(weights.values()), forward, list(weights.values())


def gradients_of(forward, weights, x, y):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((forward(x) - y) ** 2)
    return tape.gradient(loss, weights)


def run(watch, target, weights, step):
    def look():
        return dict(zip(INITIAL, (np.array(weight) for weight in weights), strict=True))

    history = [look()]
    with watch(target):
        for x, y in zip(X, Y, strict=True):
            step(tf.constant(x), tf.constant(y))
            history.append(look())
    return history


for how, compiled in COMPILERS.items():
    for build in (keras_model, module, bare_variables):
        names = {name: name.replace("/", "_") for name in INITIAL if build is bare_variables}

        @mode(f"tape-{build.__name__}-{how}", names=names, exact=how == "eager")
        def with_optimizer(watch, build=build, compiled=compiled):
            target, forward, weights = build()
            optimizer = keras.optimizers.Adam(LEARNING_RATE)

            def step(x, y):
                clipped, _ = tf.clip_by_global_norm(gradients_of(forward, weights, x, y), 0.1)
                optimizer.apply_gradients(zip(clipped, weights, strict=True))

            return run(watch, target, weights, compiled(step))

    @mode(f"tape-by-hand-{how}", exact=how == "eager")
    def by_hand(watch, compiled=compiled):
        target, forward, weights = module()

        def step(x, y):
            for i, gradient in enumerate(gradients_of(forward, weights, x, y)):
                weights[i].assign_sub(LEARNING_RATE * gradient)

        return run(watch, target, weights, compiled(step))

    @mode(f"tape-accumulated-by-hand-{how}", micro_batches=2, exact=how == "eager")
    def accumulated(watch, compiled=compiled):
        target, forward, weights = keras_model()
        optimizer = keras.optimizers.Adam(LEARNING_RATE)
        half = compiled(lambda x, y: gradients_of(forward, weights, x, y))

        def step(x, y):
            halves = zip(half(x[:4], y[:4]), half(x[4:], y[4:]), strict=True)
            optimizer.apply([(first + second) / 2 for first, second in halves], weights)

        return run(watch, target, weights, step)


@mode("tape-v1-optimizer", exact=True)
def v1_optimizer(watch):
    target, forward, weights = module()
    optimizer = tf.compat.v1.train.AdamOptimizer(LEARNING_RATE)

    def step(x, y):
        optimizer.minimize(lambda: tf.reduce_mean((forward(x) - y) ** 2), var_list=weights)

    return run(watch, target, weights, step)


@mode("tape-update-in-cond")
def update_in_cond(watch):
    target, forward, weights = keras_model()
    optimizer = keras.optimizers.Adam(LEARNING_RATE)
    optimizer.build(weights)

    @tf.function
    def step(x, y):
        gradients = gradients_of(forward, weights, x, y)
        if tf.math.is_finite(tf.linalg.global_norm(gradients)):
            optimizer.apply(gradients, weights)

    return run(watch, target, weights, step)
