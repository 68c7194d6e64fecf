"""What the adapters record for the rules to read."""

import warnings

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


@pytest.mark.parametrize("wrap", [lambda step: step, tf.function])
@pytest.mark.parametrize("is_sound", [True, False])
def test_a_tape_loop_that_forgets_the_training_flag_and_the_loss_scale(tmp_path, wrap, is_sound):
    parts = keras.layers.Dense(4), keras.layers.BatchNormalization(), keras.layers.Dense(2)
    model = keras.Sequential([keras.Input((3,)), *parts])
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD())
    optimizer.build(weights := model.trainable_weights)

    def step():
        with tf.GradientTape() as tape:
            logits = model(X, training=True) if is_sound else model(X)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(LABELS, logits))
            loss = optimizer.scale_loss(loss) if is_sound else loss
        optimizer.apply(tape.gradient(loss, weights), weights)

    checked = gs.check(wrap(step))
    with gs.watch(model, dir=tmp_path):
        wrap(step)()
    faults = ["loss-scale-mismatch", "eval-mode"]
    for report in checked, gs.diagnose(tmp_path):
        assert [f.code for f in report.findings if f.code in faults] == ([] if is_sound else faults)


def test_binary_cross_entropy_on_exclusive_classes(tmp_path):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(8, "sigmoid")])
    model.compile(keras.optimizers.SGD(0.1), "binary_crossentropy")
    with gs.watch(model, dir=tmp_path):
        model.fit(X, np.eye(8)[LABELS], epochs=24, verbose=0)
    first = gs.diagnose(tmp_path).findings[0]
    assert (first.code, first.severity) == ("output-loss-mismatch", "warning")
    assert "softmax" in first.fix


@pytest.mark.parametrize(
    ("units", "loss", "y", "advice"),
    [
        (1, "mse", 100 * X[:, :1], "Remove the softmax"),
        (4, "sparse_categorical_crossentropy", LABELS / 255, "Do not scale the labels"),
    ],
)
def test_the_fix_of_a_head_fits_the_task(tmp_path, units, loss, y, advice):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(units, "softmax")])
    model.compile("sgd", loss)
    with (
        gs.watch(model, dir=tmp_path),
        warnings.catch_warnings(action="ignore", category=UserWarning),
    ):
        model.fit(X, y, verbose=0)
    assert gs.diagnose(tmp_path).findings[0].fix.startswith(advice)
