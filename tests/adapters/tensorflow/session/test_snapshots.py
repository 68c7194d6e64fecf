"""One step of a graph, op by op, and what taking it leaves behind."""

from contextlib import closing

import numpy as np
import pytest
import tensorflow as tf

import gradsight as gs
from gradsight._adapters.tensorflow.session.adapter import ADAPTER
from gradsight._recording.collector import Collector
from tests.adapters.tensorflow.session.support import (
    X,
    Y,
    assert_close,
    network,
    session,
    v1,
    watching,
    weight,
)

pytestmark = pytest.mark.filterwarnings("ignore:gradsight. A session cannot fetch from inside")


def adam(loss, **options):
    return v1.train.AdamOptimizer(0.1).minimize(loss, **options)


def state(sess):
    return sess.run({variable.name: variable for variable in v1.global_variables()})


def test_every_value_and_gradient_is_that_of_before_the_update(graph):
    feed, _, data = network()
    weights = v1.trainable_variables()
    loss = data + tf.add_n([tf.nn.l2_loss(tf.reshape(w, [-1])) for w in weights])
    forward = [
        edge
        for op in graph.get_operations()
        for edge in op.outputs
        if op.type in ("MatMul", "AddV2", "Relu", "Sub", "Square", "Mean", "Reshape", "L2Loss")
    ]
    train = adam(loss, global_step=v1.train.get_or_create_global_step())
    expected = tf.gradients(loss, [*forward, *weights])
    with session() as sess:
        snap = gs.snapshot(train, feed, ops=True)
        values, gradients = sess.run([[*forward, *weights], expected], feed)
    for tensor, value, gradient in zip([*forward, *weights], values, gradients, strict=True):
        name = tensor.name.removesuffix(":0")
        assert_close(snap.ops.values[name], value, name)
        assert_close(snap.ops.gradient(name), gradient, name)
    assert (snap.ops.values["global_step"], snap.ops.losses) == (0, [loss.op.name])


def test_what_is_known_of_ops_and_weights(graph):
    feed, hidden, loss = network()
    spare, rate = v1.placeholder(tf.float32, [None], "spare"), v1.placeholder(tf.float32, [])
    doubled = tf.custom_gradient(lambda x: (x * 1, lambda dy: 2 * dy))(loss)
    weight("idle", 2)
    w1, b1, w2, _ = v1.trainable_variables()
    train = v1.train.GradientDescentOptimizer(rate).minimize(doubled, var_list=[w1, b1])
    adam(tf.reduce_sum(hidden @ w2), var_list=[w2])
    ops = gs.snapshot(train, feed | {spare: [1, 2], rate: 0.1}, ops=True).ops
    held = {name: (w.is_held, w.is_held_elsewhere) for name, w in ops.weights.items()}
    assert held == {"w1": (1, 0), "b1": (1, 0), "w2": (0, 1), "idle": (0, 0)}
    assert ops.weights["w1"].variable is w1
    assert_close(ops.add_up(ops.weights["w1"].applied, "w1", ops.values), ops.gradient("w1"))
    assert ops.arguments == {"x": ["x"], "y": ["y"], "spare": ["spare"]}
    roles = [ops.ops[name].role for name in ("x", "w1", "hidden", doubled.op.name)]
    assert roles == ["input", "weight", "relu", "custom"]
    assert ops.specs["w1"] == ((3, 4), "float32")
    assert ops.ops["hidden"].stack[-1].function == "network"
    assert ops.ops["out"].attributes["transpose_a"] is False
    (relu_grad,) = (op for op in ops.ops.values() if op.type == "ReluGrad")
    assert (relu_grad.is_backward, relu_grad.differentiates) == (True, "hidden")
    seen = set()
    for op in ops.ops.values():
        assert seen.issuperset(op.inputs)
        seen.update(op.outputs)


@pytest.mark.parametrize("taken", [True, False])
def test_loops_and_branches(graph, taken):
    kernel, start, flag = weight("kernel", 3, 3), weight("start", 1, 3), v1.placeholder(tf.bool, [])
    first = tf.cond(flag, lambda: start * 2, lambda: tf.ones([1, 3]))
    body = lambda i, h: (i + 1, tf.tanh(h @ kernel))  # noqa: E731
    loss = tf.reduce_sum(tf.while_loop(lambda i, _: i < 3, body, (0, first))[1])
    train, expected = adam(loss), tf.gradients(loss, [kernel, start])
    with session() as sess:
        ops = gs.snapshot(train, {flag: taken}, ops=True).ops
        for name, gradient in zip(ops.weights, sess.run(expected, {flag: taken}), strict=True):
            assert_close(ops.gradient(name), gradient)
    assert {"kernel", "start"} <= set(ops.forward)


def test_sparse_gradients_and_a_loss_scale(graph):
    table = weight("table", 6, 2)
    loss = tf.reduce_sum(tf.square(tf.gather(table, [1, 1, 4])))
    (scaled,) = tf.gradients(loss * 128.0, table)
    pair = tf.IndexedSlices(scaled.values / 128.0, scaled.indices, scaled.dense_shape), table
    ops = gs.snapshot(v1.train.AdagradOptimizer(0.1).apply_gradients([pair]), ops=True).ops
    assert_close(ops.gradient("table"), ops.values["table"] * np.c_[[0, 4, 0, 0, 2, 0]])
    assert ops.loss_scale == 128


def test_the_session_the_graph_and_other_watches_are_left_alone(graph):
    feed, _, loss = network()
    shared = tf.zeros([2])
    tf.get_static_value(shared)  # forbids feeding it
    a, b = v1.Variable(shared, name="a"), v1.Variable(shared, name="b")
    train = adam(loss + tf.reduce_sum(a - b), global_step=v1.train.get_or_create_global_step())
    sess = session()
    sess.run(train, feed)
    graph.finalize()
    before, size = state(sess), len(graph.get_operations())
    with watching() as keeper:
        snap = gs.snapshot(train, feed_dict=feed, session=sess, ops=True)
        with pytest.raises(gs.GradsightError, match="The step failed"):
            gs.snapshot(train, {**feed, "y:0": Y[:2]}, sess)
    np.testing.assert_equal(state(sess), before)
    assert (keeper.steps, len(graph.get_operations()), snap.step) == ([], size, 1)
    sess.run(train, feed)
    for name in ("w1", "a", "b"):
        assert_close(snap[name, "weight"] + snap[name, "update"], state(sess)[f"{name}:0"])


def test_a_live_step_can_be_taken_again_after_its_session_has_closed(graph):
    class Stopper(Collector):
        def on_ops(self, ops, again):
            super().on_ops(ops, again)
            self.call = again()

    x = v1.data.make_one_shot_iterator(tf.data.Dataset.from_tensor_slices(X).batch(2)).get_next()
    train, observer = adam(tf.reduce_sum(tf.tanh(x @ weight("w", 3, 2)))), Stopper(ops=True)
    with session() as sess, closing(ADAPTER.attach(observer, [], [])):
        sess.run(train)
        sess.run(train)
    live, again = observer.snapshots[1], gs.snapshot(observer.call.step, **observer.call.kwargs)
    assert live.ops.ops[x.op.name].role == "input"
    assert_close(live.ops.values[x.op.name], X[2:4])
    assert_close(again["w", "update"], live["w", "update"])


def test_iterators_and_tables(graph):
    words = tf.data.Dataset.from_tensor_slices(["b", "a"]).batch(1)
    iterator = v1.data.make_initializable_iterator(words)
    fixed = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a", "b"], [0, 1]), -1)
    mutable = tf.lookup.experimental.MutableHashTable(tf.string, tf.float32, 1.0)
    word = iterator.get_next()
    rows = tf.gather(weight("table", 2, 1), fixed.lookup(word))
    train = adam(tf.reduce_sum(rows * mutable.lookup(word)))
    assert_close(gs.snapshot(train)["table", "weight_grad"], [[0], [1]])
    with session() as sess:
        sess.run([iterator.initializer, v1.tables_initializer(), mutable.insert("a", 5.0)])
        sess.run(word)
        assert_close(gs.snapshot(train, ops=True)["table", "weight_grad"], [[5], [0]])


def test_a_queue_in_a_fresh_and_in_a_monitored_session(graph):
    x = v1.train.batch([tf.constant([1.0, 2.0])], 3)
    train = adam(tf.reduce_sum(x * weight("w", 2)))
    assert_close(gs.snapshot([train])["w", "weight_grad"], [3, 6])
    with v1.train.MonitoredSession() as sess:
        assert_close(gs.snapshot(train, session=sess)["w", "weight_grad"], [3, 6])


def test_mistakes_are_named(graph):
    feed, _, loss = network()
    train, closed = adam(loss), session()
    closed.close()
    for args, message in [
        (({"x:0": X},), "needs a value for 'y'"),
        ((X, Y), "takes feed_dict="),
        (({"z:0": X},), "feed does not fit"),
        ((feed, v1.Session()), "has not initialised 'w1'"),
        ((feed, closed), "is closed"),
        ((feed, v1.Session(graph=tf.Graph())), "another graph"),
    ]:
        with pytest.raises(gs.GradsightError, match=message):
            gs.snapshot(train, *args)
