import os
import subprocess
import sys
import textwrap

import pytest

TINY = """
import torch
from torch import nn

def tiny(width=8, activation=nn.Tanh):
    model = nn.Sequential(nn.Linear(4, width), activation(), nn.Linear(width, 1))
    return model, torch.optim.Adam(model.parameters(), 0.02)

def step(model, optimizer):
    x = torch.randn(16, 4)
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(x), x[:, :1] - x[:, 1:2])
    loss.backward()
    optimizer.step()
    return loss.item()
"""
NO_TELEMETRY = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_SILENT": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


class Programs:
    """Writes a program into a folder that has `tiny.py`, and starts it there."""

    def __init__(self, folder):
        self.folder, self.env = folder, os.environ | NO_TELEMETRY
        (folder / "tiny.py").write_text(TINY)

    def write(self, text, name="train.py"):
        (self.folder / name).parent.mkdir(exist_ok=True)
        (self.folder / name).write_text(textwrap.dedent(text))

    def start(self, *args):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([sys.executable, *args], cwd=self.folder, env=self.env, **pipes)

    def python(self, *args, status=0):
        with self.start(*args) as process:
            try:
                out, err = process.communicate(timeout=240)
            finally:
                process.kill()
        assert process.returncode == status, err
        return out, err

    def gradsight(self, *args, status=0):
        return self.python("-m", "gradsight", *args, status=status)


@pytest.fixture
def programs(tmp_path):
    return Programs(tmp_path)


@pytest.fixture(scope="session")
def tiny():
    exec(TINY, names := {})
    return type("Tiny", (), {name: staticmethod(names[name]) for name in ("tiny", "step")})
