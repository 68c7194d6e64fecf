"""Two records: breaks are placed, and rounding that grows is not taken for one."""

import json
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import torch
from torch import nn

import gradsight as gs
from tests.compare import ports

RELEASED = Path(__file__).parents[1] / "fixtures" / "format-1"
PROGRAM = Path(__file__).with_name("ranks_program.py")


def batch(step):
    generator = torch.Generator().manual_seed(step)
    x = torch.randn(16, 3, 12, 12, generator=generator)
    return x, (x[:, 0, :6].mean((1, 2)) > 0) + 2 * (x[:, 1, 6:].mean((1, 2)) > 0)


def train(dir, steps=30, every=1, change=None, at=0, autocast=False, lr=0.01):
    """`change(model, optimizer, x, y)` is called from step `at` on, and may give another batch."""
    model = ports.Cnn()
    optimizer = torch.optim.Adam(model.parameters(), lr)
    with gs.watch(model, dir=dir, every=every):
        for step in range(steps):
            x, y = batch(step)
            if change and step >= at:
                x, y = change(model, optimizer, x, y) or (x, y)
            optimizer.zero_grad()
            with torch.autocast("cpu", enabled=autocast):
                logits = model(x)
            nn.functional.cross_entropy(logits.float(), y).backward()
            optimizer.step()
    return dir


def shuffled(model, optimizer, x, y):
    return x.flip(0), y.flip(0)


def channels_last(model, optimizer, x, y):
    return x.contiguous(memory_format=torch.channels_last), y


def epsilon(model, optimizer, x, y):
    model[1].eps = 0.1


def half_rate(model, optimizer, x, y):
    optimizer.param_groups[0]["lr"] = 0.005


def decay(model, optimizer, x, y):
    optimizer.param_groups[0]["weight_decay"] = 0.1


def reloaded(model, optimizer, x, y):
    model[4].weight.data.mul_(1.5)


def doubled_gradient(model, optimizer, x, y):
    if not model[5]._backward_pre_hooks:
        model[5].register_full_backward_pre_hook(lambda _, given: (2 * given[0],))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return train(tmp_path_factory.mktemp("base"))


def test_a_repeated_run_agrees_exactly(base, tmp_path):
    found = gs.compare(base, gs.load(train(tmp_path)))
    assert found.ok
    assert "agree exactly" in str(found)
    assert set(found.table["verdict"]) == {"same"}


BREAKS = {
    shuffled: (":input", "activation", "in the data"),
    reloaded: ("4.weight", "weight", "constant factor, 1.5"),
    epsilon: ("1", "activation", "in the forward pass"),
    doubled_gradient: ("4", "activation_grad", "in the backward pass"),
    half_rate: ("0.weight", "update", "learning_rate 0.01 against 0.005"),
    decay: ("0.weight", "update", "in the optimizer"),
}


@pytest.mark.parametrize("at", [0, 17])
@pytest.mark.parametrize("change", BREAKS)
def test_a_break_is_placed(base, tmp_path, change, at):
    name, kind, words = BREAKS[change]
    found = gs.compare(base, train(tmp_path, change=change, at=at))
    assert (found.first.step, found.first.name, found.first.kind) == (at, name, kind), str(found)
    assert words in found.first.message
    assert "rests on the tensors" in found.first.message


def test_only_the_fingerprint_sees_a_permutation(base, tmp_path):
    other = train(tmp_path, 3, change=shuffled)
    own, its = (gs.load(x).stats(":input").head(1)[["mean", "norm", "max"]] for x in (base, other))
    assert np.allclose(own, its, atol=1e-9)
    assert "a permutation" in gs.compare(base, other).first.message


def test_between_records_the_loss_places_it(tmp_path):
    runs = [train(tmp_path / str(at), every=10, change=epsilon, at=at) for at in (99, 13)]
    first = gs.compare(*runs).first
    assert (first.step, first.name, first.kind) == (13, "loss", "scalar")
    assert "rests on loss" in first.message
    assert "last at step 10 and next at step 20" in first.message


@pytest.mark.parametrize("every", [1, 7])
@pytest.mark.parametrize(
    "twin", [{"change": channels_last}, {"autocast": True}], ids=["layout", "bf16"]
)
def test_rounding_that_grows_is_no_break(tmp_path, twin, every):
    own, other = train(tmp_path / "a", 150, every), train(tmp_path / "b", 150, every, **twin)
    found = gs.compare(own, other)
    assert found.ok, str(found)
    assert "grows without a break" in found.verdict
    strict = gs.compare(own, other, rtol=1e-9)
    assert "rounding that has grown beyond rtol" in strict.first.message


@pytest.mark.parametrize("change", [shuffled, reloaded, epsilon, doubled_gradient, half_rate])
def test_a_break_stands_out_from_rounding(base, tmp_path, change):
    calls = iter(range(99))

    def both(model, optimizer, x, y):
        x, y = (next(calls) >= 17 and change(model, optimizer, x, y)) or (x, y)
        return channels_last(model, optimizer, x, y)

    first = gs.compare(base, train(tmp_path, change=both)).first
    assert (first.step, first.name, first.kind) == (17, *BREAKS[change][:2])


def test_runs_that_are_far_apart_are_ranked_by_layer(base, tmp_path):
    def slow_head(model, optimizer, x, y):
        if not model[7].weight._backward_hooks:
            model[7].weight.register_hook(lambda gradient: gradient / 100)

    found = gs.compare(base, train(tmp_path, change=slow_head))
    assert found.ranking.iloc[0][["layer", "name", "kind"]].tolist() == [
        "7",
        "7.weight",
        "weight_grad",
    ]
    own, other = (gs.load(x).stats("7.weight", "weight_grad")["norm"] for x in (base, tmp_path))
    assert found.ranking["ratio"][0] == pytest.approx(np.exp(np.log(other / own).mean()))
    assert "behave most differently" in str(found)


@pytest.mark.parametrize("epsilon", [1e-5, 0.1])
def test_a_port_is_compared_by_its_values(tmp_path, epsilon):
    model = ports.Cnn()
    port = ports.keras_cnn(model, epsilon)
    port.compile(keras.optimizers.SGD(0.1), keras.losses.SparseCategoricalCrossentropy(True))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with gs.watch(model, dir=tmp_path / "a"), gs.watch(port, dir=tmp_path / "b"):
        for x, y in map(batch, range(10)):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
            port.train_on_batch(x.permute(0, 2, 3, 1).numpy(), y.numpy())
    found = gs.compare(tmp_path / "a", tmp_path / "b")
    assert (found.first and found.first.name) == (None if epsilon == 1e-5 else "1"), str(found)
    assert found.ok == (epsilon == 1e-5)


@pytest.mark.slow
def test_one_process_against_two_ranks(tmp_path):
    subprocess.run([sys.executable, PROGRAM, tmp_path], check=True, timeout=200)
    gs.compare(tmp_path / "alone", tmp_path / "faithful").assert_ok()
    places = {
        "same data": (":input", "activation"),
        "summed": ("head.bias", "weight_grad"),
        "not synchronised": ("head.bias", "weight_grad"),
    }
    for slip, place in places.items():
        first = gs.compare(tmp_path / "alone", tmp_path / slip).first
        assert (first.step, first.name, first.kind) == (0, *place), first.message


def test_a_released_run_compares_on_what_it_has():
    run = next(RELEASED.rglob("gradsight.json")).parent
    found = gs.compare(run, run)
    assert found.ok
    assert "no fingerprints" in str(found)


def command(*args):
    line = [sys.executable, "-m", "gradsight", "compare", *map(str, args)]
    return subprocess.run(line, capture_output=True, text=True)


def test_the_command_exits_by_its_verdict(base, tmp_path):
    assert command(base, base).returncode == 0
    parted = command(base, train(tmp_path / "b", change=epsilon, at=4), "--json")
    assert parted.returncode == 1
    assert json.loads(parted.stdout)["first"]["step"] == 4
    model = ports.Mlp()
    with gs.watch(model, dir=tmp_path / "c"):
        model(torch.ones(2, 16)).sum().backward()
        torch.optim.SGD(model.parameters()).step()
    unrelated = command(base, tmp_path / "c")
    assert unrelated.returncode == 2
    assert "nothing in common" in unrelated.stderr
