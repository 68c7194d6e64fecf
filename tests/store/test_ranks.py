"""Several ranks in one run: how they find each other, and the merged view against NumPy."""

import json

import numpy as np
import pytest

import gradsight as gs
from gradsight._adapters import launchers
from gradsight._api.outputs import Outputs
from gradsight._core.launch import Launch
from gradsight._export import csv
from gradsight._export.layer_table import layer_table
from gradsight._recording.recorder import Recorder
from gradsight._recording.schedule import Schedule
from gradsight._recording.selection import Selection
from gradsight._stats.moments import Moments
from gradsight._store import layout
from gradsight._store.reader import Reader
from gradsight._store.rows import STATISTICS
from tests.synthetic import Recording

pytestmark = pytest.mark.filterwarnings("ignore:.*already holds a run", "ignore:.*went non-finite")


class Rank(Recording):
    def __init__(self, dir, rank, size=2, *, restart=0, known=True, events=False, **selection):
        self.launch = Launch(rank, size, "abc", restart)
        self.known = known
        self.recorder = Recorder(Schedule(1), Selection(**selection), None)
        self.recorder.open(
            lambda _: dir,
            lambda: self.launch if self.known else Launch(),
            Outputs(events, None, None).sinks,
        )
        self.next_steps = {}


def train(*ranks, steps=1):
    for rank in ranks:
        with rank:
            rank.known = True
            for _ in range(steps):
                rank.step({("a", "activation"): [1.0]}, loss=rank.launch.rank)


@pytest.mark.parametrize(
    "parts",
    [
        [[1.0, 2.0, 0.0], [5.0], [-3.0, 0.0]],
        [[np.nan, np.inf], [1.0, 3.0], []],
        [[np.nan], [np.inf], []],
        [[0.1] * 3, [0.1] * 7, [0.1]],
        [[1e200, -1e200], [3e200], [0.0]],
        [[1e-200], [3e-200], [4e-200]],
        [[1e9 + 1, 1e9 + 2], [1e9 + 4], [1e9]],
    ],
)
def test_pooled_statistics_are_those_of_all_elements(tmp_path, parts):
    for number, part in enumerate(parts):
        with Rank(tmp_path, number, 3) as rank:
            rank.recorder.describe("w", sharded=True)
            rank.step({("a", "activation"): np.reshape(part, (-1, 1)), ("w", "weight"): part})
    expected = Moments.of(np.concatenate(parts))
    found = gs.load(tmp_path).stats()[STATISTICS].to_numpy()
    np.testing.assert_allclose(found, [expected, expected], rtol=1e-12)


def test_two_ranks_read_as_one_process_on_the_whole_batch(tmp_path):
    def tensors(step, rows):
        random = np.random.default_rng(step)
        return {
            ("a", "activation"): random.normal(size=(8, 3)).clip(0)[rows],
            ("rnn", "state_grad"): random.normal(size=(8, 4, 2))[rows],
            ("copy", "weight"): random.normal(size=(3, 2)),
            ("cut", "weight_grad"): random.normal(size=(2, 8))[:, rows],
        }

    options = {"tensors": "*", "elements": "copy[0]"}
    with Recording(tmp_path / "one", **options) as one:
        for step in range(7):
            one.step(tensors(step, np.s_[:]), loss=step + 0.5, rate=0.0)
    for number, rows in enumerate([np.s_[:5], np.s_[5:]]):
        with pytest.MonkeyPatch.context() as patch, Rank(tmp_path / "two", number, **options) as it:
            patch.setattr("gradsight._store.merging.Merger.finish", lambda _: None)
            it.recorder.describe("cut", sharded=True, shard_axis=1)
            for step in range(7):
                it.step(tensors(step, rows), loss=step + number, rate=float(number))
                if step % (2 + number) == 0:  # so that the ranks' files end at different steps
                    it.recorder.flush()
            patch.undo()
            assert len(layout.chunks(tmp_path / "two")[0]) > 1
            if number:
                two = gs.load(tmp_path / "two")
                assert two.stats("a")["count"].tolist() == [24] * 7

    one = gs.load(tmp_path / "one")
    assert (two.steps(), two.names()) == (one.steps(), one.names())
    for read in (
        lambda run: run.stats(),
        lambda run: run.neurons("a", "activation"),
        lambda run: run.timesteps("rnn"),
        lambda run: run.elements("copy"),
        lambda run: run.scalars().sort_values(["step", "name"]),
    ):
        ours, theirs = (read(run).select_dtypes("number") for run in (two, one))
        np.testing.assert_allclose(ours, theirs, rtol=2e-6)
    for name, kind in tensors(0, np.s_[:]):
        np.testing.assert_array_equal(two.tensor(name, kind, 3), one.tensor(name, kind, 3))
        for column in ("edges", "counts"):
            ours, theirs = (run.histograms(name, kind)[column][3] for run in (two, one))
            np.testing.assert_array_equal(ours, theirs)

    assert gs.load(two.dir, rank=1).stats("a")["count"].tolist() == [9] * 7
    rows = Reader(two.dir).read_ranks(["count"], name=["a"], step=[2])
    assert (rows["rank"].to_pylist(), rows["count"].to_pylist()) == ([0, 1], [15, 9])
    assert layer_table(Reader(two.dir)).optimizers[0].scalars == {"loss": 6.5, "rate": 0}
    (path,) = csv.export(Reader(two.dir), tmp_path / "stats.csv")
    assert len(path.read_text().splitlines()) == 1 + 7 * 4


@pytest.mark.parametrize(("losses", "expected"), [("mean", [2.0, 3.0]), ("sum", [4.0])])
def test_a_dead_rank_leaves_the_rest_and_no_part_passes_for_a_whole(tmp_path, losses, expected):
    tensors = {("a", "activation"): [1.0], ("copy", "weight"): [1.0], ("cut", "weight"): [1.0]}
    with Rank(tmp_path, 0) as dead:
        with Rank(tmp_path, 1) as other:
            for rank, steps, loss in [(dead, 1, 1.0), (other, 2, 3.0)]:
                rank.recorder.describe("cut", sharded=True)
                rank.recorder.describe("", rank_losses=losses)
                for _ in range(steps):
                    rank.step(tensors, loss=loss)
                rank.recorder.flush()
        run = gs.load(tmp_path)
        with pytest.warns(gs.GradsightWarning, match="'cut' lack a rank's part at step 1") as told:
            counts = run.stats().groupby("name")["count"].apply(list).to_dict()
            assert run.scalars("loss").value.tolist() == expected
        assert (counts, len(told)) == ({"a": [2, 1], "copy": [1, 1], "cut": [2]}, 1)
        description = Reader(tmp_path).description()
        assert not description.closed
        assert "were not watched: 0." in description.warnings[0]


def test_a_shard_that_two_ranks_hold_counts_once(tmp_path):
    for number in (0, 2, 3):
        with Rank(tmp_path, number, 4, tensors="w") as rank:
            rank.recorder.describe("w", sharded=True, shard=number % 2, shards=2)
            rank.step({("w", "weight"): [number % 2 + 3.0]})
    assert gs.load(tmp_path).stats().norm.tolist() == [5]
    assert gs.load(tmp_path).tensor("w", "weight", 0).tolist() == [3, 4]


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
@pytest.mark.parametrize("earlier", [(0,), (1,), (0, 1)])
def test_a_restart_is_one_new_attempt_whoever_died_and_whoever_is_first(tmp_path, earlier, order):
    train(*(Rank(tmp_path, rank) for rank in earlier), steps=3)
    train(*(Rank(tmp_path, rank) for rank in order), steps=2)
    assert layout.sources(tmp_path) == [*((0, rank) for rank in earlier), (1, 0), (1, 1)]
    assert gs.load(tmp_path).scalars().value.tolist() == [0.5, 0.5]


def test_an_attempt_hides_the_rows_of_a_rank_that_it_lacks(tmp_path):
    train(Rank(tmp_path, 0), Rank(tmp_path, 1))
    train(Rank(tmp_path, 0, 1))
    assert gs.load(tmp_path, rank=1).steps() == []
    assert gs.load(tmp_path, rank=1, attempt=0).steps() == [0]


@pytest.mark.parametrize("dir", [None, "given"])
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_ranks_that_are_known_only_by_the_first_step_still_meet(tmp_path, monkeypatch, dir, order):
    monkeypatch.chdir(tmp_path)
    ranks = [Rank(dir and tmp_path / dir, rank, known=False) for rank in order]
    train(*ranks)
    (run,) = (marker.parent for marker in tmp_path.rglob(layout.MARKER))
    assert [rank.recorder.dir for rank in ranks] == [run, run]
    assert layout.sources(run) == [(0, 0), (0, 1)]


def test_the_default_folder_is_shared_kept_on_restart_and_new_for_a_new_job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for restart in (0, 1, 0):
        train(*(Rank(None, rank, restart=restart) for rank in (1, 0)))
    found = {run.name: len(layout.sources(run)) for run in (tmp_path / "runs").iterdir()}
    assert found == {"job-abc_0": 4, "job-abc_1": 2}


def test_only_rank_0_writes_events(tmp_path):
    train(*(Rank(tmp_path, n, events=tmp_path / f"events{n}") for n in (0, 1)))
    assert [path.name for path in tmp_path.glob("events*")] == ["events0"]


def cluster(role, index):
    tasks = {"chief": ["a"], "worker": ["b", "c"], "evaluator": ["d"]}
    return {"TF_CONFIG": json.dumps({"cluster": tasks, "task": {"type": role, "index": index}})}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"RANK": "1", "WORLD_SIZE": "4"}, (1, 4)),
        ({"RANK": "captain", "WORLD_SIZE": "4"}, (0, 1)),
        ({"RANK": "4", "WORLD_SIZE": "4"}, (0, 1)),
        (cluster("chief", 0), (0, 3)),
        (cluster("worker", 1), (2, 3)),
        (cluster("evaluator", 0), (0, 1)),
        ({"TF_CONFIG": "{"}, (0, 1)),
    ],
)
def test_the_environment_gives_the_rank(monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert launchers.launch(None)[:2] == expected
    assert launchers.launch((5, 6))[:2] == (5, 6)


def test_elements_of_a_shard_are_refused(tmp_path):
    with Rank(tmp_path, 0, elements="w[3]") as rank:
        rank.recorder.announce({"w": (4,)})
        with pytest.warns(gs.GradsightWarning, match="elements= is not recorded .* 'w'"):
            rank.recorder.describe("w", sharded=True)
        rank.step({("w", "weight"): [1.0, 2.0]})
    assert Reader(tmp_path).read_ranks(["element_value"], name=["w"])["element_value"].null_count
