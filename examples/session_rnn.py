"""An old-style `dynamic_rnn` in TensorBoard: kernel, bias and gradients, with no variable named."""

import os

os.environ["TF_USE_LEGACY_KERAS"] = "1"  # the v1 cells live in tf_keras

import numpy as np
import tensorflow.compat.v1 as tf

import gradsight as gs

tf.disable_v2_behavior()
tf.set_random_seed(0)

x = tf.placeholder(tf.float32, [None, 12, 1])
cell = tf.nn.rnn_cell.DropoutWrapper(tf.nn.rnn_cell.BasicRNNCell(16), output_keep_prob=0.9)
outputs, _ = tf.nn.dynamic_rnn(cell, x, dtype=tf.float32)
guess = tf.layers.dense(outputs[:, -1], 1, name="out")
loss = tf.reduce_mean(tf.square(guess - x[:, -4]))  # recall the fourth number from the end
train = tf.train.AdamOptimizer(0.01).minimize(loss)

random = np.random.default_rng(0)
with tf.Session() as sess:
    sess.run(tf.global_variables_initializer())
    with gs.watch(sess, tensorboard=True) as watcher:
        for _ in range(200):
            sess.run(train, {x: random.normal(size=(32, 12, 1))})

print(f"tensorboard --logdir {watcher.dir / 'tensorboard'}")
