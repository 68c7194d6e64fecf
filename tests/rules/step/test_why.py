import numpy as np
import pytest
import tensorflow as tf

import gradsight as gs
from tests.rules.step.tiny_steps import X, line_of, v1, weight

LABELS = np.eye(3, dtype="float32")[np.arange(8) % 3]


def in_graph(loss_of):
    with tf.Graph().as_default():
        w = weight("w", 4, 3)
        loss = tf.reduce_sum(loss_of(w))
        finding = gs.why_none(loss, w)
        assert (finding is None) == (tf.gradients(loss, w)[0] is not None)
        return finding


def eagerly(loss_of):
    w = weight("w", 4, 3)
    return gs.why_none(lambda: tf.reduce_sum(loss_of(w)), w)


def swapped(w):
    return v1.nn.softmax_cross_entropy_with_logits(labels=tf.matmul(X, w), logits=LABELS)


both = pytest.mark.parametrize("ask", [in_graph, eagerly])


@both
@pytest.mark.parametrize(
    ("loss_of", "said", "line"),
    [
        (lambda w: tf.one_hot(tf.argmax(w), 4) * 2, "ArgMax", "tf.argmax"),
        (lambda w: tf.round(w * 2) * 2, "Round", "tf.round"),
        (lambda w: tf.cast(tf.cast(w, tf.int32), tf.float32), "cast to int32", "tf.int32"),
        (lambda w: tf.cast(w > 0, tf.float32), "comparison", "w > 0"),
        (lambda w: tf.stop_gradient(w * 2) + 1, "StopGradient", "tf.stop_gradient"),
        (swapped, "labels and logits are swapped", "labels="),
    ],
)
def test_the_op_and_the_line_of_a_break(ask, loss_of, said, line):
    finding = ask(loss_of)
    assert finding.code == "no-gradient"
    assert said in finding.message
    assert line in line_of(finding)


@both
def test_one_open_route_is_enough(ask):
    assert ask(lambda w: w + tf.stop_gradient(tf.round(w) - w)) is None


@both
def test_a_variable_that_is_never_used(ask):
    assert "never uses" in ask(lambda w: weight("other", 2) * 2).message


def test_a_trip_through_numpy():
    def loss_of(w):
        array = (w * 2).numpy()
        return tf.square(np.tanh(array))

    finding = eagerly(loss_of)
    assert "NumPy" in finding.message
    assert ".numpy()" in line_of(finding)


def test_work_done_before_the_function():
    w = weight("w", 4, 3)
    early = tf.matmul(X, w)
    finding = gs.why_none(lambda: tf.reduce_sum(early), w)
    assert "outside the tape" in finding.message
    assert "reduce_sum(early)" in line_of(finding)


def test_an_integer():
    count = tf.Variable(3)
    assert "int32" in gs.why_none(lambda: tf.cast(count, tf.float32) * 2, count).message


def test_rows_gathered_after_the_loss_was_built():
    w = weight("w", 4, 3)
    findings = [gs.why_none(lambda: tf.reduce_sum(w * w), tf.gather(w, [0, 2]))]
    with tf.Graph().as_default():
        table = weight("table", 4, 3)
        findings.append(gs.why_none(tf.reduce_sum(table * table), tf.gather(table, [0, 2])))
    for finding in findings:
        assert "gathered" in finding.message
        assert "gs.gradients" in finding.fix
        assert "gs.restrict" in finding.fix
