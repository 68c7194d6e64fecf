"""Gradients of parts, and the ops between a tensor and a loss."""

import numpy as np
import pytest
import tensorflow as tf

import gradsight as gs
from gradsight._adapters.tensorflow.session.adapter import ADAPTER
from tests.adapters.tensorflow.session.support import assert_close, network, session, v1, weight


def test_a_part_gets_its_part_of_the_gradient(graph):
    table = weight("table", 4, 3)
    doubled = table * 2
    loss = tf.reduce_sum(tf.square(doubled)) + tf.reduce_sum(tf.gather(table, [1, 1]))
    looked_up = weight("looked_up", 4, 3)
    loss += tf.reduce_sum(tf.gather(looked_up, [0, 2, 2]))
    parts = [
        (lambda x: tf.gather(x, [3, 1, 1]), np.s_[[3, 1, 1]]),
        (lambda x: tf.nn.embedding_lookup(x, [2]), np.s_[[2]]),
        (lambda x: tf.gather(x, [2, 0], axis=1), np.s_[:, [2, 0]]),
        (lambda x: tf.gather_nd(x, [[1, 2], [0, 0]]), np.s_[[1, 0], [2, 0]]),
        (lambda x: x[1:3, -1], np.s_[1:3, -1]),
        (lambda x: tf.slice(x, [1, 0], [2, 2])[0], np.s_[1, :2]),
        (lambda x: tf.unstack(x)[2], np.s_[2]),
        (lambda x: tf.split(x, 2)[1], np.s_[2:]),
    ]
    with session() as sess:
        value = sess.run(table)
        wholes = [
            (table, 8 * value + np.c_[[0, 2, 0, 0]]),
            (doubled, 4 * value),
            (looked_up, np.ones((4, 3)) * np.c_[[1, 0, 2, 0]]),
        ]
        tensors = [take(source) for source, _ in wholes for take, _ in parts]
        expected = [whole[index] for _, whole in wholes for _, index in parts]
        for found, wanted in zip(sess.run(gs.gradients(loss, tensors)), expected, strict=True):
            assert_close(found, wanted)


def test_no_path_gives_none_and_eager_values_an_error(graph):
    _, hidden, loss = network()
    idle = weight("idle", 2)
    found = ADAPTER.gradients(loss, [idle, idle[:1], hidden * 2, hidden])
    assert [gradient is None for gradient in found] == [True, True, True, False]
    with pytest.raises(gs.GradsightError, match="no part of the loss's graph"):
        gs.gradients(loss, [np.ones(2)])
    with pytest.raises(gs.GradsightError, match="GradientTape"):
        gs.gradients(1.0, [idle])


BREAKS = {
    "Round": tf.round,
    "StopGradient": tf.stop_gradient,
    "ArgMax": lambda x: tf.cast(tf.argmax(x), tf.float32),
    "PyFunc": lambda x: tf.numpy_function(np.tanh, [x], tf.float32),
}


@pytest.mark.parametrize("kind", BREAKS)
def test_a_trace_shows_the_op_that_passes_nothing(graph, kind):
    w = weight("w", 3)
    looped = tf.while_loop(lambda i, _: i < 2, lambda i, h: (i + 1, tf.tanh(h)), (0, w * 2))[1]
    chosen = tf.cond(looped[0] > 0, lambda: looped * 2, lambda: looped)
    aside = tf.exp(w, name="aside")
    v1.train.AdamOptimizer().minimize(aside)
    ops, name = ADAPTER.trace(None, tf.reduce_sum(BREAKS[kind](chosen)), w)
    reached = {name}
    for _ in range(2):  # once more, for the loop's way back
        for op in ops.ops.values():
            if any(x in reached and ops.passes(op, i) for i, x in enumerate(op.inputs)):
                reached.update(op.outputs)
    (breaker,) = (op for op in ops.ops.values() if op.type == kind)
    assert reached >= {breaker.inputs[0], "aside"}
    assert reached.isdisjoint([breaker.name, *ops.losses])
    assert (ops.weights[name].variable, ops.values) == (w, {})
    assert not any(op.is_backward for op in ops.ops.values())


def test_a_trace_inside_a_function():
    w, traces = tf.Variable([1.0, 2.0]), []

    @tf.function(autograph=False)
    def step():
        traces.append(ADAPTER.trace(None, tf.reduce_sum(tf.round(w * 2)), w))

    step()
    ((ops, name),) = traces
    assert ops.weights[name].variable is w
    assert name in ops.forward
    assert ADAPTER.trace(None, step, w) is None


def test_why_none_agrees_with_tensorflow_inside_loops_and_branches(graph):
    a, b, c, idle = (weight(name, 2) for name in ("a", "b", "c", "idle"))
    chosen = tf.cond(a[0] > 0, lambda: tf.round(a) + b, lambda: tf.stop_gradient(a))
    body = lambda i, g, h: (i + 1, g * c, h + g)  # noqa: E731
    loss = tf.reduce_sum(tf.while_loop(lambda i, *_: i < 2, body, (0, chosen, tf.zeros(2)))[2])
    v1.train.AdamOptimizer().minimize(loss), v1.train.Saver()
    assert [gs.why_none(loss, x) is None for x in (a, b, c)] == [False, True, True]
    assert [g is not None for g in tf.gradients(loss, [a, b, c])] == [False, True, True]
    assert "the loss never uses it" in gs.why_none(loss, idle).message


def test_why_none_sees_an_assignment(graph):
    w, store = weight("w", 2), weight("store", 2)
    with tf.control_dependencies([store.assign(w * 2)]):
        loss = tf.reduce_sum(store.read_value())
    assert "assigns it to a variable" in gs.why_none(loss, w).message
