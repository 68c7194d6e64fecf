"""Where the compiled kernels are kept when the installation cannot be written."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import gradsight

pytestmark = pytest.mark.slow

SCRIPT = """
import numpy as np
from gradsight._stats.kernels import sum_of_squares as kernel
print(kernel(np.array([1.0, 1.0, 2.0])), "loaded" if kernel.stats.cache_hits else "compiled")
"""


@pytest.fixture
def run(tmp_path):
    """Files stand where the folders would go, since permissions do not bind root."""
    package = tmp_path / "gradsight"
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(gradsight.__file__).parent, package, ignore=ignore)
    (package / "_stats" / "__pycache__").touch()
    env = {k: v for k, v in os.environ.items() if k not in ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME")}
    env |= {"HOME": str(tmp_path / "home"), "PYTHONPATH": str(tmp_path)}
    command = [sys.executable, "-c", SCRIPT]
    return lambda: subprocess.run(command, env=env, text=True, capture_output=True, check=True)


def test_a_read_only_installation_compiles_once_and_says_so(run):
    first, second = run(), run()
    assert [first.stdout, second.stdout] == ["6.0 compiled\n", "6.0 loaded\n"]
    assert first.stderr.count("gradsight: compiling") == 1
    assert not second.stderr


def test_it_works_with_no_home_either(run, tmp_path):
    (tmp_path / "home").touch()
    assert run().stdout == "6.0 compiled\n"
