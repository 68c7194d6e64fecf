"""`gradsight run script.py` against `python script.py`."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

import gradsight as gs

pytestmark = pytest.mark.slow

RUN = [Path(sys.executable).with_name("gradsight"), "run", "--dir", "out"]
SURROUNDINGS = """
import pickle, sys, neighbour
class Config: pass
pickle.dumps(Config)
print(__name__, __file__, __spec__, sys.argv, sys.path, __cached__, type(__builtins__))
print({"tensorflow", "keras", "torch"} & set(sys.modules))
"""
TRAINING = """
import threading
import tensorflow as tf

weight, optimizer = tf.Variable([3.0, 4.0], name="w"), tf.keras.optimizers.SGD(0.5)

def train():
    threading.main_thread().join()
    for _ in range(3):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(weight * [1.0, 7.0])
        optimizer.apply_gradients([(tape.gradient(loss, weight), weight)])

threading.Thread(target=train).start()
"""


@pytest.fixture
def execute(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/neighbour.py").write_text("def fail(): raise EOFError('the data ran out')")

    def execute(program, source, *args):
        (tmp_path / "code/train.py").write_text(source)
        command = [*program, "code/train.py", *args]
        return subprocess.run(command, cwd=tmp_path, text=True, capture_output=True, timeout=120)

    return execute


def test_the_script_sees_what_python_shows_it_and_gets_the_flags_after_it(execute):
    args = ["--dir", "theirs", "--help", "--", "-x"]
    ours, pythons = (execute(program, SURROUNDINGS, *args) for program in (RUN, [sys.executable]))
    assert ours.returncode == pythons.returncode == 0
    assert ours.stdout.startswith(pythons.stdout)
    (warning,) = ours.stderr.splitlines()
    assert warning.startswith("gradsight: the watch saw no training step")


@pytest.mark.parametrize(
    "source",
    [
        "import neighbour\nneighbour.fail()",
        "def (",
        "raise SystemExit(7)",
        "raise SystemExit('no data')",
        "import gradsight\ngradsight.load('nowhere')",
    ],
)
def test_a_failure_reads_as_under_python_and_the_report_follows(execute, source):
    ours, pythons = (execute(program, source) for program in (RUN, [sys.executable]))
    assert (ours.returncode, ours.stderr) == (pythons.returncode, pythons.stderr)
    assert "No step's tensors have been recorded" in ours.stdout
    assert "still running" not in ours.stdout


def test_ctrl_c_still_gives_the_report(execute):
    # A job in the background inherits SIGINT ignored.
    handler = "import signal\nsignal.signal(signal.SIGINT, signal.default_int_handler)\n"
    done = execute(RUN, handler + "signal.raise_signal(signal.SIGINT)")
    assert done.returncode == 128 + signal.SIGINT
    assert done.stderr.endswith("KeyboardInterrupt\n")
    assert "No step's tensors have been recorded" in done.stdout


def test_training_that_outlives_the_scripts_last_line_is_recorded(execute, tmp_path):
    done = execute([*RUN, "--every", "2", "--elements", "*[1]", "--tensorboard"], TRAINING)
    assert done.returncode == 0, done.stderr
    assert "5.0e+00" in done.stdout  # the RMS of the gradient (1, 7)
    assert gs.load(tmp_path / "out").elements("*").value.tolist() == [4, -3]
    assert len(list((tmp_path / "out/tensorboard").iterdir())) == 1


def test_the_first_steps_number_can_be_given(execute, tmp_path):
    assert execute([*RUN, "--start-step", "70"], TRAINING).returncode == 0
    assert gs.load(tmp_path / "out").steps() == [70, 71, 72]


def test_a_reader_that_stops_early_causes_no_traceback(execute):
    done = execute(["sh", "-c", '"$@" | true', "sh", *RUN], "import time\ntime.sleep(1)")
    assert "Traceback" not in done.stderr and "Error" not in done.stderr


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "gradsight", "run", "--help"]
    imports = subprocess.run(command, text=True, capture_output=True, check=True).stderr.split()
    assert "click" in imports
    assert not {"numpy", "pyarrow", "pandas", "numba", "rich"} & set(imports)


@pytest.mark.slow
def test_the_demo_shows_every_hidden_layers_gradient(tmp_path):
    # It imports Keras, and so TensorFlow from inside Keras's own import.
    demo = Path(__file__).parents[2] / "examples" / "digits.py"
    command = [sys.executable, "-m", "gradsight", "run", "--dir", tmp_path, demo]
    assert "hidden3" in subprocess.run(command, capture_output=True, text=True, check=True).stdout
    layers = ["hidden1", "hidden2", "hidden3", "out:logits"]
    assert gs.load(tmp_path).names("activation_grad") == layers
