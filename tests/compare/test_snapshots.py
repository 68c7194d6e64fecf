"""Planted slips are found at their places, and their faithful twins agree."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from torch import nn

import gradsight as gs
from tests.compare import ports
from tests.compare.ports import (
    IMAGES,
    LABELS,
    ROWS,
    SEQUENCES,
    Applying,
    Cnn,
    Mlp,
    in_keras,
    in_torch,
)

CHANNELS_FIRST = IMAGES.transpose(0, 3, 1, 2)


def mlp(x=ROWS, labels=LABELS, step={}, **slip):  # noqa: B006
    return in_torch(Mlp(), ROWS), in_keras(ports.keras_mlp(Mlp(), **slip), x, labels, **step)


def graph(**slip):
    return in_torch(Mlp(), ROWS), ports.graph_mlp(Mlp(), **slip)


def cnn(padding_mode="zeros", **slip):
    own = in_torch(Cnn(padding_mode), CHANNELS_FIRST)
    return own, in_keras(ports.keras_cnn(Cnn(), **slip), IMAGES)


def recurrent(cell, **slip):
    model = ports.Recurrent(cell)
    return in_torch(model, SEQUENCES), in_keras(ports.keras_recurrent(model, **slip), SEQUENCES)


def attending(**slip):
    model = ports.Attending()
    return in_torch(model, SEQUENCES), in_keras(ports.keras_attending(model, **slip), SEQUENCES)


def adam(epsilon):
    model = Cnn()
    own = in_torch(model, CHANNELS_FIRST, optimizer=torch.optim.Adam(model.parameters()))
    optimizer = keras.optimizers.Adam(epsilon=epsilon)
    return own, in_keras(ports.keras_cnn(model), IMAGES, optimizer=optimizer)


def edited(middle=None, **step):
    return in_torch(Mlp(), ROWS), in_torch(Mlp(middle and Applying(middle)), ROWS, **step)


def precisions(middle=None, dtype=torch.bfloat16):
    return [in_torch(Mlp(middle and Applying(middle)), ROWS, autocast=x) for x in (None, dtype)]


def dropout():
    models = [Mlp(nn.Dropout(0.5)) for _ in range(2)]
    return [(torch.manual_seed(seed), in_torch(x, ROWS))[1] for seed, x in enumerate(models)]


def frozen():
    model = Mlp()
    model.norm.weight.requires_grad_(False)
    return in_torch(Mlp(), ROWS), in_torch(model, ROWS)


def not_copied():
    model = ports.keras_mlp(Mlp())
    model.layers[2].kernel.assign(np.random.default_rng(1).uniform(-0.177, 0.177, (32, 32)))
    return in_torch(Mlp(), ROWS), in_keras(model, ROWS)


def compiled():
    model = torch.compile(Cnn(), backend="aot_eager")
    return in_torch(Cnn(), CHANNELS_FIRST), in_torch(model, CHANNELS_FIRST)


def one_wrong_label():
    return mlp(labels=np.where(np.arange(8) == 5, (LABELS + 1) % 4, LABELS))


def two_keras_models():
    return [in_keras(ports.keras_cnn(Cnn()), IMAGES) for _ in range(2)]


gelu = nn.functional.gelu
TWINS = {
    "dense": mlp,
    "softmax in the last layer": lambda: mlp(last="softmax", step={"from_logits": False}),
    "graph": graph,
    "keras and graph": lambda: (mlp()[1], graph()[1]),
    "convolutions": cnn,
    "gru": lambda: recurrent(nn.GRU),
    "lstm": lambda: recurrent(nn.LSTM),
    "attention": attending,
    "adam": lambda: adam(1e-8),
    "bfloat16 autocast": precisions,
    "float16 autocast": lambda: precisions(dtype=torch.float16),
    "bfloat16 weights": lambda: [
        in_torch(Cnn().to(x), CHANNELS_FIRST) for x in (torch.float32, torch.bfloat16)
    ],
    "float64": lambda: [
        in_torch(Cnn().to(x), CHANNELS_FIRST) for x in (torch.float32, torch.float64)
    ],
    "keras and bfloat16": lambda: (
        in_torch(Cnn(), CHANNELS_FIRST, autocast=torch.bfloat16),
        cnn()[1],
    ),
    "compiled": compiled,
    "other names": two_keras_models,
}
SLIPS = {
    "scaled inputs": (lambda: mlp(x=ROWS / 255), ":input", "activation", "constant factor"),
    "shifted inputs": (lambda: mlp(x=ROWS + 0.5), ":input", "activation", "offset, 0.5"),
    "shuffled batch": (lambda: mlp(x=ROWS[::-1]), ":input", "activation", "of the examples"),
    "one wrong label": (one_wrong_label, ":target", "activation", "Only some examples differ: 5"),
    "not copied": (not_copied, "fc2.weight", "weight", "random draws"),
    "not transposed": (lambda: mlp(transposes=False), "fc2.weight", "weight", "transposed"),
    "gate order": (
        lambda: recurrent(nn.GRU, reorders=False),
        "rnn.weight_ih_l0",
        "weight",
        "permutation",
    ),
    "other activation": (lambda: mlp(first="tanh"), "fc1", "activation", "relu against tanh"),
    "layer norm's epsilon": (
        lambda: mlp(epsilon=1e-3),
        "norm",
        "activation",
        "1e-05 against 0.001",
    ),
    "approximate gelu": (lambda: mlp(approximate=True), "middle", "activation", "forward pass"),
    "batch norm's epsilon": (lambda: cnn(epsilon=1e-3), "1", "activation", "1e-05 against 0.001"),
    "reflected padding": (lambda: cnn("reflect"), "0", "activation", "Only the border"),
    "padding on one side": (lambda: cnn(pads=False), "4", "activation", "padding 1 against same"),
    "average pooling": (lambda: cnn(pool="AveragePooling2D"), "3", "activation", "forward pass"),
    "flattened otherwise": (lambda: cnn(reorders=False), "6", "activation", "permutation"),
    "read backwards": (
        lambda: recurrent(nn.LSTM, backwards=True),
        "rnn:1:0",
        "activation",
        "forward pass",
    ),
    "causal mask": (lambda: attending(is_causal=True), "attention", "activation", "forward pass"),
    "graph's epsilon": (lambda: graph(epsilon=1e-3), "norm", "activation", "forward pass"),
    "bias subtracted": (lambda: graph(adds_bias=False), "fc2", "activation", "offset of its own"),
    "dropout": (dropout, "middle", "activation", "random draws"),
    "cancels in bfloat16": (
        lambda: precisions(lambda x: (x + 100) - 100),
        "middle",
        "activation",
        "bfloat16",
    ),
    "summed in keras": (lambda: mlp(step={"reduction": "sum"}), "loss", "scalar", "the batch size"),
    "summed in a graph": (lambda: graph(reduce=tf.reduce_sum), "loss", "scalar", "a sum"),
    "label smoothing": (lambda: edited(label_smoothing=0.1), "loss", "scalar", "the loss"),
    "straight through": (
        lambda: edited(lambda x: x + (gelu(x) - x).detach()),
        "fc2",
        "activation_grad",
        "backward",
    ),
    "detached": (
        lambda: edited(lambda x: gelu(x).detach()),
        "fc2.bias",
        "weight_grad",
        "all zeros in b",
    ),
    "frozen": (frozen, "norm.weight", "update", "Only a trains"),
    "rate": (
        lambda: mlp(step={"optimizer": keras.optimizers.SGD(0.01)}),
        "fc1.weight",
        "update",
        "0.1 against 0.01",
    ),
    "adam's epsilon": (lambda: adam(1e-3), "0.weight", "update", "epsilon 1e-08 against 0.001"),
}


@pytest.mark.parametrize("name", TWINS)
def test_faithful_twins_agree(name):
    a, b = TWINS[name]()
    for found in (gs.compare(a, b), gs.compare(b, a)):
        found.assert_ok()
        assert found.first is None
    weights = gs.compare(a, b).table.query("kind == 'weight_grad'")["name"]
    assert set(weights) == {x for x in a.names("weight_grad") if ":" not in x}


@pytest.mark.parametrize("name", SLIPS)
def test_a_slip_is_found_at_its_place(name):
    make, place, kind, words = SLIPS[name]
    a, b = make()
    found = gs.compare(a, b)
    assert (found.first.name, found.first.kind) == (place, kind), str(found)
    assert words in found.first.message
    assert list(found.table["verdict"]).count("parts") == 1
    with pytest.raises(AssertionError, match="They part"):
        found.assert_ok()
    assert gs.compare(b, a).first.kind == kind, str(gs.compare(b, a))


def test_the_error_is_the_norm_of_the_difference():
    a, b = mlp(epsilon=1e-3)
    first = gs.compare(a, b).first
    own, other = (
        x.astype(float) for x in (a["norm", "activation"], b[first.other_name, "activation"])
    )
    assert first.error == pytest.approx(np.linalg.norm(own - other) / np.linalg.norm(own), rel=1e-4)
    assert gs.compare(a, b, rtol=0.1).ok
    assert gs.compare(a, b, rtol=1e-4).first.name == "norm"


def test_a_setting_that_one_step_cannot_show_is_told():
    found = gs.compare(*cnn(momentum=0.1))
    assert found.ok
    assert "keep 0.9 and 0.1 of themselves" in " ".join(str(found).split())
    assert "Settings that differ" not in str(gs.compare(*cnn()))


def test_what_has_no_partner_is_listed():
    a, b = cnn()
    assert {"4", next(x for x in b.names() if "zero_padding" in x)} <= set(
        gs.compare(a, b).unpaired
    )


def test_a_small_part_that_agrees_is_not_ok():
    class Idle(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Mlp()
            self.extra = nn.ParameterList(torch.randn(3 + i) for i in range(9))

        def forward(self, x):
            return self.inner(x) + 0 * sum(each.sum() for each in self.extra)

    found = gs.compare(in_torch(Mlp(), ROWS), in_torch(Idle(), ROWS))
    assert (found.ok, found.first) == (False, None)
    assert "8 of the 17 weights" in str(found)


def test_names_pair_what_values_and_places_cannot():
    a, b = not_copied()
    other = b.names("weight")[4]
    assert gs.compare(a, b, names={"fc2.weight": other}).first.other_name == other
    with pytest.raises(gs.GradsightError, match=r"a has no 'fc3'\. The nearest"):
        gs.compare(a, b, names={"fc3": other})


def test_what_cannot_be_compared_is_refused(tmp_path):
    a = in_torch(Mlp(), ROWS)
    with pytest.raises(gs.GradsightError, match="two snapshots or two runs"):
        gs.compare(a, tmp_path)
    with pytest.raises(gs.GradsightError, match="no weight in common"):
        gs.compare(a, in_torch(nn.Linear(16, 5), ROWS))
    with pytest.raises(gs.GradsightError, match="rtol="):
        gs.compare(a, a, rtol=-1)
    with pytest.raises(gs.GradsightError, match="neither true nor false"):
        bool(gs.compare(a, a))


def test_a_notebook_shows_names_as_text():
    models = [nn.Sequential() for _ in range(2)]
    for model in models:
        model.add_module("<b>", nn.Linear(16, 4))
    html = gs.compare(*(in_torch(each, ROWS) for each in models))._repr_html_()
    assert "&lt;b&gt;" in html
    assert "<b>" not in html


def test_a_far_smaller_tensor_is_not_called_a_multiple():
    model, large, small = Mlp(), np.zeros_like(ROWS), np.zeros_like(ROWS)
    large[:, 0], small[:, 1] = 255, 1
    first = gs.compare(in_torch(model, large), in_torch(model, small)).first
    assert first.name == ":input"
    assert "factor" not in first.message
