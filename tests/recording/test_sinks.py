"""Each sink has its own queue and its own warnings."""

import shutil
import threading

import pytest

import gradsight as gs
from gradsight._export.tensorboard import EventWriter
from tests.synthetic import Recording


def test_a_tensorboard_error_does_not_hide_a_later_loss_of_rows(tmp_path):
    (tmp_path / "taken").write_text("a file, where the event files' folder should be")
    run = tmp_path / "run"
    with (
        pytest.warns(gs.GradsightWarning) as caught,
        Recording(run, events=EventWriter(tmp_path / "taken")) as recording,
    ):
        for step in range(4):
            recording.step(loss=1)
            recording.recorder.flush()
            if step == 1:
                shutil.rmtree(run)
    first, second = (str(each.message) for each in caught)
    assert "event files" in first and "vanished" in second
    assert gs.load(run)._reader.description().warnings == [second.removeprefix("gradsight: ")]


def test_a_sink_that_hangs_holds_back_no_row_of_the_run(tmp_path):
    class Hanging(EventWriter):
        entered, released = threading.Event(), threading.Event()

        def write(self, table):
            self.entered.set()
            self.released.wait()

    with Recording(tmp_path / "run", events=(events := Hanging(tmp_path / "live"))) as recording:
        try:
            recording.step(loss=0)
            assert events.entered.wait(60)
            recording.step(loss=1)
            recording.recorder._parquet.flush()
            assert list(gs.load(tmp_path / "run").scalars("loss").value) == [0, 1]
        finally:
            events.released.set()
