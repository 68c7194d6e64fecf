"""Small v1 graphs in either dialect, and an observer that keeps everything."""

from contextlib import closing, contextmanager

import numpy as np
import tensorflow as tf

from gradsight._adapters.tensorflow.session.adapter import ADAPTER
from gradsight._core.observer import Observer

v1 = tf.compat.v1
X = np.random.default_rng(0).normal(size=(5, 3)).astype("float32")
Y = np.random.default_rng(1).normal(size=(5, 3)).astype("float32")


@contextmanager
def dialect_graph(dialect):
    """TensorFlow 2's defaults, or the line that the manual begins a graph program with.

    That line brings ref variables, Switch and Merge, and shapes made of `Dimension` objects.
    """
    if dialect == "ref":
        v1.disable_v2_behavior()
    try:
        with tf.Graph().as_default() as graph:
            v1.set_random_seed(1)
            yield graph
    finally:
        if dialect == "ref":
            v1.reset_default_graph()  # or eager execution refuses to come back
            v1.enable_v2_behavior()


def session(graph=None, kind=v1.Session):
    """An initialised session with graph optimisation off."""
    config = v1.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = v1.OptimizerOptions.L0
    made = kind(graph=graph, config=config)
    made.run(v1.global_variables_initializer())
    return made


def weight(name, *shape):
    values = np.random.default_rng(list(name.encode())).normal(size=shape) / 2
    return v1.get_variable(name, initializer=np.float32(values))


def network(batch=None):
    """Two layers. Returns the feed, the hidden layer and the loss."""
    x = v1.placeholder(tf.float32, [batch, 3], name="x")
    y = v1.placeholder(tf.float32, [batch, 3], name="y")
    hidden = tf.nn.relu(tf.matmul(x, weight("w1", 3, 4)) + weight("b1", 4), name="hidden")
    out = tf.matmul(hidden, weight("w2", 4, 3), name="out")
    return {x: X, y: Y}, hidden, tf.reduce_mean(tf.square(out - y), name="loss")


class Tensors(dict):
    def __init__(self):
        self.readings = []

    def add(self, tensor):
        self[tensor.name, tensor.kind] = tensor.whole()
        self[tensor.name, "axis"] = tensor.feature_axis

    def absorb(self, later):
        self.update(later)

    def names(self, kind):
        return [name for name, its_kind in self if its_kind == kind]


class Keeper(Observer):
    def __init__(self, every=1):
        super().__init__()
        self.every, self.steps, self.scalars, self.tensors, self.facts = every, [], [], [], {}

    def wants_step(self, step, first=0):
        return step % self.every == 0

    def draft(self):
        return Tensors()

    def describe(self, name, **facts):
        self.facts.setdefault(name, {}).update(facts)

    def on_step(self, optimizer, step, scalars, draft):
        self.steps.append((optimizer, step))
        self.scalars.append(scalars)
        self.tensors.append(draft)


@contextmanager
def watching(*sessions, every=1):
    keeper = Keeper(every)
    with closing(ADAPTER.attach(keeper, sessions, [])):
        yield keeper


def assert_close(actual, expected, name=""):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-7, err_msg=name)
