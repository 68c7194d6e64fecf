import keras
import pytest
import tensorflow as tf
from keras import layers

import gradsight as gs
from tests.rules.step.tiny_steps import (
    Net,
    X,
    Y,
    check,
    check_graph,
    check_tape,
    compiled,
    line_of,
    plain,
    serious,
    tape_step,
    weight,
)

both = pytest.mark.parametrize("run", [check_tape, check_graph])
pytestmark = pytest.mark.filterwarnings("ignore:Gradients do not exist")


@both
def test_a_healthy_network_has_no_findings(run):
    assert run(plain()).findings == []


@both
def test_one_finding_names_the_stop_and_all_weights_behind_it(run):
    build = plain(lambda h: tf.stop_gradient(tf.tanh(h)))
    [finding] = run(build).findings
    assert (finding.code, finding.severity, finding.name) == ("no-gradient", "error", "w1")
    assert "'b1'" in finding.message
    assert "tf.stop_gradient" in line_of(finding)
    assert run(build, frozen=["w1", "b1"]).findings == []
    assert run(build, ignore="no-gradient").ok


@both
def test_a_penalty_does_not_hide_a_break(run):
    def build():
        net = Net(tf.round)
        return lambda x, y: net.loss(x, y) + 1e-3 * tf.nn.l2_loss(net.w1), net.weights

    report = run(build, frozen="b1")
    assert serious(report) == [("no-gradient", "w1")]
    assert "only a penalty's gradient" in report.findings[0].message
    assert "Round" in report.findings[0].message


@both
def test_a_dead_layer_is_traced_to_its_relu(run):
    report = run(plain(lambda h: tf.nn.relu(h - 100)))
    assert serious(report) == [("no-gradient", "w1")]
    assert "relu(h - 100)" in line_of(report.findings[0])
    assert serious(run(plain(tf.nn.relu))) == []


@both
def test_a_penalty_does_not_hide_a_dead_layer(run):
    def build():
        net = Net(lambda h: tf.nn.relu(h - 100))
        return lambda x, y: net.loss(x, y) + 1e-3 * tf.nn.l2_loss(net.w1), net.weights

    report = run(build)
    assert serious(report) == [("no-gradient", "w1")]
    assert "relu(h - 100)" in line_of(report.findings[0])


@both
def test_a_target_network_is_meant_to_get_no_gradient(run):
    def build():
        net, target = Net(), Net()
        return lambda x, y: net.loss(x, y + 0.9 * tf.stop_gradient(target(x))), net.weights

    assert serious(run(build)) == []


@both
def test_a_weight_that_the_optimizer_was_not_given(run):
    def build():
        net = Net()
        return net.loss, net.weights[1:]

    assert serious(run(build)) == [("not-updated", "w1")]


@both
@pytest.mark.parametrize("rate", [0.05, 0.0])
def test_a_zero_initialised_adapter_is_not_to_blame(run, rate):
    def build():
        a, b = weight("a", 4, 3), weight("b", 3, 2, fill=0)
        return lambda x, y: tf.reduce_mean(tf.square(x @ a @ b - y)), [a, b]

    assert serious(run(build, rate=rate)) == ([] if rate else [("not-updated", "b")])


@both
@pytest.mark.parametrize("fill", [0.0, 0.3])
def test_equal_neurons_absorb_their_zero_gradients(run, fill):
    assert serious(run(plain(fill=fill))) == [("identical-neurons", "w1")]


@pytest.mark.parametrize(("factor", "found"), [(10.0, ["penalty-dominates"]), (1e-2, [])])
@both
def test_a_penalty_is_weighed_against_the_data(run, factor, found):
    def build():
        net = Net()

        def loss(x, y):
            return net.loss(x, y) + factor * tf.add_n([tf.nn.l2_loss(w) for w in net.weights])

        return loss, net.weights

    assert [f.code for f in run(build, rate=1e-3).findings] == found


def test_a_bias_in_a_linear_loss_is_no_penalty():
    def build():
        net, bias = Net(), weight("bias", 1)
        return lambda x, y: tf.reduce_mean(net(x) * y + bias), [*net.weights, bias]

    assert serious(check_tape(build)) == []


def test_a_keras_layer_is_named_with_its_break():
    cut = layers.Lambda(lambda h: tf.cast(tf.cast(h * 4, tf.int32), tf.float32))
    report = check(compiled(layers.Dense(3, name="hidden"), cut), X, Y)
    assert serious(report) == [("no-gradient", "hidden/kernel")]
    assert "cast to int32" in report.findings[0].message


def test_biases_that_cancel_and_a_warm_up_are_healthy():
    keras.utils.set_random_seed(0)
    inputs = keras.Input((2, 2))
    hidden = layers.MultiHeadAttention(1, 2)(inputs, inputs)
    hidden = layers.BatchNormalization()(layers.Dense(3, bias_initializer="ones")(hidden))
    hidden = layers.Flatten()(layers.ReLU()(hidden))
    model = keras.Model(inputs, layers.Dense(2, kernel_initializer="zeros")(hidden))
    rate = keras.optimizers.schedules.CosineDecay(0.0, 100, warmup_target=0.01, warmup_steps=10)
    model.compile(keras.optimizers.SGD(rate), "mse")
    assert serious(check(model, X.reshape(8, 2, 2), Y)) == []


def test_the_other_model_of_a_gan_is_left_alone():
    maker, critic = compiled(layers.Dense(3, "tanh")), compiled(layers.Dense(3, "tanh"), shape=(2,))
    maker.name, critic.name = "maker", "critic"
    step = tape_step(lambda x, y: tf.reduce_mean((critic(maker(x)) - y) ** 2), maker.weights)
    assert serious(check(step, X, Y)) == []
    step = tape_step(lambda x, y: tf.reduce_mean(critic(maker(x).numpy()) * y), critic.weights)
    assert [(f.code, f.severity) for f in check(step, X, Y).findings] == [("no-gradient", "note")]


def test_a_layer_that_runs_before_the_tape_opens():
    net, optimizer = Net(), keras.optimizers.SGD()

    def step(x, y):
        hidden = tf.tanh(x @ net.w1 + net.b1)
        tape_step(lambda h, y: tf.reduce_mean(h @ net.w2 * y), net.weights, optimizer)(hidden, y)

    [finding] = check(step, X, Y).findings
    assert (finding.code, finding.name) == ("no-gradient", "w1")
    assert "outside the tape" in finding.message
    assert "hidden = " in line_of(finding)


def test_a_rule_that_fails_is_listed_and_the_others_go_on(monkeypatch):
    monkeypatch.setattr("gradsight._rules.codes.penalty_dominates.split_loss", lambda ops: 1 / 0)
    net = Net(tf.round)
    report = gs.check(tape_step(net.loss, net.weights), X, Y)
    assert ("no-gradient", "w1") in serious(report)
    assert any(each.startswith("penalty-dominates: the rule failed") for each in report.unchecked)
