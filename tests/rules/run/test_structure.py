"""The rules on structure and neurons, each on a fault and on its nearest healthy likeness."""

from functools import partial
from itertools import pairwise

import numpy as np
import pytest

from gradsight._adapters.stored_facts import read_facts
from gradsight._core.launch import Launch
from gradsight._rules.codes.saturated_neurons import _slope
from gradsight._rules.evidence.run.history import History
from gradsight._rules.registry import all_rules
from gradsight._store.reader import Reader
from tests.synthetic import Recording

STRUCTURAL = (
    "shape-broadcast", "output-loss-mismatch", "replica-drift", "identical-neurons", "no-gradient",
    "not-updated", "unscaled-inputs", "linear-stack", "dead-neurons", "saturated-neurons",
)  # fmt: skip
RULES = {code: all_rules()[code].for_run[0].apply for code in STRUCTURAL}

FUNCTIONS = {
    "linear": lambda x: x,
    "relu": lambda x: x.clip(0),
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "softmax": lambda x: np.exp(x) / np.exp(x).sum(axis=-1, keepdims=True),
}


def history_of(dir, tensors, facts, steps=12, loss=lambda step: 1 - step / 50, **scalars):
    with Recording(dir) as recording:
        for name, its_facts in {"": {"framework": "keras"}, **facts}.items():
            recording.recorder.describe(name, **its_facts)
        for step in range(steps):
            drawn = tensors(step, np.random.default_rng(step))
            recording.step(drawn, loss=loss(step), **scalars)
    reader = Reader(dir, "adam")
    return History(reader, reader.description(), read_facts(reader.description().facts))


def findings_of(history):
    return [finding for rule in RULES.values() for finding in rule(history)]


@pytest.fixture
def judge(tmp_path):
    def judge(tensors, facts, **options):
        found = findings_of(history_of(tmp_path, tensors, facts, **options))
        return [(each.severity, each.code, each.name) for each in found]

    return judge


def network(functions=("relu", "linear"), widths=(6, 8, 3), scale=1, gain=1, bias=0, change=None):
    """Dense layers `l0`, `l1`... with a true forward pass, and their facts."""
    names = [f"l{index}" for index in range(len(functions))]
    shapes = list(pairwise(widths))
    draw = np.random.default_rng(100).normal
    kernels = [gain * draw(size=shape) / np.sqrt(shape[0]) for shape in shapes]
    facts = {}
    for name, source, function in zip(names, [":input", *names], functions, strict=False):
        facts[name] = {"type": "Dense", "activation": function, "inputs": [source]}
        facts[f"{name}/kernel"] = {"layer": name}

    def tensors(step, random):
        x = scale * random.normal(size=(16, widths[0]))
        found = {(":input", "activation"): x}
        for name, function, kernel in zip(names, functions, kernels, strict=True):
            x = FUNCTIONS[function](x @ kernel + bias)
            found[f"{name}/kernel", "weight"] = kernel + step * 1e-3
            found[f"{name}/kernel", "weight_grad"] = random.normal(size=kernel.shape)
            found[f"{name}/kernel", "update"] = np.full(kernel.shape, 1e-3)
            found[name, "activation"] = x
            found[name, "activation_grad"] = random.normal(size=x.shape)
        found |= change(step, random, found) if change else {}
        return {key: values for key, values in found.items() if values is not None}

    return tensors, facts


def test_a_sound_network_has_no_finding(judge):
    assert judge(*network()) == []


def test_few_steps_are_said_to_be_few(tmp_path):
    history = history_of(tmp_path, *network(), steps=3)
    assert findings_of(history) == []
    assert "no-gradient: needs 8 recorded steps" in history.unchecked


@pytest.mark.parametrize(
    ("gradient", "is_fault"),
    [
        (lambda step, weight, data: None, True),
        (lambda step, weight, data: 0 * data, True),
        (lambda step, weight, data: (0.02 * weight).astype(np.float32), True),
        (lambda step, weight, data: 0.02 * np.sign(weight), True),
        (lambda step, weight, data: weight + 1e-3 * data, False),
        (lambda step, weight, data: data * (step > 1), False),  # as LoRA's A
        (lambda step, weight, data: 1e-12 * data, False),
    ],
)
def test_no_gradient(judge, gradient, is_fault):
    def change(step, _, found):
        weight, data = (found["l0/kernel", kind] for kind in ("weight", "weight_grad"))
        return {("l0/kernel", "weight_grad"): gradient(step, weight, data)}

    assert judge(*network(change=change)) == [("error", "no-gradient", "l0/kernel")] * is_fault


@pytest.mark.parametrize(
    ("weight", "hint"),
    [
        ("l0/kernel", "The next weight that gets one is 'l1/kernel'."),
        ("spare/kernel", "No output of 'spare' was recorded, so check that it is called."),
        ("cell/kernel", "got no gradient at every recorded step."),  # it has only states
    ],
)
def test_no_gradient_says_where_to_look(tmp_path, weight, hint):
    def change(step, _, found):
        own = {(weight, "weight"): found["l0/kernel", "weight"], (weight, "weight_grad"): None}
        return own | {("cell", "state"): np.ones((2, 3, 4))}

    tensors, facts = network(change=change)
    facts[weight] = {"layer": weight.partition("/")[0]}
    [finding] = RULES["no-gradient"](history_of(tmp_path, tensors, facts))
    assert finding.message.endswith(hint)


def test_a_variable_that_a_graph_cuts_off_has_no_gradient(judge):
    tensors, facts = network()
    facts["early"] = {"held": False, "cut_off": True}
    assert judge(tensors, facts) == [("error", "no-gradient", "early")]


def test_a_bias_that_cancels_needs_no_gradient(judge):
    idle = {("l0/bias", kind): np.zeros(8) for kind in ("weight", "weight_grad", "update")}
    tensors, facts = network(change=lambda *_: idle)
    assert judge(tensors, facts | {"l0/bias": {"layer": "l0"}}) == []


@pytest.mark.parametrize(
    ("size", "update", "rate", "facts", "is_fault"),
    [
        (1, 0, 0.01, {"held": False}, True),
        (1, 0, 0.0, {}, True),
        (1, 0.01, 0.01, {}, True),  # put back at each step
        (1e-9, 0, 0.01, {}, False),  # lost to rounding
        (1, 0, 0.01, {"restricted": True}, False),
    ],
)
def test_not_updated(judge, size, update, rate, facts, is_fault):
    weight = np.linspace(-0.3, 0.3, 48).reshape(6, 8)
    still = {"weight": weight, "weight_grad": size * np.cos(9 * weight), "update": update * weight}
    tensors, known = network(change=lambda *_: {("l0/kernel", k): v for k, v in still.items()})
    known["l0/kernel"] |= facts
    found = judge(tensors, known, learning_rate=rate)
    assert found == [("error", "not-updated", "l0/kernel")] * is_fault


@pytest.mark.parametrize(("layer", "is_fault"), [("l0", True), ("target_network", False)])
def test_a_weight_left_out_counts_if_the_loss_depends_on_it(judge, layer, is_fault):
    tensors, facts = network()
    found = judge(tensors, facts | {"left": {"layer": layer, "held": False}})
    assert found == [("error", "not-updated", "left")] * is_fault


@pytest.mark.parametrize(
    ("targets", "is_fault"),
    [(lambda y: y, True), (lambda y: y[:, None], False), (lambda y: 1, False)],
)
def test_a_squared_error_by_hand_that_broadcasts(judge, targets, is_fault):
    def errors(step):
        output, y = np.random.default_rng(step + 50).normal(size=(2, 16))
        return output[:, None], output[:, None] - targets(y)

    def change(step, *_):
        output, error = errors(step)
        gradient = (2 * error.sum(axis=1, keepdims=True) / error.size).astype(np.float32)
        return {(":output", "activation"): output, (":output", "activation_grad"): gradient}

    found = judge(*network(change=change), loss=lambda step: np.mean(errors(step)[1] ** 2))
    assert found == [("error", "shape-broadcast", ":output")] * is_fault


@pytest.mark.parametrize("shape", [(16,), (16, 1)])
def test_a_graph_op_that_broadcasts(judge, shape):
    def change(_, random, found):
        y = random.normal(size=shape)
        return {(":target", "activation"): y, ("sub", "activation"): found["l1", "activation"] - y}

    tensors, facts = network(widths=(6, 8, 1), change=change)
    facts |= {
        "": {"framework": "tf.compat.v1"},
        "sub": {"type": "Sub", "inputs": ["l1", ":target"]},
    }
    assert judge(tensors, facts) == [("error", "shape-broadcast", "sub")] * (shape == (16,))


ONE_HOT, CLASSES = np.eye(3)[np.arange(16) % 3], np.arange(16) % 3


@pytest.mark.parametrize(
    ("function", "loss", "from_logits", "targets", "is_fault"),
    [
        ("softmax", "categorical_crossentropy", False, ONE_HOT, False),
        ("softmax", "categorical_crossentropy", True, ONE_HOT, True),
        ("softmax", "categorical_crossentropy", False, 1 - ONE_HOT, True),
        ("linear", "categorical_crossentropy", False, ONE_HOT, True),
        ("linear", "sparse_categorical_crossentropy", True, CLASSES, False),
        ("linear", "sparse_categorical_crossentropy", True, CLASSES + 1, True),
        ("linear", "sparse_categorical_crossentropy", True, CLASSES / 3, True),
        ("sigmoid", "binary_crossentropy", False, 2 * ONE_HOT - 1, True),
        ("sigmoid", "mean_squared_error", False, 50 * ONE_HOT, True),
        ("sigmoid", "mean_squared_error", False, ONE_HOT, False),
    ],
)
def test_heads(judge, function, loss, from_logits, targets, is_fault):
    labels = {(":target", "activation"): targets}
    tensors, facts = network(("relu", function), change=lambda *_: labels)
    facts[":target"] = {"loss": loss, "from_logits": from_logits, "inputs": ["l1"]}
    assert judge(tensors, facts) == [("error", "output-loss-mismatch", "l1")] * is_fault


def test_a_softmax_over_one_unit_needs_no_known_loss(judge):
    found = judge(*network(("relu", "softmax"), (6, 8, 1)))
    assert found == [("error", "output-loss-mismatch", "l1")]


@pytest.mark.parametrize(
    ("scale", "gain", "kind", "is_fault"),
    [
        (100, 1, "Dense", True),
        (1e-3, 1, "Dense", True),
        (8, 1, "Dense", False),
        (100, 0.01, "Dense", False),
        (100, 1, "Embedding", False),
    ],
)
def test_unscaled_inputs(judge, scale, gain, kind, is_fault):
    tensors, facts = network(scale=scale, gain=gain)
    facts["l0"]["type"] = kind
    assert judge(tensors, facts) == [("warning", "unscaled-inputs", ":input")] * is_fault


@pytest.mark.parametrize("stays_equal", [True, False])
def test_a_constant_start_is_a_fault_only_if_neurons_stay_equal(judge, stays_equal):
    def change(step, _, found):
        equal = {("l0", "activation"): found["l0", "activation"][:, :1].repeat(8, axis=1)}
        constant = {("l0/kernel", "weight"): np.full((6, 8), step / 10)}
        return constant | (equal if stays_equal or step == 0 else {})

    found = judge(*network(change=change))
    assert found == [("error", "identical-neurons", "l0/kernel")] * stays_equal


@pytest.mark.parametrize(
    ("functions", "widths", "severities"),
    [
        (("linear", "linear"), (6, 8, 3), ["warning"]),
        (("linear", "linear"), (6, 2, 6), []),  # a bottleneck
        (("linear", "relu", "linear"), (6, 8, 8, 3), ["note"]),
    ],
)
def test_linear_stack(judge, functions, widths, severities):
    found = judge(*network(functions, widths))
    assert found == [(severity, "linear-stack", "l0") for severity in severities]


@pytest.mark.parametrize(("bias", "found"), [(0, []), (-9, [("warning", "dead-neurons", "l0")])])
def test_a_relu_that_pytorch_applies_between_modules(judge, bias, found):
    def change(_, __, tensors):
        is_on = tensors["l0", "activation"] > 0
        return {("l0", "activation_grad"): tensors["l0", "activation_grad"] * is_on}

    tensors, facts = network(("linear", "linear"), bias=bias, change=change)
    facts["l0"] = {"type": "Linear", "then": "relu", "inputs": [":input"]}
    assert judge(tensors, facts) == found


def test_dead_neurons_are_dated(tmp_path):
    def change(step, _, found):
        return {("l0", "activation"): found["l0", "activation"] * (step < 5)}

    history = history_of(tmp_path, *network(change=change), steps=24, loss=lambda _: np.log(3))
    (found,) = findings_of(history)
    assert (found.severity, found.code, found.name, found.step) == (
        "error",
        "dead-neurons",
        "l0",
        5,
    )
    assert "8 of the 8" in found.message


@pytest.mark.parametrize("function", ["tanh", "sigmoid"])
@pytest.mark.parametrize("gain", [1, 30])
def test_saturated_neurons(judge, function, gain):
    found = judge(*network((function, "linear"), gain=gain))
    assert found == [("warning", "saturated-neurons", "l0")] * (gain > 1)


@pytest.mark.parametrize("function", ["tanh", "sigmoid"])
@pytest.mark.parametrize(("mean", "deviation"), [(0, 1), (0, 10), (3, 1), (-5, 4)])
def test_the_slope_from_inputs_agrees_with_that_from_outputs(function, mean, deviation):
    x = np.random.default_rng(0).normal(mean, deviation, (100_000, 1))
    moments = [(v.mean(axis=0), np.sqrt((v**2).mean(axis=0))) for v in (x, FUNCTIONS[function](x))]
    expected = _slope(function, False, *moments[1])
    assert _slope(function, True, *moments[0]) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(("since", "sharded"), [(0, False), (4, False), (99, False), (0, True)])
def test_replica_drift(tmp_path, monkeypatch, since, sharded):
    for rank in range(2):
        monkeypatch.setattr("tests.synthetic.Launch", partial(Launch, rank, 2, "job"))

        def change(step, _, found, rank=rank):
            shift = 0.01 * rank * (step >= since)
            return {("l1/kernel", "weight"): found["l1/kernel", "weight"] + shift}

        tensors, facts = network(change=change)
        facts["l1/kernel"]["sharded"] = sharded
        history = history_of(tmp_path, tensors, facts)
    found = [(each.name, each.step) for each in RULES["replica-drift"](history)]
    assert found == [("l1/kernel", since)] * (since < 12 and not sharded)
