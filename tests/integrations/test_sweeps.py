"""Models that one program trains in turn are each read and judged by themselves."""

import signal

import keras
import numpy as np
import pytest
import tensorflow as tf
from torch import nn

import gradsight as gs

X = np.random.default_rng(0).normal(size=(64, 4)).astype(np.float32)


def test_in_torch_each_model_has_its_own_names_and_facts(tiny, tmp_path):
    kept, handlers = [], (signal.signal, signal.getsignal(signal.SIGTERM))
    with gs.watch(dir=tmp_path):
        for activation in (nn.Tanh, nn.Identity, nn.Tanh):
            model, optimizer = tiny.tiny(8, activation)
            kept.append(model)
            for _ in range(30):
                tiny.step(model, optimizer)
    assert handlers == (signal.signal, signal.getsignal(signal.SIGTERM))
    runs = [gs.load(tmp_path, optimizer=name) for name in ("Adam", "Adam_1", "Adam_2")]
    assert {tuple(run.names("weight")) for run in runs} == {
        ("0.weight", "0.bias", "2.weight", "2.bias")
    }
    is_linear = [any(x.code == "linear-stack" for x in gs.diagnose(run).findings) for run in runs]
    assert is_linear == [False, True, False]


@pytest.mark.parametrize("loop", ["fit", "tape"])
def test_in_keras_each_model_has_its_own_names(tmp_path, loop):
    kept = []
    with gs.watch(dir=tmp_path):
        for depth in (1, 2, 1):
            hidden = [keras.layers.Dense(3, "tanh", name=f"dense_{i + 1}") for i in range(depth)]
            model = keras.Sequential([keras.Input([4]), *hidden, keras.layers.Dense(1, name="out")])
            kept.append(model)
            optimizer = keras.optimizers.SGD(name="sgd")
            if loop == "fit":
                model.compile(optimizer, "mse")
                model.fit(X, X[:, 0], verbose=0)
                continue
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(model(X) ** 2)
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    for name, layers in {
        "sgd": ["dense_1"],
        "sgd_1": ["dense_1", "dense_2"],
        "sgd_2": ["dense_1"],
    }.items():
        run = gs.load(tmp_path, optimizer=name)
        assert run.names("weight") == [
            f"{x}/{w}" for x in (*layers, "out") for w in ("kernel", "bias")
        ]
        assert set(run.stats(kind="weight")["name"]) == set(run.names("weight"))
