"""Watching a session: what is a step, what it returns, and that nothing changes."""

import collections
import os
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

import gradsight as gs
from gradsight._adapters.tensorflow.graph import compat
from gradsight._adapters.tensorflow.session.adapter import ADAPTER
from tests.adapters.tensorflow.session.support import (
    Keeper,
    X,
    Y,
    assert_close,
    dialect_graph,
    network,
    session,
    v1,
    watching,
    weight,
)

SGD = v1.train.GradientDescentOptimizer


def test_a_step_with_its_names_and_facts(graph):
    feed, _, loss = network()
    step = v1.train.get_or_create_global_step()
    train = SGD(v1.train.exponential_decay(0.5, step, 1, 0.5)).minimize(loss, step)
    norm = v1.global_norm(v1.gradients(loss, v1.trainable_variables()))
    with session() as sess:
        sess.run(train, feed)
        before, expected, norm = sess.run([v1.trainable_variables()[0], loss, norm], feed)
        with watching(sess) as seen:
            sess.run(loss, feed)
            sess.run(train, feed)
        after = sess.run(v1.trainable_variables()[0])
    assert seen.steps == [("GradientDescent", 1)]
    scalars = {"loss": expected, "learning_rate": 0.25, "grad_norm": norm}
    assert seen.scalars == [pytest.approx(scalars)]
    (found,) = seen.tensors
    expected_names = ":input MatMul add hidden out :target sub Square loss"
    assert found.names("activation") == expected_names.split()
    np.testing.assert_array_equal(found["w1", "weight"], before)
    np.testing.assert_array_equal(found["w1", "update"], after - before)
    np.testing.assert_array_equal(found[":target", "activation"], Y)
    assert (
        seen.facts["hidden"].items()
        >= {"type": "Relu", "inputs": ["add"], "activation": "relu"}.items()
    )
    assert seen.facts["w2"] == {"layer": "out", "unit_axis": -1}


def test_a_step_by_partial_run_trains_and_is_named(graph, tmp_path):
    feed, _, loss = network()
    with tf.control_dependencies([SGD(0.1).minimize(loss)]):
        trained = tf.identity(loss)
    with session() as sess:
        before = sess.run(loss, feed)
        with pytest.warns(gs.GradsightWarning, match="partial_run"), gs.watch(sess, dir=tmp_path):
            handle = sess.partial_run_setup([trained], list(feed))
            assert sess.partial_run(handle, trained, feed) == before
        assert sess.run(loss, feed) != before


def test_every_way_to_run_returns_what_it_would_have(graph):
    feed, hidden, loss = network()
    train = SGD(0.0).minimize(loss, name="train")
    pair = collections.namedtuple("pair", "a b")
    by_name = {"x:0": X, "y:0": Y}
    with session(kind=v1.InteractiveSession).as_default() as sess:
        run = sess.run
        calls = [
            lambda: run("train", by_name),
            lambda: train.run(feed),
            lambda: run({"a": pair(train, ["loss:0", hidden]), 1: ()}, {tuple(feed): (X, Y)}),
            lambda: sess.make_callable([loss, train], list(feed))(X, Y),
        ]
        plain = [repr(call()) for call in calls]
        with watching(sess) as seen:
            assert [repr(call()) for call in calls] == plain
    sess.close()
    assert [step for _, step in seen.steps] == [0, 1, 2, 3]


def test_a_callable_without_feeds(graph):
    train = SGD(0.1).minimize(tf.nn.l2_loss(weight("w", 2)))
    with session() as sess:
        with watching(sess) as seen:
            call = sess.make_callable(train)
            assert call() is None
        call()
    assert len(seen.steps) == 1


@pytest.mark.parametrize("given", [True, False])
def test_a_monitored_session(graph, given):
    feed, _, loss = network()
    train = v1.train.AdamOptimizer().minimize(loss, v1.train.get_or_create_global_step())
    hooks = [v1.train.StopAtStepHook(3), v1.train.NanTensorHook(loss)]
    with v1.train.MonitoredTrainingSession(hooks=hooks) as sess:
        assert ADAPTER.claims(sess)
        with watching(*[sess] * given) as seen:
            while not sess.should_stop():
                sess.run(train, feed)
    assert seen.steps == [("Adam", 0), ("Adam", 1), ("Adam", 2)]


def test_the_users_mistakes_raise_as_before(graph):
    feed, _, loss = network()
    train = SGD(0.1).minimize(loss, v1.train.get_or_create_global_step())
    with v1.Session() as sess, watching(sess) as seen:
        with pytest.raises(tf.errors.FailedPreconditionError):
            sess.run(train, feed)
        sess.run(v1.global_variables_initializer())
        with pytest.raises(ValueError, match="Cannot feed"):
            sess.run(train, {"x:0": [1.0], "y:0": Y})
        with pytest.raises(ValueError, match="nothing"):
            sess.run([train, "nothing"], feed)
    assert seen.steps == []


def test_a_fed_intermediate_tensor(graph):
    _, hidden, loss = network()
    train = SGD(0.1).minimize(loss, var_list=v1.trainable_variables()[2:])
    given = np.ones((5, 4), "float32")
    with session() as sess, watching(sess) as seen:
        sess.run(train, {hidden: given, "y:0": Y})
    (found,) = seen.tensors
    assert_close(found["out", "activation"], given @ found["w2", "weight"])


def test_a_loss_with_side_effects_is_not_run(graph):
    feed, _, loss = network()
    calls = v1.get_variable("calls", initializer=0, trainable=False)
    with tf.control_dependencies([v1.assign_add(calls, 1)]):
        loss = tf.identity(loss)
    train = SGD(0.1).minimize(loss)
    with session() as sess, watching(sess) as seen:
        with pytest.warns(gs.GradsightWarning, match="side effects: 'loss'"):
            sess.run(train, feed)
        assert sess.run(calls) == 0
    assert ("hidden", "activation_grad") in seen.tensors[0]


def test_values_that_race_with_the_update_are_those_before_it(graph):
    w = weight("w", 200, 200)
    flat = tf.reshape(w, [-1], name="flat")
    train = SGD(1.0).minimize(tf.reduce_sum(flat) + tf.reduce_sum(w))
    with session() as sess, watching(sess, every=2) as seen:
        for _ in range(20):
            before = sess.run(w)
            sess.run(train)
            assert seen.scalars[-1]["loss"] == pytest.approx(2 * before.sum(dtype=float), rel=1e-3)
            if found := seen.tensors[-1]:
                np.testing.assert_array_equal(found["flat", "activation"], before.ravel())


@pytest.mark.filterwarnings("ignore:.*inside a loop")
@pytest.mark.parametrize("in_function", [False, True])
def test_weights_are_bit_identical_with_dropout_and_skipped_steps(graph, in_function):
    feed, hidden, _ = network()
    if in_function:
        hidden = tf.function(lambda h: tf.nn.dropout(h, 0.3, seed=3))(hidden)
    loss = tf.reduce_sum(tf.square(tf.nn.dropout(hidden, 0.5)))
    train = v1.train.AdamOptimizer(0.1).minimize(loss)

    def trained(sess):
        for _ in range(7):
            sess.run(train, feed)
        return [value.tobytes() for value in sess.run(v1.trainable_variables())]

    with session() as plain, session() as watched, watching(watched, every=3) as seen:
        assert trained(plain) == trained(watched)
    assert [found is not None for found in seen.tensors] == [True, False, False] * 2 + [True]


def test_two_optimizers_in_one_run_count_their_own_steps(graph):
    feed, hidden, loss = network()
    w1, _, w2 = v1.trainable_variables()
    one = v1.train.AdamOptimizer().minimize(loss, var_list=[w2])
    two = v1.train.AdamOptimizer().minimize(tf.reduce_sum(hidden), var_list=[w1])
    with session() as sess, watching(sess) as seen:
        sess.run(one, feed)
        sess.run(tf.group(one, two), feed)
    assert sorted(seen.steps) == [("Adam", 0), ("Adam", 1), ("Adam_1", 0)]


def test_towers_are_one_step_on_the_sum_of_their_losses(graph):
    w = weight("w", 3)
    losses = [tf.reduce_sum(tf.square(w * row)) for row in X[:2]]
    mean = tf.reduce_mean(tf.stack([tf.gradients(loss, w)[0] for loss in losses]), 0)
    train = SGD(0.1).apply_gradients([(mean, w)])
    with session() as sess, watching(sess) as seen:
        sess.run(train)
    (found,) = seen.tensors
    assert_close(found["w", "weight_grad"], 2 * found["w", "weight"] * (X[:2] ** 2).sum(0))


def test_fed_gradients_leave_weights_and_updates(graph):
    w, given = weight("w", 3), v1.placeholder(tf.float32, [3])
    train = SGD(1.0).apply_gradients([(given, w)])
    warned = pytest.warns(gs.GradsightWarning, match="Only weights and updates")
    with session() as sess, watching(sess) as seen, warned:
        sess.run(train, {given: X[0]})
    assert_close(seen.tensors[0]["w", "update"], -X[0])


def test_a_tape_in_a_graph_is_not_missed_silently():
    with dialect_graph("resource"):
        w = weight("w", 3)
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(w * w)
        train = w.assign_sub(tape.gradient(loss, w))
        warned = pytest.warns(gs.GradsightWarning, match="Only weights and updates")
        with session() as sess, watching(sess) as seen, warned:
            sess.run(train)
    assert_close(seen.tensors[0]["w", "update"], -2 * seen.tensors[0]["w", "weight"])


@pytest.mark.parametrize("scale", [128.0, "dynamic"])
def test_the_loss_scale_is_divided_out(graph, scale):
    feed, hidden, loss = network()
    optimizer = v1.mixed_precision.MixedPrecisionLossScaleOptimizer(SGD(0.1), scale)
    train = optimizer.minimize(loss)
    wanted = [loss, *tf.gradients(loss, [hidden, v1.trainable_variables()[0]])]
    with session() as sess, watching(sess) as seen:
        expected = sess.run(wanted, feed)
        sess.run(train, feed)
    assert_close(seen.scalars[0]["loss"], expected[0])
    assert_close(seen.tensors[0]["hidden", "activation_grad"], expected[1])
    assert_close(seen.tensors[0]["w1", "weight_grad"], expected[2])


def test_channels_first(graph):
    image = tf.nn.bias_add(tf.ones([2, 3, 4, 4]), weight("bias", 3), "NCHW")
    train = SGD(0.1).minimize(tf.reduce_sum(tf.reshape(tf.nn.relu(image), [2, -1])))
    with session() as sess, watching(sess) as seen:
        sess.run(train)
    assert [seen.tensors[0][name, "axis"] for name in ("BiasAdd", "Relu", "Reshape")] == [1, 1, -1]


def test_watches_close_in_any_order_and_leave_no_hook(graph):
    feed, _, loss = network()
    train, untouched = SGD(0.1).minimize(loss), dict(vars(compat.Session))
    first, second = Keeper(), Keeper()
    with session() as sess:
        for attachment in [ADAPTER.attach(first, [sess], []), ADAPTER.attach(second, [], [])]:
            sess.run(train, feed)
            attachment.close()
        sess.run(train, feed)
    assert (len(first.steps), len(second.steps)) == (1, 2)
    assert dict(vars(compat.Session)) == untouched


def test_a_tap_before_the_watch_reaches_the_store(graph, tmp_path):
    feed, hidden, loss = network()
    assert gs.tap(hidden, "mine") is hidden
    train = SGD(0.1).minimize(loss)
    with session() as sess:
        expected = sess.run(tf.gradients(loss, hidden)[0], feed)
        with gs.watch(sess, dir=tmp_path):
            sess.run(train, feed)
    assert_close(gs.load(tmp_path).neurons("mine")["mean"], expected.mean(0))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["legacy_layers", "legacy_cells"])
def test_code_that_needs_legacy_keras(pytestconfig, name):
    program = [sys.executable, "-m", f"tests.adapters.tensorflow.session.{name}"]
    environment = {**os.environ, "TF_USE_LEGACY_KERAS": "1"}
    subprocess.run(program, env=environment, cwd=pytestconfig.rootpath, check=True)


def test_a_complex_activation_is_a_pair_of_real_ones(graph):
    w = weight("w", 2, 4)
    spectrum = tf.signal.fft(tf.complex(w * 1, 0.0), name="spectrum")
    train = SGD(0.0).minimize(tf.reduce_sum(tf.abs(spectrum) ** 2))
    with session() as sess, watching(sess) as seen:
        pairs = sess.run([train, spectrum])[1].view("f4").reshape(2, 4, 2)
    assert_close(seen.tensors[0]["spectrum", "activation"], pairs)
    assert_close(seen.tensors[0]["spectrum", "activation_grad"], 2 * pairs)
    assert seen.tensors[0]["spectrum", "axis"] == -2
