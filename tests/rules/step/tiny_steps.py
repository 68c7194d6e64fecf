"""A two-layer network with a place for each fault, as a tape function and as a graph."""

from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import gradsight as gs

v1 = tf.compat.v1
_random = np.random.default_rng(0)
X = _random.normal(size=(8, 4)).astype("float32")
Y = _random.normal(size=(8, 2)).astype("float32")
# These have tests of their own, and take most of the time.
OTHER_CODES = ("wrong-gradient", "batch-mixing", "unused-input", "linear-stack")


def check(step, *args, ignore=OTHER_CODES, **kwargs):
    report = gs.check(step, *args, ignore=ignore, **kwargs)
    assert not any("the rule failed" in reason for reason in report.unchecked), report
    return report


def serious(report):
    return [(f.code, f.name) for f in report.findings if f.severity != "note"]


def line_of(finding):
    file, number = finding.source.rsplit(":", 1)
    return Path(file).read_text().splitlines()[int(number) - 1]


def weight(name, *shape, fill=None):
    drawn = np.random.default_rng(list(name.encode())).normal(size=shape) / 2
    return tf.Variable(drawn if fill is None else np.full(shape, fill), name=name, dtype="float32")


class Net:
    def __init__(self, between=tf.tanh, fill=None):
        self.between = between
        self.w1, self.b1 = weight("w1", 4, 3, fill=fill), weight("b1", 3, fill=0)
        self.w2 = weight("w2", 3, 2, fill=fill)
        self.weights = [self.w1, self.b1, self.w2]

    def __call__(self, x):
        return self.between(x @ self.w1 + self.b1) @ self.w2

    def loss(self, x, y):
        return tf.reduce_mean(tf.square(self(x) - y))


def tape_step(loss_of, weights, optimizer=None, edit=list):
    optimizer = optimizer or keras.optimizers.SGD(0.05)

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = loss_of(x, y)
        optimizer.apply_gradients(zip(edit(tape.gradient(loss, weights)), weights, strict=True))
        return loss

    return step


def check_tape(build, x=X, rate=0.05, **kwargs):
    """`build` gives a loss function and the weights to train."""
    return check(tape_step(*build(), keras.optimizers.SGD(rate)), tf.constant(x), Y, **kwargs)


def check_graph(build, x=X, rate=0.05, **kwargs):
    with tf.Graph().as_default():
        loss_of, weights = build()
        inputs, targets = v1.placeholder("float32", (None, 4)), v1.placeholder("float32", (None, 2))
        optimizer = v1.train.GradientDescentOptimizer(rate)
        train_op = optimizer.minimize(loss_of(inputs, targets), var_list=weights)
        return check(train_op, feed_dict={inputs: x, targets: Y}, **kwargs)


def plain(*args, **kwargs):
    def build():
        net = Net(*args, **kwargs)
        return net.loss, net.weights

    return build


def compiled(*layers, optimizer="sgd", shape=(4,)):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input(shape), *layers, keras.layers.Dense(2, name="out")])
    model.compile(optimizer, "mse")
    return model
