"""A process that is killed, stopped or restarted, and a disk that fails under it."""

import random
import signal
import time

import pytest

import gradsight as gs
from gradsight._store import layout
from gradsight._store.overview import extremes
from gradsight._store.reader import Reader
from tests.faults import jobs

pytestmark = pytest.mark.slow


def whole_steps(dir, **options):
    """The run's steps, having seen that each has every row once, with its own numbers."""
    table = Reader(dir, **options).read(["mean", "value"]).to_pandas()
    steps = sorted(set(table.step))
    series = [*jobs.SERIES, ("loss", "scalar"), ("", "step")]
    found = sorted(zip(table.step, table.name, table.kind, strict=True))
    assert found == sorted((step, *each) for step in steps for each in series)
    numbers = table[table.kind != "step"]
    assert numbers["mean"].fillna(numbers.value).tolist() == numbers.step.tolist()
    return steps


def kill(child, after):
    """The steps that it had done, each with its age at the kill."""
    first = child.hear()
    time.sleep(after)
    child.process.kill()
    now = time.monotonic()
    return {step: now - then for step, then in [first, *child.wait()]}


def gaps(dir):
    return Reader(dir).description().gaps


def test_a_kill_loses_at_most_two_seconds(start, tmp_path):
    ages = kill(start(jobs.train, tmp_path, False), after=3)
    steps = whole_steps(tmp_path)
    assert steps == list(range(len(steps)))
    assert {step for step, age in ages.items() if age > 2} <= set(steps)


def test_a_job_killed_at_random_and_resumed_reads_as_one_run(start, tmp_path):
    moments, first = random.Random(0), 0
    for _ in range(8):
        kill(start(jobs.train, tmp_path, True, first), after=moments.uniform(0.05, 0.4))
        steps = whole_steps(tmp_path)
        assert steps == list(range(max(len(steps), first + 1)))
        assert gs.load(tmp_path).tensor("a/w", "weight", steps[-1]).mean() == steps[-1]
        first = max(steps[-1] - 2, 0)  # its checkpoint is a little older
    assert len(layout.sources(tmp_path)) == 8


def test_a_rerun_from_step_0_does_not_inherit_the_old_tail(start, tmp_path):
    kill(start(jobs.train, tmp_path, True, 1000), after=0.1)
    kill(start(jobs.train, tmp_path), after=0)
    assert whole_steps(tmp_path) == whole_steps(tmp_path, attempt=1)
    assert whole_steps(tmp_path, attempt=0)[0] == 1000


@pytest.mark.parametrize(
    "place",
    [
        "before its rows are synced",
        "between its rollups",
        "before any source is removed",
        "between two sources",
    ],
)
def test_a_kill_in_a_merge_leaves_every_row_once(start, tmp_path, place):
    child = start(jobs.die_in_a_merge, tmp_path, place)
    flushed = child.wait()
    assert child.process.exitcode == -signal.SIGKILL
    steps = whole_steps(tmp_path)
    assert steps in (flushed, [*flushed, len(flushed)])
    assert extremes(Reader(tmp_path), ["weight"], None, None, 1)["top"].to_pylist() == [
        pytest.approx(steps[-1])
    ]


@pytest.mark.parametrize(
    ("how", "error"),
    [
        ("an exception", "ZeroDivisionError"),
        ("sys.exit", "SystemExit"),
        ("Ctrl-C", "KeyboardInterrupt"),
        ("Ctrl-C in flush", "KeyboardInterrupt"),
        ("Ctrl-C in close", "KeyboardInterrupt"),
    ],
)
def test_an_exception_or_ctrl_c_loses_nothing(start, tmp_path, how, error):
    assert start(jobs.be_stopped, tmp_path, how).wait() == [error]
    assert whole_steps(tmp_path) == list(range(10))
    assert Reader(tmp_path).description().closed


def test_a_reader_beside_a_writing_process_never_sees_half_a_step(start, tmp_path):
    child = start(jobs.train, tmp_path)
    child.hear()
    seen = []
    while len(seen) < 150:
        before, seen = len(seen), whole_steps(tmp_path)
        assert seen == list(range(max(len(seen), before)))
        assert child.process.is_alive()


@pytest.mark.parametrize("most_bytes", [0, 2000], ids=["no room", "room for all but the rows"])
def test_a_full_disk_gives_one_warning_and_a_gap_and_leaves_no_litter(start, tmp_path, most_bytes):
    [[warning]] = start(jobs.fill_the_disk, tmp_path, most_bytes).wait()
    assert "File too large" in warning
    assert whole_steps(tmp_path, optimizer="adam") == [0, 1, 2, 6, 7, 8]
    assert gaps(tmp_path) == [[3, 5], [103, 105]]
    assert not list(tmp_path.rglob("*.tmp"))
    assert len(list(tmp_path.glob("tensors/*"))) == 2 * len(whole_steps(tmp_path))


@pytest.mark.parametrize("call", ["exists", "replace"])
def test_a_disk_that_hangs_neither_holds_up_training_nor_fills_memory(start, tmp_path, call):
    held, [warning] = start(jobs.stall_the_disk, tmp_path, call).wait()
    assert held < 4 * 2**20  # of 64 MB that were offered
    assert "too slow" in warning
    [[first, last]] = gaps(tmp_path)
    assert (whole_steps(tmp_path), last) == ([*range(first), 202], 201)


@pytest.mark.parametrize(("how", "gap"), [("deleted", [0, 2]), ("away", [3, 5]), ("stale", [3, 5])])
def test_a_vanished_folder_gives_one_warning_and_a_gap(start, tmp_path, how, gap):
    run = tmp_path / "run"
    [[warning]] = start(jobs.lose_the_folder, run, how).wait()
    assert str(run) in warning
    assert gaps(run) == [gap]
    assert whole_steps(run) == [step for step in range(9) if not gap[0] <= step <= gap[1]]


def test_a_resumed_job_closes_the_gap_that_it_records_again(start, tmp_path):
    start(jobs.lose_the_folder, tmp_path / "run", "away").wait()
    kill(start(jobs.train, tmp_path / "run", True, 5), after=0)
    assert gaps(tmp_path / "run") == [[3, 4]]


def test_a_forked_process_writes_nothing(start, tmp_path):
    assert start(jobs.flush_in_a_fork, tmp_path).wait() == [(0, 0)]
    assert whole_steps(tmp_path) == [0]
