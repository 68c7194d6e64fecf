"""The commands on structure and source."""

from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf

import gradsight as gs
from gradsight._core.ops import Op
from gradsight._debugger.commands import View
from gradsight._debugger.prompt import execute
from gradsight._debugger.stop import Stop

v1 = tf.compat.v1


def loss_of(h):
    shared = tf.exp(h)
    return tf.reduce_sum(tf.sin(shared) + tf.cos(shared))


EXP_LINE = loss_of.__code__.co_firstlineno + 1


def eagerly():
    model = tf.keras.Sequential([tf.keras.Input([2]), tf.keras.layers.Dense(2, name="hidden")])
    optimizer = tf.keras.optimizers.SGD()

    def step(x):
        with tf.GradientTape() as tape:
            loss = loss_of(model(x))
        weights = model.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))

    return gs.snapshot(step, tf.ones((3, 2)), ops=True)


def in_session():
    with tf.Graph().as_default(), v1.Session() as sess:
        w = v1.Variable(np.ones((2, 2), np.float32), name="w")
        with tf.control_dependencies([tf.no_op("first")]):
            h = tf.matmul(tf.ones((3, 2)), w, name="hidden")
        train = v1.train.GradientDescentOptimizer(0.1).minimize(loss_of(h))
        sess.run(w.initializer)
        return gs.snapshot(train, session=sess, ops=True)


@pytest.fixture(scope="module", params=[eagerly, in_session])
def snap(request):
    return request.param()


def printed(snap, capsys, line):
    execute(View(Stop(snap.optimizer, snap.step, snap, {}, check=None)), line)
    return capsys.readouterr().out


@pytest.fixture
def ask(snap, capsys):
    return lambda line: printed(snap, capsys, line)


def test_node_info(ask, snap):
    out = ask("ni -a -d -t Exp:0")
    assert f"Source: {__file__}:{EXP_LINE}  shared = tf.exp(h)" in out
    for part in ("Op: Exp", "1 input(s)", "[Sin] Sin", "[Cos] Cos", "float32 (3, 2), value kept"):
        assert part in out
    assert "loss_of(" in out.split("innermost last")[1]
    assert "transpose_a: False" in ask(
        f"ni -a {next(n for n, x in snap.ops.ops.items() if x.type == 'MatMul')}"
    )


def test_a_backward_op_leads_to_its_forward_line(ask, snap):
    backward = next(op for op in snap.ops.ops.values() if op.differentiates == "Exp")
    out = ask(f"node_info {backward.name}")
    assert "Gradient of: [Exp] Exp" in out
    assert f":{EXP_LINE} " in out


def test_a_layer_stands_for_its_last_op(ask):
    assert "- [Exp] Exp\n" in ask("lo -t hidden")


def test_a_shared_op_is_opened_once(ask):
    lines = ask("li -r -d 4 Sum").splitlines()
    assert lines[2:4] == ["|  |- Sin", "|  |  `- Exp"]
    assert lines[4].startswith("|  |     `- hidden")
    assert lines[5:7] == ["|  `- Cos", "|     `- Exp (expanded elsewhere)"]
    assert len(ask("li Sum").splitlines()) == 3


def test_cycles_and_long_chains_end(snap, capsys):
    ring = {
        f"n{i}": Op(f"n{i}", "T", "other", [f"n{(i + 1) % 1500}"], [f"n{i}"]) for i in range(1500)
    }
    looped = replace(snap, ops=replace(snap.ops, ops=ring))
    lines = printed(looped, capsys, "lo -r -d 9999 n0").splitlines()
    assert (len(lines), lines[-1].strip()) == (1501, "`- n0 (expanded elsewhere)")


def test_control_dependencies_are_shown_on_request(capsys):
    snap = in_session()
    assert "(Ctrl) first" in printed(snap, capsys, "li -c ones")
    assert "(Ctrl) ones" in printed(snap, capsys, "lo -c first")
    assert "first" not in printed(snap, capsys, "li ones")


def test_list_source(ask):
    assert ask("ls -p structure -n Exp$").split()[-4:] == [__file__, "1", "1", str(EXP_LINE)]
    assert "No file" in ask("list_source -p elsewhere")


def test_print_source(ask):
    lines = [
        line.strip() for line in ask(f"ps test_structure.py -t -m 1 -b {EXP_LINE}").split("\n")
    ]
    assert lines[1].split(maxsplit=1) == [f"L{EXP_LINE}", "shared = tf.exp(h)"]
    assert (lines[2], lines[4]) == ("> Exp", "> Sin")
    assert "more; raise -m" in lines[5]


@pytest.mark.parametrize(
    ("line", "cure"),
    [
        ("ni Exq", "Exp"),
        ("ps test_structur.py", "test_structure.py"),
        ("ps test_structure.py -b 9999", "smaller"),
        ("ls -n (", "regular expression"),
    ],
)
def test_mistakes_name_their_cure(ask, line, cure):
    with pytest.raises(gs.GradsightError, match=cure):
        ask(line)
