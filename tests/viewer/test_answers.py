import json

import numpy as np
import pytest

from gradsight import GradsightWarning
from gradsight._store.reader import Reader
from gradsight._viewer.answers import Answers
from gradsight._viewer.points import EVERY_STEP, Detail, as_json, outline, sample
from tests.synthetic import Recording, network, states, write_run

COARSE = Detail(columns=4, points=12, profiles=8, neuron_steps=8, neurons=2)


def rms(array):
    return np.sqrt(np.mean(np.square(array)))


def overview(dir, steps=EVERY_STEP, detail=COARSE, optimizer=None):
    return json.loads(as_json(Answers(Reader(dir), "run").overview(optimizer, steps, detail)))


def layer(dir, name, steps=EVERY_STEP, detail=COARSE):
    answer = Answers(Reader(dir), "run").layers(None, [name], steps, detail).answer(name)
    answer = json.loads(as_json(answer))
    return answer, {(tensor["name"], tensor["kind"]): tensor for tensor in answer["tensors"]}


@pytest.fixture(scope="module")
def spiky(tmp_path_factory):
    """A spike at step 37, Inf at 61 and NaN at 83. Neuron 1 dies at step 50, and 2 naps at 99."""
    dir = tmp_path_factory.mktemp("spiky")
    with pytest.warns(GradsightWarning, match="non-finite"), Recording(dir) as recording:
        for step in range(100):
            size = {37: 1e6, 61: np.inf, 83: np.nan}.get(step, 1.0)
            output = np.array([[1.0, step < 50, step < 99]] * 2)
            tensors = {("a", "activation"): output, ("a", "activation_grad"): np.full((2, 3), size)}
            recording.step(tensors | {("b", "activation_grad"): [0.0]}, loss=size)
    return dir


def test_a_cell_is_the_largest_of_the_layers_weights(tmp_path):
    answer, tensors = overview(write_run(tmp_path), detail=Detail()), network(3)
    assert answer["first"] == answer["last"] == [0, 1, 2, 3, 4]
    assert [row["name"] for row in answer["layers"]] == [":input", "hidden", "out"]
    weights = answer["layers"][1]["weights"]
    assert sorted(weights) == ["hidden/bias", "hidden/kernel"]
    assert {metric: grid[1][3] for metric, grid in answer["heat"].items()} == pytest.approx(
        {
            "activation_grad": rms(tensors["hidden", "activation_grad"]),
            "weight_grad": max(rms(tensors[name, "weight_grad"]) for name in weights),
            "update_ratio": max(
                rms(tensors[name, "update"]) / rms(tensors[name, "weight"]) for name in weights
            ),
        }
    )
    assert answer["heat"]["weight_grad"][0] == [None] * 5
    assert answer["scalars"]["loss"]["value"] == [1 / (step + 1) for step in range(5)]


@pytest.mark.parametrize(("step", "value"), [(37, 1e6), (61, "Infinity"), (83, "NaN")])
def test_one_odd_step_stays_in_the_overview(spiky, step, value):
    answer = overview(spiky, range(step - 20, step + 17))
    assert len(answer["first"]) <= 4
    assert (answer["first"][0], answer["last"][-1]) == (step - 20, step + 16)
    odd, zero = answer["heat"]["activation_grad"]
    assert odd[np.searchsorted(answer["last"], step)] == pytest.approx(value)
    assert set(zero) == {0}
    loss = answer["scalars"]["loss"]
    assert len(loss["step"]) <= 12
    assert loss["value"][loss["step"].index(step)] == value


def test_a_spike_stays_in_every_chart_of_its_layer(spiky):
    tensor = layer(spiky, "a", range(60))[1]["a", "activation_grad"]
    for part, most in {"stats": 12, "histograms": 8, "neurons": 8}.items():
        assert 37 in tensor[part]["step"]
        assert len(tensor[part]["step"]) <= most
    neurons = tensor["neurons"]
    assert (neurons["index"], neurons["total"]) == ([0, 2], 3)
    assert neurons["rms"][1][neurons["step"].index(37)] == 1e6


@pytest.mark.parametrize("steps", [range(50), range(90, 95), EVERY_STEP])
def test_deaths_and_the_first_nan_are_the_same_in_any_range(spiky, steps):
    answer, tensors = layer(spiky, "a", steps)
    assert (answer["dead"], answer["died"], answer["no_gradient"]) == ([1], [50], None)
    assert tensors["a", "activation_grad"]["first_non_finite"] == {"step": 61, "nans": 0, "infs": 6}
    assert layer(spiky, "b", steps)[0]["no_gradient"] == {"since": 0}


def test_all_tensors_are_sampled_at_the_same_steps_but_for_their_spikes():
    random = np.random.default_rng(0)
    one, other = (set(sample(random.random(1000), 143).tolist()) for _ in range(2))
    assert one & other >= set(range(0, 1000, 8))


def test_a_layers_numbers_are_those_of_its_tensors(tmp_path):
    _, tensors = layer(
        write_run(tmp_path, elements="hidden/kernel[2, 0]"), "hidden", detail=Detail()
    )
    assert set(tensors) == {key for key in network(0) if key[0].startswith("hidden")}
    tensor, values = tensors["hidden", "activation"], network(2)["hidden", "activation"]
    assert tensor["shape"] == [8, 4]
    assert {key: column[2] for key, column in tensor["stats"].items()} == pytest.approx(
        {"step": 2, "rms": rms(values), "zeros": (values == 0).mean(), "nans": 0, "infs": 0}
        | {name: getattr(np, name)(values) for name in ("mean", "std", "min", "max")}
    )
    edges, counts = (tensor["histograms"][key][2] for key in ("edges", "counts"))
    assert counts == np.histogram(values, edges)[0].tolist()
    assert [row[2] for row in tensor["neurons"]["zeros"]] == (values == 0).mean(axis=0).tolist()
    curve = [network(step)["hidden/kernel", "weight"][2, 0] for step in range(5)]
    kernel = tensors["hidden/kernel", "weight"]
    assert kernel["elements"] == {"[2, 0]": {"step": [0, 1, 2, 3, 4], "value": curve}}
    assert kernel["neurons"] is tensor["elements"] is tensor["time"] is None


def test_a_cell_state_is_on_its_layers_page(tmp_path):
    with Recording(tmp_path) as recording:
        recording.step(
            {("lstm", "activation"): [1.0], ("lstm:c", "state_grad"): states([1.0, 2.0, 4.0])}
        )
    assert [row["name"] for row in overview(tmp_path)["layers"]] == ["lstm"]
    time = layer(tmp_path, "lstm")[1]["lstm:c", "state_grad"]["time"]
    assert time == {"step": [0], "time": [[0, 1, 2]], "norm": [[1, 2, 4]]}


def test_each_optimizer_has_its_own_layers(tmp_path):
    with Recording(tmp_path) as recording:
        recording.step({("maker", "activation_grad"): [1.0]}, optimizer="adam")
        recording.step({("critic", "activation_grad"): [2.0]}, optimizer="sgd")
    assert overview(tmp_path)["heat"]["activation_grad"] == [[1]]
    assert overview(tmp_path, optimizer="sgd")["heat"]["activation_grad"] == [[2]]


def test_a_live_run_grows_from_nothing_and_is_judged_again(tmp_path):
    with Recording(tmp_path) as recording:
        run = Answers(Reader(tmp_path), "run")
        empty = run.summary()
        assert (empty["optimizers"], empty["last_step"], empty["closed"]) == ([], None, False)
        assert overview(tmp_path)["layers"] == run.findings()["findings"] == []
        assert run.findings() is run.findings()
        with pytest.warns(GradsightWarning, match="non-finite"):
            recording.step(network(0) | {("out/bias", "weight_grad"): [np.nan, 1.0]}, loss=1.0)
        recording.recorder.flush()
        assert run.summary()["version"] != empty["version"]
        assert run.summary()["last_step"] == 0
        finding = run.findings()["findings"][0]
    assert (finding["code"], finding["name"], finding["layer"]) == ("non-finite", "out/bias", "out")


def test_a_range_with_no_steps_is_empty(spiky):
    assert overview(spiky, range(500, 600))["heat"]["activation_grad"] == [[], []]
    assert layer(spiky, "a", range(500, 600))[0]["tensors"] == []


@pytest.mark.parametrize("choose", [outline, sample])
def test_thinning_keeps_the_ends_the_extremes_and_the_first_nan(choose):
    random = np.random.default_rng(0)
    for _ in range(100):
        values, most = random.normal(size=random.integers(9, 999)), random.integers(8, 99)
        values[random.integers(len(values), size=random.integers(3))] = np.nan
        kept = choose(values, most).tolist()
        assert len(kept) <= most
        assert kept == sorted(set(kept))
        needed = {0, len(values) - 1, np.nanargmin(values), np.nanargmax(values)}
        assert needed | {np.isnan(values).argmax()} <= set(kept)
