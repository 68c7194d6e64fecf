"""Faulty and healthy graphs, run in `tf.compat.v1` sessions."""

from functools import wraps

import tensorflow.compat.v1 as tf

from benchmarks.diagnosis.registry import faulty, healthy
from benchmarks.diagnosis.tuning import _common as sets


def in_own_graph(train):
    @wraps(train)
    def train_in_graph(*args):
        with tf.Graph().as_default():
            tf.set_random_seed(0)
            return train(*args)

    return train_in_graph


def placeholders(data):
    return [
        tf.placeholder(a.dtype, (None, *a.shape[1:]), name)
        for name, a in [("x", data.x), ("y", data.y)]
    ]


def dense(x, units, name, stddev=0.1):
    with tf.name_scope(name):
        weights = tf.Variable(
            tf.truncated_normal((x.shape[-1], units), stddev=stddev), name="weights"
        )
        return tf.matmul(x, weights) + tf.Variable(tf.zeros(units), name="biases")


def cross_entropy(y, logits):
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels=y, logits=logits))


def run(watch, data, x, y, output, train_op):
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        with watch(session):
            for inputs, targets in data.batches(300):
                session.run(train_op, {x: inputs, y: targets})
        return data.error(session.run(output, {x: data.x_test}))


@faulty("non-finite", repair="above 0")
@in_own_graph
def log_of_a_sure_sigmoid(watch, faulty):
    """The hand-written cross-entropy reaches 0 * log(0) once the model is confident."""
    data = sets.cancer()
    x, y = placeholders(data := data._replace(y=1 - data.y, y_test=1 - data.y_test))
    p = tf.sigmoid(dense(tf.nn.relu(dense(x, 16, "hidden")), 1, "out"))
    q = p if faulty else tf.clip_by_value(p, 1e-6, 1 - 1e-6)
    loss = -tf.reduce_mean(y * tf.log(q) + (1 - y) * tf.log(1 - q))
    return run(watch, data, x, y, p, tf.train.AdamOptimizer(5e-3).minimize(loss))


@faulty("not-updated", "hidden*", is_certain=True, repair="var_list")
@in_own_graph
def first_layer_sliced_off_the_gradients(watch, faulty):
    x, y = placeholders(data := sets.digits())
    logits = dense(tf.nn.relu(dense(x, 32, "hidden")), 10, "out")
    optimizer = tf.train.AdamOptimizer(3e-3)
    pairs = optimizer.compute_gradients(cross_entropy(y, logits))
    return run(watch, data, x, y, logits, optimizer.apply_gradients(pairs[2:] if faulty else pairs))


@faulty("wrong-direction", repair="flipped sign")
@in_own_graph
def gradients_negated_twice(watch, faulty):
    """The author subtracts the gradient, and so does the optimizer."""
    x, y = placeholders(data := sets.digits())
    logits = dense(tf.tanh(dense(x, 32, "hidden")), 10, "out")
    optimizer, sign = tf.train.GradientDescentOptimizer(0.02), -1 if faulty else 1
    pairs = [(sign * g, v) for g, v in optimizer.compute_gradients(cross_entropy(y, logits))]
    return run(watch, data, x, y, logits, optimizer.apply_gradients(pairs))


@faulty("unscaled-inputs", repair="mean 0")
@in_own_graph
def raw_cancer_measurements(watch, faulty):
    x, y = placeholders(data := sets.cancer(scaled=not faulty))
    logit = dense(tf.tanh(dense(x, 16, "hidden")), 1, "out")
    loss = tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(labels=y, logits=logit))
    return run(
        watch, data, x, y, tf.sigmoid(logit), tf.train.GradientDescentOptimizer(0.05).minimize(loss)
    )


@faulty("saturated-neurons", repair="Draw the weights")
@in_own_graph
def sigmoids_behind_large_weights(watch, faulty):
    x, y = placeholders(data := sets.digits())
    logits = dense(tf.sigmoid(dense(x, 32, "hidden", stddev=10.0 if faulty else 0.1)), 10, "out")
    return run(
        watch, data, x, y, logits, tf.train.AdamOptimizer(5e-3).minimize(cross_entropy(y, logits))
    )


@healthy
@in_own_graph
def convolution_with_momentum(watch):
    x, y = placeholders(data := sets.digits((8, 8, 1)))
    kernel = tf.Variable(tf.truncated_normal((3, 3, 1, 8), stddev=0.1), name="kernel")
    maps = tf.nn.max_pool(tf.nn.relu(tf.nn.conv2d(x, kernel, 1, "SAME")), 2, 2, "SAME")
    logits = dense(tf.reshape(maps, (-1, 128)), 10, "out")
    return run(
        watch,
        data,
        x,
        y,
        logits,
        tf.train.MomentumOptimizer(0.05, 0.9).minimize(cross_entropy(y, logits)),
    )


@healthy
@in_own_graph
def linear_regression_on_raw_targets(watch):
    x, y = placeholders(data := sets.diabetes(scaled_target=False))
    output = dense(x, 1, "out")
    loss = tf.reduce_mean(tf.square(output - y))
    return run(watch, data, x, y, output, tf.train.GradientDescentOptimizer(0.02).minimize(loss))
