import json

import numpy as np
import pytest
from rich.cells import cell_len

from gradsight import GradsightWarning
from tests.synthetic import Recording, states, write_run


def one_step(dir, tensors, **scalars):
    with Recording(dir) as recording:
        recording.step(tensors, **scalars)
    return dir


def row(output, name):
    (line,) = [line for line in output.splitlines() if line.startswith(f"{name} ")]
    return line.split()[1:]


def test_a_row_shows_sizes_zeros_and_a_falling_trend(gradsight, tmp_path):
    with Recording(tmp_path) as recording:
        for step in range(4):
            outputs = {"activation": [0, 0, 0, 4.0], "activation_grad": [10.0**-step]}
            weights = {"weight": [5.0], "weight_grad": [-0.25], "update": [0.005]}
            recording.step(
                {("a", kind): values for kind, values in outputs.items()}
                | {("a/w", kind): values for kind, values in weights.items()},
                loss=0.5,
            )
    output = gradsight("show", tmp_path).stdout
    assert "adam, step 3  loss=0.5" in output
    assert row(output, "a") == ["2.0e+00", "75%", "1.0e-03", "2.5e-01", "1.0e-03", "█▆▃▁"]
    assert row(gradsight("show", tmp_path, "--step", 1).stdout, "a")[2] == "1.0e-01"


def test_long_names_stay_whole_within_80_columns(gradsight, tmp_path):
    names = [f"encoder/block_{i}/attention/output_dense#2" for i in (1, 2)] + ["層" * 11, "層" * 12]
    with Recording(tmp_path) as recording:
        for _ in range(12):
            recording.step({(name, "activation_grad"): [1e-200] for name in names})
    lines = gradsight("show", tmp_path).stdout.splitlines()[1:]
    assert max(map(cell_len, lines)) == 80
    assert [line.split()[0] for line in lines if line.startswith(("enc", "層"))] == names


@pytest.mark.filterwarnings("ignore:.*went non-finite")
def test_nan_and_inf_stand_out_without_colour_and_json_stays_strict(gradsight, tmp_path):
    tensors = {("a", "activation"): [1, np.nan], ("a", "activation_grad"): [np.inf]}
    output = gradsight("show", one_step(tmp_path, tensors, loss=np.nan, skipped=1)).stdout
    assert row(output, "a") == ["NaN!", "0%", "Inf!", "-", "-", "!"]
    assert "loss=NaN!  (the optimizer skipped this step)" in output
    data = json.loads(gradsight("show", tmp_path, "--json").stdout, parse_constant=pytest.fail)
    (layer,) = data["optimizers"][0]["layers"]
    assert (layer["activation"], layer["trend"], layer["weight"]) == ("NaN", ["Infinity"], None)


@pytest.mark.parametrize(("zeros", "shown"), [(0, "0%"), (1, "<1%"), (999, ">99%"), (1000, "100%")])
def test_nearly_all_zeros_is_not_all_zeros(gradsight, tmp_path, zeros, shown):
    one_step(tmp_path, {("a", "activation"): np.arange(1000) >= zeros})
    assert row(gradsight("show", tmp_path).stdout, "a")[1] == shown


def test_names_stay_text(gradsight, tmp_path):
    name = "[/red]:smile:\x1b[2J\n\u202e"
    one_step(tmp_path, {(name, "activation"): [1.0]}, optimizer=name, **{name: 1.0})
    output = gradsight("show", tmp_path).stdout
    assert output.count(r"[/red]:smile:\x1b[2J\n\u202e") == 3
    assert "\x1b" not in output


def test_a_terminal_without_unicode_gets_ascii(gradsight, tmp_path):
    one_step(tmp_path, {("層", "activation_grad"): [1.0]})
    assert row(gradsight("show", tmp_path, charset="latin-1").stdout, r"\u5c64")[-1] == "="


def test_what_the_run_missed_is_shown(gradsight, tmp_path):
    with Recording(tmp_path) as recording:
        (tmp_path / "records").touch()
        recording.step(loss=1.0)
        with pytest.warns(GradsightWarning):
            recording.recorder.flush()
        (tmp_path / "records").unlink()
        assert "still running" in gradsight("show", tmp_path).stdout
    output = gradsight("show", tmp_path).stdout
    assert "No step's tensors have been recorded" in output
    assert "fell behind: step 0." in output
    assert "Warning: cannot write" in output
    assert "still running" not in output


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("show nowhere", "no such folder"),
        ("show run --json --step 9", "nearest are 2, 3, 4"),
        ("export nowhere --to csv -o out", "no such folder"),
        ("export run --to csv -o run/gradsight.json", "Choose another -o"),
        ("export run --to tensorboard -o run/gradsight.json", "Choose another -o"),
        ("run --every 0 run/gradsight.json", "number of steps from 1 up"),
        ("run --elements w[x] run/gradsight.json", "cannot be read"),
    ],
)
def test_a_refusal_is_one_line_and_exit_2(gradsight, tmp_path, monkeypatch, command, cause):
    monkeypatch.chdir(write_run(tmp_path / "run").parent)
    result = gradsight(*command.split())
    (line,) = result.stderr.splitlines()
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in line
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


@pytest.mark.parametrize(("length", "rate", "steps"), [(5, 0.2, 3), (5000, 0.99, 459)])
def test_recurrent_layers_get_a_plot_and_their_reach(gradsight, tmp_path, length, rate, steps):
    norms = rate ** np.arange(length)
    profiles = {"ahead": norms[::-1], "back": norms, "back:c": norms}
    with Recording(tmp_path) as recording:
        recording.recorder.describe("back", backwards=True)
        recording.step({(name, "state_grad"): states(x) for name, x in profiles.items()})
    output = gradsight("show", tmp_path).stdout
    assert max(map(cell_len, output.splitlines()[1:])) <= 80
    assert f"ahead: the gradient falls 100-fold in {steps} steps from its peak" in output
    assert output.count("1.0e+00 |") == 3
    assert gradsight("show", tmp_path, charset="latin-1").stdout.count("\\u") == 0
    found = json.loads(gradsight("show", tmp_path, "--json").stdout)["optimizers"][0]["recurrent"]
    assert [
        (state["name"], state["reach"]["start"], state["reach"]["steps"]) for state in found
    ] == [
        ("ahead", length - 1, steps),
        ("back", 0, steps),
        ("back:c", 0, steps),
    ]
    assert found[1]["norm"] == norms.tolist()
