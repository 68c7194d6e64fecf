import keras
import pytest
import tensorflow as tf

import gradsight as gs
from gradsight._rules.evidence.step.case import Case
from gradsight._rules.judge_step import judge_all
from tests.rules.step.tiny_steps import (
    OTHER_CODES,
    Net,
    X,
    Y,
    check,
    check_graph,
    plain,
    serious,
    tape_step,
)


@pytest.mark.parametrize("optimizer", [keras.optimizers.SGD, keras.optimizers.Adam])
def test_negated_gradients_climb(optimizer):
    net = Net()
    step = tape_step(net.loss, net.weights, optimizer(0.01), lambda grads: [-g for g in grads])
    assert serious(check(step, X, Y)) == [("wrong-direction", "w1")]


def test_a_negative_rate_climbs_in_a_graph():
    assert serious(check_graph(plain(), rate=-0.01)) == [("wrong-direction", "w1")]


def test_momentum_that_coasts_uphill_is_healthy():
    net, optimizer = Net(), keras.optimizers.SGD(1e-3, momentum=0.9)
    for _ in range(20):
        tape_step(net.loss, net.weights, optimizer, lambda grads: [-3 * g for g in grads])(X, Y)
    step = tape_step(net.loss, net.weights, optimizer)
    assert step(X, Y) < step(X, Y)
    assert serious(check(step, X, Y)) == []


def test_a_gradient_that_is_masked_away_never_moves_its_weight():
    net = Net()
    step = tape_step(net.loss, net.weights, edit=lambda grads: [0 * grads[0], *grads[1:]])
    assert serious(check(step, X, Y)) == [("not-updated", "w1")]


@pytest.mark.parametrize(
    ("kept", "scale", "is_stale"),
    [(1.0, 1.0, True), (1.0, 0.25, True), (0.0, 1.0, False), (0.99, 1.0, False)],
)
def test_a_pile_is_told_from_a_reset_and_from_momentum(kept, scale, is_stale):
    net = Net()
    piles = [tf.Variable(tf.zeros_like(w), trainable=False) for w in net.weights]

    def pile_up(gradients):
        for pile, gradient in zip(piles, gradients, strict=True):
            pile.assign(kept * pile + scale * gradient)
        return [pile.read_value() for pile in piles]

    report = check(tape_step(net.loss, net.weights, edit=pile_up), X, Y)
    assert serious(report) == [("stale-gradients", "w1")] * is_stale


def test_clipping_and_accumulation_are_healthy():
    net, optimizer = Net(), keras.optimizers.Adam(gradient_accumulation_steps=2)
    step = tape_step(net.loss, net.weights, optimizer, lambda g: tf.clip_by_global_norm(g, 0.1)[0])
    assert serious(check(step, X, Y)) == []


def judged_inline(step):
    """As for a loop that is written inline, of which one step alone can be had."""
    case = Case(gs.snapshot(step, X, Y, ops=True), set(), lambda: None)
    return judge_all([case], set(OTHER_CODES))


def test_one_step_shows_a_climb_and_leaves_the_rest_unchecked():
    net = Net()
    report = judged_inline(tape_step(net.loss, net.weights, edit=lambda found: [-g for g in found]))
    assert serious(report) == [("wrong-direction", "w1")]
    assert [reason.split(":")[0] for reason in report.unchecked] == ["stale-gradients"]


def test_one_step_cannot_tell_a_warm_up_or_a_zero_initialised_layer_from_a_fault():
    net = Net()
    net.w2.assign(0 * net.w2)
    report = judged_inline(tape_step(net.loss, net.weights, keras.optimizers.SGD(0.0)))
    assert serious(report) == []
    assert {"no-gradient", "not-updated"} < {reason.split(":")[0] for reason in report.unchecked}
