"""Files that were cut short, corrupted or forged after they were written."""

import json
import pickle
import random
import shutil
import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import gradsight as gs
from gradsight._store import rollups, rows
from gradsight._store.overview import extremes
from gradsight._store.reader import Reader
from tests.synthetic import Recording, network, write_run

pytestmark = pytest.mark.filterwarnings("ignore:.*already holds a run")

DAMAGE = {
    "empty": lambda data: b"",
    "cut short": lambda data: data[: len(data) // 2],
    "noise": lambda data: random.Random(0).randbytes(len(data)),
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Steps 0 to 5, and a second attempt of steps 3 and 4."""
    dir = tmp_path_factory.mktemp("original")
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        patch.setattr(rollups, "LEAST_ROWS", 1)
        write_run(dir, steps=6, tensors="out/bias")
        write_run(dir, steps=2, start_step=3, tensors="out/bias")
    return dir


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


def the(run, pattern):
    [path] = run.glob(pattern)
    return path


def with_key(key, value):
    return lambda data: json.dumps(json.loads(data) | {key: value}).encode()


@pytest.mark.parametrize("attempt", [0, 1])
@pytest.mark.parametrize(
    "damage",
    [
        *DAMAGE.values(),
        lambda data: b"[]",
        lambda data: b"[" * 100_000,
        with_key("kinds", 5),
        with_key("kinds", {"a": None}),
        with_key("first_steps", {"adam": "3"}),
        with_key("facts", {"out": []}),
        with_key("gaps", [[1]]),
        with_key("world_size", None),
    ],
)
def test_a_damaged_description_is_named_and_every_row_is_still_read_once(run, attempt, damage):
    path = the(run, f"attempts/attempt-{attempt}_*")
    expected = gs.load(run).stats().set_index(["step", "name", "kind"]).sort_index()
    path.write_bytes(damage(path.read_bytes()))
    with pytest.warns(gs.GradsightWarning, match=path.name) as caught:
        found = gs.load(run).stats().set_index(["step", "name", "kind"]).sort_index()
    assert len(caught) == 1
    assert found.equals(expected)


def test_a_run_that_lost_its_descriptions_is_shown_and_never_written_over(run, gradsight):
    names = gs.load(run).names()
    shutil.rmtree(run / "attempts")
    write_run(run, steps=1, start_step=5)
    with pytest.warns(gs.GradsightWarning, match=r"attempt-[01]_rank-0\.json"):
        assert gs.load(run).scalars("loss").step.tolist() == [0, 1, 2, 3, 4, 5]
        assert sorted(gs.load(run, attempt=0).names()) == sorted(names)
        assert gs.load(run, attempt=0).steps() == [0, 1, 2, 3, 4, 5]
        assert "hidden" in gradsight("show", run, "--step", 1).stdout


@pytest.mark.parametrize("rank", [0, 1])
def test_ranks_are_still_merged_without_one_description(tmp_path, rank):
    run = shutil.copytree(Path(__file__).parents[1] / "fixtures/format-1", tmp_path / "run")
    the(run, f"attempts/attempt-0_rank-{rank}.json").write_bytes(b"")
    with pytest.warns(gs.GradsightWarning, match=f"rank-{rank}.json"):
        assert gs.load(run, optimizer="adam").scalars("loss").value.tolist() == [1.5, 2.5, 10]


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_every_command_names_a_damaged_file_and_goes_on(run, gradsight, tmp_path, damage):
    path = the(run, "records/attempt-1_*")
    path.write_bytes(damage(path.read_bytes()))
    exports = [("export", "--to", to, "-o", tmp_path / to) for to in ("csv", "tensorboard", "html")]
    for command, *options in [("show",), ("diagnose",), *exports]:
        with pytest.warns(gs.GradsightWarning, match=path.name):
            assert gradsight(command, run, *options).exit_code == 0


def test_a_table_of_another_program_is_skipped(run):
    path = the(run, "records/attempt-1_*")
    for table in (pa.table({"a": [1]}), pa.table({name: ["a"] for name in rows.SCHEMA.names})):
        pq.write_table(table, path)
        with pytest.warns(gs.GradsightWarning, match=path.name):
            assert gs.load(run).steps() == [0, 1, 2]


def test_a_flipped_bit_in_any_columns_values_is_found(run):
    path = the(run, "records/attempt-1_*")
    data, group = path.read_bytes(), pq.read_metadata(path).row_group(0)
    for column in map(group.column, range(group.num_columns)):
        start = column.dictionary_page_offset or column.data_page_offset
        flipped = bytearray(data)
        flipped[start + column.total_compressed_size - 1] ^= 1
        path.write_bytes(flipped)
        with pytest.warns(gs.GradsightWarning, match=path.name):
            table = Reader(run).read(rows.SCHEMA.names)
        assert set(table["step"].to_pylist()) == {0, 1, 2}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_damaged_rollups_change_no_number(run, gradsight, damage):
    def answers():
        overview = extremes(Reader(run, attempt=0), ["weight"], None, None, 1)
        return overview, gradsight("show", run, "--json").stdout

    expected, paths = answers(), list(run.glob("rollups/*"))
    for path in paths:
        path.write_bytes(damage(path.read_bytes()))
    assert paths
    assert answers() == expected


class Payload:
    """Leaves a file behind if it is ever unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize(
    "forge",
    [
        lambda file, payload: np.save(file, np.array([payload]), allow_pickle=True),
        lambda file, payload: pickle.dump(payload, file),
        lambda file, _: np.savez(file, a=[1]),
        lambda file, _: file.write(b"\x93NUMPY"),
        lambda file, _: None,
    ],
    ids=["objects", "pickle", "archive", "cut short", "empty"],
)
def test_a_forged_tensor_is_refused_and_never_executed(run, tmp_path, forge):
    path = the(run, "tensors/attempt-0_rank-0_1_update_*")
    with path.open("wb") as file:
        forge(file, Payload(tmp_path / "executed"))
    with pytest.raises(gs.GradsightError, match=path.name):
        gs.load(run).tensor("out/bias", "update", 1)
    assert not (tmp_path / "executed").exists()
    assert (gs.load(run).tensor("out/bias", "update", 2) == network(2)["out/bias", "update"]).all()


@pytest.mark.parametrize("pointer", ["../../secret.npy", "{}/secret.npy", "..", ""])
def test_a_tensor_file_outside_the_run_is_not_read(run, tmp_path, pointer):
    np.save(tmp_path / "secret.npy", [1.0])
    path = the(run, "records/attempt-1_*")
    table = pq.read_table(path).drop_columns("tensor_file")
    pointers = pa.repeat(pointer.format(tmp_path), len(table))
    pq.write_table(table.append_column("tensor_file", pointers), path)
    with pytest.raises(gs.GradsightError, match="Cannot read"):
        gs.load(run).tensor("out/bias", "weight", 3)


@pytest.mark.parametrize(
    ("marker", "answer"),
    [
        (None, "is not a gradsight run"),
        ('{"format": 2}', "Upgrade gradsight"),
        ('{"format": Infinity}', "is damaged"),
        ("", "is damaged"),
    ],
)
def test_every_command_refuses_what_it_cannot_read(tmp_path, gradsight, marker, answer):
    if marker is not None:
        (tmp_path / "gradsight.json").write_text(marker)
        with pytest.raises(gs.GradsightError, match=answer):
            Recording(tmp_path)
    export = ("export", "--to", "csv", "-o", tmp_path / "out")
    for command, *options in [("show",), ("diagnose",), export]:
        result = gradsight(command, tmp_path, *options)
        assert (result.exit_code, answer in result.stderr) == (2, True)
    assert {path.name for path in tmp_path.iterdir()} <= {"gradsight.json"}


@pytest.mark.parametrize("lost", [0, 1, 2])
def test_a_file_that_a_copy_lacks_is_named(lost, tmp_path):
    write_run(tmp_path, steps=3)
    [whole] = tmp_path.glob("records/*")
    table, description = pq.read_table(whole), the(tmp_path, "attempts/*")
    description.write_bytes(with_key("batches", 3)(description.read_bytes()))
    whole.unlink()
    for step in {0, 1, 2} - {lost}:
        path = whole.with_name(f"attempt-0_rank-0_{step:08}-{step:08}.parquet")
        pq.write_table(table.filter(pc.field("step") == step), path)
    with pytest.warns(gs.GradsightWarning, match=f"lacks the steps of .*{lost:08}.parquet"):
        assert gs.load(tmp_path).steps() == sorted({0, 1, 2} - {lost})
