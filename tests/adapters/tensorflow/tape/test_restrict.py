"""`restrict` in compiled steps and `fit`, its errors, and what the other tools make of it."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import gradsight as gs

X = np.random.default_rng(0).normal(size=(8, 4)).astype("float32")
Y = np.random.default_rng(1).normal(size=(8, 2)).astype("float32")
GRADIENT = tf.ones((4, 2))


def table(name="table"):
    return keras.Variable(np.ones((4, 2), "float32"), name=name)


def small_model(optimizer, dtype=None, **options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, name="out", dtype=dtype)])
    model.compile(optimizer, "mse", **options)
    return model, model.layers[0].kernel


def rows_moved(variable, action):
    before = variable.numpy()
    action()
    return np.flatnonzero((variable.numpy() != before).any(axis=1)).tolist()


def fitting(model):
    return lambda: model.fit(X, Y, batch_size=4, verbose=0, shuffle=False)


def step_of(model):
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(X) - Y))
        model.optimizer.apply(tape.gradient(loss, model.weights), model.weights)

    return step


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_selection_changes_in_size_without_retracing(jit_compile, caplog):
    v, optimizer = table(), keras.optimizers.SGD(0.25, gradient_accumulation_steps=2)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int32)], jit_compile=jit_compile)
    def step(rows):
        with gs.restrict(optimizer, (v, rows)):
            optimizer.apply([GRADIENT], [v])

    optimizer.build([v])
    expected = v.numpy()
    for rows in [[0], [1, 1, -3, 3], []]:
        step(rows), step(rows)
        expected[rows] -= 0.25
        np.testing.assert_array_equal(v.numpy(), expected)
    assert step.experimental_get_tracing_count() == 1
    assert "AutoGraph" not in caplog.text
    if jit_compile:
        assert rows_moved(v, lambda: [step([4, -5, 2]) for _ in range(2)]) == [2]


@pytest.mark.parametrize(
    ("dtype", "jit_compile"), [(None, False), (None, True), ("mixed_float16", False)]
)
def test_fit_is_restricted_only_inside_the_block(dtype, jit_compile):
    optimizer = keras.optimizers.SGD(0.1, momentum=0.9, weight_decay=0.1, use_ema=True)
    if dtype:
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer, initial_scale=8.0)
    model, kernel = small_model(optimizer, dtype, jit_compile=jit_compile)
    assert rows_moved(kernel, fitting(model)) == [0, 1, 2, 3]
    kernel.assign(kernel + 1)  # away from its average, which the end of fit writes back
    with gs.restrict(model, (kernel, [1, -1])):
        assert rows_moved(kernel, fitting(model)) == [1, 3]
    assert rows_moved(kernel, fitting(model)) == [0, 1, 2, 3]


@pytest.mark.parametrize("accumulation", [None, 2])
def test_touched_rows_of_an_embedding_in_fit(accumulation):
    model = keras.Sequential([keras.Input((), dtype="int32"), keras.layers.Embedding(6, 2)])
    model.compile(keras.optimizers.AdamW(0.1, 0.1, gradient_accumulation_steps=accumulation), "mse")
    [embeddings], ids = model.weights, np.array([0, 0, 1, 1, 4, 4, 4, 1])
    with gs.restrict(model, (embeddings, "touched")):
        moved = rows_moved(embeddings, lambda: model.fit(ids, Y, 4, verbose=0, shuffle=False))
    assert moved == [0, 1, 4]


def test_a_cached_fit_step_warns_even_though_averages_are_written():
    model, kernel = small_model(keras.optimizers.SGD(use_ema=True))
    fitting(model)()
    with pytest.warns(gs.GradsightWarning, match="saw no update"):  # noqa: SIM117
        with gs.restrict(model.optimizer, (kernel, [0])):
            fitting(model)()


def test_a_constraint_sees_the_chosen_rows_as_its_variable():
    v, optimizer = table(), keras.optimizers.SGD(0.5)
    v.constraint = keras.constraints.UnitNorm(axis=0)
    with gs.restrict(optimizer, (v, [0, 2])):
        optimizer.apply([GRADIENT], [v])
    np.testing.assert_allclose(v.numpy()[:, 0], [0.5**0.5, 1, 0.5**0.5, 1], rtol=1e-6)


def test_adafactor_keeps_the_factors_of_other_rows():
    v, optimizer = table(), keras.optimizers.Adafactor()
    optimizer.apply([GRADIENT], [v])
    [factor] = [each for each in optimizer.variables if each.shape == (4,)]
    before = factor.numpy()
    with gs.restrict(optimizer, (v, [1])):
        assert rows_moved(v, lambda: optimizer.apply([2 * GRADIENT], [v])) == [1]
    assert (factor.numpy() != before).tolist() == [False, True, False, False]


def test_a_new_adafactor_moves_one_element_and_makes_no_nan():
    v, optimizer = table(), keras.optimizers.Adafactor()
    with gs.restrict(optimizer, (v, (1, 0))):
        optimizer.apply([GRADIENT], [v])
    assert 0 < v.numpy()[1, 0] < 1


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("is_multi", [False, True])
@pytest.mark.parametrize("index", [[0, 4], [-5], [True, False]])
def test_a_bad_index_names_the_variable_before_anything_is_updated(index, is_multi, compiled):
    variables = [table("first"), table("second")]
    optimizer = keras.optimizers.SGD(momentum=0.9)
    if is_multi:
        inner = {v.name: keras.optimizers.SGD(momentum=0.9) for v in variables}
        optimizer = keras.optimizers.MultiOptimizer(lambda v: inner[v.name])
    optimizer.build(variables)
    state = [*variables, *optimizer.variables]
    before = [each.numpy() for each in state]

    def step(index):
        with gs.restrict(optimizer, (variables[1], index)):
            optimizer.apply([GRADIENT] * 2, variables)

    index = tf.constant(index)
    if compiled:
        spec = tf.TensorSpec([None], index.dtype)
        step = tf.function(step, input_signature=[spec], autograph=False)
    with pytest.raises(tf.errors.OpError if compiled else gs.GradsightError, match="second"):
        step(index)
    np.testing.assert_equal([each.numpy() for each in state], before)


@pytest.mark.parametrize("is_built", [False, True])
def test_a_variable_that_is_not_trained_is_named(is_built):
    v, optimizer = table(), keras.optimizers.SGD()
    if is_built:
        optimizer.build([v])
    refused = pytest.raises(gs.GradsightError, match=r"stranger.*does not train")
    with refused, gs.restrict(optimizer, (table("stranger"), [0])):
        optimizer.apply([GRADIENT], [v])
    assert (v.numpy() == 1).all()


def test_checkpoints_hold_nothing_of_ours(tmp_path):
    model, kernel = small_model("adam")
    with gs.restrict(model, (kernel, [1])):
        step_of(model)()
        model.save(tmp_path / "model.keras")
        path = tf.train.Checkpoint(model=model).save(tmp_path / "checkpoint")
    assert b"gradsight" not in (tmp_path / "model.keras").read_bytes()
    loaded = keras.models.load_model(tmp_path / "model.keras")
    restored, _ = small_model("adam")
    restored.optimizer.build(restored.weights)
    tf.train.Checkpoint(model=restored).restore(path).assert_consumed()
    for copy in (loaded, restored):
        np.testing.assert_equal(
            [each.numpy() for each in copy.optimizer.variables],
            [each.numpy() for each in model.optimizer.variables],
        )


def kernel_gradient(model):
    return 2 * X.T @ (model(X).numpy() - Y) / Y.size


@pytest.mark.parametrize("watch_first", [False, True])
@pytest.mark.parametrize("in_fit", [False, True])
def test_watch_records_the_true_update_and_the_whole_gradient(watch, watch_first, in_fit):
    model, kernel = small_model(keras.optimizers.SGD(0.1, weight_decay=0.1))
    before, gradient = kernel.numpy(), kernel_gradient(model)
    blocks = [lambda: gs.restrict(model, (kernel, [1])), lambda: watch(model, tensors="*kernel")]
    with blocks[watch_first](), blocks[not watch_first]():
        train = (lambda: model.fit(X, Y, verbose=0)) if in_fit else step_of(model)
        assert rows_moved(kernel, train) == [1]
    run = watch.run()
    np.testing.assert_array_equal(run.tensor("out/kernel", "update", 0), kernel.numpy() - before)
    np.testing.assert_allclose(run.tensor("out/kernel", "weight_grad", 0), gradient, rtol=1e-4)


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("rows", [[1], []])
def test_snapshot_and_check_accept_the_frozen_part(inside, rows):
    model, kernel = small_model("adam")
    plain, before = step_of(model), kernel.numpy()

    def restricted(action):
        with gs.restrict(model.optimizer, (kernel, rows)):
            return action()

    def using(tool):
        return tool(lambda: restricted(plain)) if inside else restricted(lambda: tool(plain))

    snap = using(gs.snapshot)
    assert np.flatnonzero(snap["out/kernel", "update"].any(axis=1)).tolist() == rows
    np.testing.assert_allclose(snap["out/kernel", "weight_grad"], kernel_gradient(model), 1e-4)
    assert [f for f in using(gs.check).findings if f.severity != "note"] == []
    np.testing.assert_array_equal(kernel.numpy(), before)
