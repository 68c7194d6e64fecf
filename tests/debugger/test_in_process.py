"""Where training stops, and that it trains the same. Commands come from standard input."""

import io
import json
import re

import pytest
import tensorflow as tf

import gradsight as gs
from gradsight._api.attachments import WHATEVER_TRAINS
from gradsight._debugger.api import Debugger
from tests.debugger.scripts import script


@pytest.fixture
def commands(monkeypatch):
    return lambda *lines: monkeypatch.setattr("sys.stdin", io.StringIO("\n".join([*lines, ""])))


def weights_in(output):
    return json.loads(re.search(r"weights (\[.*\])", output)[1])


def quadratic(compiled=tf.function, noise=lambda: 0.0):
    w, calls = tf.Variable([3.0], name="w"), []

    @compiled
    def step():
        calls.append(tf.executing_eagerly())
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(w * w) + noise()
        w.assign_sub(0.25 * tape.gradient(loss, w))

    return w, step, calls


@pytest.mark.parametrize("form", ["tape", "fit"])
def test_training_goes_as_without_the_debugger(form, commands, capsys):
    exec(script(form), {})
    expected = weights_in(capsys.readouterr().out)
    commands("check", "run -t 3", "run -n", "run", "check", "continue")
    with Debugger(WHATEVER_TRAINS, None):
        exec(script(form), {})
    output = capsys.readouterr().out
    assert output.count("No findings.") == 2, output
    assert weights_in(output) == pytest.approx(expected, rel=1e-5)


def test_steps_passed_over_run_compiled(commands):
    import keras

    w, optimizer, eager = tf.Variable([3.0]), keras.optimizers.SGD(0.25), []

    @tf.function
    def step():
        eager.append(tf.executing_eagerly())
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(w * w)
        optimizer.apply([tape.gradient(loss, w)], [w])

    commands("run -t 5")
    with pytest.raises(SystemExit), gs.debug([w]):
        for _ in range(100):
            step()
    assert (eager, int(optimizer.iterations)) == ([True, False, True], 6)


def test_a_filter_of_ones_own_stops_a_step_by_hand(commands, capsys):
    w, step, _ = quadratic()
    commands("run -f small", "pt w")
    with pytest.raises(SystemExit), gs.debug([w]) as debugger:
        debugger.add_tensor_filter("small", lambda datum, x: datum.node_name == "w" and x < 0.5)
        for _ in range(100):
            step()
    assert "0.375" in capsys.readouterr().out
    assert w.numpy() == 0.1875


def test_other_random_draws_are_owned_up_to(commands):
    w, step, _ = quadratic(noise=lambda: tf.random.normal([], seed=1))
    commands("continue")
    with pytest.warns(gs.GradsightWarning, match="other random numbers"), gs.debug([w]):
        step()


def test_an_eager_loops_iterations_are_kept_together():
    w = tf.Variable(2.0)

    def step():
        with tf.GradientTape() as tape:
            power = tf.constant(1.0)
            for _ in range(3):
                power = tf.multiply(power, w)
        w.assign_sub(tape.gradient(power, w))

    assert gs.snapshot(step, ops=True).ops.iterations["Mul"] == [2, 4, 8]


def test_a_debugger_that_sees_no_step_says_so():
    with pytest.warns(gs.GradsightWarning, match="no training step"), gs.debug([tf.Variable(1.0)]):
        pass
