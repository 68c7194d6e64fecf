"""What is particular to Keras models. The numbers of plain steps are in tests/conformance."""

import copy
import pickle
from contextlib import nullcontext

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import gradsight as gs

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(16, 4)).astype("f4"), RANDOM.normal(size=(16, 1)).astype("f4")
both_flavours = pytest.mark.parametrize("k", [keras, tf_keras], ids=["keras", "tf_keras"])


def network(k=keras, *middle, optimizer="sgd", **options):
    k.utils.set_random_seed(1)
    middle = [make(k) for make in middle]
    hidden, out = k.layers.Dense(3, "tanh", name="hidden"), k.layers.Dense(1, name="out")
    model = k.Sequential([k.Input((4,)), hidden, *middle, out])
    model.compile(optimizer, "mse", metrics=["mae"], **options)
    return model


def fit(model, x=X, y=Y, **options):
    return model.fit(x, y, **{"batch_size": 4, "shuffle": False, "verbose": 0, **options})


def dropout(k):
    return k.layers.Dropout(0.5)


@pytest.fixture
def no_graph_optimisation():
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    yield
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": False})


@both_flavours
@pytest.mark.parametrize("options", [{}, {"run_eagerly": True}, {"steps_per_execution": 2}])
def test_random_draws_are_the_same_during_a_watch_and_after(
    k, options, watch, no_graph_optimisation
):
    def train(watching):
        model = network(k, dropout, lambda k: k.layers.BatchNormalization(), **options)
        with watching(model):
            fit(model, epochs=2)
        fit(model)
        return model.get_weights()

    watched = train(lambda model: watch(model, every=3))
    for ours, theirs in zip(watched, train(nullcontext), strict=True):
        np.testing.assert_array_equal(ours, theirs)
    assert watch.run().steps() == [0, 3, 6]


@both_flavours
def test_a_second_fit_is_recorded_from_the_optimizers_count(k, watch):
    model = network(k)
    fit(model)
    with watch(model):
        fit(model)
    fit(model)
    assert watch.run().steps() == [4, 5, 6, 7]


def test_a_cached_step_with_seeded_kernels_is_left_alone(watch):
    model = network(tf_keras, dropout)
    fit(model)
    with pytest.warns(gs.GradsightWarning, match="traced before watch") as caught, watch(model):
        fit(model)
    assert len(caught) == 1


def test_freezing_without_compiling_trains_as_it_would_unwatched(watch):
    model = network()
    fit(model)
    model.get_layer("hidden").trainable = False
    before = model.get_weights()[0]
    with pytest.warns(gs.GradsightWarning, match="frozen or unfrozen"), watch(model):
        fit(model)
    assert (model.get_weights()[0] != before).any()


@both_flavours
def test_layers_frozen_and_unfrozen_between_fits(k, watch):
    model = network(k)
    with watch(model):
        for trainable in (False, True):
            model.get_layer("hidden").trainable = trainable
            model.compile("adam", "mse")
            fit(model)
    first, second = watch.run().stats().optimizer.unique()
    frozen, thawed = (watch.run(optimizer=name).stats() for name in (first, second))
    assert "hidden/kernel" not in set(frozen.name)
    assert len(thawed.query("name == 'hidden/kernel'")) == 4 * 3
    assert (frozen.query("name == 'hidden' and kind == 'activation_grad'").norm > 0).sum() == 4
    assert watch.run().names("weight") == ["hidden/kernel", "hidden/bias", "out/kernel", "out/bias"]


@both_flavours
def test_a_softmax_head_has_its_gradient_at_the_logits(k, watch):
    model = k.Sequential([k.Input((4,)), k.layers.Dense(3, "softmax", name="out")])
    model.compile("sgd", "sparse_categorical_crossentropy")
    labels = np.array([0, 2, 1, 1])
    with watch(model, tensors="*"):
        model.train_on_batch(X[:4], labels)
    run = watch.run()
    assert run.names() == [
        ":input",
        "out/kernel",
        "out/bias",
        "out:logits",
        "out",
        ":output",
        ":target",
    ]
    expected = (run.tensor("out", "activation", 0) - np.eye(3)[labels]) / 4
    np.testing.assert_allclose(run.tensor("out:logits", "activation_grad", 0), expected, atol=1e-7)


def test_shared_layers_and_several_inputs_and_outputs(watch):
    left, right = keras.Input((4,), name="left"), keras.Input((4,), name="right")
    shared = keras.layers.Dense(1, name="shared")
    model = keras.Model({"left": left, "right": right}, [shared(left), shared(right)])
    model.compile("sgd", ["mse", "mse"], loss_weights=[1, 3])
    with watch(model, tensors="*"):
        model.train_on_batch({"left": X[:4], "right": X[4:8]}, [Y[:4], Y[4:8]])
    run = watch.run()
    assert run.names("activation") == [
        *(":input:left", ":input:right", "shared", "shared#2"),
        *(":output:0", ":output:1", ":target:0", ":target:1"),
    ]
    error = run.tensor("shared#2", "activation", 0) - Y[4:8]
    np.testing.assert_allclose(run.tensor("shared#2", "activation_grad", 0), 3 * error / 2, 1e-5)


def test_repeated_tokens_are_summed_and_masks_survive(watch):
    def train(watching):
        keras.utils.set_random_seed(0)
        table = keras.layers.Embedding(6, 2, mask_zero=True, name="table")
        model = keras.Sequential([table, keras.layers.GlobalAveragePooling1D()])
        model.compile(keras.optimizers.SGD(1.0), "mse")
        with watching(model):
            model.train_on_batch(np.array([[1, 1, 0], [1, 4, 4]]), np.ones((2, 2)))
        return model.get_weights()[0]

    np.testing.assert_array_equal(train(lambda m: watch(m, tensors="*")), train(nullcontext))
    run = watch.run()
    update = run.tensor("table/embeddings", "update", 0)
    row = run.stats("table/embeddings", "weight_grad").iloc[0]
    assert (row["count"], row.zeros) == (12, 8)
    assert row.norm == pytest.approx(np.linalg.norm(update), rel=1e-5)


def test_neurons_are_channels_after_a_channels_first_layer(watch):
    stack = [
        keras.layers.ZeroPadding1D(data_format="channels_first"),
        keras.layers.ReLU(name="relu"),
    ]
    model = keras.Sequential(
        [keras.Input((2, 2)), *stack, keras.layers.Flatten(), keras.layers.Dense(1)]
    )
    model.compile("sgd", "mse")
    with watch(model):
        model.train_on_batch(X.reshape(16, 2, 2), Y)
    expected = np.maximum(X.reshape(16, 2, 2), 0).sum(axis=(0, 2)) / (16 * 4)
    np.testing.assert_allclose(watch.run().neurons("relu", "activation")["mean"], expected, 1e-5)


@both_flavours
def test_an_overflow_is_counted_and_marked_as_skipped(k, watch):
    optimizer = k.mixed_precision.LossScaleOptimizer(k.optimizers.SGD(), initial_scale=2.0**20)
    model = k.Sequential([k.Input((4,)), k.layers.Dense(1, name="out", dtype="mixed_float16")])
    model.compile(optimizer, "mse")
    with watch(model):
        fit(model, epochs=3)
    run = watch.run()
    skipped = run.scalars("skipped").value.to_numpy() == 1
    assert run.steps() == list(range(12))
    assert skipped[0] and not skipped.all()
    assert np.isfinite(run.scalars("loss").value).all()
    bad = run.stats(kind="weight_grad").groupby("step")[["nans", "infs"]].sum().sum(axis=1)
    assert list(bad > 0) == list(skipped)
    assert list(run.stats("out/kernel", "update").norm == 0) == list(skipped)


@both_flavours
def test_metrics_and_a_schedule_are_recorded(k, watch):
    schedule = k.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)
    model = network(k, optimizer=k.optimizers.SGD(schedule))
    with watch(model):
        history = fit(model, validation_data=(X, Y), epochs=2).history
    run = watch.run()
    assert list(run.scalars("learning_rate").value) == pytest.approx(0.1 * 0.5 ** np.arange(8))
    assert run.scalars("val_loss")[["step", "value"]].values.tolist() == [
        [3, history["val_loss"][0]],
        [7, history["val_loss"][1]],
    ]
    assert list(run.scalars("mae").step) == list(range(8))


def test_saving_cloning_and_evaluating_work_during_a_watch_and_after(watch, tmp_path):
    model = network(keras, dropout)

    def use(folder):
        folder.mkdir()
        model.save(folder / "model.keras")
        model.export(folder / "exported", verbose=False)
        exported = tf.saved_model.load(folder / "exported")
        expected = model.predict(X, verbose=0)
        copies = [
            keras.models.load_model(folder / "model.keras"),
            pickle.loads(pickle.dumps(model)),
        ]
        for other in (
            *copies,
            copy.deepcopy(model),
            exported.serve,
        ):
            np.testing.assert_allclose(other(X), expected, atol=1e-6)
        fit(copies[0])
        assert keras.models.clone_model(model).count_params() == model.count_params()
        model.evaluate(X, Y, verbose=0)

    with watch(model):
        fit(model)
        use(tmp_path / "during")
    use(tmp_path / "after")
    assert watch.run().steps() == [0, 1, 2, 3]


def test_close_leaves_no_hook(watch, tmp_path):
    model = network(steps_per_execution=2)
    classes = [tf.GradientTape, tf.Module, keras.Layer, keras.Model, keras.optimizers.Optimizer]
    before = [dict(vars(cls)) for cls in classes], [set(vars(layer)) for layer in model.layers]
    first, second = watch(model), gs.watch(model, dir=tmp_path / "other", every=2)
    fit(model)
    first.close()
    fit(model)
    second.close()
    assert before == ([dict(vars(c)) for c in classes], [set(vars(x)) for x in model.layers])
    assert model.train_function is None
    assert (watch.run().steps(), gs.load(second.dir).steps()) == ([0, 1, 2, 3], [0, 2, 4, 6])


def test_preprocessing_without_a_gradient_does_not_stop_training(watch):
    class Wrap(keras.Layer):
        def call(self, x):
            return tf.raw_ops.Inv(x=tf.raw_ops.TruncateMod(x=x, y=tf.ones_like(x)) + 2)

    model = keras.Sequential(
        [keras.layers.Rescaling(2.0), Wrap(name="wrap"), keras.layers.Dense(1)]
    )
    model.compile("sgd", "mse")
    with pytest.warns(gs.GradsightWarning, match="no gradient for 'TruncateMod'"), watch(model):
        fit(model)
    assert len(watch.run().stats("wrap", "activation_grad")) == 4
