"""Past the limits on calls and outputs, less is recorded, with a warning."""

import numpy as np
import pytest
import torch
from torch import nn

import gradsight as gs
from gradsight._recording import selection
from gradsight._store.reader import Reader


class Unrolled(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.Linear(2, 2)

    def forward(self, x):
        return loop(self.cell, x)


def loop(cell, x):
    for _ in range(6):
        x = cell(x)
    return x


def record(folder, model, forward, message):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with (
        pytest.warns(gs.GradsightWarning, match=message) as caught,
        gs.watch(model, dir=folder, tensors="*"),
    ):
        forward(torch.ones(3, 2)).sum().backward()
        optimizer.step()
    assert len(caught) == 1
    run = gs.load(folder)
    for name, weight in model.named_parameters():
        np.testing.assert_array_equal(run.tensor(name, "weight_grad", step=0), weight.grad)
    return run


@pytest.mark.parametrize("is_called_from_outside", [False, True])
def test_later_calls_are_left_out(tmp_path, monkeypatch, is_called_from_outside):
    monkeypatch.setattr(selection, "MOST_CALLS", 3)
    model = Unrolled()
    forward = (lambda x: loop(model.cell, x)) if is_called_from_outside else model
    run = record(tmp_path, model, forward, "'cell' is called more than 3 times")
    for kind in ("activation", "activation_grad"):
        assert [x for x in run.names(kind) if "cell" in x] == ["cell", "cell#2", "cell#3"]
    assert "cell#4" not in Reader(tmp_path).description().facts


def test_later_outputs_are_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "MOST_OUTPUTS", 3)
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(5)))
    run = record(tmp_path, model, model, "more than 3 outputs. From '2' on")
    assert run.names("activation") == [":input", "0", "1"]
