"""What is particular to incidents on a tape and under `fit`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import gradsight as gs
from tests.incidents import in_keras, job
from tests.incidents.job import BAD_EXAMPLE, BAD_STEP, BATCH

pytestmark = pytest.mark.filterwarnings("ignore:gradsight. training (went non-finite|spiked)")


def fit(model, fault, folder, shape=(4,), **options):
    x, y = (np.concatenate(each) for each in job.data(fault))
    with gs.watch(model, dir=folder, every=1000):
        model.fit(x.reshape(-1, *shape), y, BATCH, shuffle=False, verbose=0, **options)
    [incident] = gs.load(folder).incidents()
    assert (incident.step, incident.examples) == (BAD_STEP, [BAD_EXAMPLE])
    return incident


def test_an_lstm_that_terminate_on_nan_stops(tmp_path):
    model = keras.Sequential([keras.Input((2, 2)), keras.layers.LSTM(2)])
    model.compile("adam", "mse")
    callbacks = [keras.callbacks.TerminateOnNaN()]
    assert fit(model, "input", tmp_path, (2, 2), callbacks=callbacks).reproduced


def test_mixed_precision_with_overflows_that_are_skipped(tmp_path):
    stack = [keras.layers.Dense(8, dtype="mixed_float16"), keras.layers.Dense(2)]
    model = keras.Sequential([keras.Input((4,)), *stack])
    model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), 2.0**8), "mse")
    incident = fit(model, "input", tmp_path)
    assert incident.reproduced and gs.load(tmp_path).scalars("skipped").value.sum() == 1


def test_tf_keras_whose_step_draws_its_own_batch(tmp_path):
    model = tf_keras.Sequential([tf_keras.layers.Dense(2, input_shape=(4,))])
    model.compile(tf_keras.optimizers.Adam(clipnorm=0.1), "mse")
    assert fit(model, "spike", tmp_path).reproduced


def test_several_steps_in_one_execution_keep_their_batch(tmp_path):
    model = in_keras.network()
    model.compile("adam", "mse", steps_per_execution=4)
    np.testing.assert_array_equal(
        fit(model, "input", tmp_path).batch[":input"], job.data("input")[0][BAD_STEP]
    )


@pytest.mark.parametrize("takes_gradient", [False, True])
def test_batches_that_the_loop_drops(takes_gradient, tmp_path):
    model, optimizer, (x, y) = in_keras.network(), keras.optimizers.SGD(), job.data()
    x[[2, 5], BAD_EXAMPLE] = np.nan
    with gs.watch(model, dir=tmp_path):
        for inputs, targets in zip(x[:6], y, strict=False):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((model(inputs) - targets) ** 2)
            if takes_gradient or np.isfinite(loss):
                gradients = tape.gradient(loss, model.trainable_weights)
            if np.isfinite(loss):
                optimizer.apply(gradients, model.trainable_weights)
    run = gs.load(tmp_path)
    found = [(each.step, each.examples, each.reproduced) for each in run.incidents()]
    assert found == [(2, [BAD_EXAMPLE], True), (4, [BAD_EXAMPLE], True)]
    assert run.scalars("dropped_batches").step.tolist() == [2, 4]


def test_a_critic_is_replayed_with_the_generator_that_it_saw(tmp_path):
    keras.utils.set_random_seed(0)
    generator, critic = (
        keras.Sequential([keras.Input((4,)), keras.layers.Dense(n)]) for n in (4, 2)
    )
    optimizers = keras.optimizers.SGD(0.1, name="g"), keras.optimizers.SGD(1e-6, name="d")

    @tf.function
    def step(x, y):
        with tf.GradientTape(persistent=True) as tape:
            scores = critic(generator(x + tf.random.normal(x.shape)))
            losses = tf.reduce_mean((scores - 1) ** 2), tf.reduce_mean((scores - y) ** 2)
        pairs = zip(losses, (generator.weights, critic.weights), strict=True)
        gradients = [(tape.gradient(loss, weights), weights) for loss, weights in pairs]
        for optimizer, pair in zip(optimizers, gradients, strict=True):
            optimizer.apply(*pair)

    with gs.watch([generator, critic], dir=tmp_path):
        list(map(step, *job.data("spike")))
    [incident] = gs.load(tmp_path).incidents()
    assert (incident.optimizer, incident.examples, incident.reproduced) == ("d", [5], True)


def test_a_sparse_gradients_norm_sums_its_repeated_rows(tmp_path):
    table = tf.Variable(tf.ones([5, 1]), name="table")
    with gs.watch(table, dir=tmp_path):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.gather(table, [1, 1, 1, 1]))
        keras.optimizers.SGD(clipvalue=1.0).apply([tape.gradient(loss, table)], [table])
    scalars = gs.load(tmp_path).scalars().set_index("name").value
    assert (scalars["grad_norm"], scalars["clip_factor"]) == (4, 0.25)
