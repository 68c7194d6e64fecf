"""One suite for every adapter and mode, against the float64 reference."""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

import gradsight as gs
from tests.conformance import reference
from tests.conformance.reference import LAYERS, STEPS, X, Y
from tests.conformance.registry import all_modes

MODES = all_modes()


@pytest.fixture(scope="module", params=MODES)
def mode(request):
    return MODES[request.param]


@pytest.fixture(scope="module")
def trained(mode, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    history = mode.train(lambda target: gs.watch(target, dir=folder, every=1, tensors="*"))
    return SimpleNamespace(run=gs.load(folder), history=history)


def expected_at(mode, history, step):
    loss, tensors = reference.training_step(history[step], X[step], Y[step])
    for layer in LAYERS:  # each micro-batch has a mean loss of its own
        tensors[layer, "activation_grad"] = tensors[layer, "activation_grad"] * mode.micro_batches
    if history[step + 1] is not None:
        for name, before in history[step].items():
            tensors[name, "update"] = history[step + 1][name].astype(np.float64) - before
    return loss, {(mode.names.get(name, name), kind): x for (name, kind), x in tensors.items()}


def visible_steps(mode, history):
    steps = [step for step in range(STEPS) if history[step] is not None]
    assert len(steps) >= 2
    return [(step, *expected_at(mode, history, step)) for step in steps]


def assert_close(actual, expected, tolerance, scale=None):
    scale = np.abs(expected).max() if scale is None else scale
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)


def test_every_step_is_recorded_with_its_loss_and_rate(mode, trained):
    assert trained.run.steps() == list(range(STEPS))
    losses = trained.run.scalars("loss")
    assert list(losses.step) == list(range(STEPS))
    for step, loss, _ in visible_steps(mode, trained.history):
        assert_close(losses.value[step], loss, mode.tolerance)
    if losses.optimizer[0] != "manual":
        rates = trained.run.scalars("learning_rate").value
        assert list(rates) == pytest.approx([reference.LEARNING_RATE] * STEPS)


def test_names_are_in_forward_order(mode, trained):
    for kind, names in (("activation_grad", LAYERS), ("weight_grad", reference.INITIAL)):
        wanted = [mode.names.get(name, name) for name in names if not name.endswith("bias")]
        assert [name for name in trained.run.names(kind) if name in wanted] == wanted


def test_tensors_equal_the_reference(mode, trained):
    for step, _, tensors in visible_steps(mode, trained.history):
        for (name, kind), expected in tensors.items():
            tolerance = 1e-6 if kind == "update" else mode.tolerance
            assert_close(trained.run.tensor(name, kind, step), expected, tolerance)


def test_statistics_equal_the_reference(mode, trained):
    stats = trained.run.stats().set_index(["step", "name", "kind"])
    assert stats.index.is_unique
    for step, _, tensors in visible_steps(mode, trained.history):
        for (name, kind), x in tensors.items():
            row = stats.loc[step, name, kind]
            assert (row["count"], row.nans, row.infs) == (x.size, 0, 0)
            assert_close(row.norm, np.linalg.norm(x), mode.tolerance)
            actual = row[["mean", "std", "min", "max"]].to_numpy(float)
            assert_close(actual, [x.mean(), x.std(), x.min(), x.max()], mode.tolerance)


def test_neurons_equal_the_reference(mode, trained):
    for step, _, tensors in visible_steps(mode, trained.history):
        for (name, kind), x in tensors.items():
            if kind.startswith("activation"):
                rows = trained.run.neurons(name, kind).query(f"step == {step}")
                assert_close(rows["mean"], x.mean(axis=0), mode.tolerance, np.abs(x).max())
                assert_close(rows.rms, np.sqrt((x**2).mean(axis=0)), mode.tolerance)
                assert list(rows.zeros) == list((x == 0).sum(axis=0))


def test_watching_changes_nothing_also_when_steps_are_skipped(mode, trained, tmp_path):
    unwatched = mode.train(lambda target: nullcontext())[-1]
    strided = mode.train(lambda target: gs.watch(target, dir=tmp_path, every=3))[-1]
    for name, weight in unwatched.items():
        for watched in (strided, trained.history[-1]):
            assert_close(watched[name], weight, 0 if mode.exact else mode.tolerance)

    run = gs.load(tmp_path)
    assert run.steps() == [0, 3]
    assert_close(run.scalars("loss").value, trained.run.scalars("loss").value, mode.tolerance)
    last, same = (each.stats().query("step == 3") for each in (run, trained.run))
    assert list(last.name) == list(same.name)
    np.testing.assert_allclose(last.norm, same.norm, rtol=10 * mode.tolerance)
