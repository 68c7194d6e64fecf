"""`gs.why_none` on PyTorch: the op that breaks the path, and the user's line."""

import numpy as np
import pytest
import torch

import gradsight as gs


def without_autograd(w):
    with torch.no_grad():
        return (w * 2).sum()


BREAKS = [
    (lambda w: w.argmax().float(), "argmax"),
    (lambda w: w.round().sum(), "constant in pieces"),
    (lambda w: w.long().float().sum(), "a cast to int64"),
    (lambda w: (w > 0).float().sum(), "a comparison"),
    (lambda w: (w * 2).detach().sum(), "Remove the detach()"),
    (lambda w: w.data.sum(), ".data"),
    (lambda w: torch.tensor(w * 2).sum(), "torch.tensor"),
    (lambda w: torch.from_numpy(np.exp(w.detach().numpy())).sum(), "NumPy"),
    (lambda w: torch.tensor(w.sum().item()), "Python number"),
    (without_autograd, "no_grad"),
]


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize(("loss", "words"), BREAKS)
def test_the_break_is_named_with_its_line(loss, words):
    w = torch.nn.Parameter(torch.tensor([0.3, 1.7]))
    found = gs.why_none(lambda: loss(w), w)
    assert words in f"{found.message} {found.fix}"
    line = loss.__code__.co_firstlineno + 2 * (loss is without_autograd)
    assert found.source == f"{__file__}:{line}"


def test_a_tensor_with_a_gradient_gets_none_and_keeps_its_grad():
    w = torch.ones(2, requires_grad=True)
    hidden = w * 2
    assert gs.why_none(lambda: (w * 3).sum(), w) is None
    assert gs.why_none(hidden.sum, hidden) is None
    assert w.grad is None


def test_a_loss_that_starts_from_earlier_work_has_a_gradient():
    w = torch.ones(2, requires_grad=True)
    hidden = w * 2
    assert gs.why_none(hidden.sum, w) is None
    assert gs.why_none(lambda: hidden.detach().sum(), w) is not None


def test_requires_grad_is_false():
    x = torch.ones(2)
    assert "requires_grad is False" in gs.why_none(lambda: (x * 2).sum(), x).message


def test_an_unused_parameter():
    model = torch.nn.ModuleDict({"used": torch.nn.Linear(2, 1), "spare": torch.nn.Linear(2, 1)})
    found = gs.why_none(lambda: model["used"](torch.ones(2)).sum(), model["spare"].weight)
    assert "'spare.weight' gets no gradient: the loss never uses it" in found.message


def test_rows_that_were_picked_from_a_parameter():
    table = torch.nn.Parameter(torch.randn(5, 2))
    rows = table[[1, 3]]
    found = gs.why_none(lambda: table.square().sum(), rows)
    assert "gathered or sliced from 'table'" in found.message
    assert "gs.restrict" in found.fix
