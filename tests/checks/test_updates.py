import keras
import pytest
import tensorflow as tf

from tests.checks.tiny_steps import Net, X, Y, check, check_graph, plain, serious, tape_step


@pytest.mark.parametrize("optimizer", [keras.optimizers.SGD, keras.optimizers.Adam])
def test_negated_gradients_climb(optimizer):
    net = Net()
    step = tape_step(net.loss, net.weights, optimizer(0.01), lambda gs: [-g for g in gs])
    assert serious(check(step, X, Y)) == [("wrong-direction", "w1")]


def test_a_negative_rate_climbs_in_a_graph():
    assert serious(check_graph(plain(), rate=-0.01)) == [("wrong-direction", "w1")]


def test_momentum_that_coasts_uphill_is_healthy():
    net, optimizer = Net(), keras.optimizers.SGD(1e-3, momentum=0.9)
    for _ in range(20):
        tape_step(net.loss, net.weights, optimizer, lambda gs: [-3 * g for g in gs])(X, Y)
    step = tape_step(net.loss, net.weights, optimizer)
    assert step(X, Y) < step(X, Y)
    assert serious(check(step, X, Y)) == []


def test_a_gradient_that_is_masked_away_never_moves_its_weight():
    net = Net()
    step = tape_step(net.loss, net.weights, edit=lambda gs: [0 * gs[0], *gs[1:]])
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
