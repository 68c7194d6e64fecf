"""`gs.diagnose`, the commands, and the warning during a run."""

import json
import math
import subprocess
import sys
import warnings

import pytest
from click.testing import CliRunner

import gradsight as gs
from gradsight._cli import main
from tests.synthetic import Recording, network


def poisoned(folder):
    with Recording(folder) as recording:
        for step in range(30):
            recording.step(network(step), loss=math.nan if step >= 20 else 1 / (step + 1))


def test_a_watch_warns_once_when_training_first_goes_non_finite(tmp_path):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        poisoned(tmp_path)
    [warning] = caught
    assert "at step 20, the loss" in str(warning.message)


@pytest.mark.filterwarnings("ignore::gradsight.GradsightWarning")
def test_the_command_exits_by_the_verdict_and_needs_no_framework(tmp_path):
    poisoned(tmp_path)
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "gradsight",
        "diagnose",
        "--json",
        tmp_path,
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    first = json.loads(done.stdout)["findings"][0]
    assert (done.returncode, first["code"], first["step"]) == (1, "non-finite", 20)
    assert not any(f"| {name}\n" in done.stderr for name in ("tensorflow", "torch", "keras"))
    assert CliRunner().invoke(main, ["diagnose", str(tmp_path / "nowhere")]).exit_code == 2
    assert "non-finite" not in [f.code for f in gs.diagnose(tmp_path, ignore="non-finite").findings]


def test_too_little_data_is_not_called_healthy(tmp_path):
    with Recording(tmp_path) as recording:
        recording.recorder.flush()
        assert "no training step" in str(gs.diagnose(tmp_path))
        recording.step(network(0), loss=1.0)
    assert any(
        each.startswith("learning-rate") for each in gs.diagnose(gs.load(tmp_path)).unchecked
    )


def test_wrong_arguments_are_refused(tmp_path):
    with pytest.raises(gs.GradsightError, match=r"gs\.check"):
        gs.diagnose(object())
    with Recording(tmp_path), pytest.raises(gs.GradsightError, match="'dead-neurons'"):
        gs.diagnose(tmp_path, ignore="dead-neuron")


@pytest.mark.slow
def test_run_ends_with_the_findings_after_a_crash(tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch\n"
        "model = torch.nn.Sequential(torch.nn.Linear(2, 1))\n"
        "optimizer = torch.optim.SGD(model.parameters())\n"
        "model(torch.tensor([[1.0, torch.nan]])).sum().backward()\n"
        "optimizer.step()\n"
        "raise KeyError\n"
    )
    command = [sys.executable, "-m", "gradsight", "run", "train.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "non-finite  :input  step 0" in done.stdout
