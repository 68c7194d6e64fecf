"""`snapshot` and `objective`: right numbers, and no trace left."""

import random

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import gradsight as gs

X = np.random.default_rng(0).normal(size=(6, 3)).astype("float32")
Y = np.random.default_rng(1).normal(size=(6, 2)).astype("float32")


def noisy_model(keras):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((3,)),
            layers.Dense(4, activation="tanh", name="hidden"),
            layers.Dropout(0.3, seed=1),
            layers.BatchNormalization(),
            layers.Dense(2, name="out"),
        ]
    )
    model.compile("adam", "mse", metrics=["mae"])
    return model


def linear_step(wrap=lambda step: step):
    w = tf.Variable([[1.0], [2.0], [3.0]], name="w")

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(tf.matmul(x, w)))
        w.assign_sub(0.5 * tape.gradient(loss, w))

    return w, wrap(step)


@pytest.mark.parametrize("keras", [keras, tf_keras], ids=["keras", "tf_keras"])
@pytest.mark.parametrize("warm", [False, True])
def test_training_goes_on_as_if_nothing_had_looked(keras, warm):
    def train(look):
        model = noisy_model(keras)
        if warm:
            model.train_on_batch(X, Y)
        if look:
            size = len(model.optimizer.variables)
            gs.snapshot(model, X, Y, ops=True)
            assert len(model.optimizer.variables) == size
        model.fit(X, Y, epochs=2, verbose=0)
        state = [v.numpy() for v in model.optimizer.variables]
        return model.get_weights(), state, random.random(), np.random.rand()

    np.testing.assert_equal(train(look=True), train(look=False))


def test_the_snapshot_is_of_the_step_that_comes_next():
    model = noisy_model(keras)
    snap = gs.snapshot(model, X, Y)
    before = model.get_weights()[0]
    assert snap.loss == pytest.approx(model.train_on_batch(X, Y)[0], rel=1e-5)
    np.testing.assert_equal(snap["hidden/kernel", "weight"], before)
    moved = model.get_weights()[0] - before
    np.testing.assert_allclose(snap["hidden/kernel", "update"], moved, atol=1e-7)
    assert snap.names("activation_grad")[0] == "hidden"
    with pytest.raises(gs.GradsightError, match="'hidden'"):
        snap["hiden", "activation"]


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function, tf.function(jit_compile=True)])
def test_ops_have_values_gradients_and_lines(wrap):
    w, step = linear_step(wrap)
    snap = gs.snapshot(step, X, ops=True)
    product = X.astype(float) @ [[1], [2], [3]]
    np.testing.assert_allclose(snap["MatMul", "activation"], product, rtol=1e-5)
    np.testing.assert_allclose(snap["MatMul", "activation_grad"], 2 * product, rtol=1e-5)
    np.testing.assert_allclose(snap["w", "weight_grad"], 2 * X.T @ product, rtol=1e-5)
    op = snap.ops.ops["MatMul"]
    assert op.inputs[0] == "x"
    assert op.source == f"{__file__}:{step_line()}"
    assert any(other.differentiates == "MatMul" for other in snap.ops.ops.values())
    assert w.numpy().ravel().tolist() == [1, 2, 3]


def step_line():
    return linear_step()[1].__code__.co_firstlineno + 2


def test_a_step_that_raises_is_undone():
    w, step = linear_step()

    def failing():
        step(X)
        random.random(), np.random.rand(), tf.random.normal([1]), tf.random.normal([1], seed=3)
        raise KeyError("mine")

    def draws():
        own = [tf.random.normal([], seed=seed).numpy() for seed in (None, 3)]
        return [*own, random.random(), np.random.rand()]

    def seed():
        random.seed(0), np.random.seed(0), tf.random.set_seed(0)

    seed()
    expected = draws()
    seed()
    with pytest.raises(KeyError, match="mine"):
        gs.snapshot(failing)
    assert draws() == expected
    assert w.numpy().ravel().tolist() == [1, 2, 3]


def test_a_watch_does_not_see_a_snapshots_step(tmp_path):
    w, step = linear_step()
    with gs.watch([w], dir=tmp_path):
        step(X)
        gs.snapshot(step, X, ops=True)
        step(X)
    assert gs.load(tmp_path).steps() == [0, 1]


def test_each_optimizer_of_a_step_has_its_objective():
    class Scale(tf.Module):
        def __init__(self, name):
            super().__init__(name)
            self.factor = tf.Variable(2.0, name="factor")

        def __call__(self, x):
            return self.factor * x

    first, second = Scale("first"), Scale("second")
    optimizers = keras.optimizers.SGD(name="one"), keras.optimizers.Adam(name="two")

    def step():
        with tf.GradientTape(persistent=True) as tape:
            y = second(first(tf.constant(3.0)))
            losses = y, -y * y
        for optimizer, loss, model in zip(optimizers, losses, (first, second), strict=True):
            optimizer.apply([tape.gradient(loss, model.factor)], [model.factor])

    found = gs.objectives(step)
    assert [(each.optimizer, each.loss) for each in found] == [("one", 12), ("two", -144)]
    assert found[1].variables[0] is second.factor
    assert gs.objective(step, optimizer=optimizers[1]).loss == -144
    assert gs.snapshot(step, optimizer="one")["first:output", "activation_grad"] == 2
    with pytest.raises(gs.GradsightError, match="optimizer="):
        gs.snapshot(step)


def test_accumulated_and_scaled_steps_are_waited_for():
    model = noisy_model(keras)
    model.compile(keras.optimizers.SGD(gradient_accumulation_steps=3), "mse")
    assert gs.snapshot(model, X, Y)["out", "activation"].shape == (18, 2)
    model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD()), "mse")
    snap = gs.snapshot(model, X, Y, ops=True)
    expected = 2 * (snap["out", "activation"] - Y) / Y.size
    np.testing.assert_allclose(snap["out/BiasAdd", "activation_grad"], expected, rtol=1e-5)


def test_what_is_no_step_is_refused():
    for arguments, cause in [
        ((3,), "no training step"),
        ((lambda: None,), "updated no weight"),
        ((lambda x: None,), "arguments must follow"),
        ((keras.Sequential([keras.layers.Dense(1)]), X), "not compiled"),
        ((noisy_model(keras),), "batch must follow"),
    ]:
        with pytest.raises(gs.GradsightError, match=cause):
            gs.snapshot(*arguments)


def test_a_function_that_runs_a_session_is_refused_before_it_trains():
    with tf.Graph().as_default():
        w = tf.compat.v1.get_variable("w", initializer=1.0)
        train = tf.compat.v1.train.GradientDescentOptimizer(1.0).minimize(w * w)
        session = tf.compat.v1.Session()
        session.run(w.initializer)
    with pytest.raises(gs.GradsightError, match="train op itself"):
        gs.check(lambda: session.run(train))
    assert session.run(w) == 1


def test_a_path_through_a_numpy_function_is_not_passed_in_silence():
    w = tf.Variable([1.0, 2.0])

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(w * x + tf.numpy_function(np.sin, [w * x], tf.float32))
        w.assign_sub(0.1 * tape.gradient(loss, w))

    assert any("NumPy" in reason for reason in gs.check(step, X[:, :2]).unchecked)


def test_why_none_names_an_unseen_trip_through_numpy_and_a_frozen_variable():
    w, frozen = tf.Variable([1.0, 2.0]), tf.Variable(1.0, trainable=False)
    assert "NumPy" in gs.why_none(lambda: tf.reduce_sum(np.tanh(2 * w)), w).message
    assert "not trainable" in gs.why_none(lambda: 2 * frozen, frozen).message
