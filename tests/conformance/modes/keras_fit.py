"""Keras's own training loop, on TensorFlow."""

import keras
import tensorflow as tf
import tf_keras

from tests.conformance import keras_network as network
from tests.conformance.keras_network import fit, sequential
from tests.conformance.reference import LEARNING_RATE, X, Y
from tests.conformance.registry import mode

RUNS = {
    "eager": {"run_eagerly": True},
    "graph": {"jit_compile": False},
    "xla": {"jit_compile": True},
    "steps_per_execution": {"steps_per_execution": 2, "jit_compile": False},
    "steps_per_execution-xla": {"steps_per_execution": 2, "jit_compile": True},
}
for flavour in (keras, tf_keras):
    for name, options in RUNS.items():
        mode(f"{flavour.__name__}-{name}", exact=name == "eager")(
            lambda watch, k=flavour, options=options: fit(k, sequential(k), watch, **options)
        )
    for build in (network.functional, network.subclassed, network.nested):
        names = network.NESTED_NAMES if build is network.nested else {}
        mode(f"{flavour.__name__}-{build.__name__}", names=names)(
            lambda watch, k=flavour, build=build: fit(k, build(k), watch)
        )

    @mode(f"{flavour.__name__}-loss-scaling")
    def loss_scaling(watch, k=flavour):
        optimizer = k.mixed_precision.LossScaleOptimizer(k.optimizers.Adam(LEARNING_RATE))
        return fit(k, sequential(k), watch, optimizer)

    # float16 itself keeps three digits.
    @mode(f"{flavour.__name__}-mixed_float16", tolerance=1e-2)
    def mixed_float16(watch, k=flavour):
        adam = k.optimizers.Adam(LEARNING_RATE)
        optimizer = k.mixed_precision.LossScaleOptimizer(adam, initial_scale=1024.0)
        return fit(k, sequential(k, "mixed_float16"), watch, optimizer)


@mode("tf_keras-legacy-optimizer")
def legacy_optimizer(watch):
    return fit(
        tf_keras, sequential(tf_keras), watch, tf_keras.optimizers.legacy.Adam(LEARNING_RATE)
    )


@mode("keras-clipping")
def clipping(watch):
    optimizer = keras.optimizers.SGD(LEARNING_RATE, global_clipnorm=0.01)
    return fit(keras, sequential(keras), watch, optimizer)


for name in ("eager", "xla"):

    @mode(f"keras-accumulation-{name}", micro_batches=2, exact=name == "eager")
    def accumulation(watch, options=RUNS[name]):
        optimizer = keras.optimizers.Adam(LEARNING_RATE, gradient_accumulation_steps=2)
        return fit(keras, sequential(keras), watch, optimizer, micro_batches=2, **options)


@mode("keras-custom-train_step")
def custom_train_step(watch):
    class Custom(keras.Model):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((self(data[0]) - data[1]) ** 2)
            gradients = tape.gradient(loss, self.trainable_variables)
            self.optimizer.apply(
                [tf.clip_by_norm(g, 0.01) for g in gradients], self.trainable_weights
            )
            return {"error": loss}

    return fit(keras, network.subclassed(keras, Custom), watch)


@mode("keras-train_on_batch")
def train_on_batch(watch):
    model = sequential(keras)
    model.compile(keras.optimizers.Adam(LEARNING_RATE), "mse")
    history = [network.weights_of(model)]
    with watch(model):
        for x, y in zip(X, Y, strict=True):
            model.train_on_batch(x, y)
            history.append(network.weights_of(model))
    return history
