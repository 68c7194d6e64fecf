"""Loops that people write, against what each applied. tests/loops composes the commonest moves."""

import gc
import weakref

import keras
import numpy as np
import pytest
import scipy.sparse
import tensorflow as tf
from keras import layers

import gradsight as gs

X = np.random.default_rng(0).normal(size=(16, 4)).astype("float32")
Y = X[:, :1] * X[:, 1:2]
eager_and_traced = pytest.mark.parametrize(
    "compiled", [lambda step: step, tf.function], ids=["eager", "function"]
)


def network(loss="mse"):
    stack = [layers.Dense(20, "tanh", name="hidden"), layers.Dense(2, name="out")]
    model = keras.Sequential([keras.Input((4,)), *stack])
    model.compile(keras.optimizers.SGD(0.1, name="sgd"), loss)
    model.optimizer.build(model.weights)
    return model


def loss_and_gradients(model, x=X):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(x) - Y) ** 2)
    return loss, tape.gradient(loss, model.trainable_variables)


def step(model):
    model.optimizer.apply(loss_and_gradients(model)[1], model.trainable_variables)


def losses(run):
    return run.scalars("loss")[["optimizer", "value"]].values.tolist()


@eager_and_traced
def test_a_sharpness_aware_step_is_one_step_of_its_optimizer(compiled, watch):
    model = network()

    @compiled
    def sharpness_aware():
        nudges = [0.05 * each for each in loss_and_gradients(model)[1]]
        for weight, nudge in zip(model.weights, nudges, strict=True):
            weight.assign_add(nudge)
        loss, gradients = loss_and_gradients(model)
        for weight, nudge in zip(model.weights, nudges, strict=True):
            weight.assign_sub(nudge)
        model.optimizer.apply(gradients, model.weights)
        return loss

    with watch(model, every=2):
        expected = [["sgd", float(sharpness_aware())] for _ in range(5)]
    assert losses(watch.run()) == expected
    assert watch.run().stats("hidden", "activation_grad").step.tolist() == [0, 2, 4]
    assert gs.check(sharpness_aware).findings == []


@eager_and_traced
@pytest.mark.parametrize("pattern", ["hhhhhhh", "hohoho", "oohhhhhho"])
def test_steps_by_hand_count_beside_an_optimizer(pattern, compiled, watch):
    model = network()

    @compiled
    def take(is_by_hand):
        loss, gradients = loss_and_gradients(model)
        if is_by_hand:
            for weight, gradient in zip(model.weights, gradients, strict=True):
                weight.assign_sub(0.1 * gradient)
        else:
            model.optimizer.apply(gradients, model.weights)
        return loss

    with watch(model, every=2):
        values = [float(take(each == "h")) for each in pattern]
    for letter, name in {"h": "manual", "o": "sgd"}.items():
        if own := [x for x, each in zip(values, pattern, strict=True) if each == letter]:
            run = watch.run(optimizer=name)
            assert run.scalars("loss").value.tolist() == own
            assert run.stats("out/bias", "weight_grad").step.tolist() == [*range(0, len(own), 2)]


@eager_and_traced
def test_the_gradients_of_two_losses_of_one_tape_add_up(compiled, watch):
    model = network()

    @compiled
    def take():
        with tf.GradientTape(persistent=True) as tape:
            out = model(X)
            terms = tf.reduce_mean((out - Y) ** 2), tf.reduce_mean(tf.abs(out))
        gradients = list(map(tf.add, *(tape.gradient(term, model.weights) for term in terms)))
        model.optimizer.apply(gradients, model.weights)
        return terms[0] + terms[1], gradients[0]

    with pytest.warns(gs.GradsightWarning, match="several losses"), watch(model, tensors="*"):
        loss, gradient = take()
    run = watch.run()
    assert losses(run) == [["sgd", pytest.approx(float(loss))]]
    np.testing.assert_array_equal(run.tensor("hidden/kernel", "weight_grad", 0), gradient)
    assert run.tensor("hidden", "activation", 0).shape == (16, 20)
    assert run.names("activation_grad") == []


def test_many_micro_batches_and_a_short_last_group(watch):
    model, expected = network(), []
    with watch(model):
        for count in (40, 3):
            parts = [loss_and_gradients(model, X * (1 + i / 10)) for i in range(count)]
            mean = [tf.add_n(each) / 40 for each in zip(*(g for _, g in parts), strict=True)]
            model.optimizer.apply(mean, model.weights)
            expected.append(
                [np.mean([loss for loss, _ in parts]), tf.norm(mean[0]), count * X.size]
            )
    run = watch.run()
    found = [run.scalars("loss").value, run.stats("hidden/kernel", "weight_grad").norm]
    found.append(run.stats(":input", "activation")["count"])
    np.testing.assert_allclose(np.transpose(found), expected, rtol=1e-5)


def test_sparse_gradients_are_told_apart_too(watch):
    table, optimizer = tf.Variable(np.tile(X, (50, 5)), name="table"), keras.optimizers.SGD()

    def of(rows):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.gather(table, rows) ** 2)
        return float(loss), tf.convert_to_tensor(tape.gradient(loss, table))

    with watch(table):
        (first, a), _, (second, b) = of([1, 2]), of([3]), of([2, 7, 7])
        optimizer.apply([a + b], [table])
    assert losses(watch.run()) == [[optimizer.name, (first + second) / 2]]


def test_a_pass_from_given_gradients_has_the_product_for_its_loss(watch):
    model = network()
    with watch(model):
        with tf.GradientTape() as tape:
            out = model(X)
        model.optimizer.apply(tape.gradient(out, model.weights, tf.constant(X[:, :2])))
    assert losses(watch.run()) == [["sgd", pytest.approx(np.sum(out * X[:, :2]), 1e-5)]]


def test_rebinding_a_tensor_is_named_as_the_cause(tmp_path):
    w = tf.zeros([4, 1])
    with pytest.warns(gs.GradsightWarning, match="tf.Variable"), gs.watch(dir=tmp_path):
        with tf.GradientTape() as tape:
            tape.watch(w)
            loss = tf.reduce_sum(X @ w)
        w = w - tape.gradient(loss, w)


@pytest.mark.parametrize("failing", ["backward.wire", "updates._as_tensor", "step_outputs._view"])
def test_the_count_and_the_loss_survive_a_failure(failing, watch, monkeypatch):
    def fail(*_):
        raise MemoryError

    model = network()
    with pytest.warns(gs.GradsightWarning, match="MemoryError"), watch(model):
        step(model)
        with monkeypatch.context() as patch:
            patch.setattr(f"gradsight._adapters.tensorflow.tape.{failing}", fail)
            step(model)
        step(model)
    assert watch.run().scalars("loss").step.tolist() == [0, 1, 2]


@eager_and_traced
def test_complex_activations_are_pairs_of_real_ones(compiled, watch):
    w, optimizer = tf.Variable(X, name="w"), keras.optimizers.SGD(0.0)
    optimizer.build([w])

    @compiled
    def take():
        with tf.GradientTape() as tape:
            spectrum = gs.tap(tf.signal.fft(tf.complex(w, 0.0)), "spectrum")
            loss = tf.reduce_sum(tf.abs(spectrum) ** 2)
        optimizer.apply([tape.gradient(loss, w)], [w])

    with watch(w, tensors="*"):
        take()
    pairs = np.fft.fft(X.astype(float)).view(float).reshape(16, 4, 2)
    for kind, factor in (("activation", 1), ("activation_grad", 2)):
        np.testing.assert_allclose(
            watch.run().tensor("spectrum", kind, 0), factor * pairs, atol=1e-5
        )
    assert len(watch.run().neurons("spectrum")) == 4


@pytest.mark.parametrize("is_eager", [True, False])
def test_layers_inside_time_distributed_cover_all_time_steps(is_eager, watch):
    inner = keras.Sequential([layers.Dense(6, "relu", name="a"), layers.Dense(3)], name="inner")
    stack = [layers.TimeDistributed(inner, name="each"), layers.TimeDistributed(layers.Dense(1))]
    model = keras.Sequential([keras.Input((2, 2)), *stack, layers.Flatten()])
    model.compile("sgd", "mse", run_eagerly=is_eager)
    expected = inner.layers[0](X.reshape(32, 2))
    with watch(model):
        model.train_on_batch(X.reshape(16, 2, 2), Y)
    rows = watch.run().stats("each/inner/a").set_index("kind")
    assert rows["count"].tolist() == [32 * 6] * 2
    assert rows.norm["activation"] == pytest.approx(np.linalg.norm(expected))


def test_an_lstm_that_is_built_under_the_tape_has_its_states(watch):
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.rnn = layers.LSTM(1, name="rnn")

        def call(self, x):
            return self.rnn(x[..., None])

    model = Net()
    model.compile("sgd")
    with watch(model):
        step(model)
    assert watch.run().names("state_grad") == ["rnn", "rnn:c"]


@pytest.mark.filterwarnings("ignore:.*already holds a run")
def test_a_job_that_loads_only_its_weights_resumes_where_they_were(watch):
    first, second = network(), network()
    with watch(first, every=2):
        first.fit(X, Y, epochs=5, verbose=0)
    second.set_weights(first.get_weights())
    with pytest.warns(gs.GradsightWarning, match="resume at step 5"), watch(second, every=2):
        second.fit(X, Y, epochs=4, verbose=0)
    assert watch.run().steps() == [0, 2, 4, 6, 8]


def test_a_sweeps_finished_models_are_freed(tmp_path):
    kernels = []
    with gs.watch(dir=tmp_path):
        for train in (step, lambda model: model.fit(X, Y, verbose=0)) * 2:
            stack = [layers.Dense(300), layers.Dense(300), layers.Dense(1)]
            model = keras.Sequential([keras.Input((4,)), *stack])
            model.compile("sgd", "mse")
            train(model)
            kernels.append(weakref.ref(stack[1].kernel.value))
        del model, stack
        for _ in range(2):  # a trace lets go of its variables when it is collected
            gc.collect()
        assert not any(each() is not None for each in kernels)


def by_argmax(y, out):
    return tf.cast(tf.argmax(out, -1), tf.float32)


def assert_names_the_argmax(report):
    [finding] = report.findings
    assert (finding.code, finding.severity) == ("no-gradient", "error")
    assert "ArgMax" in finding.message
    assert finding.source == f"{__file__}:{by_argmax.__code__.co_firstlineno + 1}"


def test_check_answers_no_gradients_provided():
    assert_names_the_argmax(gs.check(network(by_argmax), X, Y))
    with pytest.raises(gs.GradsightError, match="ArgMax"):
        gs.snapshot(network(by_argmax), X, Y)


@pytest.mark.parametrize("is_eager", [True, False])
def test_a_watch_answers_no_gradients_provided(is_eager, watch):
    model = network(by_argmax)
    model.run_eagerly = is_eager
    with (
        pytest.warns(gs.GradsightWarning, match="ArgMax"),
        pytest.raises(ValueError, match="No gradients provided"),
        watch(model),
    ):
        model.fit(X, Y, verbose=0)
    assert_names_the_argmax(gs.diagnose(watch.run()))


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return X * (1 + index), Y


@pytest.mark.parametrize(
    "data",
    [
        lambda: [((X, Y) for _ in range(99))],
        lambda: [Batches()],
        lambda: [tf.data.Dataset.from_tensors((X, Y))],
        lambda: [scipy.sparse.csr_matrix(X), Y],
    ],
    ids=["generator", "PyDataset", "Dataset", "sparse"],
)
def test_check_takes_the_data_that_fit_takes(data):
    model = network()
    expected = float(loss_and_gradients(model)[0])
    assert gs.snapshot(model, *data(), epochs=3).scalars["loss"] == pytest.approx(expected)
    assert gs.check(model, *data()).ok


def test_check_takes_class_weights_and_a_batch_size():
    model = network(keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    labels, options = np.arange(16) % 2, {"class_weight": {0: 1.0, 1: 5.0}, "batch_size": 8}
    expected = model.loss(labels[:8], model(X[:8]), 1.0 + 4 * labels[:8])
    assert gs.snapshot(model, X, labels, **options).scalars["loss"] == pytest.approx(
        float(expected)
    )
    with pytest.raises(gs.GradsightError, match="class_weights= is no argument"):
        gs.check(model, X, labels, class_weights={})
