"""What is particular to a user's own loop. The numbers of plain steps are in tests/conformance."""

from contextlib import nullcontext

import keras
import numpy as np
import pytest
import tensorflow as tf

import gradsight as gs

X = tf.constant(np.random.default_rng(0).normal(size=(8, 3)), tf.float32)
every_compiler = pytest.mark.parametrize(
    "compiled",
    [lambda step: step, tf.function, tf.function(jit_compile=True)],
    ids=["eager", "function", "xla"],
)


def network(name="net", outputs=1):
    hidden, out = (
        keras.layers.Dense(4, "tanh", name="hidden"),
        keras.layers.Dense(outputs, name="out"),
    )
    return keras.Sequential([keras.Input((3,)), hidden, out], name=name)


def step_of(model, loss_of, optimizer=None):
    optimizer = optimizer or keras.optimizers.SGD(1.0)

    def step():
        with tf.GradientTape() as tape:
            loss = loss_of()
        weights = model.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return loss

    return step


@every_compiler
def test_a_gan_with_a_gradient_penalty(compiled, watch):
    generator, critic = network("generator", 3), network("critic")

    def critic_loss():
        fake = generator(X)
        with tf.GradientTape() as inner:
            inner.watch(fake)
            score = critic(fake)
        penalty = tf.reduce_mean(inner.gradient(score, fake) ** 2)
        return tf.reduce_mean(score) - 2 * tf.reduce_mean(critic(X)) + penalty

    train_critic = step_of(critic, critic_loss, keras.optimizers.SGD(1.0, name="d"))
    train_generator = step_of(
        generator,
        lambda: -tf.reduce_mean(critic(generator(X))),
        keras.optimizers.SGD(1.0, name="g"),
    )
    step = compiled(lambda: [train_critic(), train_critic(), train_generator()])
    with watch([generator, critic], every=2, tensors="*"):
        losses = [step() for _ in range(3)]

    d, g = watch.run(optimizer="d"), watch.run(optimizer="g")
    assert (d.steps(), g.steps()) == ([0, 2, 4], [0, 2])
    assert list(d.scalars("loss").value) == [float(x) for each in losses for x in each[:2]]
    assert (d.tensor("critic/out#2", "activation_grad", 2) == -2 / 8).all()
    assert (g.tensor("critic:output", "activation_grad", 2) == -1 / 8).all()
    for run, name in ((d, "critic/hidden/kernel"), (g, "generator/hidden/kernel")):
        gradient, update = (run.tensor(name, kind, 2) for kind in ("weight_grad", "update"))
        np.testing.assert_allclose(gradient, -update, atol=1e-6)


def test_optimizer_keeps_to_one_optimizers_steps(watch):
    model, chosen = network(), keras.optimizers.Adam(name="adam")
    steps = [step_of(model, lambda: tf.reduce_mean(model(X)), each) for each in (None, chosen)]
    with watch(model, chosen, start_step=10):
        for step in steps * 2:
            step()
    assert watch.run().scalars("loss")[["optimizer", "step"]].values.tolist() == [
        ["adam", 10],
        ["adam", 11],
    ]


def test_seeded_random_ops_draw_the_same_during_a_watch_and_after(watch):
    def train(watching):
        keras.utils.set_random_seed(3)
        model = network()
        inner = step_of(model, lambda: tf.reduce_mean(model(tf.random.normal((8, 3)))))
        step = tf.function(inner)
        with watching(model):
            losses = [float(step()) for _ in range(5)]
        return losses + [float(step()) for _ in range(3)]

    assert train(lambda model: watch(model, every=3)) == pytest.approx(train(nullcontext), rel=1e-5)


def test_a_step_is_traced_no_more_often_and_serves_a_second_watch(watch, tmp_path):
    model, optimizer = network(), keras.optimizers.SGD()
    optimizer.build(model.trainable_variables)
    step = tf.function(step_of(model, lambda: tf.reduce_mean(model(X)), optimizer))
    for folder in ("first", "run"):
        with watch(model, every=2, dir=tmp_path / folder):
            for _ in range(3):
                step()
    assert step.experimental_get_tracing_count() == 1
    assert watch.run().steps() == [4]


def test_steps_inside_a_traced_loop_are_each_recorded(watch):
    model, optimizer = network(), keras.optimizers.SGD()
    optimizer.build(model.trainable_variables)
    step = step_of(model, lambda: tf.reduce_mean(model(X) ** 2), optimizer)

    @tf.function
    def epoch():
        for _ in tf.range(5):
            step()

    with watch(model, every=2):
        epoch()
    epoch()
    assert watch.run().steps() == [0, 2, 4]
    assert list(watch.run().scalars("loss").step) == [0, 1, 2, 3, 4]


def test_a_gradient_asked_for_out_of_interest_is_not_part_of_the_step(watch):
    model = network()
    step = step_of(model, lambda: tf.reduce_mean(model(X)))
    with watch(model):
        with tf.GradientTape() as tape:
            other = tf.reduce_sum(model(X[:2]))
        tape.gradient(other, model.trainable_variables)
        loss = step()
    assert list(watch.run().scalars("loss").value) == [float(loss)]
    assert list(watch.run().stats("out", "activation")["count"]) == [8]


def test_unconnected_zeros_reach_the_user(watch):
    used, unused = tf.Variable(2.0, name="used"), tf.Variable([1.0, 1.0], name="unused")
    with watch([used, unused]):
        with tf.GradientTape() as tape:
            loss = gs.tap(used * 3, "tripled") ** 2
        gradients = tape.gradient(loss, {"a": used, "b": unused}, unconnected_gradients="zero")
        used.assign_sub(gradients["a"])
    assert (float(gradients["a"]), list(gradients["b"])) == (36, [0, 0])
    assert list(watch.run().stats("tripled", "activation_grad")["mean"]) == [12]


@pytest.mark.parametrize("compiled", [lambda step: step, tf.function], ids=["eager", "function"])
def test_sparse_ragged_and_empty_tensors(compiled, watch):
    weight = tf.Variable([1.0, 2.0, 3.0], name="w")
    holder = tf.Module()
    holder.weight = weight

    def loss_of():
        sparse = gs.tap(tf.SparseTensor([[0, 0], [1, 1], [3, 1]], weight * 1, [4, 2]), "sparse")
        ragged = gs.tap(tf.RaggedTensor.from_row_lengths(weight * 2, [2, 0, 1]), "ragged")
        empty = gs.tap(weight[:0], "empty")
        return tf.reduce_sum(sparse.values**2) + tf.reduce_sum(ragged) + tf.reduce_sum(empty)

    with watch(holder):
        compiled(step_of(holder, loss_of))()
    rows = watch.run().stats().set_index(["name", "kind"])[["count", "zeros", "mean"]]
    assert rows.loc["sparse", "activation_grad"].tolist() == [8, 5, 12 / 8]
    assert rows.loc["ragged", "activation"].tolist() == [3, 0, 4]
    assert rows.loc["empty", "activation"]["count"] == 0


def test_a_module_keeps_autograph_and_its_own_tf_function(watch, tmp_path):
    class Branching(tf.Module):
        def __call__(self, x):
            if tf.reduce_sum(x) > 0:
                x = -x
            return x

    class Compiled(tf.Module):
        def __init__(self):
            super().__init__()
            self.w = tf.Variable(2.0)

        @tf.function(input_signature=[tf.TensorSpec([None, 3])])
        def __call__(self, x):
            return x * self.w

    model = tf.Module()
    model.first, model.second = Compiled(), Branching()
    with watch(model):
        tf.function(step_of(model, lambda: tf.reduce_sum(model.second(model.first(X)))))()
        tf.saved_model.save(model.first, tmp_path / "saved")
    assert watch.run().names("activation_grad") == ["first", "second"]
    np.testing.assert_array_equal(tf.saved_model.load(tmp_path / "saved")(X), model.first(X))


def one_warning(match, train):
    with pytest.warns(gs.GradsightWarning, match=match) as caught:
        train()
    assert sum(issubclass(each.category, gs.GradsightWarning) for each in caught) == 1


def repeat(watching, step):
    def train():
        with watching():
            for _ in range(3):
                step()

    return train


def test_a_step_traced_before_watch_warns(watch):
    model = network()
    step = tf.function(step_of(model, lambda: tf.reduce_mean(model(X))))
    step()
    one_warning("traced before watch.*Call watch before", repeat(lambda: watch(model), step))


def test_a_watch_that_saw_no_step_warns(watch):
    model = network()
    one_warning("no training step", repeat(lambda: watch(model), lambda: model(X)))


def in_a_loop(layer):
    return lambda x: tf.while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, layer(x)), (0, x))[1]


def in_a_cond(layer):
    return lambda x: tf.cond(x[0, 0] > 0, lambda: layer(x), lambda: x)


@pytest.mark.parametrize(
    ("hide", "compiled"),
    [
        (tf.function, lambda step: step),
        (tf.function, tf.function),
        (in_a_loop, tf.function),
        (in_a_cond, tf.function),
        (tf.recompute_grad, lambda step: step),
        (tf.recompute_grad, tf.function),
    ],
)
def test_a_layer_out_of_the_tapes_sight_is_named(hide, compiled, watch):
    model = network(outputs=3)
    hidden, out = model.layers
    inner = keras.layers.Dense(4, name="inner")
    inner.build((None, 4))
    holder = tf.Module()
    holder.hidden, holder.inner, holder.out = hidden, inner, out
    holder_weights = type("Weights", (), {"trainable_variables": model.weights + inner.weights})
    hidden_call = hide(lambda x: inner(x))
    step = compiled(step_of(holder_weights, lambda: tf.reduce_mean(out(hidden_call(hidden(X))))))
    one_warning("activations of 'inner' are not captured", repeat(lambda: watch(holder), step))
    assert watch.run().names("activation_grad") == ["hidden", "out"]
    assert len(watch.run().stats("inner/kernel", "weight_grad")) == 3


def test_a_tap_outside_the_tape_warns(watch):
    model = network()
    step = step_of(model, lambda: tf.reduce_mean(model(X)))
    one_warning(
        "'early' was tapped", repeat(lambda: watch(model), lambda: (gs.tap(X, "early"), step()))
    )


def test_a_failure_inside_recording_warns_once_and_training_goes_on(watch, monkeypatch):
    monkeypatch.setattr("gradsight._recording.draft.scan", lambda tensor: 1 / 0)
    model, optimizer = network(), keras.optimizers.SGD()
    step = step_of(model, lambda: tf.reduce_mean(model(X)), optimizer)
    one_warning("ZeroDivisionError", repeat(lambda: watch(model), step))
    assert int(optimizer.iterations) == 3
