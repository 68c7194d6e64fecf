"""A loss that turns NaN after some steps. Find the line with `gradsight debug`."""

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(0)
points = np.random.normal(size=(64, 3)).astype("float32")
heights = np.exp(2 * points[:, :1])

model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(8, "relu", name="hidden")])
model.add(keras.layers.Dense(1, bias_initializer=keras.initializers.Constant(3.0), name="out"))
optimizer = keras.optimizers.Adam(0.02)


@tf.function
def train_step(x, y):
    with tf.GradientTape() as tape:
        guess = tf.math.log(model(x))
        loss = tf.reduce_mean(tf.square(guess - tf.math.log(y)))
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    return loss


for step in range(40):
    print(f"step {step}: loss {train_step(points, heights):.3f}")
