"""What the conformance suite does not cover. test_backends.py runs this for each backend."""

import os
import pickle
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import keras
import numpy as np
import pytest
import scipy.stats
from keras import layers

import gradsight as gs
from tests.conformance import keras_network as network
from tests.conformance import reference
from tests.conformance.reference import X, Y

ON_JAX = keras.backend.backend() == "jax"
LABELS = np.arange(8) % 3


def compiled(*stack, loss="mse", optimizer="sgd", shape=(6,), **options):
    model = keras.Sequential([keras.Input(shape), *stack])
    model.compile(optimizer, loss, **options)
    return model


def record(model, folder, x=X[0], y=Y[0], epochs=1, **options):
    with gs.watch(model, dir=folder, every=1, tensors="*"):
        model.fit(x, y, epochs=epochs, shuffle=False, verbose=0, **options)
    return gs.load(folder)


def test_a_classifier_has_logits_facts_metrics_and_a_scheduled_rate(tmp_path):
    rate = keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)
    model = compiled(
        layers.Dense(4, "relu", name="hidden"),
        layers.Dense(3, "softmax", name="out"),
        loss=keras.losses.SparseCategoricalCrossentropy(),
        optimizer=keras.optimizers.SGD(rate),
        metrics=["accuracy"],
    )
    run = record(model, tmp_path, y=LABELS, epochs=2, validation_data=(X[1], LABELS))
    names = [":input", "hidden", "out:logits", "out", ":output", ":target"]
    assert run.names("activation") == names
    expected = (run.tensor("out", "activation", 0) - np.eye(3)[LABELS]) / 8
    np.testing.assert_allclose(run.tensor("out:logits", "activation_grad", 0), expected, atol=1e-6)
    for metric in ("accuracy", "val_loss"):
        assert list(run.scalars(metric).value) == pytest.approx(model.history.history[metric])
    assert list(run.scalars("learning_rate").value) == pytest.approx([0.1, 0.05])
    facts = run._reader.description().facts
    assert facts["out"] == {
        **{"type": "Dense", "role": "product", "is_library": True, "activation": "softmax"},
        **{"inputs": ["hidden"], "feature_axis": -1, "batch_axis": 0},
    }
    assert facts[":target"]["loss"] == "sparse_categorical_crossentropy"
    assert facts[":target"]["from_logits"] is False
    assert (facts["out/bias"]["layer"], facts[""]["framework"]) == ("out", "keras")


def test_a_shared_layers_calls_are_numbered_as_written(tmp_path):
    shared, inputs = layers.Dense(3, name="shared"), keras.Input((6,))
    first, second = shared(inputs), layers.Identity()(layers.Identity()(shared(inputs * 2)))
    model = keras.Model(inputs, first + 3 * second)
    model.compile("sgd", "mse")
    run = record(model, tmp_path)
    for kind, factor in (("activation", 2), ("activation_grad", 3)):
        once, again = (run.tensor(name, kind, 0) for name in ("shared", "shared#2"))
        np.testing.assert_allclose(again, factor * once, rtol=1e-5)


def test_dropout_batch_norm_saving_and_evaluating_leave_training_unchanged(tmp_path):
    class Meddle(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            if epoch == 1:
                self.model.save(tmp_path / "model.keras")
                pickle.dumps(self.model)
                self.model.evaluate(X[1], Y[1], verbose=0)

    def train(watch):
        keras.utils.set_random_seed(0)
        stack = layers.Dense(5), layers.BatchNormalization(), layers.Dropout(0.5), layers.Dense(3)
        model = compiled(*stack)
        with watch(model):
            model.fit(X[0], Y[0], epochs=4, shuffle=False, verbose=0, callbacks=[Meddle()])
        return model.get_weights()

    watched = train(lambda model: gs.watch(model, dir=tmp_path / "run", every=2))
    for ours, theirs in zip(watched, train(lambda model: nullcontext()), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-6 if ON_JAX else 0)
    assert gs.load(tmp_path / "run").steps() == [0, 2]


def test_an_activity_regularizer_is_in_the_gradient(tmp_path):
    dense = layers.Dense(3, name="out", activity_regularizer=keras.regularizers.L2(0.5))
    run = record(compiled(dense), tmp_path)
    h = run.tensor("out", "activation", 0)
    expected = 2 * (h - Y[0]) / h.size + h / 8
    np.testing.assert_allclose(run.tensor("out", "activation_grad", 0), expected, atol=1e-6)


def test_an_overflowing_step_is_marked_as_skipped(tmp_path):
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), initial_scale=2.0**30)
    run = record(compiled(layers.Dense(3, dtype="mixed_float16"), optimizer=optimizer), tmp_path)
    assert list(run.scalars("skipped").value) == [1]
    assert list(run.stats(kind="update").norm) == [0, 0]


def test_a_masked_lstm_has_gates_and_one_warning_for_its_states(tmp_path):
    embedding = layers.Embedding(4, 2, mask_zero=True)
    model = compiled(embedding, layers.LSTM(3, name="lstm"), shape=(3,))
    tokens = np.tile([2, 1, 0], (8, 1))
    expected = model.predict_on_batch(tokens)
    with pytest.warns(gs.GradsightWarning, match="states of recurrent") as caught:
        run = record(model, tmp_path, x=tokens, epochs=2)
    assert sum(w.category is gs.GradsightWarning for w in caught) == 1
    np.testing.assert_allclose(run.tensor("lstm", "activation", 0), expected, atol=1e-7)
    assert "lstm/lstm_cell/kernel:forget" in run.names("weight_grad")


def test_a_tap_is_recorded(tmp_path):
    model = compiled(layers.Dense(3, name="h"), layers.Lambda(lambda h: gs.tap(h * 2, "twice") + 1))
    run = record(model, tmp_path)
    for kind, factor in [("activation", 2), ("activation_grad", 0.5)]:
        np.testing.assert_allclose(run.tensor("twice", kind, 0), run.tensor("h", kind, 0) * factor)


@pytest.mark.skipif(not ON_JAX, reason="only JAX has traces that nothing may leave")
def test_what_jax_cannot_follow_is_reported_and_training_goes_on(tmp_path):
    import jax

    class Remat(layers.Layer):
        def build(self, shape):
            self.inner = layers.Dense(3, name="inner")
            self.inner.build(shape)

        def call(self, x):
            return jax.checkpoint(lambda x: self.inner(x))(x)

    with pytest.warns(gs.GradsightWarning, match="'remat/inner' are not captured"):
        run = record(compiled(Remat(name="remat")), tmp_path / "remat")
    assert "remat" in run.names("activation_grad")

    loop = layers.Lambda(lambda x: jax.lax.while_loop(lambda x: x.max() > 1, lambda x: x / 2, x))
    with pytest.warns(gs.GradsightWarning, match="cannot differentiate"):
        run = record(compiled(layers.Identity(), loop, layers.Dense(3)), tmp_path / "loop")
    assert len(run.names("weight_grad")) == 2


@pytest.mark.skipif(ON_JAX, reason="torch.compile")
def test_a_compiled_torch_step_gives_its_weights_and_updates(tmp_path):
    import torch

    model = compiled(layers.Dense(3, name="out"), jit_compile=True)
    before = model.get_weights()[0]
    with (
        torch.compiler.set_stance("force_eager"),  # compiling takes a minute
        pytest.warns(gs.GradsightWarning, match="only the weights and updates"),
    ):
        run = record(model, tmp_path)
    update = run.tensor("out/kernel", "update", 0)
    np.testing.assert_array_equal(update, model.get_weights()[0] - before)


def test_nothing_is_left_after_two_watches_close(tmp_path):
    model = compiled(layers.Dense(3))
    model.train_on_batch(X[0], Y[0])
    owners = keras.Model, keras.Layer, keras.Loss, keras.Optimizer, keras.callbacks.CallbackList
    function, before = model.train_function, [dict(vars(owner)) for owner in owners]
    with gs.watch(model, dir=tmp_path / "outer"):
        assert record(model, tmp_path / "inner").steps() == [1]
        model.train_on_batch(X[0], Y[0])
    assert gs.load(tmp_path / "outer").steps() == [1, 2]
    assert model.train_function is function
    assert [dict(vars(owner)) for owner in owners] == before


def test_other_features_are_refused_before_anything_changes():
    model = compiled(layers.Dense(3))
    before, kernel = model.get_weights()[0], model.weights[0]
    for attempt in (
        lambda: gs.snapshot(model, X[0], Y[0]),
        lambda: gs.objective(model, X[0], Y[0]),
        lambda: gs.check(model, X[0], Y[0]),
        lambda: gs.check(lambda: model.train_on_batch(X[0], Y[0])),
        lambda: gs.why_none(lambda: model(X[0]), kernel),
        lambda: gs.restrict(model, (kernel, [0])).__enter__(),
        lambda: gs.restrict(model.optimizer, (kernel, [0])).__enter__(),
        lambda: gs.debug(model),
    ):
        with pytest.raises(gs.GradsightError, match="KERAS_BACKEND=tensorflow"):
            attempt()
    np.testing.assert_array_equal(model.get_weights()[0], before)


def test_run_records_a_script_that_imports_tensorflow_too(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import contextlib, keras, tensorflow\n"
        f"from {network.__name__} import fit, sequential\n"
        "fit(keras, sequential(keras), lambda model: contextlib.nullcontext())\n"
    )
    arguments = ["run", "--dir", tmp_path / "run", "--tensors", "*", script]
    result = subprocess.run(
        [sys.executable, "-m", "gradsight", *arguments],
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[3])},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0 and "gradsight:" not in result.stderr, result.stderr
    run = gs.load(tmp_path / "run")
    assert list(run.scalars("loss").step) == [0, 1, 2, 3]
    expected = reference.training_step(reference.INITIAL, X[0], Y[0])[1]
    for key in (("hidden1", "activation_grad"), ("out/kernel", "weight_grad")):
        np.testing.assert_allclose(run.tensor(*key, 0), expected[key], atol=1e-6)


@pytest.mark.parametrize("limit", [None, 0.01])
def test_a_gradient_that_is_only_measured_is_no_part_of_the_step(limit, tmp_path):
    def clipped(gradients):
        return gradients if limit is None else [limit * each for each in gradients]

    class Measuring(keras.Sequential):
        def train_step(self, *given):
            (x, y), weights = given[-1], self.trainable_weights
            if ON_JAX:
                import jax

                def loss_of(values, x):
                    return ((self.stateless_call(values, [], x)[0] - y) ** 2).mean()

                values, others, state, metrics = given[0]
                gradients, _ = (jax.grad(loss_of)(values, each) for each in (x, 3 * x))
                values, state = self.optimizer.stateless_apply(state, clipped(gradients), values)
                return {}, (values, others, state, metrics)
            found = []
            for each in (x, 3 * x):
                self.zero_grad()
                ((self(each) - y) ** 2).mean().backward()
                found.append([weight.value.grad for weight in weights])
            self.optimizer.apply(clipped(found[0]), weights)
            return {}

    model = Measuring([keras.Input((6,)), layers.Dense(Y.shape[-1], name="out")])
    model.compile("sgd", "mse")
    kernel, bias = model.get_weights()
    error = X[0] @ kernel + bias - Y[0]
    run = record(model, tmp_path)
    assert list(run.scalars("loss").value) == pytest.approx([np.mean(error**2)], 1e-5)
    expected = X[0].T @ error * 2 / error.size
    np.testing.assert_allclose(run.tensor("out/kernel", "weight_grad", 0), expected, atol=1e-5)


@pytest.mark.parametrize("causal", [True, False])
def test_attention_by_head_and_a_missing_causal_mask(tmp_path, causal):
    ids = np.random.default_rng(0).integers(8, size=(4, 7))
    given, attention = (
        keras.Input((6,), dtype="int32"),
        layers.MultiHeadAttention(2, 3, name="look"),
    )
    x = layers.Embedding(8, 4, embeddings_initializer="he_normal")(keras.ops.cast(given, "int64"))
    mixed, odds = attention(x, x, use_causal_mask=causal, return_attention_scores=True)
    model = keras.Model(given, layers.Dense(8, "softmax")(mixed))
    model.compile("sgd", "sparse_categorical_crossentropy")
    odds = keras.ops.convert_to_numpy(keras.Model(given, odds)(ids[:, :-1]))
    run = record(model, tmp_path, ids[:, :-1], ids[:, 1:])
    expected = scipy.stats.entropy(odds, axis=-1).mean(axis=(0, 2))
    np.testing.assert_allclose(run.attention("look")["entropy"], expected, rtol=1e-4)
    leaks = [each.name for each in gs.diagnose(run).findings if each.code == "target-leak"]
    assert leaks == ([] if causal else ["look"])


def test_fit_runs_dropout_and_batch_normalisation_in_training_mode(tmp_path):
    model = compiled(
        layers.Dense(4), layers.BatchNormalization(), layers.Dropout(0.5), layers.Dense(Y.shape[-1])
    )
    assert "eval-mode" not in [each.code for each in gs.diagnose(record(model, tmp_path)).findings]
