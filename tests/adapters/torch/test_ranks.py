"""DDP and fully_shard under torchrun, against one unwatched process on the whole batch."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import gradsight as gs
from gradsight._store import layout
from tests.adapters.torch import ranks_program

pytestmark = pytest.mark.slow


def torchrun(folder, *command):
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return python(
        folder, "-m", "torch.distributed.run", "--nproc-per-node=2", *rendezvous, *command
    )


def python(folder, *command):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return subprocess.run(
        [sys.executable, *command],
        cwd=folder,
        env=os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=180,
        check=False,
    )


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    done = torchrun(folder, ranks_program.__file__, "watched")
    assert "SIGKILL" in done.stderr, done.stderr
    return folder


@pytest.fixture(scope="module")
def reference():
    """Arrays by (step, name, kind), and the losses."""
    model, arrays, losses = ranks_program.network(), {}, []
    for step in range(ranks_program.STEPS):
        x, y = ranks_program.batch(step)
        arrays[step, "1", "activation"] = model[:2](x).detach().numpy()
        loss = torch.nn.functional.mse_loss(model(x), y)
        losses.append(loss.item())
        gradients = torch.autograd.grad(loss, list(model.parameters()))
        for (name, weight), gradient in zip(model.named_parameters(), gradients, strict=True):
            arrays[step, name, "weight"] = weight.detach().numpy().copy()
            arrays[step, name, "weight_grad"] = gradient.numpy()
            arrays[step, name, "update"] = -0.1 * gradient.numpy()
            weight.data -= 0.1 * gradient
    return arrays, losses


def assert_statistics_match(run, arrays):
    stats = run.stats().set_index(["step", "name", "kind"])
    assert stats.index.is_unique
    for key, array in arrays.items():
        expected = array.size, array.mean(), array.std(), array.min(), np.linalg.norm(array)
        found = stats.loc[key, ["count", "mean", "std", "min", "norm"]].astype(float)
        np.testing.assert_allclose(found, expected, rtol=1e-9, err_msg=str(key))


@pytest.mark.parametrize("way", ["1", "2", "1-early"])
@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
def test_two_ranks_merge_into_one_process_on_the_whole_batch(runs, reference, engine, way):
    run, (arrays, losses) = gs.load(runs / f"{engine}-{way}"), reference
    assert layout.sources(run.dir) == [(0, 0), (0, 1)]
    assert run.names("weight") == ["0.weight", "0.bias", "2.weight", "2.bias"]
    assert_statistics_match(run, arrays)
    np.testing.assert_allclose(run.scalars("loss").value, losses, rtol=1e-9)
    for (step, name, kind), array in arrays.items():
        if step == 1:
            np.testing.assert_allclose(run.tensor(name, kind, step), array, rtol=1e-9)
    own = gs.load(run.dir, rank=1).stats("0.bias", "weight")
    assert set(own["count"]) == {5 if engine == "ddp" else 2}


def test_a_killed_rank_leaves_the_rest_readable(runs, reference):
    run = gs.load(runs / "killed")
    assert run.stats("1", "activation")["count"].tolist() == [40, 20]
    with pytest.warns(gs.GradsightWarning, match="lack a rank's part at step 1") as told:
        assert set(run.stats(kind="weight").step) == {0}
        assert_statistics_match(run, {k: v for k, v in reference[0].items() if k[0] == 0})
    assert len(told) == 1


def test_workers_that_a_script_starts_share_one_run(tmp_path, reference):
    done = python(tmp_path, ranks_program.__file__, "workers")
    assert done.returncode == 0, done.stderr
    (folder,) = (tmp_path / "runs").iterdir()
    assert layout.sources(folder) == [(0, 0), (0, 1)]
    assert_statistics_match(gs.load(folder), reference[0])


def test_the_command_records_into_one_folder_and_prints_one_table(tmp_path, reference):
    done = torchrun(tmp_path, "-m", "gradsight", "run", ranks_program.__file__, "unwatched")
    assert done.returncode == 0, done.stderr
    (folder,) = (tmp_path / "runs").iterdir()
    assert done.stdout.count("SGD, step 2") == done.stdout.count("stopped-early") == 1, done.stdout
    assert layout.sources(folder) == [(0, 0), (0, 1)]
    assert_statistics_match(gs.load(folder), reference[0])
