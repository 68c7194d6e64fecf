"""A framework or a platform that lacks something must not cost the program."""

import subprocess
import sys

import pytest
import torch

import gradsight as gs

pytestmark = pytest.mark.slow

TRAIN_TORCH = """
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
model(torch.ones(3, 2)).sum().backward()
optimizer.step()
print("trained")
"""
BROKEN_TORCH = "import torch\ndel torch.autograd.function._SingleLevelFunction\n"


def python(tmp_path, program, *before):
    (tmp_path / "train.py").write_text(program)
    command = [sys.executable, *before, "train.py"]
    return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)


def assert_one_warning(done):
    assert "trained" in done.stdout
    [warning] = [line for line in done.stderr.splitlines() if "gradsight:" in line]
    assert f"torch {torch.__version__}" in warning and "torch 2.6 to" in warning


def test_torch_without_muon_on_a_platform_without_fork_is_recorded(tmp_path):
    lacking = "import os, torch._dynamo, gradsight as gs\n"
    lacking += "watch = gs.watch\ndel torch.optim.Muon, os.register_at_fork\n"
    program = TRAIN_TORCH.replace("model(torch", "watch(model, dir='run')\nmodel(torch")
    python(tmp_path, lacking + program)
    assert gs.load(tmp_path / "run").names("weight_grad") == ["weight", "bias"]


def test_a_watch_whose_adapter_cannot_load_warns_once(tmp_path):
    program = TRAIN_TORCH.replace("model(torch", "gs.watch(model, dir='run')\nmodel(torch")
    assert_one_warning(python(tmp_path, f"import gradsight as gs\n{BROKEN_TORCH}{program}"))


def test_a_script_under_run_survives_an_adapter_that_cannot_load(tmp_path):
    (tmp_path / "launch.py").write_text(f"{BROKEN_TORCH}from gradsight._cli import main\nmain()")
    assert_one_warning(python(tmp_path, f"import torch\n{TRAIN_TORCH}", "launch.py", "run"))


def test_keras_is_recorded_beside_a_torch_that_cannot_be(tmp_path):
    program = f"""{BROKEN_TORCH}
import keras, numpy as np, gradsight as gs
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, name="out")])
model.compile("sgd", "mse")
with gs.watch(model, dir="run"):
    model.train_on_batch(np.ones((3, 2)), np.ones(3))
print("trained")
"""
    assert_one_warning(python(tmp_path, program))
    assert gs.load(tmp_path / "run").names("weight_grad") == ["out/kernel", "out/bias"]
