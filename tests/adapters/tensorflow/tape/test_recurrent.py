"""Time profiles against the cell unrolled by hand, on one tape."""

import gc
import weakref
from contextlib import nullcontext

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import gradsight as gs
from gradsight._adapters.tensorflow.rnn import replay

X = np.random.default_rng(0).normal(size=(4, 6, 3)).astype("f4")
PADDED = X * (np.arange(6) < np.array([[5], [3], [1], [4]]))[..., None]


class Leaky(keras.Layer):
    """A custom cell with two states, the second of which feeds the first within a step."""

    state_size, output_size = (2, 2), 2

    def __init__(self, rate=0.0):
        super().__init__()
        self.mix, self.drop = keras.layers.Dense(2), keras.layers.Dropout(rate)

    def build(self, shape):
        self.mix.build((None, shape[-1] + 2))

    def call(self, x, states, training=False):
        x = self.drop(x, training=training)
        slow = 0.5 * states[1] + self.mix(tf.concat([x, states[0]], -1))
        return 2 * tf.tanh(slow), [tf.tanh(slow) + slow, slow]


def by_hand(layer, x, loss_of, first=None):
    """For each state, the norms of its values and of their gradients, by time."""
    real = np.any(x != 0, axis=-1)
    times = list(range(x.shape[1]))[:: -1 if layer.go_backwards else 1]
    state = first or tf.nest.map_structure(lambda size: tf.zeros((len(x), size)), sizes(layer.cell))
    outputs, kept = [0.0], {}
    with tf.GradientTape() as tape:
        for t in times:
            output, new = layer.cell(tf.constant(x[:, t]), state)
            kept[t] = tf.nest.flatten(new)
            here = real[:, t, None]
            merged = [
                tf.where(here, *pair) for pair in zip(kept[t], tf.nest.flatten(state), strict=True)
            ]
            state = tf.nest.pack_sequence_as(state, merged)
            outputs.append(
                tf.where(here, output, 0.0 if layer.zero_output_for_mask else outputs[-1])
            )
        output = tf.stack(outputs[1:], 1) if layer.return_sequences else outputs[-1]
        loss = loss_of([output, *tf.nest.flatten(state)] if layer.return_state else output)
    gradients = tape.gradient(loss, kept, unconnected_gradients="zero")
    shown = [t for t in sorted(times) if real[:, t].any()]

    def norms(tensors, i):
        return {t: np.linalg.norm(np.float64(tensors[t][i])[real[:, t]]) for t in shown}

    return [
        {"state": norms(kept, i), "state_grad": norms(gradients, i)} for i in range(len(kept[0]))
    ]


def sizes(cell):
    if hasattr(cell, "cells"):
        return [sizes(inner) for inner in cell.cells]
    return tf.nest.flatten(cell.state_size)


def uneven_loss(results):
    terms = [x * tf.range(1.0, x.shape[-1] + 1) for x in tf.nest.flatten(results)]
    return sum((i + 1) * tf.reduce_sum(tf.sin(term)) for i, term in enumerate(terms))


def assert_profiles(run, names, expected, step=0):
    for name, kinds in zip(names, expected, strict=True):
        for kind, norms in kinds.items():
            rows = run.timesteps(name, kind).query(f"step == {step}")
            assert list(rows.time) == list(norms)
            np.testing.assert_allclose(rows.norm, list(norms.values()), rtol=1e-5)


def model_of(k, layer, masked=False, batch=None, length=None):
    inputs = k.Input((length, 3), batch_size=batch)
    return k.Model(inputs, layer(k.layers.Masking()(inputs) if masked else inputs))


def step_of(model, compiled=tf.function):
    optimizer = keras.optimizers.SGD(0.1)

    def step(x):
        with tf.GradientTape() as tape:
            loss = uneven_loss(model(x, training=True))
        weights = model.trainable_variables
        optimizer.apply(tape.gradient(loss, weights), weights)

    return compiled(step)


def eager(step):
    return step


XLA = tf.function(jit_compile=True)
SEQUENCES, STATE, BACKWARDS = (
    {key: True} for key in ("return_sequences", "return_state", "go_backwards")
)


@pytest.mark.parametrize(
    ("k", "kind", "options", "masked", "compiled"),
    [
        (keras, "SimpleRNN", {}, False, tf.function),
        (keras, "GRU", SEQUENCES | BACKWARDS, True, tf.function),
        (keras, "LSTM", {}, True, XLA),
        (keras, "LSTM", STATE, False, eager),
        (keras, "LSTM", STATE | SEQUENCES | {"unroll": True}, False, tf.function),
        (tf_keras, "LSTM", STATE | SEQUENCES, True, eager),
        (tf_keras, "GRU", BACKWARDS, False, tf.function),
    ],
)
def test_profiles_equal_the_cell_unrolled_by_hand(k, kind, options, masked, compiled, watch):
    layer = getattr(k.layers, kind)(2, name="rnn", **options)
    model = model_of(k, layer, masked, length=6)
    x = PADDED if masked else X
    expected = by_hand(layer, x, uneven_loss)
    with watch(model):
        step_of(model, compiled)(tf.constant(x))
    assert_profiles(watch.run(), ["rnn", "rnn:c"][: len(expected)], expected)


@pytest.mark.parametrize(
    ("k", "make", "masked"),
    [
        (keras, lambda **o: keras.layers.LSTM(2, **STATE, **o), True),
        (keras, lambda **o: keras.layers.LSTM(2, **STATE, **SEQUENCES, **BACKWARDS, **o), True),
        (keras, lambda **o: keras.layers.GRU(2, **o), False),
        (tf_keras, lambda **o: tf_keras.layers.RNN(tf_keras.layers.LSTMCell(2), **o), True),
    ],
)
def test_a_traced_stock_cell_is_read_from_its_own_loop(k, make, masked, watch, monkeypatch):
    monkeypatch.delattr(replay, "SidePass")
    layer = make(name="rnn")
    model = model_of(k, layer, masked)
    x = PADDED if masked else X
    expected = by_hand(layer, x, uneven_loss)
    with watch(model):
        step_of(model)(tf.constant(x))
    assert_profiles(watch.run(), ["rnn", "rnn:c"][: len(expected)], expected)


@pytest.mark.parametrize("steps_per_execution", [1, 2])
def test_reading_a_loop_changes_no_bit_of_training(steps_per_execution, watch):
    def train(watching):
        keras.utils.set_random_seed(0)
        lower = keras.layers.LSTM(5, dropout=0.4, recurrent_dropout=0.4, name="rnn", **SEQUENCES)
        model = keras.Sequential([keras.Input((6, 3)), lower, keras.layers.GRU(3)])
        model.compile("adam", "mse", steps_per_execution=steps_per_execution)
        with watching(model):
            model.fit(X, X[:, 0], batch_size=1, shuffle=False, verbose=0)
        return model.get_weights()

    watched = train(lambda model: watch(model, every=2, tensors="rnn"))
    for ours, theirs in zip(watched, train(nullcontext), strict=True):
        np.testing.assert_array_equal(ours, theirs)
    output, state = (watch.run().tensor("rnn", kind, 2) for kind in ("activation", "state"))
    np.testing.assert_array_equal(state, output)


def test_a_gradient_penalty_and_a_second_gradient_leave_a_loop_sound(watch):
    def train(watching):
        keras.utils.set_random_seed(0)
        model = model_of(keras, keras.layers.SimpleRNN(2, name="rnn"), length=6)
        optimizer, weights = keras.optimizers.SGD(0.1), model.trainable_variables

        @tf.function
        def step(x):
            with tf.GradientTape(persistent=True) as outer:
                with tf.GradientTape() as inner:
                    loss = uneven_loss(model(x))
                loss += tf.linalg.global_norm(inner.gradient(loss, weights))
            gradients = outer.gradient(loss, weights[:1]) + outer.gradient(loss, weights[1:])
            optimizer.apply(gradients, weights)

        with watching(model):
            step(tf.constant(X))
        return model.get_weights()

    for ours, theirs in zip(train(watch), train(nullcontext), strict=True):
        np.testing.assert_array_equal(ours, theirs)
    assert watch.run().timesteps("rnn").norm.gt(0).tolist() == [True] * 6


def test_a_trace_whose_loop_is_read_still_compiles_under_xla(watch):
    layer = keras.layers.LSTM(2, name="rnn")
    model = model_of(keras, layer, batch=4, length=6)
    expected = by_hand(layer, X, uneven_loss)
    with watch(model):
        traced = step_of(model).get_concrete_function(tf.constant(X))
        XLA(lambda x: traced(x))(tf.constant(X))
    assert_profiles(watch.run(), ["rnn", "rnn:c"], expected)


def untranslatable(x):
    return tf.ensure_shape(tf.py_function(tf.tanh, [x], x.dtype), x.shape)


@pytest.mark.parametrize(
    ("k", "kind", "options", "compiles"),
    [
        (keras, "LSTM", STATE | SEQUENCES | BACKWARDS, True),
        (tf_keras, "GRU", {}, True),
        (keras, "SimpleRNN", {"activation": untranslatable}, False),
    ],
)
def test_a_shape_that_keeps_coming_has_the_same_profiles_under_xla(
    k, kind, options, compiles, watch, monkeypatch
):
    monkeypatch.setattr(replay, "_WORK_BEFORE_COMPILING", 1)
    layer = getattr(k.layers, kind)(2, name="rnn", **options)
    model = model_of(k, layer, masked=True)
    step = step_of(model, eager)
    with watch(model):
        step(tf.constant(PADDED))
        expected = by_hand(layer, PADDED, uneven_loss)
        step(tf.constant(PADDED))
    assert_profiles(watch.run(), ["rnn", "rnn:c"][: len(expected)], expected, step=1)
    [traces] = replay._traces[layer].values()
    assert traces._compiled
    assert traces._xla_failed != compiles


def test_a_side_pass_does_not_keep_its_layer_alive(tmp_path):
    def train():
        model = model_of(keras, layer := keras.layers.GRU(2))
        with gs.watch(model, dir=tmp_path):
            step_of(model, eager)(tf.constant(X))
        return weakref.ref(layer)

    layer = train()
    gc.collect()
    assert layer() is None


def test_custom_and_stacked_cells(watch):
    lower, upper = Leaky(), keras.layers.LSTMCell(2, name="upper")
    lower.name = "lower"
    layer = keras.layers.RNN(keras.layers.StackedRNNCells([lower, upper], name="cells"), name="rnn")
    model = model_of(keras, layer)
    expected = by_hand(layer, X, uneven_loss)
    with watch(model):
        step_of(model)(tf.constant(X))
    names = [f"rnn/cells/{name}" for name in ("lower", "lower:1", "upper", "upper:c")]
    assert_profiles(watch.run(), names, expected)


def test_bidirectional_under_a_second_layer_with_lengths_that_vary(watch):
    both = keras.layers.Bidirectional(keras.layers.GRU(2, name="gru", **SEQUENCES), name="both")
    top = keras.layers.SimpleRNN(2, name="top")
    model = keras.Sequential([keras.Input((None, 3)), both, top])
    model.compile("sgd", lambda _, output: uneven_loss(output))
    with watch(model):
        model.train_on_batch(X, X[:, 0, :2])
        short = X[:3, :4]
        ahead = both.forward_layer(short)
        expected = by_hand(
            both.backward_layer,
            short,
            lambda h: uneven_loss(top(tf.concat([ahead, h[:, ::-1]], -1))),
        )
        model.train_on_batch(short, short[:, 0, :2])
    assert watch.run().names("state_grad") == ["both/forward_gru", "both/backward_gru", "top"]
    assert_profiles(watch.run(), ["both/backward_gru"], expected, step=1)


def test_a_stateful_layer_starts_from_its_state_and_keeps_it(watch):
    layer = keras.layers.GRU(2, name="rnn", stateful=True)
    model = model_of(keras, layer, batch=4)
    model(X)
    first = [tf.identity(layer.states[0])]
    expected, last = by_hand(layer, X, uneven_loss, first), layer.inner_loop(X, first, None)[0]
    with watch(model):
        step_of(model)(tf.constant(X))
    assert_profiles(watch.run(), ["rnn"], expected)
    np.testing.assert_allclose(layer.states[0], last, rtol=1e-5)


@pytest.mark.parametrize(
    ("k", "make"),
    [
        (keras, lambda **o: keras.layers.LSTM(2, dropout=0.4, recurrent_dropout=0.4, **o)),
        (keras, lambda **o: keras.layers.RNN(Leaky(0.4), **o)),
        (tf_keras, lambda **o: tf_keras.layers.GRU(2, dropout=0.4, **o)),
        (tf_keras, lambda **o: tf_keras.layers.LSTM(2, dropout=0.4, recurrent_dropout=0.4, **o)),
    ],
)
def test_the_side_pass_uses_the_steps_dropout_and_changes_nothing(k, make, watch):
    def train(watching):
        k.utils.set_random_seed(0)
        model = model_of(k, make(name="rnn", **SEQUENCES))
        step = step_of(model, eager)
        with watching(model):
            for _ in range(3):
                step(tf.constant(X))
        return model.get_weights()

    for ours, theirs in zip(
        train(lambda m: watch(m, tensors="*")), train(nullcontext), strict=True
    ):
        np.testing.assert_array_equal(ours, theirs)
    run = watch.run()
    output, state = (run.tensor("rnn", kind, 2) for kind in ("activation", "state"))
    if "rnn:1" in run.names():
        state = 2 * np.tanh(run.tensor("rnn:1", "state", 2))
    np.testing.assert_allclose(state, output, atol=1e-6)


def test_a_cell_that_cannot_be_run_again_is_named(watch):
    class Noisy(Leaky):
        def call(self, x, states):
            return super().call(x + tf.random.normal(tf.shape(x)), states)

    model = model_of(keras, keras.layers.RNN(Noisy(), name="rnn"))
    with pytest.warns(gs.GradsightWarning, match="states of 'rnn' are not recorded"), watch(model):
        step_of(model, eager)(tf.constant(X))
    assert watch.run().names("state") == []


@pytest.mark.parametrize("k", [keras, tf_keras])
def test_fused_weights_are_also_recorded_gate_by_gate(k, watch):
    lstm, gru = k.layers.LSTM(2, name="lstm", **SEQUENCES), k.layers.GRU(2, name="gru")
    model = k.Sequential([k.Input((6, 3)), lstm, gru])
    with watch(model, tensors="*"):
        step_of(model, eager)(tf.constant(X))
    run = watch.run()
    biases = {
        gate: run.stats(f"lstm/*/bias:{gate}", "weight")["mean"][0] for gate in ("input", "forget")
    }
    assert biases == {"input": 0, "forget": 1}  # Keras starts the forget gate's bias at 1
    gates = [
        run.tensor(f"gru/*/kernel:{g}", "weight_grad", 0) for g in ("update", "reset", "candidate")
    ]
    np.testing.assert_array_equal(np.hstack(gates), run.tensor("gru/*/kernel", "weight_grad", 0))
