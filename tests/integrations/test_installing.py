"""The package as users get it: from a wheel or a git URL, far from the checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
ALONE = ["--no-deps", "--no-index", "--no-build-isolation"]
USE = """
import sys, gradsight as gs
from gradsight._viewer.page import page
assert gs.__file__.startswith(sys.argv[1])
assert "uPlot" in page(gs.load(sys.argv[2])._reader)
assert not {"wandb", "mlflow", "fsspec", "s3fs"} & sys.modules.keys()
"""


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_copy_is_whole(programs, tmp_path, way):
    source, target = tmp_path / "source", tmp_path / "installed"
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    if way == "wheel":
        subprocess.run([*PIP, "wheel", *ALONE, "-w", tmp_path, source], check=True)
        [package] = tmp_path.glob("*.whl")
    else:
        git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for args in (["init", "-q"], ["add", "."], ["commit", "-qm", "all"]):
            subprocess.run([*git, *args], check=True)
        package = f"gradsight @ git+{source.as_uri()}"
    subprocess.run(
        [*PIP, "install", *ALONE, "--no-compile", "--target", target, package], check=True
    )

    def files(folder):
        return {x.relative_to(folder) for x in folder.rglob("*") if x.is_file()}

    assert files(target / "gradsight") == files(source / "src/gradsight")
    programs.env["PYTHONPATH"] = str(target)
    run = next((ROOT / "tests/fixtures").rglob("gradsight.json")).parent
    programs.python("-c", USE, str(target), str(run))
    assert "compare" in programs.python(str(target / "bin/gradsight"), "--help")[0]
