"""`gs.restrict` among the rest of a v1 program: errors, checkpoints, and being watched."""

import numpy as np
import pytest
import tensorflow as tf

import gradsight as gs
from tests.adapters.tensorflow.session.optimizers import OPTIMIZERS, OwnState
from tests.adapters.tensorflow.session.support import assert_close, network, v1, watching, weight

kinds = pytest.mark.parametrize("name", ["Adam", "OwnState", "DynamicScale"])


def state(sess):
    values = sess.run({v.op.name: v for v in v1.global_variables()})
    return {name: np.copy(value) for name, value in values.items()}


def started():
    sess = v1.Session()
    sess.run(v1.global_variables_initializer())
    return sess


def restricted(name="Adam"):
    """Trains the observed rows of w1, and the columns of w2 that a mask chooses."""
    feed, _, loss = network()
    w1, _, w2 = v1.trainable_variables()
    observed, mask = v1.placeholder(tf.bool, [None], "seen"), v1.placeholder(tf.bool, None, "mask")
    optimizer = OPTIMIZERS[name]()
    with gs.restrict(optimizer, (w1, tf.where(observed)[:, 0]), (w2, np.s_[:, mask])):
        train = optimizer.minimize(loss, v1.train.get_or_create_global_step())
    return train, {**feed, "seen:0": [True, False, True], "mask:0": [False, True, True]}, loss


@kinds
def test_a_bad_feed_raises_before_anything_is_updated(graph, name):
    train, feed, _ = restricted(name)
    with started() as sess:
        sess.run(train, feed)
        before = state(sess)
        assert before["global_step"] == 1
        for bad, complaint in [
            ({"seen:0": [True] * 4}, "w1.*out of range"),
            ({"mask:0": [True] * 4}, "w2.*mask"),
            ({"mask:0": [[True] * 3]}, "w2.*mask"),
        ]:
            with pytest.raises(tf.errors.InvalidArgumentError, match=f"restrict {complaint}"):
                sess.run(train, feed | bad)
        np.testing.assert_equal(state(sess), before)


def test_an_untrained_variable_and_an_idle_block(graph):
    *_, loss = network()
    optimizer, idle = OPTIMIZERS["Adam"](), weight("idle", 2)
    with (
        pytest.raises(gs.GradsightError, match=r"'idle'.*does not train"),
        gs.restrict(optimizer, (idle, 0)),
    ):
        optimizer.minimize(loss)
    with pytest.warns(gs.GradsightWarning, match="no update"), gs.restrict(optimizer, (idle, 0)):
        pass


def test_a_monitored_checkpoint_loads_in_a_plain_graph(graph, tmp_path):
    train, feed, _ = restricted()
    assert v1.get_collection(v1.GraphKeys.TRAIN_OP) == [train]
    with v1.train.MonitoredTrainingSession(checkpoint_dir=str(tmp_path)) as sess:
        sess.run(train, feed)
        trained = state(sess)
    with tf.Graph().as_default(), v1.Session() as sess:
        OPTIMIZERS["Adam"]().minimize(network()[2], v1.train.get_or_create_global_step())
        v1.train.Saver().restore(sess, tf.train.latest_checkpoint(tmp_path))
        np.testing.assert_equal(state(sess), trained)
    assert {name for name, _ in tf.train.list_variables(str(tmp_path))} == set(trained)


@kinds
def test_nested_blocks_and_a_selection_that_changes_in_size(graph, name):
    a, b, rows = weight("a", 4), weight("b", 4), v1.placeholder(tf.int32, [None])
    optimizer = OPTIMIZERS[name]()
    with gs.restrict(optimizer, (a, rows)), gs.restrict(optimizer, (b, 1)):
        train = optimizer.minimize(tf.reduce_sum(a * b))
    with started() as sess:
        for chosen in ([0, 1, 3], [], [2]):
            before = state(sess)
            sess.run(train, {rows: chosen})
            moved = {k: list(np.flatnonzero(v != before[k])) for k, v in state(sess).items()}
            assert (moved["a"], moved["b"]) == (chosen, [1])


@pytest.mark.parametrize("names_its_state", [True, False])
def test_state_that_is_no_slot_is_told_from_that_of_a_namesake(graph, names_its_state):
    w, *others = weight("w", 3), weight("decoder/w", 3), weight("w/gain", 3)
    optimizer = OwnState(names_its_state)
    with gs.restrict(optimizer, (w, 1)):
        train = optimizer.minimize(tf.reduce_sum(w * others[0] * others[1]))
    with started() as sess:
        before = state(sess)
        sess.run(train)
        moved = {name: list(value != before[name]) for name, value in state(sess).items()}
    own = {v.op.name for v in (w, *optimizer.moments(w))}
    assert moved == {name: [name not in own, True, name not in own] for name in before}


@pytest.mark.parametrize("name", ["Adam", "DenseOnly", "OwnState", "DynamicScale"])
def test_watching_shows_the_true_update_and_the_whole_gradient(graph, name):
    train, feed, loss = restricted(name)
    weights = {v.op.name: v for v in v1.trainable_variables()}
    gradients = dict(zip(weights, tf.gradients(loss, list(weights.values())), strict=True))
    with started() as sess:
        before, expected = state(sess), sess.run(gradients, feed)
        with watching(sess) as keeper:
            sess.run(train, feed)
        after = state(sess)
    [seen] = keeper.tensors
    assert set(seen.names("weight")) == set(weights)
    for key in weights:
        assert_close(seen[key, "weight"], before[key], key)
        assert_close(seen[key, "weight_grad"], expected[key], key)
        assert_close(seen[key, "update"], after[key] - before[key], key)


@pytest.mark.parametrize("name", ["Adam", "OwnState"])
def test_objective_snapshot_and_check(graph, name):
    train, feed, loss = restricted(name)
    objective, weights = gs.objective(train), v1.trainable_variables()
    assert objective.optimizer == {"OwnState": "manual"}.get(name, name)
    assert set(map(id, objective.variables)) == set(map(id, weights))
    gradient = tf.gradients(loss, weights[0])[0]
    with started() as sess:
        for ops in (False, True):
            snap = gs.snapshot(train, feed, ops=ops)
            assert_close(snap["w1", "weight_grad"], sess.run(gradient, feed))
        findings = gs.check(train, feed).findings
    assert not [finding for finding in findings if finding.severity != "note"]
