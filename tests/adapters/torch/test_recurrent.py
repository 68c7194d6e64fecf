import itertools
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

import gradsight as gs
from gradsight._adapters.torch.framework import TORCH
from gradsight._adapters.torch.rnn import side_pass
from gradsight._capture.assembler import StepAssembler
from gradsight._core.observer import Observer

BATCH, TIME, FEATURES, UNITS = 3, 5, 2, 4
KINDS = {
    "tanh": nn.RNN,
    "relu": partial(nn.RNN, nonlinearity="relu"),
    "gru": nn.GRU,
    "lstm": nn.LSTM,
    "projected": partial(nn.LSTM, proj_size=3),
}
DEEP = {"num_layers": 3, "bidirectional": True}
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


class Facts(Observer):
    def __init__(self):
        super().__init__()
        self.facts = {}

    def describe(self, name, **facts):
        self.facts[name] = facts

    on_step = draft = None


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def flattened(result):
    output, last = result
    output = output.data if isinstance(output, PackedSequence) else output
    return [output, *(last if isinstance(last, tuple) else [last])]


def run_side_pass(layer, inputs, initial=None, used=(0, 1, 2), observer=None):
    """The profiles by name and kind, and the gradients that were sent into the outputs."""
    loop = side_pass.begin(layer, (inputs,), {"hx": initial})
    result = layer(inputs, initial)
    loop.end(result)
    sent = [torch.randn_like(x) if at in used else None for at, x in enumerate(flattened(result))]
    random_state = torch.get_rng_state()
    found = loop.tensors("rnn", sent, StepAssembler(observer or Facts(), TORCH))
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(parameter.grad is None for parameter in layer.parameters())
    return {(tensor.name, tensor.kind): tensor for tensor in found}, sent


def cell_step(layer, suffix, x, h, c):
    def weight(name):
        return getattr(layer, f"{name}_{suffix}", torch.zeros(())).detach().double()

    a, b = weight("weight_ih") @ x + weight("bias_ih"), weight("weight_hh") @ h + weight("bias_hh")
    if isinstance(layer, nn.RNN):
        return getattr(torch, layer.nonlinearity)(a + b), None
    if isinstance(layer, nn.GRU):
        reset, update, _ = (a + b).sigmoid().chunk(3)
        return (1 - update) * (a.chunk(3)[2] + reset * b.chunk(3)[2]).tanh() + update * h, None
    i, f, g, o = (a + b).chunk(4)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    h = o.sigmoid() * c.tanh()
    return (weight("weight_hr") @ h if layer.proj_size else h), c


def unrolled(layer, x, lengths, initial, sent, keeps):
    """One example at a time, in float64, with autograd. `x` and `sent[0]` are batch first."""
    states, loss = {}, 0
    for example, length in enumerate(lengths):
        sequence, place = x[example, :length].double().requires_grad_(), 0
        for depth in range(layer.num_layers):
            if depth and keeps:
                sequence = sequence * keeps[depth - 1][example, :length]
            halves = []
            for way in ["", "_reverse"][: 1 + layer.bidirectional]:
                suffix = f"l{depth}{way}"
                name = "rnn" if suffix == "l0" else f"rnn:{suffix}"
                h, c = (each[place, example].double() for each in (initial[0], initial[-1]))
                for time in range(length)[:: -1 if way else 1]:
                    h, c = cell_step(layer, suffix, sequence[time], h, c)
                    states[name, example, time] = h
                    if c is not None:
                        states[f"{name}:c", example, time] = c
                halves.append(torch.stack([states[name, example, t] for t in range(length)]))
                for state, gradient in zip((h, c), sent[1:], strict=False):
                    loss = loss + (state * gradient[place, example]).sum()
                place += 1
            sequence = torch.cat(halves, 1)
        loss = loss + (sequence * sent[0][example, :length]).sum()
    gradients = torch.autograd.grad(loss, list(states.values()))
    profiles = {}
    for ((name, *at), state), gradient in zip(states.items(), gradients, strict=True):
        for kind, values in (("state", state.detach()), ("state_grad", gradient)):
            whole = profiles.setdefault((name, kind), np.zeros((len(lengths), TIME, len(values))))
            whole[tuple(at)] = values.numpy()
    return profiles


def compare(layer, lengths=None, has_initial=False, unbatched=False, used=(0, 1, 2)):
    batch, dtype = 1 if unbatched else BATCH, layer.weight_ih_l0.dtype
    x = torch.randn(batch, TIME, FEATURES, dtype=dtype)
    sizes = [layer.proj_size or UNITS, UNITS][: 1 + isinstance(layer, nn.LSTM)]
    depth = layer.num_layers * (1 + layer.bidirectional)
    initial = [torch.randn(depth, batch, size, dtype=dtype) * has_initial for size in sizes]
    hx = tuple(each[:, 0] if unbatched else each for each in initial)
    hx = (hx if len(hx) == 2 else hx[0]) if has_initial else None
    if lengths:
        inputs = pack_padded_sequence(x, lengths, True, lengths == sorted(lengths, reverse=True))
    else:
        inputs = x[0] if unbatched else x if layer.batch_first else x.transpose(0, 1)

    def padded(values, batch_first=False):
        if lengths:
            return pad_packed_sequence(PackedSequence(values, *inputs[1:]), True)[0]
        return (
            values[None] if values.ndim == 2 else values if batch_first else values.swapaxes(0, 1)
        )

    outputs = flattened(layer(inputs, hx))
    with torch.random.fork_rng():
        shape = (len(inputs.data),) if lengths else (TIME, batch)
        ones = torch.ones(*shape, outputs[0].shape[-1], dtype=dtype)
        drop = partial(nn.functional.dropout, ones, layer.dropout, layer.training)
        keeps = [padded(drop()) for _ in range(1, layer.num_layers)]
    found, sent = run_side_pass(layer, inputs, hx, used)
    sent = [torch.zeros_like(o) if g is None else g for o, g in zip(outputs, sent, strict=True)]
    last = [each[:, None] if unbatched else each for each in sent[1:]]
    sent = [padded(sent[0], layer.batch_first), *last]
    expected = unrolled(layer, x, lengths or [TIME] * batch, initial, sent, keeps)
    assert found.keys() == expected.keys()
    for key, tensor in found.items():
        assert tensor.values.shape == expected[key].shape
        error = np.linalg.norm(tensor.whole() - expected[key], axis=(0, 2))
        assert (error <= 1e-5 * np.linalg.norm(expected[key], axis=(0, 2))).all(), key
        if lengths:
            assert np.array_equal(tensor.mask, np.arange(TIME) < np.array(lengths)[:, None])
        else:
            assert tensor.mask is None


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("options", "call"),
    [
        ({}, {}),
        ({"bias": False, "batch_first": True}, {"used": [1]}),
        (DEEP, {"has_initial": True}),
        ({**DEEP, "batch_first": True, "dropout": 0.3}, {"used": [0]}),
        ({**DEEP, "dropout": 0.3, "dtype": torch.float64}, {}),
        ({**DEEP, "dropout": 0.3}, {"unbatched": True, "has_initial": True}),
        ({"batch_first": True}, {"unbatched": True}),
        ({"bidirectional": True}, {"lengths": [5, 3, 1]}),
        ({**DEEP, "dropout": 0.3}, {"lengths": [2, 5, 4], "has_initial": True}),
        ({"num_layers": 2, "dropout": 0.3}, {"lengths": [5, 5, 5]}),
        ({"num_layers": 2, "dropout": 1.0}, {}),
    ],
)
def test_profiles_equal_those_of_cells_unrolled_by_hand(kind, options, call):
    compare(KINDS[kind](FEATURES, UNITS, **options), **call)


def test_a_layer_in_eval_mode_has_no_dropout():
    compare(nn.GRU(FEATURES, UNITS, 2, dropout=0.5).eval())


def test_names_and_facts():
    observer, layer = Facts(), nn.LSTM(FEATURES, UNITS, 2, bidirectional=True)
    found, _ = run_side_pass(layer, torch.randn(TIME, FEATURES), used=(), observer=observer)
    suffixes = itertools.product(["", ":l0_reverse", ":l1", ":l1_reverse"], ["", ":c"])
    names = [f"rnn{layer}{state}" for layer, state in suffixes]
    assert list(found) == [(name, "state") for name in names]
    assert observer.facts == {
        n: {"type": "LSTM", "role": "recurrent", "backwards": "reverse" in n} for n in names
    }


@pytest.mark.parametrize("kind", KINDS)
def test_autocast(kind):
    layer, x = KINDS[kind](FEATURES, UNITS, 2, dropout=0.3), torch.randn(TIME, BATCH, FEATURES)
    # oneDNN has no bfloat16 LSTM on many processors.
    with torch.autocast("cpu"), torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        found, _ = run_side_pass(layer, x)
    assert np.abs(found["rnn", "state_grad"].values).max() > 0


def test_nan_is_recorded_not_refused():
    x = torch.randn(TIME, 1, FEATURES)
    x[2] = np.nan
    found, _ = run_side_pass(nn.LSTM(FEATURES, UNITS), x)
    assert np.isnan(found["rnn", "state"].values[0, :, 0]).tolist() == [False] * 2 + [True] * 3


@pytest.mark.parametrize(
    "change", [lambda y, h: (y * 2, h), lambda y, h: y, lambda y, h: (y[0], h)]
)
def test_a_subclass_that_computes_something_else_gets_a_warning_and_no_states(change):
    class Own(nn.GRU):
        def forward(self, x):
            return change(*super().forward(x))

    layer, x = Own(FEATURES, UNITS), torch.randn(TIME, BATCH, FEATURES)
    loop = side_pass.begin(layer, (x,), {})
    loop.end(layer(x))
    with pytest.warns(gs.GradsightWarning, match="states of 'own' are not recorded"):
        assert loop.tensors("own", [None, None], StepAssembler(Facts(), TORCH)) == []


@pytest.mark.parametrize(
    ("make", "gate", "kept"), [(nn.LSTMCell, "forget", 1), (nn.GRUCell, "update", 0)]
)
def test_the_gate_that_keeps_the_state_is_where_its_name_says(make, gate, kept):
    cell = make(1, 1)
    names = side_pass.gates(cell, "bias_ih")
    cell.bias_ih.data = torch.tensor([50.0 if name == gate else -50.0 for name in names])
    state = torch.full((1,), 0.5)
    after = cell(torch.ones(1), (state, state))[1] if kept else cell(torch.ones(1), state)
    assert after.item() == pytest.approx(0.5)


def test_only_fused_weights_have_gates():
    lstm = nn.LSTM(FEATURES, UNITS, proj_size=2, bidirectional=True)
    assert side_pass.gates(lstm, "weight_hh_l0_reverse") == ("input", "forget", "cell", "output")
    assert side_pass.gates(lstm, "weight_hr_l0") == ()
    assert side_pass.gates(nn.RNNCell(1, 1), "weight_ih") == ()


@pytest.mark.parametrize("is_packed", [False, True])
def test_watch_records_profiles_and_gates(tmp_path, is_packed):
    layer = nn.LSTM(FEATURES, UNITS, 2, batch_first=True, bidirectional=True)
    model, optimizer = nn.ModuleDict({"rnn": layer}), torch.optim.SGD(layer.parameters(), lr=1)
    x, lengths = torch.randn(BATCH, TIME, FEATURES), [2, 5, 4] if is_packed else [TIME] * BATCH
    zeros, ones = torch.zeros(4, BATCH, UNITS), torch.ones(4, BATCH, UNITS)
    sent = [torch.ones(BATCH, TIME, 2 * UNITS), zeros, ones]
    expected = unrolled(layer, x, lengths, [zeros], sent, keeps=None)
    forget = layer.weight_hh_l1[UNITS : 2 * UNITS].norm().item()
    with gs.watch(model, dir=tmp_path, every=1):
        inputs = pack_padded_sequence(x, lengths, True, False) if is_packed else x
        output, _, c = flattened(layer(inputs))
        (output.sum() + c.sum()).backward()
        optimizer.step()
    run = gs.load(tmp_path)
    for (name, kind), values in expected.items():
        norms = np.linalg.norm(values, axis=(0, 2))
        np.testing.assert_allclose(run.timesteps(name, kind)["norm"], norms, rtol=1e-5)
    [norm] = run.stats("rnn.weight_hh_l1:forget", "weight")["norm"]
    assert norm == pytest.approx(forget, rel=1e-5)
