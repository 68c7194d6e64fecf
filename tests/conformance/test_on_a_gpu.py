"""What Keras does on a GPU, on whichever backend this process has. The CPU stands in for it."""

from importlib import import_module

import keras
import numpy as np
import pytest
from pandas.testing import assert_frame_equal

import gradsight as gs
from gradsight._adapters import immutable_arrays
from gradsight._core.tensors import Tensor, change_since
from gradsight._stats import tallies
from tests.stats import twin

BACKEND = keras.backend.backend()
SWITCHES = {
    "tensorflow": ("tensorflow.device", "DEVICES", {"CPU"}),
    "jax": ("jax.device", "PLATFORMS", {"cpu"}),
    "torch": ("torch.tensors.device", "CPU_IS_HOST", False),
}


@pytest.fixture
def move_to_device(monkeypatch):
    def move():
        name, switch, value = SWITCHES[BACKEND]
        monkeypatch.setattr(module := import_module(f"gradsight._adapters.{name}"), switch, value)
        monkeypatch.setattr(tallies, "SMALL", 30)
        return module

    return move


def test_a_tensor_in_pieces_agrees_with_exact_fractions(monkeypatch, move_to_device):
    device = move_to_device()
    monkeypatch.setattr(immutable_arrays, "PIECE", 40)
    array = (1e4 + np.random.default_rng(0).normal(size=(7, 3, 4))).astype(np.float32)
    before = array[::-1] / 2
    array[0, 0, :3], array[:, 2] = (np.nan, np.inf, 0), -np.inf
    values, earlier = (device.on_device(keras.ops.convert_to_tensor(x)) for x in (array, before))
    change = change_since(earlier, values)
    for kind, each, expected in [("activation", values, array), ("update", change, array - before)]:
        summary = tallies.summarize_later(Tensor("x", kind, each, 1), each)()
        twin.assert_summary(summary, expected, 1)


def fit(folder, every=1, **options):
    keras.backend.clear_session(free_memory=False)  # so that the names start over
    keras.utils.set_random_seed(0)
    ids = keras.Input((6,))
    x = keras.layers.Embedding(9, 8, name="embed")(ids)
    x = keras.layers.MultiHeadAttention(2, 4, name="attend")(x, x)
    model = keras.Model(ids, keras.layers.Dense(9, name="out")(x))
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(True), **options)
    data = np.random.default_rng(0).integers(9, size=(24, 6))
    with gs.watch(model, dir=folder, every=every, elements="out/kernel[1, :2]"):
        model.fit(data, data, batch_size=8, shuffle=False, verbose=0)
    return gs.load(folder)


def test_a_run_is_as_on_the_host(monkeypatch, move_to_device, tmp_path):
    expected, reduced, real = fit(tmp_path / "host"), [], tallies._pooled
    move_to_device()
    monkeypatch.setattr(tallies, "_pooled", lambda x: reduced.append(x) or real(x))
    found = fit(tmp_path / "device")
    assert len(reduced) > 100
    assert_frame_equal(found.stats(), expected.stats(), rtol=1e-9, atol=1e-15)
    assert_frame_equal(found.neurons("out"), expected.neurons("out"), rtol=1e-6, atol=1e-15)
    assert_frame_equal(found.attention(), expected.attention())
    for kind in ("weight", "update"):
        assert_frame_equal(*(run.elements("out/kernel", kind) for run in (found, expected)))


if BACKEND == "tensorflow":

    def test_under_xla_only_a_recorded_step_hands_out_its_tensors(monkeypatch, tmp_path):
        listener = import_module("gradsight._adapters.tensorflow.tape.listener").TapeListener
        handed, real = [], listener._read_pass

        def read_pass(self, step_output, note):
            handed.append(bool(step_output.tensors))
            return real(self, step_output, note)

        monkeypatch.setattr(listener, "_read_pass", read_pass)
        assert fit(tmp_path, every=2, jit_compile=True).steps() == [0, 2]
        assert handed == [True, False, True]
