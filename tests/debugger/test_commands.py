"""The prompt's commands on real steps, against a network worked out in NumPy."""

import io
import math
import re
from dataclasses import replace

import keras
import numpy as np
import pytest
import tensorflow as tf
from prompt_toolkit.document import Document

import gradsight as gs
from gradsight._core.findings import Finding, Report
from gradsight._debugger.commands import View, commands
from gradsight._debugger.filters import has_inf_or_nan
from gradsight._debugger.prompt import Names, Prompt
from gradsight._debugger.stop import Resume, Stop
from gradsight._rules.codes.non_finite import first_non_finite

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(64, 3)).astype("f"), RNG.normal(size=(64, 1)).astype("f")
W1, W2 = RNG.normal(size=(3, 4)).astype("f"), RNG.normal(size=(4, 1)).astype("f")
B1 = np.float32([0.1, 0.2, -100, 0.3])  # neuron 2 is dead
HIDDEN = np.maximum(X @ W1 + B1, 0)
D_HIDDEN = 2 * (HIDDEN @ W2 - Y) / 64 @ W2.T
D_W1 = X.T @ (D_HIDDEN * (HIDDEN > 0))

FILTERS = {
    "has_inf_or_nan": has_inf_or_nan,
    "wide": lambda datum, tensor: tensor.shape == (64, 4),
    "broken": lambda datum, tensor: 1 / 0,
}
REPORT = Report([Finding("dead-neurons", "warning", "[red]a\x1b[2J", "Dead.", "Revive.")])


def stop_at(snapshot):
    return Stop("SGD", 0, snapshot, FILTERS, lambda: REPORT)


def network():
    hidden = keras.layers.Dense(4, "relu", name="hidden1")
    out = keras.layers.Dense(1, use_bias=False, name="out")
    model = keras.Sequential([keras.Input((3,)), hidden, out])
    model.set_weights([W1, B1, W2])
    model.compile(keras.optimizers.SGD(0.5), "mse")
    return model


@pytest.fixture(scope="module")
def net():
    return stop_at(gs.snapshot(network(), X, Y, ops=True))


@pytest.fixture(scope="module")
def cramped():
    """The same step, with no room for any values."""
    model, stops = network(), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Prompt, "interact", lambda _, stop: stops.append(stop) or Resume(math.inf))
        with gs.debug(model, memory=1):
            model.train_on_batch(X, Y)
    return stops[0]


@pytest.fixture(scope="module")
def faulty():
    start = {"root": [0.0, 4.0], "cut": [1.0, 2.0], "off": [-1.0, -2.0]}
    weights = root, cut, off = [tf.Variable(value, name=name) for name, value in start.items()]

    def step(x):
        with tf.GradientTape() as tape:
            for _ in range(3):
                x = tf.sin(x)
            loss = tf.reduce_sum(tf.sqrt(root) + tf.stop_gradient(cut) + tf.nn.relu(off) + x)
        for weight, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
            if gradient is not None:
                weight.assign_sub(gradient)

    return stop_at(gs.snapshot(step, tf.constant([1.0, 2.0]), ops=True))


@pytest.fixture
def ask(monkeypatch, capsys):
    """What the prompt answers to one line. With none, its heading."""

    def ask(stop, line=""):
        monkeypatch.setattr("sys.stdin", io.StringIO(f"{line}\nc\n"))
        assert Prompt().interact(stop) == Resume(math.inf)
        heading, answer, _ = capsys.readouterr().out.split("gradsight> ")
        return answer.removeprefix(f"{line}\n") if line else heading

    return ask


def rows(answer):
    return [re.split(r"\s{2,}", line) for line in answer.splitlines()[1:-1]]


def names(answer):
    return [row[0] for row in rows(answer)]


def of_type(stop, kind):
    return next(op.name for op in stop.snapshot.ops.ops.values() if op.type == kind)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("pt hidden1", HIDDEN),
        ("print_tensor 'hidden1:0'", HIDDEN),
        ("pt hidden1:0[1:3, -1]", HIDDEN[1:3, -1]),
        ("pt hidden1/kernel", W1),
        ("pt hidden1/kernel -k update", -0.5 * D_W1),
        ("grad hidden1", D_HIDDEN),
        ("grad hidden1/kernel[:, 0]", D_W1[:, 0]),
        ("eval -`hidden1` @ np.ones(4)", -HIDDEN.sum(1)),
        ('ev "`hidden1[0]` * 2"', HIDDEN[0] * 2),
    ],
)
def test_values(net, ask, tmp_path, line, expected):
    printed = ask(net, f"{line} -a -w {tmp_path}/saved").split("\n\n")[1].split("Saved")[0]
    numbers = np.array(re.sub(r"[\[\]]", " ", printed).split(), float)
    np.testing.assert_allclose(numbers, expected.ravel(), atol=1e-5)
    np.testing.assert_allclose(np.load(tmp_path / "saved.npy"), expected, atol=1e-5)


def test_a_feed(faulty, ask):
    (feed,) = re.search(r"feeds +(.*)", ask(faulty, "ri"))[1].split(", ")
    assert ask(faulty, f"pf {feed}").endswith("[1. 2.]\n")


def test_a_large_tensor_is_cut_short(net, ask):
    assert "Add -a for all 2000" in ask(net, "ev np.arange(2000)")
    assert " 1000 " in ask(net, "ev -a np.arange(2000)").replace("\n", " ")


def test_eval_cannot_change_the_step(net, ask):
    ask(net, "ev `hidden1`.fill(7)")
    assert float(ask(net, "ev `hidden1`.sum()")) == pytest.approx(HIDDEN.sum(), rel=1e-5)


@pytest.mark.parametrize("step", ["net", "cramped"])
def test_statistics_whether_or_not_values_fit(ask, request, step):
    stop = request.getfixturevalue(step)
    assert ("only statistics were kept" in ask(stop)) == (step == "cramped")
    assert ("statistics only" in ask(stop, "lt -n hidden1$")) == (step == "cramped")
    assert ("did not fit" in ask(stop, "pt hidden1")) == (step == "cramped")

    summary = dict(re.findall(r"^  (\w+)  +(\S+)$", ask(stop, "pt hidden1 -s"), re.MULTILINE))
    for name in ("mean", "std", "min", "max"):
        assert float(summary[name]) == pytest.approx(getattr(HIDDEN, name)(), rel=1e-5)

    listed, rms = rows(ask(stop, "neurons hidden1")), np.sqrt((D_HIDDEN**2).mean(0))
    assert [int(row[0]) for row in listed] == list(np.argsort(-rms))
    np.testing.assert_allclose([float(row[1]) for row in listed], np.sort(rms)[::-1], rtol=1e-5)
    assert [row[0] for row in listed if "dead" in row] == ["2"]

    bins = [row for row in rows(ask(stop, "hist hidden1"))[1:] if len(row) > 2]
    assert sum(int(row[2]) for row in bins) == HIDDEN.size


def test_histogram_of_a_gradient(net, ask):
    counts, edges = np.histogram(D_HIDDEN, 5)
    listed = rows(ask(net, "hist hidden1 -g -b 5"))[1:]
    assert [int(row[2]) for row in listed] == list(counts)
    np.testing.assert_allclose([float(row[0]) for row in listed], edges[:-1], atol=1e-5)


def test_listing(net, ask):
    every = names(ask(net, "lt"))
    relu, back = of_type(net, "Relu"), of_type(net, "ReluGrad")
    assert every.index(relu) < every.index("hidden1") < every.index("out") < every.index(back)
    assert names(ask(net, "lt -r")) == every[::-1]
    assert names(ask(net, "lt -s tensor_name")) == sorted(every)
    assert names(ask(net, "lt -t Relu")) == [relu, back]
    assert names(ask(net, r"lt -n hidden\d$")) == ["hidden1"]
    assert {row[2] for row in rows(ask(net, "lt -f wide"))} == {"(64, 4)"}
    assert ask(net, "lt -f has_inf_or_nan").startswith("0 of ")


def test_iterations(faulty, ask):
    name = of_type(faulty, "Sin")
    third = float(ask(faulty, f"pt {name}[0] -n 2").split()[-1])
    assert third == pytest.approx(np.sin(np.sin(np.sin(1))), rel=1e-6)
    assert "from 0 to 2" in ask(faulty, f"pt {name} -n 3")


def test_why(faulty, ask):
    assert "stops gradients" in ask(faulty, "why cut")
    assert "stops gradients" in ask(faulty, "grad cut")
    assert re.search(r"all zeros.*\n.*\(Relu\)", ask(faulty, "why off"))
    assert "0 NaN and 1 Inf" in ask(faulty, "why root")
    assert "backward pass" in ask(faulty, f"grad {of_type(faulty, 'SqrtGrad')}")


def test_the_heading_shows_where_a_nan_began(faulty, ask):
    origin = first_non_finite(faulty.snapshot)
    heading = ask(replace(faulty, origin=origin, passed_filter="has_inf_or_nan"))
    assert str(origin) in heading
    assert "| loss = tf.reduce_sum(tf.sqrt(root)" in heading
    assert re.search(r"\n\S+ +SqrtGrad +\(2,\)", heading)


def test_names_stay_text(net, ask):
    assert "warning  dead-neurons  [red]a\\x1b[2J" in ask(net, "check")


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("pt hiden1", "nearest names are 'hidden1'"),
        ("neuron hidden1", "nearest names are 'neurons'"),
        ("pt", "Missing argument"),
        ("pt 'hidden1", "not closed"),
        ("pt hidden1[99]", "does not fit"),
        ("pt hidden1[a]", "cannot be read"),
        ("pt hidden1 -k update", "has no update"),
        ("pt hidden1 -n 1", "only one value"),
        ("pf hidden1", "was not fed"),
        ("lt -n (", "regular expression"),
        ("lt -f broken", "ZeroDivisionError"),
        ("run -f nan", "No filter is named"),
        ("run -t 0", "not in the range"),
        ("eval 1/0", "ZeroDivisionError"),
        ("eval `hidden1", "not closed"),
        ("eval __import__('sys').exit()", "does not end the script"),
        ("eval __import__('signal').default_int_handler(2, None)", "Interrupted"),
    ],
)
def test_no_error_ends_the_prompt(net, ask, line, complaint):
    assert complaint in ask(net, line)


@pytest.mark.parametrize(
    ("line", "resume"),
    [
        ("r", Resume()),
        ("run -t 5 -n", Resume(5, captures=False)),
        ("run -f wide", Resume(until="wide")),
    ],
)
def test_run(monkeypatch, line, resume):
    monkeypatch.setattr("sys.stdin", io.StringIO(line))
    assert Prompt().interact(stop_at(None)) == resume


@pytest.mark.parametrize("line", ["", "exit", "quit"])
def test_exit(monkeypatch, line):
    monkeypatch.setattr("sys.stdin", io.StringIO(line))
    with pytest.raises(SystemExit, match="0"):
        Prompt().interact(stop_at(None))


def test_a_step_that_was_not_captured(ask):
    assert "not captured" in ask(stop_at(None), "lt")


def test_every_command_has_help(ask):
    listed = re.split(r"[\s,]+", ask(stop_at(None), "help"))
    for name in commands.commands:
        assert name in listed
        assert ask(stop_at(None), f"{name} -h") == ask(stop_at(None), f"help {name}")


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("neu", "neurons"), ("ev `hidden1/k", "hidden1/kernel"), ("run -f has", "has_inf_or_nan")],
)
def test_completion(net, typed, offered):
    assert offered in [
        each.text for each in Names(View(net)).get_completions(Document(typed), None)
    ]
