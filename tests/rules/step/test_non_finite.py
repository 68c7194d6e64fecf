import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.rules.step.tiny_steps import (
    X,
    Y,
    check,
    check_graph,
    check_tape,
    compiled,
    line_of,
    plain,
    serious,
)

both = pytest.mark.parametrize("run", [check_tape, check_graph])


def root_at_zero(h):
    return tf.sqrt(h * tf.cast(h > 0, h.dtype))


def log_of_zero(h):
    return tf.math.log(tf.nn.relu(h))


def unused_branch(h):
    logarithm = tf.math.log(h * tf.cast(h > 0, h.dtype))
    return tf.where(h > 0, logarithm, h)


def safe_branch(h):
    return tf.where(h > 0, tf.math.log(tf.where(h > 0, h, 1.0)), h)


def masked(*mask):
    return lambda h: tf.nn.softmax(h + tf.constant(mask))


@both
@pytest.mark.parametrize(
    ("between", "line", "said"),
    [
        (root_at_zero, "tf.sqrt(h *", "backward pass"),
        (log_of_zero, "tf.math.log", "made Inf in the forward pass"),
        (unused_branch, "logarithm = ", "unused branch"),
        (masked(-np.inf, -np.inf, -np.inf), "tf.nn.softmax", "whole row"),
    ],
)
def test_the_line_where_it_began_is_the_only_finding(run, between, line, said):
    report = run(plain(between))
    [finding] = report.findings
    assert (finding.code, finding.severity) == ("non-finite", "error")
    assert line in line_of(finding)
    assert said in finding.message + finding.fix
    assert any(reason.startswith("no-gradient") for reason in report.unchecked)


@both
@pytest.mark.parametrize("between", [safe_branch, masked(0.0, 0.0, -np.inf)])
def test_a_safe_branch_and_a_mask_are_healthy(run, between):
    assert serious(run(plain(between), rate=1e-3)) == []


@both
def test_bad_data_is_blamed_on_the_input(run):
    x = X.copy()
    x[2, 1] = np.nan
    finding = run(plain(), x).findings[0]
    assert "The input already holds NaN" in finding.message
    assert "1 NaN" in finding.message


def test_an_overflow_that_loss_scaling_skips_is_healthy():
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), initial_scale=2.0**18)
    model = compiled(keras.layers.Dense(3, "tanh", dtype="mixed_float16"), optimizer=optimizer)
    assert serious(check(model, X, Y)) == []
