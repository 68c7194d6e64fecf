"""Train a `tf.compat.v1` network with Adam, and print the gradient at each hidden neuron."""

import numpy as np
import tensorflow.compat.v1 as tf

import gradsight as gs

tf.disable_v2_behavior()
tf.set_random_seed(0)

x = tf.placeholder(tf.float32, [None, 2])
y = tf.placeholder(tf.float32, [None, 1])


def layer(inputs, units, name):
    kernel = tf.get_variable(f"{name}_kernel", [inputs.shape[1], units])
    bias = tf.get_variable(f"{name}_bias", [units], initializer=tf.zeros_initializer())
    return tf.matmul(inputs, kernel) + bias


hidden1 = tf.tanh(layer(x, 6, "first"), name="hidden1")
hidden2 = tf.tanh(layer(hidden1, 4, "second"), name="hidden2")
loss = tf.reduce_mean(tf.square(layer(hidden2, 1, "out") - y))
train = tf.train.AdamOptimizer(0.02).minimize(loss)

points = np.random.default_rng(0).uniform(-1, 1, (256, 2))
products = points[:, :1] * points[:, 1:]

with tf.Session() as sess:
    sess.run(tf.global_variables_initializer())
    with gs.watch(sess, every=50) as watcher:
        for _ in range(201):
            sess.run(train, {x: points, y: products})

run = gs.load(watcher.dir)
for name in ("hidden1", "hidden2"):
    print(f"\ndLoss/d{name}, root mean square over the batch")
    table = run.neurons(name).pivot(index="step", columns="neuron", values="rms")
    print(table.to_string(float_format="{:.2e}".format))
