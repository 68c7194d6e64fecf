import os
import subprocess
import sys

import numpy as np
import pytest

import gradsight as gs
from tests.export.events import read_events

pytestmark = pytest.mark.slow
CELL = "rnn/basic_rnn_cell"


def test_a_dynamic_rnn_reaches_tensorboard_with_no_variable_named(pytestconfig, tmp_path):
    example = pytestconfig.rootpath / "examples/session_rnn.py"
    assert "kernel" not in example.read_text().partition("\n")[2]
    subprocess.run([sys.executable, example], cwd=tmp_path, check=True)
    [folder] = (tmp_path / "runs").iterdir()
    tags = read_events(folder / "tensorboard").Tags()["histograms"]
    for weight in ("kernel", "bias"):
        mine = [tag for tag in tags if f"{CELL}/{weight}" in tag]
        assert len(mine) == 3 and any("weight_grad" in tag for tag in mine)


def test_an_unedited_dynamic_rnn_is_followed_through_time(pytestconfig, tmp_path):
    text = (pytestconfig.rootpath / "examples/session_rnn.py").read_text()
    text = text.replace("with gs.watch(sess, tensorboard=True) as watcher", "if True")
    script = tmp_path / "old.py"
    script.write_text(text.replace("import gradsight as gs", "").rpartition("print(")[0])
    command = [sys.executable, "-m", "gradsight", "run", "--dir", tmp_path / "run", script]
    environment = {**os.environ, "PYTHONWARNINGS": "error:gradsight"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert f"{CELL}: the gradient" in done.stdout
    last = gs.load(tmp_path / "run").timesteps(CELL).query("step == step.max()")
    assert list(last.time) == list(range(12))
    assert np.all(last.norm > 0)


def test_single_weights_of_an_unedited_graph_script_become_curves(tmp_path):
    script = tmp_path / "old.py"
    script.write_text(
        "import tensorflow.compat.v1 as tf\n"
        "tf.disable_v2_behavior()\n"
        "w = tf.Variable(tf.ones([5, 1]), name='w')\n"
        "train = tf.train.GradientDescentOptimizer(0.25).minimize(tf.reduce_sum(w * w))\n"
        "with tf.Session() as session:\n"
        "    session.run(w.initializer)\n"
        "    for _ in range(3):\n"
        "        session.run(train)\n"
    )
    options = ["--dir", tmp_path / "run", "--elements", "w[2, 0]"]
    subprocess.run([sys.executable, "-m", "gradsight", "run", *options, script], check=True)
    assert list(gs.load(tmp_path / "run").elements("w").value) == [1, 0.5, 0.25]
