import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

DATA = """
import numpy as np, tensorflow as tf, keras
x = np.random.default_rng(0).normal(size=(16, 3)).astype("float32")
y = x[:, 0]
print("the script speaks")
"""
FIT = """
model = keras.Sequential([keras.layers.Dense(4, "relu"), keras.layers.Dense(1)])
model.compile("sgd", "mse")
model.fit(x, y, epochs=1000)
"""
TWO_INLINE_OPTIMIZERS = """
a, b = tf.Variable(tf.ones([3, 1]), name="a"), tf.Variable(tf.ones([3, 1]), name="b")
first, second = keras.optimizers.SGD(), keras.optimizers.SGD()
for step in range(1000):
    print("step", step)
    for w, optimizer, target in [(a, first, y[:, None]), (b, second, y)]:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(x @ w - target))
        optimizer.apply([tape.gradient(loss, w)], [w])
"""
ACCELERATE = """
import accelerate, torch
model, accelerator = torch.nn.Linear(3, 1), accelerate.Accelerator()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 10)
model, optimizer, warm_up = accelerator.prepare(model, optimizer, warm_up)
for step in range(1000):
    print("step", step)
    accelerator.backward((model(torch.randn(8, 3)) - 1).square().mean())
    optimizer.step(), warm_up.step(), optimizer.zero_grad()
"""
SESSION = """
v1 = tf.compat.v1
v1.disable_v2_behavior()
fed, w = v1.placeholder(tf.float32, [None, 3]), v1.get_variable("w", [3, 1])
train = v1.train.GradientDescentOptimizer(-0.1).minimize(tf.reduce_mean(tf.square(fed @ w - 1)))
with v1.Session() as sess:
    sess.run(v1.global_variables_initializer())
    while True:
        sess.run(train, {fed: x})
"""


@pytest.fixture
def check(tmp_path):
    def run(text, *flags):
        (tmp_path / "train.py").write_text(text)
        command = [sys.executable, "-m", "gradsight", "check", "--json", *flags, "train.py"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)

    return run


def test_a_healthy_fit_is_checked_in_full_and_stopped(check):
    done = check(DATA + FIT)
    assert (done.returncode, json.loads(done.stdout)) == (
        0,
        {"ok": True, "findings": [], "unchecked": []},
    )
    assert "the script speaks" in done.stderr and "Epoch 2" not in done.stderr


def test_what_exceeds_a_budget_is_listed(check):
    script = """
import torch
model = torch.nn.Linear(4, 1)
for _ in range(50):
    model(torch.randn(8, 4)).square().mean().backward()
torch.optim.SGD(model.parameters()).step()
"""
    done = check(script, "--time-budget", "1e-9", "--memory-budget", "20MB")
    unchecked = " ".join(json.loads(done.stdout)["unchecked"])
    assert done.returncode == 0 and "0.02 GB" in unchecked and "--time-budget" in unchecked


def test_an_inline_loop_is_checked_as_far_as_one_step_shows(check):
    done = check(DATA + TWO_INLINE_OPTIMIZERS)
    report = json.loads(done.stdout)
    assert done.returncode == 1 and "step 1" not in done.stderr
    assert report["findings"][0]["code"] == "shape-broadcast"
    assert report["findings"][0]["source"].endswith("train.py:13")
    assert any(reason.startswith("stale-gradients") for reason in report["unchecked"])


def test_a_session_is_run_again_after_it_has_closed(check):
    report = json.loads(check(DATA + SESSION).stdout)
    assert [finding["code"] for finding in report["findings"]] == ["wrong-direction"]
    assert report["unchecked"] == []


@pytest.mark.parametrize(
    "script",
    [
        FIT.replace('"mse"', "lambda y, out: tf.round(out)"),
        TWO_INLINE_OPTIMIZERS.replace("tf.square", "tf.round"),
        SESSION.replace("tf.square", "tf.round"),
    ],
    ids=["fit", "tape", "session"],
)
def test_no_gradients_provided_is_answered_with_the_op_and_the_line(check, script):
    done = check(DATA + script)
    [finding] = json.loads(done.stdout)["findings"]
    line = next(i for i, text in enumerate((DATA + script).split("\n"), 1) if "tf.round" in text)
    assert (done.returncode, finding["code"]) == (1, "no-gradient")
    assert "Round" in finding["message"] and finding["source"].endswith(f"train.py:{line}")


def test_accelerate_is_stopped_after_its_first_step_with_a_rate(check):
    done = check(ACCELERATE)
    assert json.loads(done.stdout)["ok"] and "optimizers" not in done.stdout
    assert "step 1" in done.stderr and "step 2" not in done.stderr


@pytest.mark.parametrize("text", ["1 / 0", "print('no training')"])
def test_a_script_that_takes_no_step_exits_2(check, text):
    done = check(text)
    assert (done.returncode, done.stdout) == (2, "")
