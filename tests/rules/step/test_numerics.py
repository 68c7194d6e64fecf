"""The numerical gradient check, on steps whose faults are known."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import gradsight as gs
from gradsight._rules.codes.wrong_gradient import RULE
from gradsight._rules.evidence.step.case import Case

v1 = tf.compat.v1
pytestmark = pytest.mark.filterwarnings("ignore:.*cannot fetch from inside a loop")


def judged(step, *args, **kwargs):
    with Case(gs.snapshot(step, *args, ops=True, **kwargs), set(), lambda: None) as case:
        return RULE.for_step[0].apply(case), case.unchecked


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype("float32")


def eagerly(loss_of, shapes):
    weights = [tf.Variable(normal(*s, seed=i) / 2, name=f"w{i}") for i, s in enumerate(shapes)]
    optimizer = keras.optimizers.SGD()

    def step(x):
        with tf.GradientTape() as tape:
            loss = loss_of(x, *weights)
        optimizer.apply(tape.gradient(loss, weights), weights)

    return judged(step, tf.constant(normal(8, 4, seed=99)))


def in_session(loss_of, shapes):
    with tf.Graph().as_default(), v1.Session() as session:
        weights = [v1.Variable(normal(*s, seed=i) / 2, name=f"w{i}") for i, s in enumerate(shapes)]
        x = v1.placeholder(tf.float32, (8, 4))
        train = v1.train.GradientDescentOptimizer(0.01).minimize(loss_of(x, *weights))
        session.run(v1.global_variables_initializer())
        return judged(train, feed_dict={x: normal(8, 4, seed=99)}, session=session)


@pytest.fixture(params=[eagerly, in_session])
def run(request):
    return request.param


def squash(factor):
    @tf.custom_gradient
    def my_tanh(x):
        y = tf.tanh(x)
        return y, lambda dy: dy * (1 - y * y) * factor

    return my_tanh


def around(middle):
    def loss_of(x, first, bias, last):
        return tf.reduce_mean(tf.square(middle(x @ first + bias) @ last - 1))

    return loss_of, [(4, 6), (6,), (6, 2)]


def ratio(finding):
    return float(re.search(r"gives (\S+) times", finding.message)[1])


@pytest.mark.parametrize("factor", [1.01, 0.99, -1, 2])
def test_a_wrong_custom_gradient_is_measured_and_placed(run, factor):
    (finding,), unchecked = run(*around(squash(factor)))
    assert (finding.severity, unchecked) == ("error", [])
    assert ratio(finding) == pytest.approx(factor, abs=1e-3)
    assert "through the custom gradient" in finding.message
    assert "'w0', 'w1' are wrong" in finding.message
    assert "test_numerics.py" in finding.source


def among_many(size):
    def loss_of(x, small, *others):
        for weight in others:
            x = tf.tanh(x @ weight) + x
        return tf.reduce_mean(x * x) + size * tf.reduce_sum(squash(1.01)(small))

    return loss_of, [(1,), *[(4, 4)] * 12]


@pytest.mark.parametrize("size", [1, 1e-4])
def test_one_small_variable_among_many(run, size):
    (finding,), _ = run(*among_many(size))
    assert "of 'w0' are wrong" in finding.message


def test_an_error_below_the_rounding_of_the_loss_is_not_passed(run):
    findings, (unchecked,) = run(*among_many(1e-6))
    assert not findings
    assert "'w0': their gradients are too small" in unchecked


def test_a_gradient_of_the_right_size_in_the_wrong_places(run):
    @tf.custom_gradient
    def transposed(x):
        return tf.identity(x), tf.transpose

    (finding,), _ = run(lambda x, w: tf.reduce_sum(tf.sin(x @ transposed(w))), [(4, 4)])
    assert finding.severity == "error"


def test_two_culprits_are_two_findings(run):
    def loss_of(x, a, b):
        return tf.reduce_sum(squash(2)(x @ a)) + tf.reduce_sum(squash(3)(x @ b))

    findings, _ = run(loss_of, [(4, 2), (4, 2)])
    assert sorted(map(ratio, findings)) == [2, 3]


def test_the_culprit_is_told_from_a_skip_connection(run):
    (finding,), _ = run(*around(lambda h: h + squash(1.1)(h) + tf.sin(h)))
    assert "through the custom gradient" in finding.message


def test_a_gradient_of_zeros_is_wrong(run):
    (finding,), _ = run(*around(squash(0)))
    assert "no slope" in finding.message


def test_a_stop_inside_a_custom_function_hides_nothing(run):
    @tf.custom_gradient
    def doubled(x):
        return tf.stop_gradient(2 * x), lambda dy: 2 * dy

    assert run(*around(doubled)) == ([], [])


def test_straight_through_is_a_note(run):
    @tf.custom_gradient
    def rounded(x):
        return tf.round(x), lambda dy: dy

    (finding,), (unchecked,) = run(*around(rounded))
    assert finding.severity == "note"
    assert "'w0', 'w1' lie before" in unchecked


def penalised(h):
    with tf.GradientTape() as tape:
        tape.watch(h)
        score = tf.reduce_sum(tf.tanh(h) ** 2)
    return h + tf.norm(tape.gradient(score, h), axis=1, keepdims=True)


def normalised(h):
    image = tf.reshape(h, (4, 2, 1, 6))
    return tf.reshape(v1.nn.fused_batch_norm(image, tf.ones(6), tf.zeros(6))[0], (8, 6))


HEALTHY = {
    "custom": squash(1),
    "ties": lambda h: tf.maximum(h, h) + tf.reduce_max(tf.nn.relu(h - 9), 1, keepdims=True),
    "dropout": lambda h: tf.nn.dropout(h, 0.5),
    "noise": lambda h: h + tf.exp(h) * tf.random.normal((8, 6)),
    "target": lambda h: h - 0.9 * tf.stop_gradient(tf.sin(h)),
    "stopped rounding": lambda h: h + tf.stop_gradient(tf.round(h) - h),
    "bias before batch norm": normalised,
    "penalty": penalised,
    "half": lambda h: tf.cast(tf.nn.gelu(tf.cast(h, tf.float16)), tf.float32),
    "small gradients": lambda h: 1e-6 * h,
    "loop": lambda h: tf.scan(lambda state, row: tf.tanh(state + row), h),
    "branch": lambda h: tf.cond(tf.reduce_sum(h) > 0, lambda: tf.sin(h), lambda: tf.cos(h)),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_steps_pass_in_full(run, name):
    assert run(*around(HEALTHY[name])) == ([], [])


def test_relu_at_exactly_zero(run):
    start = normal(6, seed=0) / 2
    assert run(lambda x, w: tf.reduce_sum(tf.nn.relu(w - start) + w * w), [(6,)]) == ([], [])


@pytest.mark.parametrize(("factor", "errors"), [(1, 0), (1.01, 1)])
def test_sparse_gradients(run, factor, errors):
    def loss_of(x, table):
        return tf.reduce_sum(squash(factor)(tf.gather(table, [0, 3, 3, 7, 1, 1, 2, 0]) * x))

    findings, unchecked = run(loss_of, [(10, 4)])
    assert (len(findings), unchecked) == (errors, [])


@pytest.mark.parametrize("size", [1e-10, 1e-18])
def test_gradients_too_small_to_measure_are_not_passed(run, size):
    findings, (unchecked,) = run(*around(lambda h: size * h))
    assert not findings
    assert "too small" in unchecked


def test_a_gradient_through_a_random_draw_is_said(run):
    findings, (unchecked,) = run(*around(lambda h: tf.random.gamma([], tf.exp(h))))
    assert not findings
    assert "through the draw" in unchecked


def test_a_path_with_no_gradient_beside_one_with():
    def partly(h):
        return h + tf.reshape(tf.numpy_function(np.sin, [h], tf.float32), (8, 6))

    (finding,), _ = in_session(*around(partly))
    assert "through the PyFunc op" in finding.message


def test_a_target_computed_off_the_tape():
    weight, optimizer = tf.Variable(normal(4, 2)), keras.optimizers.SGD()

    def step(x):
        target = tf.tanh(x[::-1] @ weight)
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(x @ weight - target))
        optimizer.apply(tape.gradient(loss, [weight]), [weight])

    assert judged(step, tf.constant(normal(8, 4))) == ([], [])


@pytest.mark.parametrize(("factor", "errors"), [(1, 0), (1.01, 1)])
def test_an_op_with_no_float64_form_is_checked_in_float32(run, factor, errors):
    def resized(h):
        image = tf.reshape(squash(factor)(h), (8, 3, 2, 1))
        return tf.reshape(tf.image.resize(image, (2, 3)), (8, 6))

    findings, (unchecked,) = run(*around(resized))
    assert len(findings) == errors
    assert "'w0', 'w1' were checked in float32" in unchecked


@pytest.mark.parametrize(("factor", "errors"), [(1, 0), (1.01, 1)])
def test_a_custom_gradient_in_numpy(factor, errors):
    @tf.custom_gradient
    def sine(x):
        return tf.constant(np.sin(x.numpy())), lambda dy: dy * np.cos(x.numpy()) * factor

    findings, (unchecked,) = eagerly(*around(sine))
    assert len(findings) == errors
    assert "float32" in unchecked


def test_a_trip_through_numpy_is_said():
    findings, (unchecked,) = eagerly(*around(lambda h: h + np.tanh(h.numpy())))
    assert not findings
    assert "NumPy" in unchecked


def test_a_step_that_is_not_finite_is_said(run):
    assert run(*around(tf.sqrt)) == ([], ["wrong-gradient: the loss or a gradient is not finite"])


@pytest.fixture(params=["functional", "switch and merge"])
def dialect(request):
    was = v1.control_flow_v2_enabled()
    (v1.enable_control_flow_v2 if request.param == "functional" else v1.disable_control_flow_v2)()
    yield
    (v1.enable_control_flow_v2 if was else v1.disable_control_flow_v2)()


def looped(cell):
    return around(lambda h: tf.scan(lambda state, row: cell(state + row), h))


@pytest.mark.usefixtures("dialect")
def test_inside_loops():
    assert in_session(*looped(lambda h: tf.nn.dropout(tf.tanh(h), 0.3))) == ([], [])
    (finding,), _ = in_session(*looped(squash(1.01)))
    assert finding.severity == "error"
    findings, (unchecked,) = in_session(*looped(lambda h: h + tf.stop_gradient(tf.sin(h))))
    assert not findings
    assert "stops part of their gradient" in unchecked


class Attention(layers.Layer):
    def __init__(self):
        super().__init__()
        self.attend = layers.MultiHeadAttention(2, 2, dropout=0.1)

    def build(self, shape):
        self.attend.build(shape, shape)

    def call(self, x):
        return self.attend(x, x)


MODELS = {
    "convolution": lambda: [
        layers.Reshape((4, 4, 1)),
        layers.Conv2D(3, 2, padding="same"),
        layers.BatchNormalization(),
        layers.ReLU(),
        layers.MaxPool2D(),
        layers.Dropout(0.3),
    ],
    "attention": lambda: [Attention(), layers.LayerNormalization()],
    "recurrent": lambda: [layers.LSTM(3)],
    "mixed precision": lambda: [layers.Dense(5, "relu", dtype="mixed_float16")],
}


def compiled(middle):
    keras.utils.set_random_seed(0)
    head = [layers.Flatten(), layers.Dense(3, "softmax")]
    model = keras.Sequential([keras.Input((4, 4)), *middle, *head])
    model.compile("adam", "sparse_categorical_crossentropy")
    return model, normal(6, 4, 4), np.arange(6) % 3


@pytest.mark.parametrize("name", MODELS)
def test_healthy_keras_models_pass_in_full(name):
    assert judged(*compiled(MODELS[name]())) == ([], [])


def test_check_names_the_layer():
    report = gs.check(*compiled([layers.Dense(4), layers.Lambda(squash(1.01), name="squash")]))
    (finding,) = [each for each in report.findings if each.code == "wrong-gradient"]
    assert finding.name.endswith("squash")
    assert "my_tanh" in finding.message
