"""Under the default, a wide tensor's neurons are kept at fewer steps."""

import numpy as np
import pytest
import torch

import gradsight as gs
from gradsight._recording.sinks import neuron_budget


def train(folder, steps, width=2000, batch=4, dead=False, **options):
    """Returns the wide layer's mean at each step, and the steps with its neurons at a flush."""
    torch.manual_seed(0)
    nn, means, at_flush = torch.nn, [], None
    model = nn.Sequential(nn.Linear(8, width), nn.ReLU(), nn.Linear(width, 3))
    if dead:
        nn.init.constant_(model[0].bias[: width * 9 // 10], -50)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    with gs.watch(model, dir=folder, **options) as watcher:
        for step in range(steps):
            x = torch.randn(batch, 8)
            with torch.no_grad():
                means.append(model[0](x).mean(0).numpy())
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
            if step == 2:
                watcher.flush()
                at_flush = steps_with_neurons(folder, "0")
    return means, at_flush


def steps_with_neurons(folder, name):
    return gs.load(folder).neurons(name, "activation")["step"].unique().tolist()


@pytest.fixture(autouse=True)
def small_budget(monkeypatch):
    monkeypatch.setattr(neuron_budget, "BUDGET", 15_000)


def test_the_first_and_the_latest_are_kept_within_the_budget(tmp_path):
    means, at_flush = train(tmp_path, 40)
    assert at_flush == [0, 2]
    assert steps_with_neurons(tmp_path, "0") == [0, 16, 32, 39]
    assert steps_with_neurons(tmp_path, "2") == list(range(40))
    for step, rows in gs.load(tmp_path).neurons("0", "activation").groupby("step"):
        np.testing.assert_allclose(rows["mean"], means[step], atol=1e-6)
    assert len(gs.load(tmp_path).stats("0", "activation")) == 40
    assert sum(x.stat().st_size for x in tmp_path.rglob("*.parquet")) < 40 * 15_000
    assert len(list((tmp_path / "neurons").iterdir())) == 1


def test_a_stride_of_the_users_keeps_everything(tmp_path):
    train(tmp_path, 5, every=1)
    assert steps_with_neurons(tmp_path, "0") == list(range(5))
    assert not (tmp_path / "neurons").exists()


def test_a_damaged_file_of_neurons_costs_only_them(tmp_path):
    train(tmp_path, 5)
    next((tmp_path / "neurons").iterdir()).write_bytes(b"cut")
    with pytest.warns(gs.GradsightWarning, match="damaged"):
        assert steps_with_neurons(tmp_path, "0") == [0]


@pytest.mark.parametrize("batch", [4, 256])
def test_dead_neurons_are_found_or_listed_as_unchecked(tmp_path, batch):
    train(tmp_path, 30, batch=batch, dead=True)
    report = gs.diagnose(tmp_path)
    is_found = any("1800 of the 2000" in each.message for each in report.findings)
    is_unchecked = any(each.startswith("dead-neurons") for each in report.unchecked)
    assert (is_found, is_unchecked) == (batch == 256, batch == 4)
