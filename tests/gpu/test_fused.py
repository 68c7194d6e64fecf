"""The fused kernels against exact fractions, against the host, and in a training loop."""

import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from pandas.testing import assert_frame_equal

import gradsight as gs
from gradsight._adapters.torch.tensors import fused, tiling
from gradsight._adapters.torch.tensors.device import Dense
from gradsight._core.tensors import Tensor
from gradsight._stats import tallies
from gradsight._stats.summary import summarize
from tests.stats import twin

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, of NaN
rng = np.random.default_rng


@pytest.fixture(autouse=True)
def reduce_small_tensors_too(monkeypatch):
    monkeypatch.setattr(tallies, "SMALL", 0)


def later(tensor, kind="activation", axis=-1, before=None):
    values = Dense(tensor, before)
    return tallies.summarize_later(Tensor("x", kind, values, axis), values)


def exact(tensor):
    return tensor.double().cpu().numpy()


@pytest.mark.parametrize("dtype", fused.DTYPES)
@pytest.mark.parametrize(
    ("shape", "axis"), [((1,), 0), ((19, 8), 1), ((3, 131), 1), ((3, 2, 9), 1)]
)
def test_hard_values(where, launches, dtype, shape, axis):
    for mean, spread in [(0, 1), (0, 1e-30), (0, 1e30), (1e6, 1), (3, 0), (0, 1e-42)]:
        tensor = torch.from_numpy(mean + spread * rng(0).normal(size=shape)).to(where, dtype)
        twin.assert_summary(later(tensor, axis=axis)(), exact(tensor), axis)
        places = [0, -1, tensor.numel() // 2, tensor.numel() // 3]
        for place, value in zip(places, [math.nan, math.inf, -math.inf, 0], strict=True):
            tensor.view(-1)[place] = value
        twin.assert_summary(later(tensor, axis=axis)(), exact(tensor), axis)
    assert launches == [1] * 12


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((300, 130), 1), ((70, 3, 200), 1), ((2, 2, 5001), 1), ((5, 3000), 0), ((40_003, 1), 1)],
)
def test_a_tensor_in_many_parts_is_as_on_the_host(monkeypatch, where, shape, axis):
    monkeypatch.setattr(tiling, "_LEAST_WORK", 1024)
    fused._tables.cache_clear()
    array = (100 + rng(0).normal(size=shape).cumsum(0)).astype(np.float32)
    for tensor in (
        torch.from_numpy(array),
        torch.from_numpy(array.T.copy()).permute(*range(array.ndim)[::-1]),
    ):
        found = later(tensor.to(where), axis=axis)()
        expected = summarize(Tensor("x", "activation", array.astype(np.float64), axis))
        np.testing.assert_allclose(found.moments, expected.moments, rtol=1e-9)
        np.testing.assert_allclose(found.neurons, expected.neurons, rtol=1e-9)
        np.testing.assert_equal(found.histogram, expected.histogram)


def test_weights_and_their_changes_share_launches(where, launches):
    sizes = [(8,), (5, 16), (3, 1000), (7,), (33, 3)]
    pairs = [[torch.randn(size, device=where) for _ in range(2)] for size in sizes]
    with fused.gathering():
        weights = [later(after, "weight") for after, _ in pairs]
        changes = [later(after, "update", before=before) for after, before in pairs]
    assert sorted(launches) == [2, 2, 3, 3]  # by their alignment
    for (after, before), weight, change in zip(pairs, weights, changes, strict=True):
        twin.assert_summary(weight(), exact(after))
        twin.assert_summary(change(), exact(after - before))


@pytest.mark.parametrize("fault", ["raises", "is wrong"])
def test_kernels_that_do_not_work_give_way_to_plain_ops(monkeypatch, where, fault):
    real = fused.run_kernels

    def broken(*args):
        if fault == "raises":
            raise RuntimeError("no compiler")
        real(*args)
        args[-2].mul_(1.001)

    monkeypatch.setattr(fused, "run_kernels", broken)
    monkeypatch.setattr(fused, "_checked", set())
    tensor = torch.randn(9, 4, device=where)
    with pytest.warns(gs.GradsightWarning, match="plain ops take over"):
        twin.assert_summary(later(tensor)(), exact(tensor))
    twin.assert_summary(later(tensor)(), exact(tensor))


def train(where, folder=None):
    torch.manual_seed(0)
    nn = torch.nn
    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.ReLU(True), nn.Flatten(), nn.Linear(24, 8)).to(
        where
    )
    optimizer = torch.optim.AdamW(model.parameters())
    with gs.watch(model, dir=folder) if folder else torch.enable_grad():
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.randn(5, 2, 8, device=where)).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step()
    return [exact(each.detach()) for each in model.parameters()]


def test_a_run_is_the_same_as_by_plain_ops_and_training_keeps_its_bits(
    monkeypatch, where, launches, tmp_path
):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    np.testing.assert_equal(train(where, tmp_path / "fused"), train(where))
    assert launches.count(4) == 2 * 3  # the weights, their gradients and their updates
    monkeypatch.setattr(fused, "DEVICES", set())
    train(where, tmp_path / "plain")
    found, expected = (gs.load(tmp_path / name) for name in ("fused", "plain"))
    assert_frame_equal(found.stats(), expected.stats(), rtol=1e-9, atol=1e-15)
    assert_frame_equal(found.neurons("0"), expected.neurons("0"), rtol=1e-6, atol=1e-15)


def test_the_kernels_compile_for_an_h100_with_wide_loads():
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, str(Path(__file__).with_name("compile_for_h100.py"))]
    lines = subprocess.check_output(command, env=env, text=True).splitlines()
    assert lines[::2] == ["read, with wide loads"] * 3 + ["read"]
    assert [line.split(",")[0] for line in lines[1::2]] == ["finish"] * 4
