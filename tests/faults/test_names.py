"""Names and paths stay text, whatever they hold."""

import csv
import json
import os
import re
import struct
from pathlib import Path

import numpy as np
import pytest
from tensorboard.compat.proto.event_pb2 import Event

import gradsight as gs
from gradsight._export.tensorboard import EventWriter
from tests.synthetic import Recording

NAMES = [
    "../../../up",
    "/rooted",
    "..",
    "back\\slash",
    "two words",
    'it\'s "quoted", twice',
    "café",
    "層/слой/طبقة",
    "\x1b[2J\x1b]0;title\x07\x9b",
    "line\nerror   forged\r",
    "nul\0",
    "=1+1",
    "@SUM(A1)",
    "[bold]x[/]",
    "</script><b>",
    "{0}%s(*",
]
FOLDER = "mes données [1] 'é' 100%"


def record(dir, names):
    """Each name is a layer, its weight, a scalar and an optimizer. The gradients end as NaN."""
    with (
        pytest.warns(gs.GradsightWarning, match="non-finite") as caught,
        Recording(dir, tensors="*", elements="*", events=EventWriter(Path("events"))) as recording,
    ):
        for step in range(3):
            tensors = {}
            for place, name in enumerate(names):
                tensors[name, "activation"] = np.full((2, 2), float(place))
                tensors[name, "activation_grad"] = np.full((2, 2), np.nan if step == 2 else 1)
                tensors[f"{name}/w", "weight"] = [1.0]
                tensors[f"{name}/w", "weight_grad"] = [np.nan if step == 2 else 1]
            recording.step(tensors, names[-1], loss=1.0, **dict.fromkeys(names, 2.0))
    assert all(str(warning.message).isprintable() for warning in caught)
    return dir


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return record(tmp_path_factory.mktemp("names") / "a/b/c" / FOLDER, NAMES)


def test_every_name_reads_back_and_none_reaches_a_path(run):
    loaded = gs.load(run)
    assert loaded.names("activation") == NAMES
    for place, name in enumerate(NAMES):
        assert loaded.stats(name, "activation")["mean"].tolist() == [place] * 3
        assert loaded.tensor(name, "activation", 0).mean() == place
        assert loaded.scalars(name).value.tolist() == [2, 2, 2]
    for path in (path for path in run.parents[3].rglob("*") if path.is_file()):
        assert re.fullmatch(r"(\w+/)?[\w.-]+", path.relative_to(run).as_posix(), re.ASCII)


@pytest.mark.parametrize("name", NAMES)
def test_the_terminal_gets_a_name_as_text(tmp_path, gradsight, name):
    run = record(tmp_path / FOLDER, [name])
    spelled = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in name)
    for command in ("show", "diagnose"):
        output = gradsight(command, run).output
        assert output.replace("\n", "").isprintable()
        assert "\nerror   forged" not in output
        assert spelled[:12] in output


def test_json_has_the_names_themselves(run, gradsight):
    shown = gradsight("show", run, "--json").stdout
    assert all(json.dumps(name) in shown for name in NAMES)
    [finding, *_] = json.loads(gradsight("diagnose", run, "--json").stdout)["findings"]
    assert finding["name"].removesuffix("/w") in NAMES


def test_csv_has_no_formula(run, gradsight, tmp_path):
    assert gradsight("export", run, "--to", "csv", "-o", tmp_path / FOLDER).exit_code == 0
    names = set()
    for path in (tmp_path / FOLDER).iterdir():
        with path.open(newline="", encoding="utf-8") as file:
            names |= {row[key] for row in csv.DictReader(file) for key in ("name", "optimizer")}
    assert not [name for name in names if name[0] in "=+-@"]
    assert {name.removeprefix("'") for name in names} >= set(NAMES)


def tags(folder):
    """Of its one event file. TensorBoard's own reader would import TensorFlow."""
    [path] = folder.iterdir()
    data, found = path.read_bytes(), set()
    while data:
        end = 12 + struct.unpack_from("<Q", data)[0]
        found |= {value.tag for value in Event.FromString(data[12:end]).summary.value}
        data = data[end + 4 :]
    return found


def test_tensorboard_has_every_name_as_a_tag(run, gradsight, tmp_path):
    assert gradsight("export", run, "--to", "tensorboard", "-o", tmp_path / FOLDER).exit_code == 0
    assert tags(tmp_path / FOLDER) == tags(run / "events")
    assert tags(run / "events") >= {*NAMES, *(f"activation/{name}/norm" for name in NAMES)}


def test_a_page_holds_the_names_as_data(run, gradsight, tmp_path):
    path = tmp_path / FOLDER / "é.html"
    assert gradsight("export", run, "--to", "html", "-o", path).exit_code == 0
    page = path.read_text("utf-8")
    data = json.dumps(json.loads(re.search('id="gradsight-data">(.*?)</script>', page, re.S)[1]))
    assert all(json.dumps(name) in data for name in NAMES)
    assert "<b>" not in page


def test_a_folder_whose_name_is_not_utf_8(tmp_path, gradsight):
    run = tmp_path / os.fsdecode(b"caf\xe9")
    with Recording(run) as recording:
        recording.step({("a", "activation"): [1.0]}, loss=1.0)
    assert gs.load(run).steps() == [0]
    assert gradsight("show", run).exit_code == 0
    for to in ("csv", "tensorboard", "html"):
        assert gradsight("export", run, "--to", to, "-o", run / to).exit_code == 0


def test_a_name_that_is_no_text_costs_a_gap_and_not_the_rest_of_the_run(tmp_path):
    with Recording(tmp_path) as recording:
        with pytest.warns(gs.GradsightWarning, match="surrogates"):
            recording.step(**{"\udce9": 1.0})
            recording.recorder.flush()
        recording.step(loss=1.0)
    assert gs.load(tmp_path).scalars().step.tolist() == [1]
