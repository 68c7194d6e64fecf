import json
import re

import numpy as np
import pytest
from click.testing import CliRunner

from gradsight._cli import main
from gradsight._store.reader import Reader
from gradsight._viewer.embedded import embedded
from tests.synthetic import Recording, write_run

ODD = "<!--<script></script><b>'&amp;"


def export(dir, output):
    return CliRunner().invoke(main, ["export", str(dir), "--to", "html", "-o", str(output)])


def data_of(path):
    return json.loads(re.search(r'id="gradsight-data">(.*?)</script>', path.read_text("utf-8"))[1])


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """Thirty layers, of which the last has a NaN."""
    dir, random = tmp_path_factory.mktemp("deep"), np.random.default_rng(0)
    with Recording(dir) as recording:
        for step in range(30):
            tensors = {(f"l{i}", "activation"): random.normal(size=(2, 8)) for i in range(30)}
            tensors["l29", "activation"][0, 0] = np.nan if step == 17 else 1
            recording.step(tensors, loss=1 / (step + 1))
    return Reader(dir)


def test_a_small_run_is_exported_whole(tmp_path):
    assert export(write_run(tmp_path / "run"), tmp_path / "new/page.html").exit_code == 0
    data = data_of(tmp_path / "new/page.html")
    assert (data["runs"][0]["name"], data["runs"][0]["thinned"]) == ("run", None)
    layers = {f"layer/0/adam/{name}" for name in (":input", "hidden", "out")}
    assert set(data["answers"]) == {"findings/0", "overview/0/adam", *layers}


def test_an_empty_run_is_exported(tmp_path):
    assert export(write_run(tmp_path / "run", steps=0), tmp_path / "page.html").exit_code == 0
    assert data_of(tmp_path / "page.html")["runs"][0]["optimizers"] == []


def test_a_folder_is_refused_as_the_page(tmp_path):
    result = export(write_run(tmp_path / "run"), tmp_path)
    assert result.exit_code == 2
    assert "Choose another -o" in result.output


@pytest.mark.parametrize(
    ("room", "words"),
    [(600_000, "rounded"), (60_000, "layers have a page"), (3000, "of 30 layers")],
)
def test_the_data_fits_any_room_and_says_what_it_lacks(deep, room, words):
    text = embedded(deep, room)
    assert len(text) <= room
    assert words in json.loads(text)["runs"][0]["thinned"]


def test_layers_with_findings_are_dropped_last(deep):
    answers = json.loads(embedded(deep, 60_000))["answers"]
    assert "NaN" in answers["layer/0/adam/l29"]["tensors"][0]["stats"]["rms"]
    assert "layer/0/adam/l15" not in answers


@pytest.mark.slow
def test_the_file_needs_nothing_else_and_a_name_stays_text(tmp_path, page):
    with Recording(tmp_path / "run") as recording:
        recording.step({(ODD.replace("/", "|"), "activation_grad"): [1.0]}, **{ODD: 1.0})
    export(tmp_path / "run", path := tmp_path / "page.html")
    assert ODD in data_of(path)["answers"]["overview/0/adam"]["scalars"]
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(path.as_uri())
    page.get_by_text(ODD.replace("/", "|")).first.wait_for()
    assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
