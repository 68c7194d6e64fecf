"""The values inside a session's loops and branches."""

import tempfile
from contextlib import closing

import numpy as np
import pytest
import tensorflow as tf

import gradsight as gs
from gradsight._adapters.tensorflow.session.adapter import ADAPTER
from gradsight._recording.collector import Collector
from gradsight._rules.codes.non_finite import first_non_finite
from tests.adapters.tensorflow.session.support import v1

X, W = np.float32([1, 2]), np.float32([0.5, 1.5])


def looped(step, after=lambda h: h):
    w, x = v1.get_variable("w", initializer=W), v1.placeholder(tf.float32, [2], name="x")
    _, h = tf.while_loop(
        lambda i, _: i < 4, lambda i, h: (i + 1, step(h, w)), [0, x], parallel_iterations=1
    )
    return v1.train.GradientDescentOptimizer(0.01).minimize(tf.reduce_sum(after(h))), {x: X}, w


def test_each_iteration_and_the_taken_branch(graph):
    def branch(h):
        return tf.cond(h[0] > 0, lambda: tf.sqrt(h), lambda: tf.exp(h))

    train, feed, _ = looped(lambda h, w: h * w, branch)
    ops = gs.snapshot(train, feed_dict=feed, ops=True).ops
    np.testing.assert_allclose(ops.iterations["while/mul"], [X * W**n for n in (1, 2, 3, 4)])
    np.testing.assert_allclose(ops.values["cond/Sqrt"], np.sqrt(X * W**4), rtol=1e-6)
    assert "cond/Exp" not in ops.values
    assert __file__ in ops.ops["while/mul"].source
    (back,) = (
        op
        for op in ops.ops.values()
        if op.differentiates == "while/mul" and op.name.endswith("mul_grad/Mul")
    )
    slope = 0.5 / np.sqrt(X * W**4)
    expected = [slope * W**n for n in (1, 2, 3, 4)]
    np.testing.assert_allclose(ops.iterations[back.name], expected, rtol=1e-5)


@pytest.mark.filterwarnings("ignore:.*optimised away")
def test_a_live_session_trains_the_same_and_shows_no_rewritten_value(graph, tmp_path, monkeypatch):
    def step(h, w):
        noise = tf.random.stateless_uniform([2], [1, 2]) + tf.random.uniform([2])
        return tf.tanh(tf.square(tf.subtract(h, w, name="gap")) * noise, name="state")

    train, feed, w = looped(step)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    options, metadata = v1.RunOptions(output_partition_graphs=True), v1.RunMetadata()

    def trained():
        with v1.Session() as session:
            session.run(w.initializer)
            for _ in range(3):
                session.run(train, feed, options, metadata)
            return session.run(w)

    plain, seen = trained(), Collector(ops=True)
    metadata.Clear()
    with closing(ADAPTER.attach(seen, [], [])):
        np.testing.assert_allclose(trained(), plain, rtol=1e-6)
    assert metadata.partition_graphs
    assert options == v1.RunOptions(output_partition_graphs=True)
    assert not list(tmp_path.glob("gradsight*"))
    assert [len(each.ops.iterations["while/state"]) for each in seen.snapshots] == [4, 4, 4]
    gaps = seen.snapshots[0].ops.iterations.get("while/gap")
    assert gaps is None or np.array_equal(gaps[0], X - W)


def test_a_finite_loop_is_not_blamed(graph):
    train, feed, _ = looped(lambda h, w: tf.math.log(h * w + 0.7))
    assert first_non_finite(gs.snapshot(train, feed_dict=feed, ops=True)) is None


def test_a_nan_is_traced_to_its_iteration(graph):
    train, feed, _ = looped(lambda h, w: tf.sqrt(h * w) - 0.6)  # 0.11, -0.37, NaN
    found = first_non_finite(gs.snapshot(train, feed_dict=feed, ops=True))
    assert "'while/Sqrt'" in found.message
    assert "iteration 2" in found.message
    assert __file__ in found.source


def test_a_backward_inf_is_traced_to_the_forward_line(graph):
    train, feed, _ = looped(lambda h, w: tf.sqrt(tf.nn.relu(h * w - 0.5) * w) + h)
    found = first_non_finite(gs.snapshot(train, feed_dict=feed, ops=True))
    assert "The gradient of 'while/Sqrt'" in found.message


def test_a_branch_within_a_loop(graph):
    def step(h, w):
        return tf.cond(h[1] < 4, lambda: tf.multiply(h, w, name="grown"), lambda: tf.sin(h))

    train, feed, _ = looped(step)
    ops = gs.snapshot(train, feed_dict=feed, ops=True).ops
    np.testing.assert_allclose(ops.iterations["while/cond/grown"][:2], [X * W, X * W * W])
    np.testing.assert_allclose(ops.iterations["while/cond/Sin"][0], np.sin(X * W * W), rtol=1e-6)


def test_a_scan_over_time_keeps_its_order(graph):
    w, x = v1.get_variable("w", initializer=W), v1.placeholder(tf.float32, [None, 2])
    states = tf.scan(lambda h, row: tf.tanh(h + tf.multiply(row, w, name="drive")), x)
    train = v1.train.GradientDescentOptimizer(0.1).minimize(tf.reduce_sum(states))
    rows = np.random.default_rng(0).normal(size=(30, 2)).astype("float32")
    ops = gs.snapshot(train, feed_dict={x: rows}, ops=True).ops
    np.testing.assert_allclose(ops.iterations["scan/while/drive"], rows[1:] * W)
