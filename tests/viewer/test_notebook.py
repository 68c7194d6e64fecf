import pickle
from xml.etree import ElementTree

import numpy as np
import pytest

import gradsight as gs
from gradsight._stats.summary import summarize_kept
from tests.synthetic import write_run

ODD = "<b>&amp;'\""


def rows_of(shown):
    root = ElementTree.fromstring(f"<div>{shown._repr_html_()}</div>")
    return [[cell.text for cell in row] for row in root.iter("tr")]


def test_a_report_is_a_table_of_text():
    finding = gs.Finding("stalled", "warning", ODD, "It is flat.", "Wait.", step=0)
    rows = rows_of(gs.Report([finding], ["overfitting: no data", "stopped-early: no data"]))
    assert rows[1] == ["warning", "stalled", ODD, "0", "It is flat.", "Wait."]
    assert rows[2:] == [["Not checked", "Reason"], ["overfitting, stopped-early", "no data"]]
    assert gs.Report([])._repr_html_() == "<p>No findings.</p>"


def test_a_snapshot_is_a_table_of_its_tensors():
    tensors = {
        (ODD, "activation"): np.array([[0.0, 3.0, -4.0, 0.0, np.nan]]),
        ("words", "activation"): np.array(["a"]),
        ("large", "weight"): None,
    }
    unkept = {("large", "weight"): None}
    rows = rows_of(
        gs.Snapshot("adam", 0, {}, tensors, {}, {}, None, 9, unkept, _summarize=summarize_kept)
    )
    assert rows[1:] == [
        [ODD, "activation", "(1, 5)", "2.5", "-4", "3", "2", "1", "0"],
        ["words", "activation", "(1,)", *[None] * 6],
        ["large", "weight", "not kept", *[None] * 6],
    ]


def test_a_run_can_still_be_sent_to_another_process(tmp_path):
    run = pickle.loads(pickle.dumps(gs.load(write_run(tmp_path))))
    assert type(run) is gs.Run
    assert run._repr_html_().startswith("<iframe")


@pytest.mark.slow
def test_a_run_shows_the_viewer_in_a_frame(tmp_path, page):
    page.set_content(gs.load(write_run(tmp_path))._repr_html_())
    frame = page.frame_locator("iframe")
    frame.get_by_text("hidden", exact=True).first.click()
    frame.get_by_text("hidden/kernel").first.wait_for()
    assert frame.locator("canvas").count() > 0
