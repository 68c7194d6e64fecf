"""The rules on how training moves, on real trainings in NumPy and on written-out curves."""

from itertools import pairwise

import numpy as np
import pytest

import gradsight as gs
from tests.synthetic import Recording, states

pytestmark = pytest.mark.filterwarnings("ignore:gradsight. training went non-finite")

ACTIVATIONS = {
    "tanh": (np.tanh, lambda y: 1 - y * y),
    "relu": (lambda x: x.clip(0), lambda y: y > 0),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), lambda y: y * (1 - y)),
}


def train(dir, rate=0.1, steps=40, depth=1, activation="tanh", gain=1.0, **faults):
    """A dense network fits a smooth function by SGD."""
    random, (forward, slope) = np.random.default_rng(0), ACTIVATIONS[activation]
    sizes = [4, *[12] * depth, 1]
    names = [*(f"hidden{i}" for i in range(depth)), "out"]
    weights, piles = {}, {}
    for name, (n, m) in zip(names, pairwise(sizes), strict=True):
        weights[f"{name}/kernel"] = random.normal(0, gain / np.sqrt(n), (n, m))
        weights[f"{name}/bias"] = np.zeros(m)
    with Recording(dir) as run, np.errstate(all="ignore"):
        run.recorder.describe("", framework=faults.get("framework", "tensorflow"))
        run.recorder.describe(":optimizer:adam", weight_decay=faults.get("decay", 0) / rate)
        for name in weights:
            run.recorder.describe(name, layer=name.partition("/")[0])
        for step in range(steps):
            x = random.normal(size=(64, 4))
            y = np.tanh(x[:, :1] - x[:, 1:2])
            y = random.permutation(y) if faults.get("shuffled") else y
            x[0, 0] = np.nan if step == faults.get("nan_at") else x[0, 0]
            tensors, values = {(":input", "activation"): x}, [x]
            for name in names:
                z = values[-1] @ weights[f"{name}/kernel"] + weights[f"{name}/bias"]
                values.append(z if name == "out" else forward(z))
                tensors[name, "activation"] = values[-1]
            tensors |= {(":output", "activation"): values[-1], (":target", "activation"): y}
            loss, back = np.mean((values[-1] - y) ** 2), 2 * (values[-1] - y) / len(y)
            gradients = {}
            for place, name in reversed(list(enumerate(names))):
                tensors[name, "activation_grad"] = back
                back = back if name == "out" else back * slope(values[place + 1])
                gradients[f"{name}/kernel"] = values[place].T @ back
                gradients[f"{name}/bias"] = back.sum(axis=0)
                back = back @ weights[f"{name}/kernel"].T
            for name, weight in weights.items():
                gradient = gradients[name] + 2 * faults.get("l2", 0) * weight
                loss += faults.get("l2", 0) * np.sum(weight**2)
                if faults.get("piled"):
                    gradient = piles[name] = gradient + piles.get(name, 0)
                update = -rate * gradient - faults.get("decay", 0) * weight
                tensors |= {(name, "weight"): weight, (name, "weight_grad"): gradient}
                tensors[name, "update"], weights[name] = update, weight + update
            warmth = min(1, (step + 1) / faults.get("warm_up", 1))
            run.step(tensors, loss=loss, learning_rate=rate * warmth)
    return diagnosed(dir)


def diagnosed(dir, **options):
    report = gs.diagnose(dir, **options)
    assert not [reason for reason in report.unchecked if "the rule failed" in reason]
    return report


def serious(report):
    return [finding.code for finding in report.findings if finding.severity != "note"]


def curves(dir, losses, **others):
    with Recording(dir) as run:
        for step, loss in enumerate(losses):
            run.step(loss=loss, **{name: values[step] for name, values in others.items()})
    return diagnosed(dir)


@pytest.mark.parametrize(
    ("code", "fault"),
    [
        ("wrong-direction", {"rate": -0.01}),
        ("wrong-direction", {"rate": -0.5}),
        ("learning-rate-high", {"rate": 3}),
        ("learning-rate-high", {"rate": 1e4}),
        ("learning-rate-low", {"rate": 1e-6}),
        ("penalty-dominates", {"l2": 1}),
        ("penalty-dominates", {"rate": 0.01, "decay": 0.1}),
        ("exploding-gradients", {"depth": 6, "activation": "relu", "gain": 5}),
        ("vanishing-gradients", {"depth": 7, "activation": "sigmoid"}),
        ("stalled", {"shuffled": True, "steps": 150}),
        ("non-finite", {"nan_at": 30}),
    ],
)
def test_the_cause_is_the_only_serious_finding(tmp_path, code, fault):
    report = train(tmp_path, **fault)
    assert serious(report) == [code]
    assert not report.ok


@pytest.mark.parametrize("options", [{}, {"l2": 1e-3}, {"depth": 4, "activation": "relu"}])
def test_a_healthy_run_gets_notes_at_most(tmp_path, options):
    assert serious(train(tmp_path, **options)) == []


def test_a_slow_start_that_is_cut_short_has_not_stalled(tmp_path):
    report = train(tmp_path, rate=1e-3, steps=24)
    assert [finding.code for finding in report.findings] == ["stopped-early"]


def test_a_warm_up_is_not_a_low_rate(tmp_path):
    report = train(tmp_path, rate=1e-6, warm_up=1000)
    assert serious(report) == []
    assert "learning-rate-low: the rate is still warming up" in report.unchecked


def test_a_cause_mentions_the_nan_that_it_led_to(tmp_path):
    assert "explains non-finite" in train(tmp_path, rate=1e4).findings[0].message
    assert "non-finite" in serious(diagnosed(tmp_path, ignore="learning-rate-high"))


def test_bad_data_is_named_with_its_step(tmp_path):
    first = train(tmp_path, nan_at=30).findings[0]
    assert (first.name, first.step) == (":input", 30)


def test_fixes_speak_the_framework(tmp_path):
    assert " lr=" in train(tmp_path, rate=3, framework="torch").findings[0].fix


def test_a_gradient_beyond_what_one_batch_gives_is_stale(tmp_path):
    with Recording(tmp_path) as run:
        run.recorder.describe("out/kernel", layer="out")
        run.recorder.describe("out/bias", layer="out")
        for step in range(12):
            tensors = {
                ("out/kernel", "weight"): np.eye(2),
                ("out/bias", "weight"): np.zeros(2),
                ("out/bias", "weight_grad"): np.full(2, 4.0 * (step + 1)),
                ("out", "activation_grad"): np.ones((4, 2)),
            }
            run.step(tensors, loss=1)
    first = diagnosed(tmp_path).findings[0]
    assert (first.code, first.name, first.step) == ("stale-gradients", "out/bias", 2)


@pytest.mark.parametrize(("left", "codes"), [(0.3, ["stale-gradients"]), (0, [])])
def test_a_leftover_gradient_is_stale_unless_it_is_zero(tmp_path, left, codes):
    with Recording(tmp_path) as run:
        for _ in range(5):
            run.step({("w", "weight"): [1.0]}, loss=1, leftover_gradient=left)
    assert serious(diagnosed(tmp_path)) == codes


def test_one_nan_is_found_among_steps_that_other_rules_pass_over(tmp_path):
    with Recording(tmp_path) as run:
        for step in range(500):
            gradient = [np.nan if step == 333 else 1.0]
            tensors = {(name, "activation"): [1.0] for name in "abc"}
            tensors |= {(name, "activation_grad"): gradient for name in "ab"}
            run.step(tensors, loss=1 / (step + 1))
    first = diagnosed(tmp_path).findings[0]
    assert (first.code, first.name, first.step) == ("non-finite", "b", 333)


@pytest.mark.parametrize(("skips", "codes"), [({3, 20}, []), (range(5, 40), ["non-finite"])])
def test_masks_and_skipped_steps_are_fine_while_scaling_recovers(tmp_path, skips, codes):
    with Recording(tmp_path) as run:
        for step in range(40):
            tensors = {
                ("scores", "activation"): [0, -np.inf],
                ("w", "weight_grad"): [np.inf if step in skips else 1.0],
            }
            run.step(tensors, loss=1 / (step + 1), skipped=float(step in skips))
    assert serious(diagnosed(tmp_path)) == codes


@pytest.mark.parametrize(
    ("factor", "codes"), [(1.5, ["exploding-gradients"]), (0.5, ["vanishing-gradients"]), (1, [])]
)
def test_gradients_through_time(tmp_path, factor, codes):
    with Recording(tmp_path) as run:
        for _ in range(24):
            run.step({("rnn", "state_grad"): states(factor ** np.arange(30)[::-1])}, loss=1)
    report = diagnosed(tmp_path)
    assert serious(report) == codes
    assert [finding.name for finding in report.findings if finding.code in codes] == ["rnn"] * len(
        codes
    )


def test_rivals_may_have_flat_losses(tmp_path):
    with Recording(tmp_path) as run:
        for _ in range(30):
            run.step(optimizer="critic", loss=1.38)
            run.step(optimizer="generator", loss=0.69)
    assert diagnosed(tmp_path).findings == []


def test_only_a_loss_that_still_falls_has_stopped_early(tmp_path):
    falling = curves(tmp_path / "a", np.linspace(2, 1, 40))
    assert [(f.code, f.severity) for f in falling.findings] == [("stopped-early", "note")]
    assert curves(tmp_path / "b", 0.1 + 0.7 ** np.arange(40)).findings == []


@pytest.mark.parametrize("name", ["val_loss", "loss/validation"])
def test_overfitting_begins_at_the_best_validation_loss(tmp_path, name):
    steps = np.arange(40)
    report = curves(tmp_path, 0.8**steps, **{name: 0.5 + (steps - 15) ** 2 / 500})
    assert [(f.code, f.step) for f in report.findings] == [("overfitting", 15)]


def test_a_short_run_is_not_called_healthy(tmp_path):
    report = train(tmp_path, steps=2)
    assert "2 steps are too few" in str(report)
    assert not str(report).startswith("No findings.")
