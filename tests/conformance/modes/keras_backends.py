"""Keras's own training loop on JAX or on torch, whichever this process has."""

import keras

from tests.conformance import keras_network as network
from tests.conformance.keras_network import fit, sequential
from tests.conformance.reference import LEARNING_RATE, X, Y
from tests.conformance.registry import mode

BACKEND = keras.backend.backend()
EAGER = BACKEND == "torch"  # by default, JAX compiles the step


def backend_mode(name, exact=EAGER, **traits):
    return mode(f"{BACKEND}-{name}", exact=exact, **traits)


@backend_mode("eager", exact=True)
def eager(watch):
    return fit(keras, network.functional(keras), watch, run_eagerly=True)


@backend_mode("nested-steps_per_execution", names=network.NESTED_NAMES)
def steps_per_execution(watch):
    return fit(keras, network.nested(keras), watch, steps_per_execution=2)


@backend_mode("mixed_float16", tolerance=1e-2)  # float16 itself keeps three digits
def mixed_float16(watch):
    adam = keras.optimizers.Adam(LEARNING_RATE)
    optimizer = keras.optimizers.LossScaleOptimizer(adam, initial_scale=1024.0)
    return fit(keras, sequential(keras, "mixed_float16"), watch, optimizer)


@backend_mode("accumulation-clipping-scaling", micro_batches=2)
def accumulation(watch):
    optimizer = keras.optimizers.SGD(
        LEARNING_RATE, gradient_accumulation_steps=2, global_clipnorm=0.5, loss_scale_factor=8.0
    )
    return fit(keras, sequential(keras), watch, optimizer, micro_batches=2)


class OnJax(keras.Model):
    def train_step(self, state, data):
        import jax

        weights, others, slots, metrics = state

        def loss(weights):
            return ((self.stateless_call(weights, others, data[0])[0] - data[1]) ** 2).mean()

        clipped = [gradient.clip(-0.01, 0.01) for gradient in jax.grad(loss)(weights)]
        weights, slots = self.optimizer.stateless_apply(slots, clipped, weights)
        return {}, (weights, others, slots, metrics)


class OnTorch(keras.Model):
    def train_step(self, data):
        self.zero_grad()
        ((self(data[0]) - keras.ops.convert_to_tensor(data[1])) ** 2).mean().backward()
        clipped = [weight.value.grad.clip_(-0.01, 0.01) for weight in self.trainable_weights]
        self.optimizer.apply(clipped, self.trainable_weights)
        return {}


@backend_mode("custom-train_step-train_on_batch")
def custom_train_step(watch):
    model = network.subclassed(keras, OnJax if BACKEND == "jax" else OnTorch)
    model.compile(keras.optimizers.SGD(LEARNING_RATE), "mse")
    history = [network.weights_of(model)]
    with watch(model):
        for x, y in zip(X, Y, strict=True):
            model.train_on_batch(x, y)
            history.append(network.weights_of(model))
    return history
