"""Every method of `Run`, against the arrays that were recorded."""

import re
import subprocess
import sys
from pathlib import Path

import duckdb
import numpy as np
import pytest

import gradsight as gs
from gradsight._store.rows import SCHEMA
from tests.synthetic import Recording, network, write_run

FORMAT_PAGE = (Path(__file__).parents[2] / "docs/format.md").read_text()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    dir = tmp_path_factory.mktemp("project") / "runs/a"
    return gs.load(write_run(dir, elements="out/kernel[1:3]", tensors="hidden"))


def test_steps_and_names(run):
    assert run.steps() == [0, 1, 2, 3, 4]
    assert run.names("activation") == [":input", "hidden", "out"]
    assert run.names() == list(dict.fromkeys(name for name, _ in network(0)))
    assert "5 recorded steps, 7 names" in repr(run)


def test_stats_hold_every_tensor_once_in_step_and_forward_order(run):
    stats = run.stats()
    expected = [(step, *series) for step in range(5) for series in network(step)]
    assert list(zip(stats.step, stats.name, stats.kind, strict=True)) == expected
    for row in stats.to_dict("records"):
        x = network(row["step"])[row["name"], row["kind"]]
        found = [row[c] for c in ("count", "mean", "std", "min", "max", "norm", "zeros", "nans")]
        reference = [x.size, x.mean(), x.std(), x.min(), x.max(), np.linalg.norm(x), (x == 0).sum()]
        assert found == pytest.approx([*reference, 0], rel=1e-12)


def test_stats_are_narrowed_by_pattern_and_kind(run):
    stats = run.stats(["*/bias"], "update")
    assert stats.name.tolist() == ["hidden/bias", "out/bias"] * 5
    assert set(stats.kind) == {"update"}


def test_histograms(run):
    histograms = run.histograms("hid*", "activation")
    assert histograms.step.tolist() == run.steps()
    for row in histograms.itertuples():
        x = network(row.step)["hidden", "activation"]
        assert row.counts.tolist() == np.histogram(x, row.edges)[0].tolist()
        assert row.counts.sum() == x.size


def test_neurons(run):
    neurons = run.neurons("hidden", "activation").query("step == 3")
    x = network(3)["hidden", "activation"]
    assert neurons.neuron.tolist() == [0, 1, 2, 3]
    np.testing.assert_allclose(neurons["mean"], x.mean(0), rtol=2**-21)
    np.testing.assert_allclose(neurons.rms, np.sqrt((x * x).mean(0)), rtol=2**-21)
    assert neurons.zeros.tolist() == (x == 0).sum(0).tolist()


def test_elements(run):
    assert run.elements("out/kernel").element.tolist()[:4] == [
        "[1, 0]",
        "[1, 1]",
        "[2, 0]",
        "[2, 1]",
    ]
    curve = run.elements("out/kernel[2, 0]", "update")
    assert curve.value.tolist() == [
        network(step)["out/kernel", "update"][2, 0] for step in range(5)
    ]


def test_scalars(run):
    assert set(run.scalars().name) == {"loss", "learning_rate"}
    assert run.scalars("loss").value.tolist() == [1 / (step + 1) for step in range(5)]


def test_whole_tensors(run):
    for kind in ("activation", "activation_grad"):
        np.testing.assert_array_equal(run.tensor("hidden", kind, 2), network(2)["hidden", kind])


@pytest.mark.parametrize(
    ("ask", "answer"),
    [
        (lambda run: run.names("gradient"), "not a kind"),
        (lambda run: run.stats(kind="gradient"), "not a kind"),
        (lambda run: run.stats("hiden"), "nearest names are 'hidden'"),
        (lambda run: run.stats("hidden", "update"), "has no update. It has 'activation'"),
        (lambda run: run.histograms("*/bias", "weight"), "could mean 'hidden/bias', 'out/bias'"),
        (lambda run: run.neurons("out/bias", "weight"), "has no neurons"),
        (lambda run: run.elements("out/bias"), "Pass elements='out/bias'"),
        (lambda run: run.elements("out/kernel[0, 0]"), "No such element"),
        (lambda run: run.elements("out/kernel[9]"), "does not fit"),
        (lambda run: run.scalars("los"), "nearest names are 'loss'"),
        (lambda run: run.tensor("out", "activation", 0), "Pass tensors='out'"),
        (lambda run: run.tensor("hidden", "activation", 9), "nearest are 4, 3, 2"),
        (lambda run: gs.load(run.dir, optimizer="sgd"), "It has: 'adam'"),
        (lambda run: gs.load(run.dir, attempt=1), "no attempt 1"),
        (lambda run: gs.load(run.dir, rank=1), "no rank 1"),
        (lambda run: gs.load(run.dir / "none"), "no such folder"),
        (lambda run: gs.load(run.dir.parent), "Did you mean .*runs/a"),
    ],
)
def test_a_wrong_request_names_its_cure(run, ask, answer):
    with pytest.raises(gs.GradsightError, match=answer):
        ask(run)


@pytest.mark.parametrize(("text", "answer"), [('{"format": 2}', "Upgrade"), ("{", "damaged")])
def test_an_unknown_format_is_refused(tmp_path, text, answer):
    (tmp_path / "gradsight.json").write_text(text)
    with pytest.raises(gs.GradsightError, match=answer):
        gs.load(tmp_path)


def test_a_run_without_steps_has_empty_tables_with_their_columns(tmp_path, run):
    empty = gs.load(write_run(tmp_path, steps=0))
    assert (empty.steps(), empty.names(), len(empty.stats()), len(empty.scalars())) == (
        [],
        [],
        0,
        0,
    )
    assert list(empty.stats()) == list(run.stats())


@pytest.mark.filterwarnings("ignore:.*went non-finite")
def test_nan_and_inf_survive_the_disk(tmp_path):
    with Recording(tmp_path) as recording:
        recording.step({("a", "activation"): [[np.nan, np.inf], [np.nan, np.nan]]}, loss=-np.inf)
    run = gs.load(tmp_path)
    assert run.stats()[["nans", "infs"]].values.tolist() == [[3, 1]]
    assert run.neurons("a", "activation").rms.isna().tolist() == [True, True]
    assert run.histograms("a", "activation").counts[0].size == 0
    assert run.scalars().value.tolist() == [-np.inf]


def test_two_optimizers_count_apart(tmp_path):
    with Recording(tmp_path, tensors="*") as recording:
        for value, optimizer in enumerate(["critic", "critic", "generator"]):
            recording.step({("../a", "activation"): [float(value)]}, optimizer)
    assert gs.load(tmp_path, optimizer="critic").steps() == [0, 1]
    assert gs.load(tmp_path, optimizer="generator").tensor("../a", "activation", 0) == [2]
    with pytest.raises(gs.GradsightError, match="Choose one"):
        gs.load(tmp_path).tensor("../a", "activation", 0)


def test_the_query_in_the_docs_needs_only_duckdb(run, monkeypatch):
    monkeypatch.chdir(run.dir.parents[1])
    found = duckdb.sql(re.search(r"```sql\n(.*?)```", FORMAT_PAGE, re.DOTALL)[1]).fetchall()
    gradients = [network(step)["hidden", "activation_grad"] for step in range(5)]
    np.testing.assert_allclose(found, list(enumerate(np.sqrt((g * g).mean()) for g in gradients)))


def test_the_docs_name_every_column():
    assert [name for name in SCHEMA.names if f"`{name}`" not in FORMAT_PAGE] == []


@pytest.mark.slow
def test_reading_imports_no_framework(run):
    code = "import sys, gradsight; gradsight.load(sys.argv[1]).stats(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, run.dir], text=True).split()
    assert "pyarrow" in modules
    assert not {"tensorflow", "keras", "torch", "jax"} & set(modules)
