"""A large model's table has about 40 lines, and hides nothing silently."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradsight._export.outline.folding import ROWS, outline_of
from gradsight._export.outline.tree import Entry
from tests.synthetic import Recording, write_stack

ODD = "model.h.7.attn.out"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return write_stack(tmp_path_factory.mktemp("run"), odd=ODD)


def rows(output):
    """Each row's label, with its five numbers."""
    found = re.findall(
        r"^(\S.*?|  > \S+) +((?:(?:\d\.\de[+-]\d+|[<>]?\d+%|-|NaN!|0)(?: +|$)){5})", output, re.M
    )
    return {label: numbers.split() for label, numbers in found}


def one_step(dir, types, **facts):
    random = np.random.default_rng(0)
    with Recording(dir) as recording:
        recording.recorder.describe("", **facts)
        tensors = {}
        for name, kind in types.items():
            recording.recorder.describe(name, type=kind)
            tensors[name, "activation"] = random.normal(size=4)
            if kind == "MatMul":
                recording.recorder.describe(f"{name}_w", layer=name)
                tensors[f"{name}_w", "weight"] = [1.0]
        recording.step(tensors)
    return dir


def test_a_block_has_one_row_and_an_odd_layer_is_picked_out(gradsight, run):
    output = gradsight("show", run).stdout
    blocks = [f"model.h.{block} (6)" for block in range(12)]
    assert list(rows(output)) == ["model.embed", *blocks[:8], "  > attn.out", *blocks[8:], "head"]
    assert rows(output)["model.h.3 (6)"][2:4] == ["8.0e-06", "1.0e-03"]
    assert rows(output)["  > attn.out"][2] == "1.3e-01"
    words = " ".join(output.split())
    assert "84 of 87 layers are hidden: 71 in groups, 13 the same tensor as another" in words


def test_a_trend_with_depth_is_no_oddity(gradsight, tmp_path):
    assert "  > " not in gradsight("show", write_stack(tmp_path, blocks=6)).stdout


def test_depth_include_all_and_json(gradsight, run):
    def labels(*options):
        return list(rows(gradsight("show", run, *options).stdout))

    assert labels("--depth", 1) == ["model (73)", "  > h.7.attn.out", "head"]
    assert "model.h.0.attn (2)" in labels("--depth", 4)
    assert labels("--include", "*.h.2.mlp") == [f"model.h.2.mlp{x}" for x in (".up", ".down", "")]
    every = json.loads(gradsight("show", run, "--json").stdout)["optimizers"][0]["layers"]
    assert labels("--all") == [layer["name"] for layer in every]
    assert len(every) == 87
    refusal = gradsight("show", run, "--include", "hed")
    assert refusal.exit_code == 2 and "'head'" in refusal.stderr


def test_many_blocks_are_joined_into_ranges(gradsight, tmp_path):
    output = gradsight("show", write_stack(tmp_path, 1, blocks=200)).stdout
    assert len(output.splitlines()) < 50
    assert list(rows(output))[:2] == ["model.embed", "model.h.0 to 5 (36)"]


@pytest.mark.filterwarnings("ignore:.*went non-finite")
def test_a_nan_inside_a_block_shows_in_its_row_and_is_opened(gradsight, tmp_path):
    tensors = {
        (f"h.{i}.{x}", "activation"): [i, j + 0.5] for i in range(20) for j, x in enumerate("abc")
    }
    with Recording(tmp_path) as recording:
        recording.step(tensors | {("h.9.a", "activation"): [np.nan, 1]}, loss=np.nan)
    found = rows(gradsight("show", tmp_path).stdout)
    assert found["h.9 (3)"][0] == found["  > a"][0] == "NaN!"


def test_calls_and_targets_are_pooled(gradsight, tmp_path):
    calls = ["cell", *(f"cell#{call}" for call in range(2, 1001))]
    tensors = {(name, "activation"): [i, -i] for i, name in enumerate(calls)}
    with Recording(tmp_path) as recording:
        recording.step(tensors | {(f":target:{i}", "activation"): [i + 0.5] for i in range(50)})
    found = rows(gradsight("show", tmp_path).stdout)
    assert list(found) == ["cell#* (1,000)", ":target:* (50)"]
    assert found["cell#* (1,000)"][0] == f"{np.sqrt(np.mean(np.arange(1000) ** 2)):.1e}"


def test_a_flat_list_of_modules_is_cut_into_its_periods(gradsight, tmp_path):
    types = ["Flatten", *["Linear", "LayerNorm", "Tanh"] * 20, "Linear"]
    output = gradsight("show", one_step(tmp_path, {str(i): x for i, x in enumerate(types)})).stdout
    assert list(rows(output)) == ["0", *(f"{i} to {i + 2} (3)" for i in range(1, 60, 3)), "61"]


def test_a_graphs_ops_make_layers_without_plumbing(gradsight, tmp_path):
    ops = {"MatMul": "MatMul", "add": "AddV2", "h": "Relu"}
    types = {}
    for i in range(1, 16):
        types |= {f"{name}_{i}": kind for name, kind in ops.items()} | {f"cond_{i}/Merge": "Merge"}
    types["loss"] = "Mean"
    output = gradsight("show", one_step(tmp_path, types, framework="tf.compat.v1")).stdout
    assert list(rows(output)) == [*(f"MatMul_{i} to h_{i} (3)" for i in range(1, 16)), "loss"]
    assert "15 plumbing" in output


@pytest.mark.filterwarnings("ignore:.*went non-finite")
def test_a_sweep_has_a_line_for_each_model(gradsight, tmp_path):
    with Recording(tmp_path) as recording:
        for model in range(9):
            tensors = {(f"m{model}/{x}", "activation"): [1.0] for x in "abc"}
            recording.step(tensors, f"adam_{model}", loss=np.nan if model == 4 else model)
    lines = [
        x.split() for x in gradsight("show", tmp_path).stdout.splitlines() if x.startswith("adam")
    ]
    assert [line[0] for line in lines] == [f"adam_{model}" for model in range(9)]
    assert lines[3][1:3] == ["0", "3.0e+00"] and lines[4][-2:] == ["error:", "non-finite"]
    assert list(rows(gradsight("show", tmp_path, "--optimizer", "adam_2").stdout)) == [
        "m2/a",
        "m2/b",
        "m2/c",
    ]


SCRIPT = """
import sys, torch
for _ in range(int(sys.argv[1])):
    layers = (torch.nn.TransformerEncoderLayer(4, 2, 8) for _ in range(6))
    optimizer = torch.optim.SGD((model := torch.nn.Sequential(*layers)).parameters())
    model(torch.randn(3, 2, 4))[..., 0].mean().backward()
    optimizer.step()
"""


@pytest.mark.slow
@pytest.mark.parametrize(("models", "words"), [(1, "layers are hidden"), (6, "--optimizer NAME")])
def test_run_ends_with_the_outline_or_with_a_line_for_each_model(tmp_path, models, words):
    (tmp_path / "train.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "gradsight", "run", "train.py", str(models)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert words in done.stdout and "Traceback" not in done.stderr
    assert len(done.stdout.partition("Not checked")[0].splitlines()) < 40


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.lists(
        st.lists(st.sampled_from([*"ab./#:_", "1", "2", "30", " to "]), min_size=1, max_size=7).map(
            "".join
        ),
        min_size=30,
        max_size=200,
        unique=True,
    ),
    st.randoms(),
)
def test_any_names_fit_and_each_is_in_one_row(names, random):
    entries = {name: Entry(random.choice(["A", "B", None])) for name in names}
    found = list(outline_of(entries, [], dict).rows())
    assert sorted(name for row in found for name in row.layers) == sorted(names)
    assert len(found) <= ROWS + 8
