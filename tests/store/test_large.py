"""Streaming merges, rollups and the overview, with the limits lowered, against pandas."""

import shutil
import threading
from dataclasses import asdict

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gradsight._export.layer_table import layer_table
from gradsight._store import layout, merging, reader, rollups, rows
from gradsight._store.description import Description
from gradsight._store.layout import Chunk, Source
from gradsight._store.overview import extremes
from gradsight._store.reader import Reader
from tests.synthetic import Recording

SERIES = [(name, kind) for name in ("é", "b") for kind in ("weight", "weight_grad", "update")]
KINDS = ["weight_grad", "update_ratio"]
STEPS = np.arange(0, 3600, 3)


@pytest.fixture(autouse=True)
def _low_limits(monkeypatch):
    monkeypatch.setattr(merging, "FAN_IN", 8)
    monkeypatch.setattr(merging, "FULL_ROWS", 3000)
    monkeypatch.setattr(merging, "WINDOW", 200_000)
    monkeypatch.setattr(rollups, "LEAST_ROWS", 1000)
    monkeypatch.setattr(rows, "GROUP_ROWS", 700)


def write(dir, steps=STEPS, source=Source(0, 0), ranks=1, closing=None):  # noqa: B008
    """Random sizes with a spike, a NaN and an Inf. Gives the tensors' rows."""
    part = Description(world_size=ranks, first_steps={"adam": int(steps[0])}, closed=True)
    part.learn(SERIES)
    layout.write_json(dir / layout.MARKER, {"format": 1})
    layout.write_json(source.description(dir), asdict(part))
    keys = [(step, *series) for step in steps for series in [*SERIES, ("", "step")]]
    frame = pd.DataFrame(keys, columns=["step", "name", "kind"])
    frame = frame.assign(optimizer="adam", count=4, zeros=0, nans=0, infs=0, **source._asdict())
    frame["norm"] = np.random.default_rng(source).lognormal(size=len(frame))
    frame["batch"] = np.arange(len(frame)) // 350
    frame.loc[frame.step == 1503, "norm"] *= 1e6
    frame.loc[(frame.step == 303) & (frame.kind == "weight"), "nans"] = 1
    frame.loc[(frame.step == 2001) & (frame.kind == "weight_grad"), "infs"] = 1
    merger = merging.Merger(dir, closing)
    for batch, own in frame.groupby("batch"):
        table = pa.Table.from_pylist(own.to_dict("records"), rows.SCHEMA)
        chunk = Chunk(source, batch, batch)
        with layout.publishing(chunk.path(dir)) as path:
            rows.write_table(rows.in_series_order(table), path)
        merger.add(chunk, len(table), table.nbytes)
    return frame[frame.kind != "step"]


def check(dir, frame, first, last, columns, **options):
    found = extremes(Reader(dir, **options), KINDS, first, last, columns).to_pandas()
    frame = frame[frame.step.between(first or 0, last or 10**9)].set_index(["name", "step"])
    grad, update, weight = (frame[frame.kind == k] for k in ("weight_grad", "update", "weight"))
    ratio = update.assign(kind="update_ratio", top=update.norm / weight.norm, nans=weight.nans)
    exact = pd.concat([grad.assign(top=grad.norm / 2), ratio]).reset_index()
    starts = np.unique(found["first"])
    assert len(starts) <= columns
    assert len(starts) == exact.step.nunique() or exact.step.nunique() > columns
    exact["stretch"] = np.searchsorted(starts, exact.step, "right")
    expected = exact.groupby(["kind", "name", "stretch"]).agg(
        first=("step", "min"),
        last=("step", "max"),
        top=("top", "max"),
        nans=("nans", "any"),
        infs=("infs", "any"),
    )
    for column, values in expected.reset_index().drop(columns="stretch").items():
        assert found[column].tolist() == values.tolist()


@pytest.mark.parametrize(
    "view", [(None, None, 1), (None, None, 20), (7, 3000, 12), (1400, 1600, 30), (1490, 1510, 7)]
)
def test_the_overview_is_exact_at_every_zoom(tmp_path, view):
    check(tmp_path, write(tmp_path), *view)


def test_a_wide_overview_reads_rollups_and_does_without_damaged_ones(tmp_path):
    frame = write(tmp_path, np.arange(1400))
    paths = sorted(tmp_path.glob("rollups/*.tops.parquet"))
    assert len(paths) == 3
    good = pq.read_table(paths[0])
    pq.write_table(good.set_column(4, "top", pa.repeat(1e99, len(good))), paths[0])
    assert 1e99 in extremes(Reader(tmp_path), KINDS, None, None, 20)["top"].to_pylist()
    paths[0].unlink()
    paths[1].write_bytes(paths[1].read_bytes()[:-9])
    paths[2].write_bytes(b"PAR1" + bytes(300) + paths[2].read_bytes()[304:])
    check(tmp_path, frame, None, None, 20)


def test_the_overview_hides_what_a_later_attempt_hides(tmp_path):
    old, new = write(tmp_path), write(tmp_path, np.arange(1500, 1502), Source(1, 0))
    check(tmp_path, pd.concat([old[old.step < 1500], new]), None, None, 8)
    check(tmp_path, old, None, None, 8, attempt=0)


def test_the_overview_of_ranks_is_of_their_merged_rows(tmp_path):
    frames = [write(tmp_path, source=Source(0, rank), ranks=2) for rank in range(2)]
    check(tmp_path, frames[0], None, None, 8)  # replicated weights come from the lowest rank
    check(tmp_path, frames[1], None, None, 8, rank=1)


def test_an_overview_of_no_steps_is_empty(tmp_path):
    write(tmp_path, STEPS[:2])
    assert extremes(Reader(tmp_path), KINDS, 50, None, 8).num_rows == 0


def test_streamed_merges_keep_each_row_once_and_in_order(tmp_path):
    frame = write(tmp_path)
    chunks = layout.chunks(tmp_path)[0]
    assert len(chunks) < 10
    for chunk in chunks:
        keys = pq.read_table(chunk.path(tmp_path)).select(rows.ORDER).to_pandas().values.tolist()
        assert keys == sorted(keys)
    found = Reader(tmp_path).read(["norm"], kind=["weight", "weight_grad", "update"])
    assert sorted(found["norm"].to_pylist()) == sorted(frame.norm)
    owners = {path.name.split(".")[0] for path in tmp_path.glob("rollups/*")}
    assert owners <= {chunk.path(tmp_path).stem for chunk in chunks}


def test_closing_gives_up_a_large_merge_and_loses_nothing(tmp_path, monkeypatch):
    closing, write_rows = threading.Event(), rows.SortedWriter.write

    def close_in_a_merge(writer, table):
        write_rows(writer, table)
        if len(table["batch"].unique()) > 1:
            closing.set()

    monkeypatch.setattr(rows.SortedWriter, "write", close_in_a_merge)
    frame = write(tmp_path, closing=closing)
    assert closing.is_set()
    assert len(list((tmp_path / "records").iterdir())) == 24
    check(tmp_path, frame, None, None, 20)


def test_a_large_file_comes_in_small_batches_in_step_order(tmp_path, monkeypatch):
    write(tmp_path)
    monkeypatch.setattr(reader, "BATCH_BYTES", 40_000)
    tables = list(Reader(tmp_path).batches(["norm"]))
    assert max(table.nbytes for table in tables) <= 40_000
    steps = [step for table in tables for step in sorted(table["step"].to_pylist())]
    assert steps == STEPS.repeat(7).tolist()


def test_the_layer_table_has_the_same_numbers_without_its_samples(tmp_path):
    frame = write(tmp_path).set_index(["name", "kind", "step"])
    [quick] = layer_table(Reader(tmp_path)).optimizers
    assert len(quick.trend_steps) == 12
    for layer in quick.layers:
        assert layer.trend == [
            frame.norm[layer.name, "weight_grad", s] / 2 for s in quick.trend_steps
        ]
    shutil.rmtree(tmp_path / "rollups")
    [slow] = layer_table(Reader(tmp_path)).optimizers
    assert [layer.weight for layer in slow.layers] == [layer.weight for layer in quick.layers]


def test_an_overview_beside_a_writer_never_loses_a_spike(tmp_path, monkeypatch):
    monkeypatch.setattr(rollups, "LEAST_ROWS", 10)
    with Recording(tmp_path) as recording:
        for step in range(20):
            recording.step({("w", "weight_grad"): [1000.0 if step == 3 else 1.0]})
            recording.recorder.flush()
            [row] = extremes(Reader(tmp_path), ["weight_grad"], None, None, 1).to_pylist()
            assert (row["last"], row["top"]) == (step, 1000.0 if step >= 3 else 1.0)
    assert len(list(tmp_path.glob("rollups/*"))) == 2
