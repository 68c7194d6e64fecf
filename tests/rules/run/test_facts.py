"""What the adapters record for the rules to read."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from torch import nn
from torch.nn import functional

import gradsight as gs
from gradsight._store.reader import Reader
from tests.adapters.tensorflow.session.support import dialect_graph, session, v1, weight

X, LABELS = np.float32(np.random.default_rng(0).normal(size=(4, 3))), np.array([0, 1, 1, 0])


def facts_in(folder):
    return Reader(folder).description().facts


@pytest.mark.parametrize("wrap", [lambda step: step, tf.function])
def test_a_tape_loops_loss_function_and_forgotten_layer(tmp_path, wrap):
    parts = [keras.layers.Dense(2, name=name) for name in ("first", "last")]
    model, optimizer = keras.Sequential([keras.Input((3,)), *parts]), keras.optimizers.SGD()

    def step():
        with tf.GradientTape() as tape:
            loss = tf.nn.sparse_softmax_cross_entropy_with_logits(LABELS, model(X))
        optimizer.apply(tape.gradient(loss, parts[1].weights), parts[1].weights)

    with gs.watch(model, dir=tmp_path), gs.restrict(optimizer, (parts[1].bias, [0])):
        wrap(step)()
    facts = facts_in(tmp_path)
    assert facts[":target"]["loss"] == "sparse_categorical_crossentropy"
    assert facts["first/kernel"] == {"held": False, "layer": "first", "unit_axis": -1}
    assert facts["last/bias"].items() >= {"restricted": True, "layer": "last"}.items()


def test_a_graphs_loss_and_untrained_weights(tmp_path):
    with dialect_graph("resource"):
        x, y = v1.placeholder(tf.float32, [4, 3]), v1.placeholder(tf.int32, [4])
        hidden = tf.stop_gradient(x @ weight("cut", 3, 3)) @ weight("left", 3, 3)
        last = weight("last", 3, 2)
        loss = tf.nn.sparse_softmax_cross_entropy_with_logits(y, hidden @ last)
        train = v1.train.GradientDescentOptimizer(0.1).minimize(loss, var_list=[last])
        with session() as sess, gs.watch(sess, dir=tmp_path):
            sess.run(train, {x: X, y: LABELS})
    facts = facts_in(tmp_path)
    assert facts[":target"]["from_logits"] is True
    assert (facts["cut"], facts["left"]) == ({"held": False, "cut_off": True}, {"held": False})


@pytest.mark.filterwarnings("ignore:Using a target size")
def test_functions_between_torch_modules(tmp_path):
    model = nn.ModuleDict({"hidden": nn.Linear(3, 3), "out": nn.Linear(3, 1)})
    optimizer = torch.optim.SGD(model.parameters())
    with gs.watch(model, dir=tmp_path):
        guess = model.out(functional.relu(model.hidden(torch.tensor(X)))).sigmoid()
        functional.mse_loss(guess, torch.tensor(X[:, 0])).backward()
        optimizer.step()
    facts = facts_in(tmp_path)
    assert (facts["hidden"]["then"], facts["out"]["then"]) == ("relu", "sigmoid")
    assert facts[":target"].items() >= {"prediction": "sigmoid", "broadcast": True}.items()
    row = Reader(tmp_path).read(["cosine"], name=["out.weight"], kind=["update"])
    assert row["cosine"].to_pylist() == pytest.approx([-1], abs=1e-3)
