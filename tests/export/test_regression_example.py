import runpy
from pathlib import Path

import pytest

from tests.export.events import curves

EXAMPLE = Path(__file__).parents[2] / "examples/regression_curves.py"


@pytest.mark.slow
def test_the_five_weights_converge_as_curves_in_tensorboard(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = runpy.run_path(str(EXAMPLE))
    found = curves(example["watcher"].dir / "tensorboard")
    for i, true in enumerate(example["TRUE_WEIGHTS"]):
        steps, values = zip(*found[f"out/kernel[{i}, 0]"], strict=True)
        assert steps == tuple(range(192))
        assert abs(values[-1] - true) < 0.02 < abs(values[0] - true)
