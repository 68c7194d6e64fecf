"""`gradsight debug` through a pipe and through a real terminal."""

import subprocess
import sys

import pexpect
import pytest

from tests.debugger.scripts import FORMS, line_of_sqrt, script
from tests.debugger.test_in_process import weights_in

pytestmark = pytest.mark.slow
DEBUG = ["-m", "gradsight", "debug"]


def piped(folder, text, commands, prefix=DEBUG):
    (folder / "train.py").write_text(text)
    command = [sys.executable, *prefix, "train.py"]
    done = subprocess.run(command, cwd=folder, input=commands, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("form", FORMS)
def test_a_nan_is_traced_to_its_line_through_a_pipe(form, tmp_path):
    text = script(form, poison=0)
    output = piped(tmp_path, text, "pt hiden\nrun -f has_inf_or_nan\ngrad hidden\n")
    typo, found = output.split("gradsight> run -f has_inf_or_nan")
    assert "'hidden'" in typo
    assert "step 3" in found and "backward" in found
    assert f"train.py:{line_of_sqrt(text)}" in found
    assert "weights [" not in output  # the end of input ended the script


def test_a_wrapped_session_trains_the_same(tmp_path):
    plain = piped(tmp_path, script("session"), "", prefix=[])
    commands = "check\nrun -t 3\nrun -n\nrun\ncontinue\n"
    debugged = piped(tmp_path, script("session", wrap="gs.debug"), commands, prefix=[])
    assert "step 5" in debugged
    assert weights_in(debugged) == pytest.approx(weights_in(plain), rel=1e-6)


@pytest.mark.parametrize("form", FORMS)
def test_a_terminal_completes_names_and_survives_ctrl_c(form, tmp_path):
    (tmp_path / "train.py").write_text(script(form, steps=300_000))
    options = {"cwd": tmp_path, "encoding": "utf-8", "timeout": 120, "dimensions": (50, 120)}
    child = pexpect.spawn(sys.executable, [*DEBUG, "train.py"], **options)
    child.expect("gradsight>")
    child.send("neurons hidd\t")
    child.expect("hidden")
    child.sendintr()
    child.expect("gradsight>")
    child.sendline("eval 1000 + `hidden`.size")
    child.expect("1012")
    child.sendline("run -t 1000000")
    assert child.expect([pexpect.TIMEOUT, pexpect.EOF], timeout=2) == 0
    child.sendintr()
    child.expect("(?i)interrupted")
    child.expect("gradsight>")
    child.sendline("exit")
    child.expect(pexpect.EOF)
    assert child.wait() == 0
