"""Attempts, merges, damage, and a reader beside a writer."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import gradsight as gs
from gradsight._store import layout, merging, rows
from gradsight._store.layout import Chunk, Source
from gradsight._store.reader import Reader
from tests.synthetic import Recording, write_run

TENSORS = {("w", "weight"): [1.0, 2.0]}


def loss_steps(dir, **options):
    return gs.load(dir, **options).scalars("loss").step.tolist()


def unmerged(dir, steps):
    """A run of one file a step, and those files' chunks."""
    write_run(dir, steps=0)
    chunks = [Chunk(Source(0, 0), step, step) for step in range(steps)]
    for step, chunk in enumerate(chunks):
        with layout.publishing(chunk.path(dir)) as path:
            rows.write_table(rows.to_table(chunk, [rows.Entry("adam", step, {"loss": 1.0})]), path)
    return chunks


@pytest.fixture(autouse=True)
def _low_tiers(monkeypatch):
    monkeypatch.setattr(merging, "FAN_IN", 8)


def merge(dir, chunks):
    merger = merging.Merger(dir)
    for chunk in chunks:
        merger.add(chunk, length=1, nbytes=100)


def test_a_new_attempt_hides_earlier_rows_from_its_first_step_and_deletes_nothing(tmp_path):
    write_run(tmp_path, steps=6)
    with pytest.warns(gs.GradsightWarning, match="attempt 1") as caught:
        write_run(tmp_path, steps=2, start_step=3)
    assert len(caught) == 1
    assert loss_steps(tmp_path) == gs.load(tmp_path).steps() == [0, 1, 2, 3, 4]
    assert loss_steps(tmp_path, attempt=0) == [0, 1, 2, 3, 4, 5]
    assert loss_steps(tmp_path, attempt=1) == [3, 4]


def test_an_attempt_without_steps_hides_nothing_and_one_from_the_start_everything(tmp_path):
    write_run(tmp_path, steps=3)
    with pytest.warns(gs.GradsightWarning, match="attempt 1"):
        write_run(tmp_path, steps=0)
    assert loss_steps(tmp_path) == [0, 1, 2]
    with pytest.warns(gs.GradsightWarning, match="attempt 2"), Recording(tmp_path) as recording:
        recording.step(TENSORS, "sgd", loss=1.0)
    assert (loss_steps(tmp_path), gs.load(tmp_path).names()) == ([0], ["w"])


def test_files_merge_in_tiers(tmp_path):
    merge(tmp_path, unmerged(tmp_path, 64 + 8 + 1))
    current, replaced = layout.chunks(tmp_path)
    assert ([chunk[1:] for chunk in current], replaced) == ([(0, 63), (64, 71), (72, 72)], [])
    assert loss_steps(tmp_path) == list(range(73))


def test_a_merge_that_fails_loses_nothing_and_is_named(tmp_path, monkeypatch):
    def refuse(path):
        raise OSError("no sync here")

    monkeypatch.setattr(layout, "sync", refuse)
    with pytest.warns(gs.GradsightWarning, match="no sync here"), Recording(tmp_path) as recording:
        for _ in range(2):
            recording.step(TENSORS, loss=1.0)
            recording.recorder.flush()
    assert loss_steps(tmp_path) == [0, 1]


def test_a_crash_in_the_middle_of_a_merge_shows_each_row_once(tmp_path):
    chunks = unmerged(tmp_path, 8)
    kept = chunks[5].path(tmp_path).read_bytes()
    merge(tmp_path, chunks)
    chunks[5].path(tmp_path).write_bytes(kept)
    assert loss_steps(tmp_path) == list(range(8))
    with pytest.warns(gs.GradsightWarning, match="attempt 1"):
        write_run(tmp_path, steps=0)
    assert not chunks[5].path(tmp_path).exists()


def test_a_merge_in_the_middle_of_a_read_shows_each_row_once(tmp_path):
    chunks = unmerged(tmp_path, 8)
    batches = Reader(tmp_path).batches([])
    before = [next(batches), next(batches)]
    merge(tmp_path, chunks)
    assert [s for table in (*before, *batches) for s in table["step"].to_pylist()] == list(range(8))


def test_a_reader_beside_a_writer_sees_whole_steps_in_order(tmp_path):
    def train():
        for _ in range(40):
            recording.step(TENSORS, loss=1.0)
            recording.recorder.flush()

    with Recording(tmp_path) as recording, ThreadPoolExecutor(1) as pool:
        run, training, seen, done = gs.load(tmp_path), pool.submit(train), [], False
        while not done:
            done, before = training.done(), len(seen)
            seen = run.stats().step.tolist()
            assert seen == list(range(max(len(seen), before)))
        training.result()
        assert len(seen) == 40
    assert len(list((tmp_path / "records").iterdir())) == 1


@pytest.mark.parametrize("damage", [lambda data: data[:-20], lambda data: bytes(len(data))])
def test_a_damaged_file_is_named_and_the_rest_is_read(tmp_path, damage):
    path = unmerged(tmp_path, 3)[1].path(tmp_path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.warns(gs.GradsightWarning, match=path.name):
        assert loss_steps(tmp_path) == [0, 2]


def test_a_disk_that_fails_leaves_a_gap_and_recording_resumes(tmp_path):
    with Recording(tmp_path) as recording:
        (tmp_path / "records").write_text("in the way")
        with pytest.warns(gs.GradsightWarning, match="cannot write"):
            recording.step(TENSORS, loss=1.0)
            recording.step(TENSORS, loss=1.0)
            recording.recorder.flush()
        (tmp_path / "records").unlink()
        recording.step(TENSORS, loss=1.0)
    assert (loss_steps(tmp_path), Reader(tmp_path).description().gaps) == ([2], [[0, 1]])


def test_a_folder_deleted_during_the_run_comes_back(tmp_path):
    with Recording(tmp_path / "run") as recording:
        shutil.rmtree(tmp_path / "run")
        recording.step(TENSORS, loss=1.0)
    assert gs.load(tmp_path / "run").steps() == [0]


def test_a_folder_that_cannot_be_made_is_refused_at_once(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(gs.GradsightError, match="Choose another dir"):
        Recording(tmp_path / "file/run")


def test_a_name_that_comes_late_takes_its_place_in_forward_order(tmp_path):
    with Recording(tmp_path) as recording:
        for names in ("ac", "abcd"):
            recording.step({(name, "activation"): [1.0] for name in names})
    assert gs.load(tmp_path).names() == list("abcd")


@pytest.mark.slow
def test_a_run_whose_first_write_comes_at_exit_is_whole(tmp_path):
    code = """import atexit, pathlib, sys
from tests.synthetic import Recording
recording = Recording(pathlib.Path(sys.argv[1]))
atexit.register(recording.recorder.close, complain=False)
recording.step(loss=1.0)"""
    subprocess.run(
        [sys.executable, "-c", code, tmp_path], cwd=Path(__file__).parents[2], check=True
    )
    assert loss_steps(tmp_path) == [0]
