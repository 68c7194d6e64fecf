"""Each rule on a model's structure, on faulty models and on healthy ones that look like them."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import gradsight as gs
from gradsight._rules.registry import all_rules

STRUCTURAL = {
    "shape-broadcast", "output-loss-mismatch", "unused-input", "batch-mixing", "unscaled-inputs",
    "linear-stack",
}  # fmt: skip

rng = np.random.default_rng(0)
X = rng.normal(size=(8, 5)).astype("float32")
SEQUENCES = rng.normal(size=(8, 3, 5)).astype("float32")
PIXELS = rng.integers(0, 256, size=(8, 6, 6, 1)).astype("float32")
TOKENS = rng.integers(0, 500, size=(8, 4))
Y = rng.normal(size=(8, 1)).astype("float32")
CLASSES = np.arange(8) % 3
ONE_HOT = np.eye(3, dtype="float32")[CLASSES]
MULTI_HOT = np.maximum(ONE_HOT, np.roll(ONE_HOT, 1, axis=0))
BITS = (np.arange(8) % 2).astype("float32")[:, None]
BINARY, CATEGORICAL = "binary_crossentropy", "categorical_crossentropy"
SPARSE = "sparse_categorical_crossentropy"
v1 = tf.compat.v1


def check(step, *args, **kwargs):
    report = gs.check(step, *args, ignore=set(all_rules()) - STRUCTURAL, **kwargs)
    assert not report.unchecked
    return report


def alarms(report):
    return [finding.code for finding in report.findings if finding.severity != "note"]


def fitted(stack, loss="mse", x=X, y=Y):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input(x.shape[1:], dtype=x.dtype.name), *stack])
    model.compile("sgd", loss)
    return check(model, x, y)


def dense(*specs):
    return [layers.Dense(*spec) if isinstance(spec, tuple) else spec for spec in specs]


def taped(loss_of, *args, units=1):
    """`loss_of` is given a hidden layer, an output layer and the arguments."""
    tf.random.set_seed(0)
    shapes = (5, 6), (6, units)
    w, v = (tf.Variable(tf.random.normal(shape, stddev=0.4)) for shape in shapes)
    optimizer = keras.optimizers.SGD()

    def step(x, y, extra=None):
        given = (x, y) if extra is None else (x, y, extra)
        with tf.GradientTape() as tape:
            losses = loss_of(lambda x: tf.tanh(x @ w), lambda h: h @ v, *given)
            loss = tf.reduce_mean(losses)
        optimizer.apply(tape.gradient(loss, [w, v]), [w, v])

    return check(step, *map(tf.constant, args))


def in_graph(loss_of, x, y, units=1):
    with tf.Graph().as_default(), v1.Session() as session:
        v1.set_random_seed(0)
        fed = [v1.placeholder(each.dtype, (None, *each.shape[1:])) for each in (x, y)]
        w, v = v1.get_variable("w", (5, 6)), v1.get_variable("v", (6, units))
        loss = tf.reduce_mean(loss_of(lambda x: tf.tanh(x @ w), lambda h: h @ v, *fed))
        train = v1.train.GradientDescentOptimizer(0.1).minimize(loss)
        session.run(v1.global_variables_initializer())
        return check(train, feed_dict=dict(zip(fed, (x, y), strict=True)), session=session)


both_ways = pytest.mark.parametrize("run", [taped, in_graph])


@pytest.mark.parametrize(
    ("units", "activation", "loss", "y", "words"),
    [
        (1, "softmax", BINARY, BITS, "one unit"),
        (1, "softmax", "mse", BITS, "one unit"),
        (1, "sigmoid", CATEGORICAL, BITS, "one unit"),
        (1, None, BINARY, BITS, "takes probabilities"),
        (1, "relu", BINARY, BITS, "takes probabilities"),
        (3, None, CATEGORICAL, ONE_HOT, "takes probabilities"),
        (3, None, SPARSE, CLASSES, "takes probabilities"),
        (1, "sigmoid", BINARY, 2 * BITS - 1, "targets from 0 to 1"),
        (3, "softmax", CATEGORICAL, MULTI_HOT, "add up to 2"),
        (3, "softmax", BINARY, MULTI_HOT, "add up to 2"),
        (3, None, "kl_divergence", ONE_HOT, "takes probabilities"),
        (3, "elu", CATEGORICAL, ONE_HOT, "takes probabilities"),
        (1, "sigmoid", "hinge", 2 * BITS - 1, "only gives"),
        (3, "softmax", SPARSE, abs(Y), "fractions"),
        (1, "sigmoid", "mse", 9 * abs(Y), "only gives"),
        (1, "tanh", "mae", 9 * Y, "only gives"),
        (1, "relu", "huber", Y - Y.mean(), "only gives"),
        (1, "sigmoid", BINARY, BITS, None),
        (1, None, keras.losses.BinaryCrossentropy(from_logits=True), BITS, None),
        (3, "sigmoid", BINARY, MULTI_HOT, None),
        (3, "softmax", keras.losses.CategoricalCrossentropy(label_smoothing=0.1), ONE_HOT, None),
        (3, "softmax", keras.losses.SparseCategoricalCrossentropy(from_logits=True), CLASSES, None),
        (3, "softmax", "categorical_focal_crossentropy", ONE_HOT, None),
        (3, "softmax", "mse", ONE_HOT, None),
        (1, "relu", "mse", 9 * abs(Y), None),
        (1, "relu", "poisson", 5 * BITS, None),
        (1, None, "hinge", 2 * BITS - 1, None),
        (1, None, "mse", Y[:, 0], None),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning:keras", "ignore::SyntaxWarning")
def test_keras_heads(units, activation, loss, y, words):
    report = fitted(dense((6, "relu"), layers.Dense(units, activation, name="out")), loss, y=y)
    assert alarms(report) == ["output-loss-mismatch"] * bool(words)
    if words:
        assert words in report.findings[0].message
        assert (report.findings[0].name, report.ok) == ("out", False)


def test_a_softmax_layer_after_a_softmax():
    report = fitted(dense((3, "softmax"), layers.Softmax()), SPARSE, y=CLASSES)
    assert alarms(report) == ["output-loss-mismatch"]
    assert "twice" in report.findings[0].message


softmax_loss = tf.nn.softmax_cross_entropy_with_logits
sigmoid_loss = tf.nn.sigmoid_cross_entropy_with_logits


@both_ways
@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (lambda y, z: softmax_loss(y, tf.nn.softmax(z)), "twice"),
        (lambda y, z: sigmoid_loss(y, tf.sigmoid(z)), "twice"),
        (lambda y, z: softmax_loss(z, y), "as labels"),
        (lambda y, z: sigmoid_loss(z, y), "as labels"),
        (lambda y, z: -y * tf.math.log(tf.clip_by_value(z, 1e-7, 1)), "takes probabilities"),
        (softmax_loss, None),
        (sigmoid_loss, None),
        (lambda y, z: -y * tf.math.log(tf.nn.softmax(z) + 1e-8), None),
        (lambda y, z: -(y * Y) * tf.nn.log_softmax(z), None),  # a policy gradient
        (lambda y, z: -(y + 1) * tf.nn.log_softmax(z), None),  # counts
        (lambda y, z: softmax_loss(y, 10 * tf.tanh(z)), None),
    ],
)
def test_written_heads(run, loss, words):
    report = run(lambda f, g, x, y: loss(y, g(f(x))), X, ONE_HOT, units=3)
    assert alarms(report) == ["output-loss-mismatch"] * bool(words)
    assert not words or words in report.findings[0].message


@both_ways
def test_a_column_against_a_list(run):
    def loss(f, g, x, y):
        return tf.square(g(f(x)) - y)

    report = run(loss, X, Y[:, 0])
    assert alarms(report) == ["shape-broadcast"]
    assert "(8, 8)" in report.findings[0].message
    assert "test_structure.py" in report.findings[0].source
    assert not run(loss, X, Y).findings


def test_example_weights_that_broadcast():
    def loss(f, g, x, y, weights):
        return tf.square(g(f(x)) - y) * weights

    assert alarms(taped(loss, X, Y, abs(Y[:, 0]))) == ["shape-broadcast"]
    assert not taped(loss, X, Y, abs(Y)).findings


def test_one_unit_for_several_targets():
    assert alarms(fitted(dense((6, "relu"), (1,)), y=ONE_HOT)) == ["shape-broadcast"]


@pytest.mark.parametrize(
    ("join", "is_unused"),
    [
        (lambda x, extra: x, True),
        (lambda x, extra: x + 0.0 * extra, True),
        (lambda x, extra: x + tf.zeros_like(extra), True),
        (lambda x, extra: x * extra, False),
    ],
)
def test_unused_arguments(join, is_unused):
    report = taped(lambda f, g, x, y, extra: (g(f(join(x, extra))) - y) ** 2, X, Y, np.ones_like(X))
    assert alarms(report) == ["unused-input"] * is_unused
    assert [finding.name for finding in report.findings] == ["extra"] * is_unused


@pytest.mark.parametrize("is_joined", [False, True])
def test_a_branch_that_is_never_joined(is_joined):
    class Towers(keras.Model):
        def __init__(self):
            super().__init__()
            self.left, self.right = layers.Dense(1), layers.Dense(1, kernel_initializer="zeros")

        def call(self, pair):
            left, right = self.left(pair[0]), self.right(pair[1])
            return left + right if is_joined else left

    model = Towers()
    model.compile("sgd", "mse")
    model([X, X])
    names = [finding.name for finding in check(model, [X, X + 1], Y).findings]
    assert names == ([] if is_joined else ["x[1]"])


def test_an_argument_need_only_serve_one_optimizer():
    models = [keras.Sequential([keras.Input((5,)), layers.Dense(1)]) for _ in range(2)]
    optimizers = keras.optimizers.SGD(), keras.optimizers.Adam()

    def step(x, first, second, spare):
        for model, optimizer, y in zip(models, optimizers, (first, second), strict=True):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(model(x) - y))
            optimizer.apply(tape.gradient(loss, model.weights), model.weights)

    assert [finding.name for finding in check(step, X, Y, Y + 1, Y + 2).findings] == ["spare"]


def normalised(h):
    mean, variance = tf.nn.moments(h, [0])
    return (h - mean) * tf.math.rsqrt(variance + 1e-3)


@both_ways
@pytest.mark.parametrize(
    ("middle", "culprit"),
    [
        (lambda h: h - tf.reduce_mean(h, axis=0), "Mean"),
        (lambda h: tf.reshape(tf.transpose(h), (-1, 6)), "Reshape"),
        (lambda h: h / tf.reduce_max(h), "Max"),
        (lambda h: tf.nn.softmax(h, axis=0), "Softmax"),
        (lambda h: h - tf.reduce_mean(h, axis=1, keepdims=True), None),
        (lambda h: tf.nn.dropout(h, 0.3), None),
        (normalised, None),
    ],
)
def test_mixing_between_layers(run, middle, culprit):
    report = run(lambda f, g, x, y: tf.square(g(middle(f(x))) - y), X, Y)
    assert alarms(report) == ["batch-mixing"] * bool(culprit)
    if culprit:
        assert f"in this {culprit}," in report.findings[0].message
        assert "test_structure.py" in report.findings[0].source


def test_mixing_after_the_last_layer():
    def centred(f, g, x, y):
        outputs = g(f(x))
        return tf.square(outputs - tf.reduce_mean(outputs, axis=0) - y)

    assert alarms(taped(centred, X, Y)) == ["batch-mixing"]
    stack = dense((3,), layers.Softmax(axis=0))
    assert alarms(fitted(stack, CATEGORICAL, y=ONE_HOT)) == ["batch-mixing"]


def test_mixing_of_token_ids():
    def stack(axis):
        centre = layers.Lambda(lambda h: h - tf.reduce_mean(h, axis, keepdims=True))
        return [layers.Embedding(500, 4), centre, layers.Flatten(), layers.Dense(1)]

    assert alarms(fitted(stack(0), x=TOKENS)) == ["batch-mixing"]
    assert not fitted(stack(2), x=TOKENS).findings


def contrastive(f, g, x, y):
    similarities = tf.matmul(g(f(x)), g(f(x + 0.1)), transpose_b=True)
    same = tf.cast(y == tf.transpose(y), tf.float32)
    return softmax_loss(same / tf.reduce_sum(same, 1, keepdims=True), similarities)


def mixup(f, g, x, y):
    x, y = (0.7 * each + 0.3 * tf.reverse(each, [0]) for each in (x, y))
    return tf.square(g(f(x)) - y)


@pytest.mark.parametrize(
    ("loss", "arrays"),
    [
        (contrastive, (X, BITS)),
        (mixup, (X, Y)),
        (
            lambda f, g, x, y: tf.square(g(tf.reduce_mean(f(x), 0)) - y),
            (SEQUENCES.swapaxes(0, 1), Y),
        ),
        (
            lambda f, g, x, y, edges: tf.square(g(edges @ f(x)) - y),
            (X, Y, np.eye(8, dtype="float32") + np.eye(8, k=1, dtype="float32")),
        ),
    ],
    ids=["contrastive", "mixup", "time-major", "graph"],
)
def test_mixing_that_is_meant(loss, arrays):
    assert not taped(loss, *arrays).findings


def convolutional(*first):
    return [*first, layers.Conv2D(2, 3, activation="relu"), layers.Flatten(), layers.Dense(1)]


@pytest.mark.parametrize(
    ("stack", "x", "is_unscaled"),
    [
        (convolutional, PIXELS, True),
        (convolutional, PIXELS / 255 / 255, True),
        (lambda: dense((6, "relu"), (1,)), X * np.float32([1, 1, 400, 1, 1]), True),
        (lambda: [layers.LSTM(3), layers.Dense(1)], 50 * SEQUENCES, True),
        (lambda: convolutional(layers.Rescaling(1 / 255)), PIXELS, False),
        (lambda: convolutional(layers.BatchNormalization()), PIXELS, False),
        (convolutional, PIXELS // 15, False),
        (lambda: dense(layers.Normalization(mean=0, variance=9e4), (1,)), 300 * X, False),
    ],
)
def test_the_scale_of_inputs(stack, x, is_unscaled):
    assert alarms(fitted(stack(), x=x)) == ["unscaled-inputs"] * is_unscaled


@pytest.mark.parametrize(
    ("stack", "is_linear"),
    [
        (lambda: dense((8,), (1,)), True),
        (lambda: dense((8,), layers.Dropout(0.2), (8,), layers.BatchNormalization(), (1,)), True),
        (lambda: dense((8, "relu"), (8,), (8,), (1,)), True),
        (lambda: dense((8, "relu"), layers.Dropout(0.2), (8, "gelu"), (1,)), False),
        (lambda: dense((8,), layers.LeakyReLU(), (8,), layers.PReLU(), (1,)), False),
        (lambda: dense((8, "relu"), (2,), (8, "relu"), (1,)), False),
        (lambda: dense(layers.Dense(8, "relu", lora_rank=2), (1,)), False),
        (lambda: dense((1,)), False),
    ],
)
def test_stacks_of_layers(stack, is_linear):
    assert alarms(fitted(stack())) == ["linear-stack"] * is_linear


def test_a_linear_autoencoder_is_a_bottleneck():
    assert not fitted(dense((2,), (5,)), y=X).findings


def test_attention_and_separable_convolutions_are_sound():
    tokens = keras.Input((4,), dtype="int64")
    h = layers.Dense(6)(layers.Embedding(500, 6)(tokens))
    h = layers.LayerNormalization()(h + layers.MultiHeadAttention(2, 3)(h, h, use_causal_mask=True))
    h = layers.GRU(3)(layers.SeparableConv1D(6, 2)(h))
    model = keras.Model(tokens, layers.Dense(3, "softmax")(h))
    model.compile("adam", SPARSE)
    assert not alarms(check(model, TOKENS, CLASSES))
