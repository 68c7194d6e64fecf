"""Keras has one backend a process, so each backend's tests run in a process of their own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_conformance_and_cases(backend):
    files = [
        f"tests/conformance/test_{name}.py" for name in ("conformance", "branched", "on_a_gpu")
    ]
    files += [HERE / "cases.py", "tests/incidents/test_every_mode.py"]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-rp", "-p", "no:cacheprovider", *files],
        cwd=HERE.parents[2],
        env=os.environ | {"TEST_KERAS_BACKEND": backend},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"test_tensors_equal_the_reference[{backend}-eager]" in result.stdout
