import numpy as np
import pandas as pd
import pytest
from tensorboard.plugin_util import markdown_to_safe_html

import gradsight as gs
from gradsight._core.tensors import Tensor
from gradsight._export import csv, tensorboard
from gradsight._export.layer_table import layer_table
from gradsight._export.time_plot import in_words, plot
from gradsight._stats.profile import Profile
from gradsight._stats.reach import reach
from gradsight._store.reader import Reader
from tests.export.events import curves, read_events
from tests.synthetic import Recording, states


def profile(norms):
    return Profile(np.arange(len(norms)), np.array(norms, float))


def test_the_plot_tells_small_from_zero_padded_and_nan():
    drawn = Profile(np.array([2, 3, 4, 6, 7]), np.array([np.nan, 0, 1e-8, 1e-3, 1]))
    assert plot(drawn, width=17) == [
        "  1.0e+00 |!    █",
        "          |!   ▄█",
        "          |!   ██",
        "  1.0e-08 |!0▁ ██",
        "     time  2    7",
    ]


def test_a_long_plot_keeps_a_single_spike_and_a_single_nan():
    norms = np.full(5000, 1e-9)
    norms[[1234, 4321]] = 1, np.nan
    assert plot(profile(norms))[0].split("|")[1].split() == ["█", "!"]


@pytest.mark.parametrize(
    ("norms", "words"),
    [
        ([1, 0.5, 1], "lasts: it does not fall 100-fold in the 2 steps from its peak"),
        ([2, 1], "lasts: it does not fall 100-fold on the way to its peak at time 0"),
        ([50, 1], "grows 50-fold on the way to its peak at time 0"),
        ([0.1, 50, 1], "grows 50-fold on the way to its peak at time 1, then falls 100-fold in 1"),
        ([0.5, 0, 1], "drops to exactly 0 (underflow, or a cut) in 1 step from its peak"),
        ([0, 0], "is exactly 0 at every time"),
        ([np.nan, np.inf, 1], "is NaN or Inf, first at time 1"),
    ],
)
def test_each_outcome_has_words_and_a_plot(norms, words):
    assert in_words(reach(profile(norms))).startswith(words)
    assert len(plot(profile(norms))) == 5


def test_gates_are_not_counted_twice_and_a_state_is_no_layer(tmp_path):
    weights = {"lstm/cell/kernel": np.full((2, 4), 3.0), "lstm/cell/bias": np.zeros(1)}
    kernel, bias = (Tensor(name, "weight", values) for name, values in weights.items())
    gates = [
        Tensor(f"{kernel.name}:{x}", "weight", kernel.values[:, :2]) for x in ("input", "forget")
    ]
    tensors = {(t.name, t.kind): t for t in [kernel, *gates, bias]}
    with Recording(tmp_path) as recording:
        for name in weights:
            recording.recorder.describe(name, layer="lstm")
        recording.step(tensors | {("lstm:c", "state"): states([1])})
    (layer,) = layer_table(Reader(tmp_path)).optimizers[0].layers
    assert (layer.name, layer.weights) == ("lstm", sorted(weights))
    assert layer.weight == pytest.approx(8**0.5)


def test_tensorboard_and_csv_get_the_profile(tmp_path):
    norms = 0.5 ** np.arange(9)
    with Recording(tmp_path / "run", events=tensorboard.EventWriter(tmp_path / "live")) as run:
        for step in (1, 2):
            run.step({("rnn", "state_grad"): states(norms * step)})
    reader = Reader(tmp_path / "run")
    tensorboard.export(reader, tmp_path / "exported")
    for folder in (tmp_path / "live", tmp_path / "exported"):
        assert curves(folder)["state_grad/rnn/norm_at_time/25%"] == [(0, 0.25), (1, 0.5)]
        events, tag = read_events(folder), "state_grad/rnn/through_time"
        assert list(events.PluginTagToContent("text")) == [tag]
        page = markdown_to_safe_html(events.Tensors(tag)[0].tensor_proto.string_val[0])
        assert "<pre><code>" + "\n".join(plot(profile(norms))) in page
    found = pd.read_csv(csv.export(reader, tmp_path / "csv")[-1], engine="pyarrow")
    expected = gs.load(tmp_path / "run").timesteps("rnn")
    assert found.drop(columns=["name", "kind"]).to_dict() == expected.to_dict()
