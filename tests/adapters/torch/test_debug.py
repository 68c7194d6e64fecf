"""`gradsight debug` on a PyTorch loop, through a pipe."""

import subprocess
import sys

import pytest

SCRIPT = """\
import torch
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Tanh(), torch.nn.Linear(3, 2))
optimizer = torch.optim.Adam(model.parameters())
for step in range(9):
    optimizer.zero_grad()
    squares = model(torch.randn(8, 4)).square().sum(1) * (step != 5)
    distance = squares.sqrt()
    distance.mean().backward()
    optimizer.step()
"""


@pytest.mark.slow
def test_a_nan_is_traced_to_its_line(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(SCRIPT)
    done = subprocess.run(
        [sys.executable, "-m", "gradsight", "debug", str(script)],
        input="lt\ngrad 0/addmm\nrun -t 2\ncheck\nrun -f has_inf_or_nan\nexit\n",
        capture_output=True,
        text=True,
        check=False,
    )
    said = " ".join(done.stdout.split())
    assert "Warning" not in done.stderr
    assert "2/addmm" in said
    assert "step 5" in said
    assert "The gradient of 'sqrt' (sqrt) at" in said
    assert "train.py:8" in said
