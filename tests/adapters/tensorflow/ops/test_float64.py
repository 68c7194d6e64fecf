"""The float64 replica, against NumPy and against TensorFlow's own kernels."""

from contextlib import contextmanager

import keras
import numpy as np
import pytest
import tensorflow as tf

import gradsight as gs
from gradsight._core.ops import tensors_of

v1 = tf.compat.v1
random = np.random.default_rng(0)
X, W = (random.standard_normal(shape).astype("float32") for shape in [(6, 4), (4, 3)])
pytestmark = pytest.mark.filterwarnings("ignore:.*cannot fetch from inside a loop")


def eagerly(loss_of):
    weight, optimizer = tf.Variable(W, name="w"), keras.optimizers.SGD()

    def step(x):
        with tf.GradientTape() as tape:
            loss = loss_of(x @ weight)
        optimizer.apply(tape.gradient(loss, [weight]), [weight])

    return gs.snapshot(step, tf.constant(X), ops=True).ops


def in_session(loss_of, use_resource=True):
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, (None, 4))
        loss = loss_of(x @ v1.Variable(W, name="w", use_resource=use_resource))
        train = v1.train.GradientDescentOptimizer(0.1).minimize(loss)
        session.run(v1.global_variables_initializer())
        return gs.snapshot(train, feed_dict={x: X}, session=session, ops=True).ops


def with_ref_variables(loss_of):
    return in_session(loss_of, use_resource=False)


@pytest.fixture(params=[eagerly, in_session, with_ref_variables])
def capture(request):
    return request.param


@contextmanager
def replicated(ops):
    with ops.in_float64(ops) as replica:

        def loss_and_gradient(given=None):
            found = replica.evaluate([*ops.losses, *tensors_of(ops.gradients["w"])], given or {})
            return found[ops.losses[0]], ops.add_up(ops.gradients["w"], "w", found)

        yield replica, loss_and_gradient


def first(ops, role):
    return next(op for op in ops.ops.values() if op.role == role and not op.is_backward)


def test_it_is_exact_to_float64_and_anything_can_be_replaced(capture):
    ops = capture(lambda h: tf.reduce_sum(tf.sin(h)))
    x, w = X.astype("float64"), W.astype("float64")
    cases = [
        ({"w": w / 3}, x, x @ (w / 3)),
        ({first(ops, "input").name: x / 7}, x / 7, x / 7 @ w),
        ({first(ops, "product").name: x[:, :3] / 3}, x, x[:, :3] / 3),
        ({}, x, x @ w),
    ]
    with replicated(ops) as (replica, evaluate):
        assert not replica.coarse
        for given, inputs, h in cases:
            loss, gradient = evaluate(given)
            np.testing.assert_allclose(loss, np.sin(h).sum(), rtol=1e-13)
            np.testing.assert_allclose(gradient, inputs.T @ np.cos(h), rtol=1e-12)


def batch_norm(training):
    def loss_of(h):
        known = {} if training else {"mean": [0.1, 0.2, 0.3], "variance": [1.0, 2.0, 3.0]}
        image = tf.reshape(h, (3, 2, 1, 3))
        y, _, _ = v1.nn.fused_batch_norm(image, h[0], h[1], is_training=training, **known)
        return tf.reduce_sum(tf.sin(y))

    return loss_of


LOSSES = {
    "dropout": lambda h: tf.reduce_sum(tf.nn.dropout(h, 0.5) ** 2),
    "batch norm": batch_norm(training=True),
    "frozen batch norm": batch_norm(training=False),
    "loop": lambda h: tf.reduce_sum(tf.scan(lambda state, row: tf.tanh(state * row), h)),
    "resize": lambda h: tf.reduce_sum(tf.image.resize(h[..., None], (4, 4)) ** 2),
}


@pytest.mark.parametrize("name", LOSSES)
def test_it_repeats_the_real_step(capture, name):
    ops = capture(LOSSES[name])
    with replicated(ops) as (replica, evaluate):
        loss, gradient = evaluate()
        coarse = [ops.ops[each].type for each in replica.coarse]
    assert coarse == ["ResizeBilinear"] * (name == "resize")
    np.testing.assert_allclose(loss, ops.values[ops.losses[0]], rtol=1e-5)
    np.testing.assert_allclose(gradient, ops.gradient("w"), rtol=1e-4, atol=1e-4)


def test_batch_statistics_can_be_held(capture):
    ops = capture(batch_norm(training=True))
    y, *statistics = first(ops, "batch_norm").outputs[:3]
    changed = {first(ops, "input").name: np.concatenate([X[:-1], X[-1:] + 1])}
    with replicated(ops) as (replica, _):
        before = replica.evaluate([y, *statistics], {})
        held = replica.evaluate([y], changed | {name: before[name] for name in statistics})
        free = replica.evaluate([y], changed)
    np.testing.assert_array_equal(held[y][0], before[y][0])
    assert not np.allclose(free[y][0], before[y][0])


def test_every_evaluation_starts_from_the_same_state():
    def loss_of(h):
        count = v1.Variable(1.0, trainable=False)
        return tf.reduce_sum(h) * count.assign_add(1.0)

    with replicated(in_session(loss_of)) as (_, evaluate):
        losses = [evaluate()[0] for _ in range(3)]
    np.testing.assert_allclose(losses, 2 * (X.astype("float64") @ W).sum(), rtol=1e-12)


def test_a_value_that_does_not_fit_is_explained(capture):
    with (
        replicated(capture(tf.reduce_sum)) as (_, evaluate),
        pytest.raises(gs.GradsightError, match="cannot be run in float64"),
    ):
        evaluate({"w": np.ones((5, 5))})
