"""Steps that are too large for the memory limit."""

import io
import weakref

import click
import numpy as np
import pytest
import tensorflow as tf

import gradsight as gs
from gradsight._adapters.tensorflow.tape import compat
from gradsight._cli.debug import size
from gradsight._rules.codes.non_finite import first_non_finite

v1 = tf.compat.v1
X = np.random.default_rng(0).normal(size=(64, 32)).astype(np.float32)
X[0, 0] = 0
KINDS = "weight", "weight_grad", "update", "activation", "activation_grad"


def loss_of(w, x, root):
    h = x * w
    h = tf.where(h > 0, h, 0.5 * h) + h
    return tf.reduce_sum(tf.sqrt(tf.abs(h) + root))


def tape_step(root=1.0):
    w, optimizer = tf.Variable(np.ones_like(X), name="w"), tf.keras.optimizers.SGD(0.1)

    def step():
        with tf.GradientTape() as tape:
            loss = loss_of(w, tf.constant(X), root)
        optimizer.apply_gradients([(tape.gradient(loss, w), w)])

    return step, w


def eagerly(root=1.0, **options):
    return gs.snapshot(tape_step(root)[0], ops=True, **options)


def in_session(root=1.0, **options):
    with tf.Graph().as_default(), v1.Session() as sess:
        w, x = v1.Variable(np.ones_like(X), name="w"), v1.placeholder(tf.float32, X.shape)
        train = v1.train.GradientDescentOptimizer(0.1).minimize(loss_of(w, x, root))
        sess.run(w.initializer)
        return gs.snapshot(train, feed_dict={x: X}, session=sess, ops=True, **options)


either_way = pytest.mark.parametrize("take", [eagerly, in_session])


@either_way
@pytest.mark.parametrize("limit", [0, 3 * X.nbytes])
def test_every_tensor_has_true_statistics_and_values_stay_under_the_limit(take, limit):
    whole, snap = take(), take(memory=limit)
    assert (whole.unkept, snap.memory_limit) == ([], limit)
    kept = [
        snap[x, kind] for kind in KINDS for x in snap.names(kind) if (x, kind) not in snap.unkept
    ]
    large = {id(x): x.nbytes for x in (*snap.ops.values.values(), *kept) if x.nbytes > 256}
    assert limit / 2 <= sum(large.values()) <= limit
    assert any(snap.ops.specs[name].dtype == "bool" for name in snap.ops.summaries)
    for kind in KINDS:
        assert snap.names(kind) == whole.names(kind) != []
        for name in snap.names(kind):
            true, moments = whole[name, kind].astype(float), snap.summary(name, kind).moments
            assert (moments.size, moments.zeros) == (true.size, (true == 0).sum())
            if true.size:
                expected = true.mean(), true.std(), true.min(), true.max()
                assert moments[1:5] == pytest.approx(expected, rel=1e-6, abs=1e-9)
            if (name, kind) in snap.unkept:
                with pytest.raises(gs.GradsightError, match=f"{limit:,} bytes.*memory="):
                    snap[name, kind]
            else:
                np.testing.assert_array_equal(snap[name, kind], true)


@either_way
@pytest.mark.parametrize("root", [0.0, -1.0], ids=["backward", "forward"])
def test_summaries_alone_lead_to_the_first_nan(take, root):
    found = first_non_finite(take(root, memory=0))
    assert found.name == "Sqrt"
    assert found == first_non_finite(take(root))


def test_the_loss_scale_is_divided_out_of_a_gradients_statistics():
    w = tf.keras.Variable(np.ones_like(X), name="w")
    optimizer = tf.keras.optimizers.LossScaleOptimizer(tf.keras.optimizers.SGD(), 1024.0)

    def step():
        with tf.GradientTape() as tape:
            loss = optimizer.scale_loss(tf.reduce_sum(tf.exp(w) * X))
        optimizer.apply(tape.gradient(loss, [w]), [w])

    summary = gs.snapshot(step, ops=True, memory=0).summary("Exp", "activation_grad")
    assert (summary.moments.min, summary.moments.max) == (X.min(), X.max())
    edges, counts = summary.histogram.with_edges(X.min(), X.max())
    np.testing.assert_array_equal(counts, np.histogram(X, edges)[0])


def test_eager_values_are_let_go_while_the_step_runs(monkeypatch):
    arrays, alive, usual = [], [], compat.host_memory

    def spy(tensor):
        array = usual(tensor)
        if np.size(array) == X.size:
            arrays.append(weakref.ref(array))
            alive.append(sum(each() is not None for each in arrays))
        return array

    monkeypatch.setattr(compat, "host_memory", spy)
    eagerly()
    unlimited = max(alive)
    arrays.clear()
    alive.clear()
    eagerly(memory=0)
    assert max(alive) <= 6 < 15 < unlimited


def test_check_says_that_values_are_missing(monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("check\nexit\n"))
    step, w = tape_step()
    with pytest.raises(SystemExit), gs.debug([w], memory=0):
        step()
    assert "check needs every value" in capsys.readouterr().out


@pytest.mark.parametrize("memory", [-1, "1GB", None, float("nan")])
def test_a_limit_is_a_number_of_bytes(memory):
    with pytest.raises(gs.GradsightError, match="number of bytes"):
        eagerly(memory=memory)


def test_sizes_on_the_command_line():
    assert list(map(size, ["500MB", "1.5kib", "2GiB", "7"])) == [500 * 10**6, 1536, 2**31, 7]
    with pytest.raises(click.BadParameter, match="500MB"):
        size("lots")
