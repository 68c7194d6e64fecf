"""A check keeps to its budget, does what matters most within it, and lists the rest."""

import tracemalloc

import numpy as np
import pytest
import torch
from torch import nn

import gradsight as gs
from gradsight._core import budget


class Doubled(torch.autograd.Function):
    """The identity, with twice its gradient."""

    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, gradient):
        return 2 * gradient


def training(width=8, micro_batches=1, between=lambda x: x, depth=1):
    torch.manual_seed(0)
    hidden = ((nn.Linear(width, width), nn.Tanh()) for _ in range(depth))
    body, head = nn.Sequential(*(x for pair in hidden for x in pair)), nn.Linear(width, 1)
    parameters = [*body.parameters(), *head.parameters()]
    optimizer = torch.optim.Adam(parameters)
    batches = [(torch.randn(4, width), torch.randn(4, 1)) for _ in range(micro_batches)]

    def step(batches):
        optimizer.zero_grad()
        for x, y in batches:
            nn.functional.mse_loss(head(between(body(x))), y).backward()
        optimizer.step()

    return step, batches, parameters


def codes(report):
    return [finding.code for finding in report.findings]


def lines(report, text):
    return [line for line in report.unchecked if text in line]


def test_later_micro_batches_are_left_out_and_raise_no_alarm():
    step, batches, parameters = training(micro_batches=20)
    before = [each.clone() for each in parameters]
    report = gs.check(step, batches, memory_budget=50e6)
    assert codes(report) == []
    assert "memory_budget=" in lines(report, "of its backward passes")[0]
    assert lines(report, "unused-input:") and lines(report, "stale-gradients:")
    assert all(map(torch.equal, before, parameters))
    assert gs.check(step, batches).unchecked == []


def test_a_fault_is_found_in_the_micro_batches_that_fit():
    step, batches, _ = training(micro_batches=20, between=Doubled.apply)
    assert codes(gs.check(step, batches, memory_budget=50e6)) == ["wrong-gradient"]


def test_a_pass_that_does_not_fit_is_left_out_whole():
    step, batches, _ = training(depth=20)
    for memory in (1e6, 4e6):  # it ends in the forward pass, and in the backward pass
        report = gs.check(step, batches, memory_budget=memory)
        assert codes(report) == []
        assert lines(report, "all: the ops of the step")


def test_a_forward_pass_that_was_left_out_is_not_taken_for_a_cut():
    torch.manual_seed(0)
    maker, critic = nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (critic, maker)]

    def step(x):
        optimizers[0].zero_grad()
        for _ in range(10):
            critic(x).square().mean().backward()
        made = maker(x)
        optimizers[0].step()
        optimizers[1].zero_grad()
        critic(made).square().mean().backward()
        optimizers[1].step()

    report = gs.check(step, torch.randn(8, 4), memory_budget=20e6)
    assert report.ok and "wrong-gradient" not in codes(report)
    assert lines(report, "all: the ops of the step")


def test_small_weights_show_a_wrong_gradient_where_large_ones_do_not_fit():
    step, batches, _ = training(width=1000, between=Doubled.apply)
    report = gs.check(step, batches, memory_budget=60e6)
    assert codes(report) == ["wrong-gradient"]
    assert "0.weight'" in lines(report, "wrong-gradient:")[0]


@pytest.mark.parametrize("memory", [8e6, 40e6, 200e6])
def test_memory_stays_within_the_budget(memory):
    step, batches, parameters = training(width=500, depth=6)
    gs.check(step, batches, memory_budget=memory)  # imports, and the kernels
    tracemalloc.start()
    try:
        report = gs.check(step, batches, memory_budget=memory)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    # The weights as they were before the update, and the list of objects to put back.
    besides = sum(each.nbytes for each in parameters)
    assert peak < max(memory + besides, peak_of_undoing())
    assert codes(report) == [] and not lines(report, "Please report")
    assert lines(report, "memory_budget=")


def peak_of_undoing():
    step, batches, _ = training()
    tracemalloc.start()
    try:
        gs.snapshot(step, batches)
        return 1.2 * tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_nan_is_placed_from_statistics_alone():
    step, batches, _ = training(width=1000, between=torch.log)
    report = gs.check(step, batches, memory_budget=3e6)
    assert [(each.code, each.name) for each in report.findings] == [("non-finite", "log")]


def test_a_cut_is_found_from_statistics_alone():
    step, batches, _ = training(width=1000, between=lambda x: x.detach() + 0 * x.sum().round())
    assert codes(gs.check(step, batches, memory_budget=3e6)) == codes(gs.check(step, batches))


def test_with_no_time_the_cheap_rules_still_answer(capsys, monkeypatch):
    monkeypatch.setattr(budget, "_QUIET_SECONDS", 0)
    step, batches, _ = training(between=torch.Tensor.detach)
    report = gs.check(step, batches, time_budget=1e-9)
    assert codes(report) == ["no-gradient"]
    assert "time_budget=" in lines(report, "wrong-gradient:")[0]
    assert lines(report, "all: what would show after 1 step")
    assert "gradsight: checking wrong-gradient" in capsys.readouterr().err


def test_views_share_memory_and_keep_their_values():
    weight = nn.Parameter(torch.randn(200, 300))
    views = [torch.t, lambda x: x[10:, ::2], lambda x: x.view(100, -1), lambda x: x.t()[5:]]

    def step():
        sum(view(weight).square().sum() for view in views).backward()
        torch.optim.SGD([weight], 0.1).step()

    ops = gs.snapshot(step, ops=True).ops
    whole = ops.values[next(iter(ops.weights))]
    squared = [op.inputs[0] for op in ops.ops.values() if op.type == "pow" and not op.is_backward]
    for name, view in zip(squared, views, strict=True):
        np.testing.assert_array_equal(ops.values[name], view(weight).detach())
        assert np.shares_memory(ops.values[name], whole)


@pytest.mark.parametrize("given", [{"time_budget": 0}, {"memory_budget": "4GB"}])
def test_a_budget_must_be_a_positive_number(given):
    with pytest.raises(gs.GradsightError, match="takes a positive number of"):
        gs.check(*training()[:2], **given)
