"""`tf.compat.v1` graphs, faulty and healthy."""

import numpy as np
import tensorflow as tf

from benchmarks.diagnosis.held_out import _common as sets
from benchmarks.diagnosis.registry import faulty, healthy

v1 = tf.compat.v1


def _dense(x, width, name, start=None):
    with v1.variable_scope(name):
        kernel = v1.get_variable("kernel", (x.shape[-1], width), initializer=start)
        return x @ kernel + v1.get_variable("bias", width, initializer=v1.zeros_initializer())


def _cross_entropy(logits, y):
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits))


def _squared_error(output, y):
    return tf.reduce_mean(tf.square(output - y))


def _train(watch, data, network, optimizer, loss=_cross_entropy, steps=250):
    with tf.Graph().as_default():
        v1.set_random_seed(0)
        x = v1.placeholder(data.x.dtype, (None, *data.x.shape[1:]), "x")
        y = v1.placeholder(data.y.dtype, (None, *data.y.shape[1:]), "y")
        output = network(x)
        train_op = optimizer.minimize(loss(output, y))
        with v1.Session() as session:
            session.run(v1.global_variables_initializer())
            with watch(session):
                for batch_x, batch_y in data.batches(steps):
                    session.run(train_op, {x: batch_x, y: batch_y})
            return data.error(session.run(output, {x: data.test_x}))


def _two_layers(outputs, activation=tf.nn.relu, start=None):
    return lambda x: _dense(activation(_dense(x, 32, "hidden", start)), outputs, "out", start)


@faulty("non-finite", repair="above 0")
def log_of_a_sigmoid_by_hand(watch, faulty):
    def loss(logit, y):
        y = tf.cast(y, "float32")
        if not faulty:
            return tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(y, logit[:, 1]))
        p = tf.sigmoid(logit[:, 1])
        return -tf.reduce_mean(y * tf.math.log(p) + (1 - y) * tf.math.log(1 - p))

    def network(x):
        return tf.pad(_two_layers(1)(x), [(0, 0), (1, 0)])

    return _train(watch, sets.table("breast_cancer"), network, v1.train.AdamOptimizer(0.01), loss)


@faulty("shape-broadcast", repair="same shape")
def column_minus_a_flat_placeholder(watch, faulty):
    data = sets.surface().targets(np.ravel if faulty else sets.column)
    return _train(watch, data, _two_layers(1), v1.train.AdamOptimizer(0.01), _squared_error)


@faulty("identical-neurons", repair="at random")
def zeros_as_in_softmax_regression(watch, faulty):
    network = _two_layers(10, tf.sigmoid, v1.zeros_initializer() if faulty else None)
    return _train(watch, sets.digits(), network, v1.train.AdamOptimizer(0.01))


@faulty("saturated-neurons", repair="Draw the weights")
def tanh_after_wide_random_weights(watch, faulty):
    def network(x):
        start = v1.random_normal_initializer(stddev=5.0 if faulty else 0.1)
        with tf.name_scope("hidden"):
            hidden = tf.tanh(_dense(x, 32, "hidden", start))
        return _dense(hidden, 10, "out")

    return _train(watch, sets.digits(), network, v1.train.GradientDescentOptimizer(0.2))


@faulty("learning-rate-high", repair="Divide")
def descent_on_a_summed_loss(watch, faulty):
    """The rate suits the mean over the batch."""

    def loss(output, y):
        return tf.reduce_sum(tf.square(output - y))

    optimizer = v1.train.GradientDescentOptimizer(0.02 if faulty else 0.02 / 32)
    return _train(watch, sets.diabetes(), _two_layers(1, tf.tanh), optimizer, loss)


@healthy
def convolution_with_momentum(watch):
    def network(x):
        maps = tf.nn.conv2d(x, v1.get_variable("filters", (3, 3, 1, 8)), 1, "SAME")
        pooled = tf.nn.max_pool2d(tf.nn.relu(maps), 2, 2, "VALID")
        return _dense(tf.reshape(pooled, (-1, 128)), 10, "out")

    return _train(watch, sets.digits(8, 8, 1), network, v1.train.MomentumOptimizer(0.05, 0.9))


@healthy
def sigmoid_layer_with_adagrad(watch):
    network = _two_layers(3, tf.sigmoid)
    return _train(watch, sets.table("wine"), network, v1.train.AdagradOptimizer(0.1))
