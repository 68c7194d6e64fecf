"""`gs.snapshot` and `gs.objective` on PyTorch steps, and that they leave no trace."""

import copy

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn
from torch.nn import functional as F

import gradsight as gs


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.norm, self.fc2 = nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 2)

    def forward(self, x):
        return self.fc2(F.dropout(self.norm(self.fc1(x)).relu_()))


class Training:
    def __init__(self):
        torch.manual_seed(0)
        self.model, self.noise = Net(), torch.Generator().manual_seed(1)
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.01)
        self.schedule = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.5)
        self.scaler = torch.amp.GradScaler("cpu", init_scale=8.0, growth_interval=1)
        self.batch = torch.randn(8, 4), torch.randn(8, 2)

    def step(self, x, y):
        self.optimizer.zero_grad()
        loss = F.mse_loss(self.model(x + torch.rand(4, generator=self.noise)), y)
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.schedule.step()
        return loss.item()

    def state(self):
        parts = self.model, self.optimizer, self.schedule, self.scaler
        tensors = [each.grad for each in self.model.parameters()]
        tensors += [torch.get_rng_state(), self.noise.get_state()]
        return repr_of([[part.state_dict() for part in parts], tensors])


def repr_of(state):
    if isinstance(state, dict):
        return {key: repr_of(item) for key, item in state.items()}
    if isinstance(state, list):
        return [repr_of(item) for item in state]
    return state.tolist() if isinstance(state, torch.Tensor) else state


@pytest.mark.parametrize("earlier", [0, 2])
@pytest.mark.parametrize("call", [gs.snapshot, gs.objective, gs.check])
def test_all_state_is_left_as_found(call, earlier):
    run = Training()
    for _ in range(earlier):
        run.step(*run.batch)
    before = run.state()
    call(run.step, *run.batch)
    assert run.state() == before
    later = [run.step(*run.batch) for _ in range(2)]
    twin = Training()
    assert later == [twin.step(*twin.batch) for _ in range(earlier + 2)][earlier:]


def test_state_is_put_back_after_an_error():
    run = Training()

    def failing():
        run.step(*run.batch)
        run.model.fc1.weight.data = torch.zeros(6, 4)
        run.model.eval()
        raise KeyError("oops")

    before = run.state()
    with pytest.raises(KeyError, match="oops"):
        gs.snapshot(failing, ops=True)
    assert run.state() == before
    assert run.model.training


def test_a_graph_built_earlier_can_still_be_differentiated():
    run = Training()
    loss = run.model.fc2(run.model.fc1(run.batch[0])).sum()
    gs.snapshot(run.step, *run.batch)
    loss.backward()
    assert_array_equal(run.model.fc2.bias.grad, [8, 8])


def test_ops_have_autograds_values_and_gradients():
    run = Training()
    snap = gs.snapshot(run.step, *run.batch, ops=True)
    model, (x, y) = copy.deepcopy(run.model), run.batch
    first = model.fc1(x + torch.rand(4, generator=run.noise))
    normal = model.norm(first)
    active = normal.relu()
    loss = F.mse_loss(model.fc2(F.dropout(active)), y)
    expected = {"fc1/addmm": first, "norm/native_batch_norm": normal, "relu": active}
    gradients = torch.autograd.grad(loss, list(expected.values()))
    for (name, values), gradient in zip(expected.items(), gradients, strict=True):
        assert_allclose(snap[name, "activation"], values.detach(), atol=1e-6)
        assert_allclose(snap[name, "activation_grad"], gradient, atol=1e-6)
    op = snap.ops.ops["fc1/addmm"]
    assert (op.layer, op.role, op.stack[-1].function) == ("fc1", "product", "forward")
    assert snap.ops.ops["gradients/fc1/addmm_grad/mm"].differentiates == "fc1/addmm"
    assert list(snap.ops.arguments) == ["x", "y"]


def test_accumulation_over_calls_adds_up():
    model, calls = nn.Linear(3, 1), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(x):
        model(x).sum().backward()
        calls.append(None)
        if len(calls) % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()

    ops = gs.snapshot(step, torch.ones(4, 3), ops=True).ops
    assert len(ops.losses) == 2
    assert_array_equal(ops.gradient("weight"), np.full((1, 3), 8))


def test_objective_names_the_loss_and_the_trained_parameters():
    run = Training()
    run.model.fc1.requires_grad_(False)
    found = gs.objective(run.step, *run.batch)
    trained = [*run.model.norm.parameters(), *run.model.fc2.parameters()]
    assert list(map(id, found.variables)) == list(map(id, trained))
    assert found.loss == pytest.approx(run.step(*run.batch))


def test_values_past_the_memory_limit_keep_their_statistics():
    model = nn.Linear(64, 64)
    optimizer, x = torch.optim.SGD(model.parameters(), 0.1), torch.randn(256, 64)

    def step():
        model(x).tanh().sum().backward()
        optimizer.step()

    snap = gs.snapshot(step, ops=True, memory=0)
    assert ("tanh", "activation") in snap.unkept
    highest = snap.summary("tanh", "activation").moments.max
    assert highest == pytest.approx(model(x).tanh().max().item())


def test_a_compiled_model_runs_eagerly():
    run = Training()
    run.model = torch.compile(run.model, fullgraph=True, backend=lambda *_: pytest.fail("compiled"))
    assert "fc1/addmm" in gs.snapshot(run.step, *run.batch, ops=True).ops.ops


def test_a_watch_does_not_hear_a_rehearsal(tmp_path):
    run = Training()
    with gs.watch(run.model, dir=tmp_path, every=1):
        run.step(*run.batch)
        gs.check(run.step, *run.batch)
        run.step(*run.batch)
    assert list(gs.load(tmp_path).steps()) == [0, 1]


def test_a_lazy_module_keeps_its_first_values_untrained():
    model = nn.LazyLinear(2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step():
        model(torch.ones(3, 4)).sum().backward()
        optimizer.step()

    snap = gs.snapshot(step, ops=True)
    assert_array_equal(model.weight.detach(), snap["weight", "weight"])
    assert model.weight.grad is None


def test_a_bare_module_is_no_step():
    with pytest.raises(gs.GradsightError, match="function that takes one training step"):
        gs.check(Net(), torch.ones(2, 4))


def test_a_gradient_asked_for_by_its_edge_is_the_parameters(tmp_path):
    model = torch.nn.Linear(3, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with gs.watch(model, dir=tmp_path):
        loss = model(torch.ones(2, 3)).sum()
        edge = torch.autograd.graph.get_gradient_edge(model.weight)
        [model.weight.grad] = torch.autograd.grad(loss, edge)
        optimizer.step()
    run = gs.load(tmp_path)
    assert run.scalars("loss")["value"].tolist() == [loss.item()]
    assert run.stats(kind="weight_grad")["mean"].tolist() == [2]
