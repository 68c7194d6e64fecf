import shutil
import subprocess
import sys

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from gradsight import GradsightError
from gradsight._export.tensorboard import EventWriter, export
from gradsight._store.reader import Reader
from tests.export.events import curves, read_events
from tests.synthetic import Recording, network, write_run


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("events")
    write_run(folder / "run", elements="out/kernel[2]", events=EventWriter(folder / "live"))
    export(Reader(folder / "run"), folder / "exported")
    return folder


def curve_of(series, measure):
    return [(step, np.float32(measure(network(step)[series]))) for step in range(5)]


def test_live_and_exported_events_are_the_same(folder):
    assert curves(folder / "live") == curves(folder / "exported") != {}


def test_each_chosen_element_has_a_curve_of_each_kind(folder):
    found = curves(folder / "live")
    for kind, start in {"weight": "", "weight_grad": "weight_grad/", "update": "update/"}.items():
        assert found[f"{start}out/kernel[2, 0]"] == curve_of(
            ("out/kernel", kind), lambda x: x[2, 0]
        )
    assert sum("[" in tag for tag in found) == 6


def test_statistics_and_the_loss_are_curves(folder):
    found = curves(folder / "live")
    assert found["loss"] == [(step, np.float32(1 / (step + 1))) for step in range(5)]
    for name, measure in {"norm": np.linalg.norm, "mean": np.mean, "std": np.std}.items():
        expected = curve_of(("hidden", "activation_grad"), measure)
        assert found[f"activation_grad/hidden/{name}"] == expected


def test_every_tensor_has_histograms_of_its_values(folder):
    events = read_events(folder / "exported")
    assert set(events.Tags()["histograms"]) == {f"{kind}/{name}" for name, kind in network(0)}
    found = events.Histograms("weight/hidden/kernel")[3].histogram_value
    x = network(3)["hidden/kernel", "weight"]
    assert found.bucket == np.histogram(x, [found.min, *found.bucket_limit])[0].tolist()
    assert (found.num, found.sum, found.sum_squares) == pytest.approx((20, x.sum(), (x * x).sum()))


def test_events_are_in_step_order_though_the_store_is_not(folder):
    (path,) = (folder / "exported").iterdir()
    events = LegacyEventFileLoader(str(path)).Load()
    assert [event.step for event in events if event.HasField("summary")] == [0, 1, 2, 3, 4]


def test_exporting_again_replaces_the_earlier_export_and_nothing_else(folder, tmp_path):
    shutil.copytree(folder / "live", tmp_path, dirs_exist_ok=True)
    (live,) = tmp_path.iterdir()
    export(Reader(folder / "run"), tmp_path)
    (latest,) = export(Reader(folder / "run"), tmp_path)
    assert set(tmp_path.iterdir()) == {live, latest}


def test_a_second_optimizer_gets_tags_of_its_own(tmp_path):
    with Recording(tmp_path / "run", events=EventWriter(tmp_path / "live")) as recording:
        for _ in range(2):
            recording.step({("d", "activation"): [1.0]}, "critic", loss=1.0)
            recording.step({("d", "activation"): [2.0], ("g", "weight"): [3.0]}, "artist", loss=2.0)
    export(Reader(tmp_path / "run"), tmp_path / "exported")
    found = curves(tmp_path / "live")
    assert found == curves(tmp_path / "exported")
    assert found["loss"] == found["activation/d/mean"] == [(0, 1), (1, 1)]
    assert found["loss (artist)"] == found["activation/d/mean (artist)"] == [(0, 2), (1, 2)]
    assert found["weight/g/mean"] == [(0, 3), (1, 3)]


@pytest.mark.filterwarnings("ignore:.*went non-finite")
def test_nan_inf_empty_and_huge_tensors_break_nothing(tmp_path):
    with Recording(tmp_path / "run", events=EventWriter(tmp_path / "live")) as recording:
        for values in ([np.nan, np.nan], [3.0, np.inf], [], [1e300], [2.0]):
            recording.step({("a", "activation"): values}, loss=np.nan)
    found = curves(tmp_path / "live")
    np.testing.assert_array_equal(
        [v for _, v in found["activation/a/norm"]], [np.nan, 3, 0, np.inf, 2]
    )
    assert (found["activation/a/nans"], found["activation/a/infs"]) == ([(0, 2)], [(1, 1)])
    assert [h.step for h in read_events(tmp_path / "live").Histograms("activation/a")] == [1, 3, 4]


def test_the_disk_is_touched_only_by_a_write(tmp_path):
    EventWriter(tmp_path / "events")
    assert not (tmp_path / "events").exists()


def test_a_run_without_steps_is_refused(tmp_path):
    with pytest.raises(GradsightError, match="nothing to export"):
        export(Reader(write_run(tmp_path, steps=0)), tmp_path / "events")


def export_in_a_process(folder, output, first=""):
    code = f"""import atexit, sys; {first}
atexit.register(lambda: print('tensorflow' in sys.modules))
from gradsight._cli import main; main()"""
    arguments = ["export", folder / "run", "--to", "tensorboard", "-o", output]
    return subprocess.run([sys.executable, "-c", code, *arguments], text=True, capture_output=True)


@pytest.mark.slow
def test_tensorflow_is_not_imported(folder, tmp_path):
    done = export_in_a_process(folder, tmp_path)
    assert (done.returncode, done.stdout.split()[-1]) == (0, "False")


@pytest.mark.slow
def test_a_missing_extra_is_named(folder, tmp_path):
    done = export_in_a_process(folder, tmp_path, first="sys.modules['tensorboard'] = None")
    assert done.returncode == 2
    assert "pip install tensorboard google-crc32c" in done.stderr
