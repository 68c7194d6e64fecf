import csv

import numpy as np
import pandas as pd
import pytest

import gradsight as gs
from gradsight._export.csv import export
from gradsight._store.reader import Reader
from tests.synthetic import Recording, write_run


def assert_holds(path, expected, **series):
    found = pd.read_csv(path, engine="pyarrow")
    for column, value in series.items():
        found = found[found[column] == value].drop(columns=column).reset_index(drop=True)
    pd.testing.assert_frame_equal(found, expected, check_exact=True, check_dtype=False)


def test_a_folder_gets_the_runs_tables_to_the_last_bit(tmp_path):
    run = gs.load(write_run(tmp_path / "run", elements="out/kernel[1:3]"))
    stats, scalars, elements, neurons, _ = export(Reader(run.dir), tmp_path / "new/csv")
    assert_holds(stats, run.stats())
    assert_holds(scalars, run.scalars())
    assert_holds(elements, run.elements("out/kernel", "update"), name="out/kernel", kind="update")
    assert_holds(neurons, run.neurons("hidden"), name="hidden", kind="activation_grad")


def test_a_csv_name_gets_the_statistics_alone(tmp_path):
    with Recording(tmp_path / "run") as recording:
        for values in ([np.nan], [1e-300, np.inf], [1 / 3]):
            recording.step({("a", "activation"): values})
    assert export(Reader(tmp_path / "run"), tmp_path / "a.csv") == [tmp_path / "a.csv"]
    assert_holds(tmp_path / "a.csv", gs.load(tmp_path / "run").stats())


def test_a_run_without_steps_gives_headers(tmp_path):
    paths = export(Reader(write_run(tmp_path, steps=0)), tmp_path / "csv")
    assert [pd.read_csv(path).columns[0] for path in paths] == ["step"] * 5


@pytest.mark.parametrize(
    ("name", "cell"),
    [(name, f"'{name}") for name in ("=1+1", "+1", "-a", "@a", " =1", "\tx", "\rx")]
    + [(name, name) for name in ('a,"b"\n=c', "a-b", ":input")],
)
def test_a_name_is_one_cell_and_never_a_formula(tmp_path, name, cell):
    with Recording(tmp_path, elements="*") as recording:
        tensors = {(name, kind): [[[-1.0]]] for kind in ("activation", "weight", "state")}
        recording.step(tensors, name, **{name: 1})
    for path in export(Reader(tmp_path), tmp_path / "csv"):
        with path.open(newline="") as file:
            assert {(r["name"], r["optimizer"]) for r in csv.DictReader(file)} == {(cell, cell)}
