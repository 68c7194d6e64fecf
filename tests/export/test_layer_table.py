import numpy as np
import pytest

from gradsight import GradsightError
from gradsight._export.layer_table import layer_table
from gradsight._store.reader import Reader
from tests.synthetic import Recording, network, write_run


def rms(*arrays):
    return np.sqrt(np.mean(np.concatenate([array.ravel() for array in arrays]) ** 2))


def layers_of(dir):
    (section,) = layer_table(Reader(dir)).optimizers
    return {layer.name: layer for layer in section.layers}


@pytest.mark.parametrize(("asked", "step"), [(None, 4), (2, 2)])
def test_a_row_pools_its_layers_tensors(tmp_path, asked, step):
    (section,) = layer_table(Reader(write_run(tmp_path)), asked).optimizers
    assert (section.step, section.scalars["loss"]) == (step, 1 / (step + 1))
    assert [layer.name for layer in section.layers] == [":input", "hidden", "out"]
    hidden, tensors = section.layers[1], network(step)
    weight, gradient, update = (
        rms(tensors["hidden/kernel", kind], tensors["hidden/bias", kind])
        for kind in ("weight", "weight_grad", "update")
    )
    assert hidden.weights == ["hidden/bias", "hidden/kernel"]
    assert hidden.activation == pytest.approx(rms(tensors["hidden", "activation"]))
    assert hidden.zeros == (tensors["hidden", "activation"] == 0).mean()
    assert (hidden.weight_grad, hidden.update_ratio) == pytest.approx((gradient, update / weight))
    trend = [rms(network(earlier)["hidden", "activation_grad"]) for earlier in range(step + 1)]
    assert hidden.trend == pytest.approx(trend)
    assert hidden.activation_grad == hidden.trend[-1]


def test_weights_go_under_their_layer_else_their_path_else_alone(tmp_path):
    outputs = ["lstm", "lstm#2", "head/MatMul", "out:logits", "out"]
    weights = ["lstm/cell/kernel", "head/w", "out/bias", "temperature"]
    with Recording(tmp_path) as recording:
        recording.recorder.describe("lstm/cell/kernel", layer="lstm")
        recording.step(
            {(name, "activation"): [1.0] for name in outputs}
            | {(name, "weight_grad"): [2.0] for name in weights}
        )
    layers = layers_of(tmp_path)
    assert [(name, layer.weights) for name, layer in layers.items()] == [
        ("temperature", ["temperature"]),
        ("lstm", ["lstm/cell/kernel"]),
        ("lstm#2", []),
        ("head", ["head/w"]),
        ("head/MatMul", []),
        ("out:logits", []),
        ("out", ["out/bias"]),
    ]
    assert layers["temperature"].trend == [2]


def test_a_single_nan_shows_and_nothing_is_divided_by_zero(tmp_path):
    tensors = {"activation": [1, np.nan], "activation_grad": [1, -np.inf]}
    with Recording(tmp_path) as recording:
        recording.step(
            {("a", kind): values for kind, values in tensors.items()}
            | {("a/w", "weight"): [0.0], ("a/w", "update"): [1.0], ("empty", "activation"): []}
        )
    spoiled, empty = layers_of(tmp_path).values()
    assert np.isnan(spoiled.activation)
    assert (spoiled.activation_grad, spoiled.update_ratio) == (np.inf, None)
    assert (empty.activation, empty.zeros) == (None, None)


def test_only_a_dozen_steps_are_read(tmp_path):
    steps_read = set()

    class Spy(Reader):
        def read(self, columns, **wanted):
            table = super().read(columns, **wanted)
            steps_read.update(table["step"].to_pylist() if columns else [])
            return table

    with Recording(tmp_path) as recording:
        for _ in range(111):
            recording.step({("a", "activation"): [1.0]})
    layer_table(Spy(tmp_path))
    assert sorted(steps_read) == list(range(0, 111, 10))


def test_each_optimizer_has_its_own_layers_and_last_step(tmp_path):
    with Recording(tmp_path) as recording:
        for optimizer in ("critic", "critic", "artist"):
            recording.step({(f"{optimizer}/w", "weight"): [1.0]}, optimizer)
    sections = layer_table(Reader(tmp_path)).optimizers
    found = [(s.optimizer, s.step, [layer.name for layer in s.layers]) for s in sections]
    assert found == [("critic", 1, ["critic"]), ("artist", 0, ["artist"])]
    assert [s.optimizer for s in layer_table(Reader(tmp_path), 1).optimizers] == ["critic"]
    with pytest.raises(GradsightError, match="nearest are 0, 1"):
        layer_table(Reader(tmp_path), 7)
