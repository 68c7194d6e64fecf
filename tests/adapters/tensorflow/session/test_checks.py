"""`gs.check` on train ops: each fault beside its repaired twin."""

import pytest
import tensorflow as tf

import gradsight as gs
from tests.adapters.tensorflow.session.support import dialect_graph, network, v1, weight

pytestmark = pytest.mark.filterwarnings("ignore:gradsight. A session cannot fetch from inside")


def custom_square(hidden, faulty):
    return tf.custom_gradient(lambda x: (x * x, lambda dy: (1.9 if faulty else 2) * x * dy))(hidden)


def in_a_loop(hidden, faulty):
    kernel = weight("kernel", 4, 4)
    body = lambda i, h: (i + 1, tf.tanh(h @ (tf.round(kernel) if faulty else kernel)))  # noqa: E731
    return tf.while_loop(lambda i, _: i < 2, body, (0, hidden))[1]


def root(hidden, faulty):
    return tf.sqrt(hidden * hidden + (0 if faulty else 0.1))


@pytest.mark.parametrize("faulty", [True, False])
@pytest.mark.parametrize(
    ("build", "code"),
    [(custom_square, "wrong-gradient"), (in_a_loop, "no-gradient"), (root, "non-finite")],
)
def test_a_fault_and_its_twin(graph, build, code, faulty):
    feed, hidden, loss = network()
    train = v1.train.AdamOptimizer().minimize(loss + tf.reduce_mean(build(hidden, faulty)))
    report = gs.check(train, feed)
    assert [finding.code for finding in report.findings] == [code] * faulty
    assert faulty or not report.unchecked


@pytest.mark.filterwarnings("ignore:gradsight. Only weights and updates")
def test_gradients_from_a_tape_are_unchecked_and_no_fault():
    with dialect_graph("resource"):
        with tf.GradientTape() as tape:
            feed, _, loss = network()
        weights = v1.trainable_variables()
        pairs = zip(tape.gradient(loss, weights), weights, strict=True)
        report = gs.check(v1.train.AdamOptimizer().apply_gradients(pairs), feed)
    assert not report.findings
    assert any("wrong-gradient" in str(reason) for reason in report.unchecked)
