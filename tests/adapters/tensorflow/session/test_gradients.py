"""Every recorded gradient against one that `tf.gradients` is asked for separately."""

import random

import numpy as np
import pytest
import tensorflow as tf

from gradsight._core.errors import GradsightWarning
from tests.adapters.tensorflow.session.support import X, assert_close, session, v1, watching, weight


def dense(x, name, units=3):
    return x @ weight(f"{name}/w", x.shape[-1], units) + weight(f"{name}/b", units)


def residual(x):
    a = dense(x, "a")
    b = a + tf.tanh(dense(a, "b"))
    c = tf.add_n([a, b, b * b]) - tf.nn.bias_add(b, weight("bias", 3))
    return (a + c) * (b - c) / (2 + tf.square(a + b)) + tf.math.squared_difference(a + a, b + c)


def gates(x):
    i, f, _, o = tf.split(dense(x, "a", 12), 4, axis=1)
    joined = tf.concat([i * f, f + o, i + o], axis=1)
    first, second, third = tf.unstack(tf.reshape(joined, [-1, 3, 3]), axis=1)
    return tf.where(x > 0, first, second) + tf.maximum(third, first) + tf.stack([i, o])[1]


def shared(x):
    kernel = weight("kernel", 3, 3)
    tied = tf.tanh(tf.tanh(x @ kernel) @ tf.transpose(kernel)) @ kernel
    return tied + tf.nn.l2_loss(kernel) + tf.reshape(kernel, [9])[:3]


def embedding(x):
    table, other = weight("table", 6, 3), weight("other", 6, 3)
    twice = tf.gather(table, [1, 1, 4, 0, 1]) * tf.reduce_sum(tf.gather(table, [[1, 2]]), 1)
    wide = tf.cast(tf.tanh(dense(x, "a")), tf.float64)
    rows = tf.cast(tf.gather(wide, [4, 4, 0, 1, 2]), tf.float32)
    picked = tf.gather_nd(tf.sin(rows), [[0], [0], [3], [1], [2]])
    return twice + picked * tf.gather(other, [2, 2, 2, 3, 3]) + tf.nn.l2_loss(other)


def convolution(x):
    image = tf.reshape(dense(x, "a", 32), [-1, 4, 4, 2])
    image = tf.nn.conv2d(image, weight("filter", 2, 2, 2, 3), 1, "SAME")
    image = v1.nn.fused_batch_norm(image, weight("gamma", 3), weight("beta", 3))[0]
    logits = tf.reduce_mean(tf.nn.max_pool2d(tf.nn.relu(image), 2, 2, "VALID"), [1, 2])
    return tf.nn.sparse_softmax_cross_entropy_with_logits([0, 1, 2, 0, 1], logits)


def custom(x):
    @tf.custom_gradient
    def wrong_on_purpose(value):
        return tf.sin(value), lambda gradient: 3 * gradient

    @tf.custom_gradient
    def straight_through(value):
        return tf.round(value), lambda gradient: gradient

    a = dense(x, "a")
    b = wrong_on_purpose(a + a) + straight_through(a + x)
    with a.graph.gradient_override_map({"Sign": "Identity"}):
        signs = tf.sign(b + a)
    return signs * tf.stop_gradient(tf.exp(a)) + tf.floor(a + b) * (a + b)


def penalty(x):
    score = dense(tf.tanh(dense(x, "a")), "b")
    return score + tf.square(tf.gradients(score, x)[0])


def branch(x):
    a, kernel = tf.tanh(dense(x, "a")), weight("kernel", 3, 3)
    return dense(tf.cond(tf.reduce_sum(x) < 99, lambda: a @ kernel, lambda: a * 2), "b")


def loop(x):
    kernel, table = weight("kernel", 3, 3), weight("table", 6, 3)

    def step(state, row):
        return tf.tanh(state @ kernel + tf.gather(table, [row]))

    return dense(tf.scan(step, tf.constant([1, 1, 4]), tf.tanh(dense(x, "a")))[-1], "b")


OPS = [
    lambda a, b: a + b,
    lambda a, b: a - b,
    lambda a, b: a * b,
    lambda a, b: a / (2 + b * b),
    lambda a, b: tf.add_n([a, b, a]),
    lambda a, b: tf.identity(a) + tf.reduce_mean(b, 0, keepdims=True),
    lambda a, b: tf.reduce_mean(a, 1, keepdims=True) - b,
    lambda a, b: tf.tanh(tf.math.squared_difference(a, b)),
    lambda a, b: tf.minimum(a, b),
    lambda a, b: v1.where(a > 0, a, b),
    lambda a, b: tf.split(tf.concat([a, b], 1), [1, 3, 2], 1)[1],
    lambda a, b: tf.multiply(*tf.unstack(tf.stack([a, b]), 2)),
    lambda a, b: tf.nn.softmax(tf.matmul(a, b, transpose_b=True)) @ b,
    lambda a, b: tf.tanh(tf.einsum("bi,bj->bij", a, b))[:, 0],
    lambda a, b: tf.gather(a, [4, 4, 0, 1, 2]) + b,
    lambda a, b: tf.gather(a, [2, 2, 0], axis=1) * tf.stop_gradient(b),
    lambda a, b: tf.floor(a) * b,
    lambda a, b: tf.identity_n([a, b])[1] + a,
    lambda a, b: tf.pow(tf.sigmoid(a), tf.tanh(b)),
    lambda a, b: tf.atan2(a, 3 + tf.tanh(b)),
]


def tangle(seed):
    """A model of ops that are drawn and wired at random."""

    def model(x):
        draw = random.Random(seed)
        made = [dense(x, "a"), dense(x, "b"), x]
        for _ in range(8):
            made.append(draw.choice(OPS)(draw.choice(made), draw.choice(made[-3:])))
        return tf.add_n([*made[:2], *made[-3:]])

    return model


def check(model, batch, gate, optimizer=v1.train.AdamOptimizer):
    x = v1.placeholder(tf.float32, [batch, 3])
    loss = tf.reduce_mean(tf.square(model(x)))
    edges = [
        e
        for op in x.graph.get_operations()
        for e in op.outputs
        if e.dtype in (tf.float32, tf.float64)
    ]
    optimizer = optimizer(0.1)
    pairs = optimizer.compute_gradients(loss, gate_gradients=gate)
    gradients, variables = zip(*pairs, strict=True)
    clipped = tf.clip_by_global_norm(gradients, 1e-3)[0]
    train = optimizer.apply_gradients(zip(clipped, variables, strict=True))
    if model in (branch, loop):
        edges = [edge for edge in edges if edge.name.startswith(("Tanh", "add", "matmul", "Mean"))]
    expected = {
        (source.name.removesuffix(":0"), kind): tf.convert_to_tensor(gradient)
        for kind, sources in (("activation_grad", edges), ("weight_grad", variables))
        for source, gradient in zip(sources, tf.gradients(loss, list(sources)), strict=True)
        if gradient is not None
    }
    with session() as sess:
        expected = sess.run(expected, {x: X})
        x.graph.finalize()
        with watching(sess) as seen:
            sess.run(train, {x: X})
    (found,) = seen.tensors
    assert sorted(found.names("weight_grad")) == sorted(v.op.name for v in variables)
    for key in found:
        if key[1].endswith("_grad") and (key in expected or model not in (branch, loop)):
            scale = np.abs(expected[key]).max() or 1
            np.testing.assert_allclose(found[key], expected[key], atol=1e-5 * scale, err_msg=key[0])
    for name in found.names("activation"):
        assert not name.startswith("gradients")
        if (name, "activation_grad") in expected and name != ":input":
            assert (name, "activation_grad") in found or not expected[name, "activation_grad"].any()
    assert_close(found[loss.op.name, "activation_grad"], 1)


@pytest.mark.parametrize(("batch", "gate"), [(None, 1), (5, 0)])
@pytest.mark.parametrize(
    "model", [residual, gates, shared, embedding, convolution, custom, penalty]
)
def test_every_gradient(graph, model, batch, gate):
    check(model, batch, gate)


@pytest.mark.parametrize("optimizer", ["GradientDescent", "Adagrad"])
def test_sparse_gradients_under_other_optimizers(graph, optimizer):
    check(embedding, None, 0, getattr(v1.train, f"{optimizer}Optimizer"))


@pytest.mark.parametrize("model", [branch, loop])
def test_control_flow_is_named_in_one_warning_and_the_rest_recorded(graph, model):
    with pytest.warns(GradsightWarning, match="inside a loop.*'(cond|scan)") as caught:
        check(model, None, 1)
    (message,) = [str(w.message) for w in caught if w.category is GradsightWarning]
    assert "No gradient" not in message


@pytest.mark.parametrize("seed", range(4))
def test_random_graphs(graph, seed):
    check(tangle(seed), [None, 5][seed % 2], seed // 2)


def test_slices_of_unknown_rows_are_not_taken_for_the_gradient(graph):
    a = dense(tf.constant(X), "a")
    picked = tf.gather(tf.concat([a, X], 0), [4, 3, 2, 0, 0])  # as many slices as `a` has rows
    train = v1.train.AdamOptimizer().minimize(tf.reduce_sum(tf.square(picked)), gate_gradients=0)
    with session() as sess, watching(sess) as seen:
        sess.run(train)
    (found,) = seen.tensors
    expected = 2 * found["add", "activation"] * [[2], [0], [1], [1], [1]]
    assert_close(found["matmul", "activation_grad"], expected)
    assert_close(found["add", "activation_grad"], expected)
