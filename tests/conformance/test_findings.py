"""One fault gives the same finding in every framework, from `check` and from `diagnose`."""

from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch

import gradsight as gs
from tests.adapters.tensorflow.session.support import dialect_graph, session, v1

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(32, 4)).astype(np.float32)
Y = (X[:, 0] * X[:, 1] > 0).astype(np.int64)
KERNELS = [
    RANDOM.normal(0, shape[0] ** -0.5, shape).astype(np.float32)
    for shape in ((4, 8), (8, 8), (8, 2))
]


@dataclass
class Recipe:
    functions: tuple = ("relu", "relu", None)
    input_scale: float = 1.0
    learning_rate: float = 0.5
    is_constant: bool = False

    @property
    def kernels(self):
        return [np.full_like(each, 0.1) if self.is_constant else each for each in KERNELS]

    @property
    def x(self):
        return X * np.float32(self.input_scale)


FAULTS = {
    None: Recipe(),
    "linear-stack": Recipe(functions=(None, None, None), learning_rate=0.1),
    "unscaled-inputs": Recipe(input_scale=255, learning_rate=1e-5),
    "output-loss-mismatch": Recipe(functions=("relu", "relu", "tanh")),
    "identical-neurons": Recipe(is_constant=True),
    "wrong-direction": Recipe(learning_rate=-0.01),
}


@contextmanager
def in_keras(recipe, on_tape=False):
    """Gives what to watch, a function that takes a step, and the arguments of `check`."""
    pairs = zip(recipe.kernels, recipe.functions, strict=True)
    layers = [keras.layers.Dense(kernel.shape[1], function) for kernel, function in pairs]
    model = keras.Sequential([keras.Input((4,)), *layers])
    for layer, kernel in zip(layers, recipe.kernels, strict=True):
        layer.kernel.assign(kernel)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(recipe.learning_rate), loss)

    def step(x, y):
        with tf.GradientTape() as tape:
            value = loss(y, model(x))
        model.optimizer.apply(tape.gradient(value, model.weights), model.weights)

    batch = tf.constant(recipe.x), tf.constant(Y)
    take = tf.function(step) if on_tape else model.train_on_batch
    yield model, partial(take, *batch), (step if on_tape else model, *batch)


@contextmanager
def in_torch(recipe):
    model = torch.nn.Sequential()
    for kernel, function in zip(recipe.kernels, recipe.functions, strict=True):
        model.append(linear := torch.nn.Linear(*kernel.shape))
        linear.weight.data = torch.tensor(kernel.T.copy())
        torch.nn.init.zeros_(linear.bias)
        if function:
            model.append({"relu": torch.nn.ReLU, "tanh": torch.nn.Tanh}[function]())
    rate = recipe.learning_rate
    optimizer = torch.optim.SGD(model.parameters(), abs(rate), maximize=rate < 0)

    def step(x, y):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()

    batch = torch.tensor(recipe.x), torch.tensor(Y)
    yield model, partial(step, *batch), (step, *batch)


@contextmanager
def in_a_session(recipe):
    with dialect_graph("ref"):
        x, y = v1.placeholder(tf.float32, [None, 4]), v1.placeholder(tf.int64, [None])
        h = x
        for kernel, function in zip(recipe.kernels, recipe.functions, strict=True):
            h = h @ v1.Variable(kernel) + v1.Variable(tf.zeros(kernel.shape[1]))
            h = getattr(tf.nn, function)(h) if function else h
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, h))
        train = v1.train.GradientDescentOptimizer(recipe.learning_rate).minimize(loss)
        feed = {x: recipe.x, y: Y}
        with session() as sess:
            yield sess, partial(sess.run, train, feed), (train, feed, sess)


FRAMEWORKS = {
    "keras": in_keras,
    "tape": partial(in_keras, on_tape=True),
    "torch": in_torch,
    "session": in_a_session,
}


def alarms(report):
    return [finding.code for finding in report.findings if finding.severity != "note"]


@pytest.mark.parametrize("code", FAULTS)
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_planted_fault_is_the_only_alarm(framework, code, tmp_path):
    with FRAMEWORKS[framework](FAULTS[code]) as (target, step, arguments):
        checked = gs.check(*arguments)
        with gs.watch(target, dir=tmp_path):
            for _ in range(60):
                step()
    assert alarms(checked) == alarms(gs.diagnose(tmp_path)) == ([code] if code else [])
