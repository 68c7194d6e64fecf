"""Takes each case's steps in this process, and leaves its run and its outcome in a folder."""

import os
import pickle
import sys
import traceback
import warnings
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
import tf_keras

import gradsight as gs
from gradsight._cli import main as command
from tests.adapters.tensorflow.tape.distributed import training
from tests.adapters.tensorflow.tape.distributed.training import eagerly, fit, loop, shares
from tests.conformance import keras_network
from tests.conformance.reference import LEARNING_RATE, X, Y

FOLDER, KIND, *ONLY = sys.argv[1:]
RANK = int(os.environ.get("WORKER", "0"))


def unwatched(_):
    return nullcontext()


def scaled(flavour):
    return flavour.mixed_precision.LossScaleOptimizer(flavour.optimizers.SGD(LEARNING_RATE))


def by_command(strategy, watch):
    script = Path(FOLDER, f"script{RANK}.py")
    script.write_text("import builtins\nbuiltins.train()\n")
    history = {}
    sys.modules["builtins"].train = lambda: history.update(loop(strategy, unwatched, keras))
    options = ["--dir", str(watch.keywords["dir"]), "--every", "1", "--tensors", "*"]
    try:
        command(["run", *options, str(script)])
    except SystemExit as stop:
        assert not stop.code
    return history


def sequences(strategy, watch):
    """Sparse gradients and a recurrent layer, with and without the strategy."""
    tokens = np.random.default_rng(0).integers(0, 9, (2, 4, 3))
    for each, name in ((strategy, "many"), (tf.distribute.get_strategy(), "one")):
        with each.scope():
            keras.utils.set_random_seed(0)
            layers = keras.layers.Embedding(9, 2, name="table"), keras.layers.GRU(3, name="gru")
            model = keras.Sequential([keras.Input((3,), dtype="int64"), *layers])
            model.set_weights(
                [np.random.default_rng(1).normal(size=w.shape) for w in model.weights]
            )
            optimizer = keras.optimizers.SGD(LEARNING_RATE)
        step = partial(training.plain_step, model, optimizer)
        with watch(model, dir=watch.keywords["dir"] / name):
            for x in tokens:
                each.run(step, (shares(each, x), 1.0))


def short_last_batch(strategy, watch):
    with strategy.scope():
        model = keras_network.sequential(tf_keras)
        model.compile(tf_keras.optimizers.SGD(0.0), "mse")
    with watch(model):
        model.fit(np.concatenate(X)[:9], np.concatenate(Y)[:9], 8, shuffle=False, verbose=0)


def looping_step(model, optimizer, x, y):
    totals = [tf.zeros(weight.shape) for weight in model.trainable_weights]
    for _ in tf.range(2):
        totals = tf.nest.map_structure(tf.add, totals, training.gradients_of(model, x, y))
    optimizer.apply_gradients(zip(totals, model.trainable_weights, strict=True))


def refusals(strategy, watch):
    with strategy.scope():
        model = keras_network.sequential(keras)
        model.compile("sgd", "mse")

    @tf.function
    def step():
        batch = shares(strategy, X[0]), shares(strategy, Y[0])
        strategy.run(partial(training.plain_step, model, model.optimizer), batch)

    def debug():
        with gs.debug(model):
            step()

    tools = gs.snapshot, gs.check, gs.objective
    calls = [partial(tool, *given) for tool in tools for given in ([step], [model, X[0], Y[0]])]
    errors = []
    for call in (*calls, debug):
        try:
            errors.append(f"returned {call()}")
        except gs.GradsightError as error:
            errors.append(str(error))
    return errors, keras_network.weights_of(model)


def uneven_ranks(strategy, watch):
    """The ranks run different functions on the same step, and walk a model with moving means."""
    with strategy.scope():
        layers = tf_keras.layers.Dense(3, name="dense"), tf_keras.layers.BatchNormalization()
        model = tf_keras.Sequential([tf_keras.Input((6,)), *layers])
        model.compile("sgd", "mse")
        with watch(model, every=2) if RANK == 0 else nullcontext():
            model.fit(training.batches(), verbose=0)
    return model.get_layer("dense").get_weights()


def late_on_one_rank(strategy, watch):
    with strategy.scope():
        model = keras_network.sequential(tf_keras)
        model.compile("sgd", "mse")
    model.fit(training.batches(), verbose=0)
    with watch(model) if RANK == 0 else nullcontext():
        model.fit(training.batches(), verbose=0)
    return model.get_weights()


BOTH = {
    "unwatched": lambda strategy, _: loop(strategy, unwatched, keras),
    "function": partial(loop, keras=keras),
    "eager": partial(loop, keras=keras, compiled=eagerly),
    "tf_keras_fit": partial(fit, keras=tf_keras),
    "tf_keras_scaled": partial(fit, keras=tf_keras, optimizer=partial(scaled, tf_keras)),
    "tf_keras_two_steps": partial(fit, keras=tf_keras, steps_per_execution=2),
    "tf_keras_clipped": partial(loop, keras=tf_keras, clipvalue=0.01),
    "keras_clipped": partial(loop, keras=keras, clipvalue=0.01),
    "clipped_by_user": partial(loop, keras=keras, step=training.clipping_step, compiled=eagerly),
    "averaged": partial(loop, keras=tf_keras, step=training.averaging_step),
}
MIRRORED = {
    "keras_fit": partial(fit, keras=keras),
    "keras_scaled": partial(fit, keras=keras, optimizer=partial(scaled, keras)),
    "stride": lambda strategy, watch: loop(strategy, partial(watch, every=2), keras),
    "sequences": sequences,
    "short_last_batch": short_last_batch,
    "inner_loop": partial(loop, keras=keras, step=looping_step),
    "by_hand": partial(loop, keras=keras, step=training.step_by_hand, compiled=eagerly),
    "refusals": refusals,
}
WORKERS = {"uneven_ranks": uneven_ranks, "late_on_one_rank": late_on_one_rank}


def main():
    if KIND == "mirrored":
        [cpu] = tf.config.list_physical_devices("CPU")
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * 2
        )
        strategy, cases = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]), BOTH | MIRRORED
    else:
        strategy, cases = tf.distribute.MultiWorkerMirroredStrategy(), BOTH | WORKERS
    cases["command"] = by_command  # last, since it records until the process ends
    for name in ONLY or cases:
        watch = partial(gs.watch, dir=Path(FOLDER, name), every=1, tensors="*")
        result = failure = None
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", gs.GradsightWarning)
            try:
                result = cases[name](strategy, watch)
            except Exception:  # noqa: BLE001
                failure = traceback.format_exc()
        said = [str(each.message) for each in caught if each.category is gs.GradsightWarning]
        Path(FOLDER, f"{name}.{RANK}.pickle").write_bytes(pickle.dumps((result, said, failure)))


if __name__ == "__main__":
    main()
