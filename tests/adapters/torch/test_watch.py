"""What is particular to PyTorch, against an unwatched twin."""

import copy
import io
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

import gradsight as gs

X = torch.randn(4, 2, 3, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def step(model, optimizer, loss_of=lambda model: model(X).square().sum()):
    optimizer.zero_grad()
    loss = loss_of(model)
    loss.backward()
    optimizer.step()
    return loss.item()


def sgd(model, rate=0.1):
    return torch.optim.SGD(model.parameters(), rate)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected.detach().double(), rtol=1e-5, atol=1e-6)


def test_an_output_is_recorded_as_it_was_before_an_in_place_op(watch):
    model = nn.Sequential(nn.Linear(3, 5), nn.ReLU(inplace=True), nn.Linear(5, 1))
    twin = copy.deepcopy(model)
    hidden = twin[0](X)  # a view, as its input has three axes
    [gradient] = torch.autograd.grad(twin[2](hidden.relu()).square().sum(), hidden)
    with watch(model):
        step(model, sgd(model))
    assert_close(watch.run().tensor("0", "activation", 0), hidden)
    assert_close(watch.run().tensor("0", "activation_grad", 0), gradient)


def test_parts_shared_calls_tied_weights_and_taps_have_their_names(watch):
    @dataclass
    class Pair:
        left: torch.Tensor
        more: dict

    class Split(nn.Module):
        def forward(self, x):
            return Pair(x.sin(), {"right": x.cos()})

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.tied, self.split = nn.Linear(3, 3), nn.Linear(3, 3), Split()
            self.tied.weight, self.attention = self.first.weight, nn.MultiheadAttention(3, 1)

        def forward(self, x):
            pair = self.split(self.first(self.tied(self.first(x))))
            mixed = gs.tap(pair.left * pair.more["right"], "mixed")
            return self.attention(mixed, mixed, mixed)[0]

    model = Net()
    with watch(model):
        step(model, sgd(model))
    run = watch.run()
    assert run.names("activation_grad") == [
        *("first", "tied", "first#2", "split:left", "split:more:right", "mixed"),
        *("attention:0", ":output"),
    ]
    assert sorted(run.names("weight_grad")) == sorted(dict(model.named_parameters()))
    assert_close(run.tensor("first.weight", "weight_grad", 0), model.first.weight.grad)


def test_channels_are_a_convolutions_neurons(watch):
    model = nn.Sequential(nn.Conv1d(2, 5, 2), nn.BatchNorm1d(5), nn.ReLU(), nn.Linear(2, 7))
    with watch(model):
        step(model, sgd(model))
    assert [len(watch.run().neurons(name)) for name in "0123"] == [5, 5, 5, 7]


def test_lazy_unfrozen_and_added_parameters_join_in(watch):
    model = nn.Sequential(nn.Linear(3, 4).requires_grad_(False), nn.LazyLinear(2))
    optimizer = sgd(model)
    with watch(model):
        step(model, optimizer)
        model[0].requires_grad_(True)
        model.append(nn.Linear(2, 1))
        optimizer.add_param_group({"params": model[2].parameters()})
        step(model, optimizer)
    stats = watch.run().stats("*.weight", "weight_grad")
    assert list(zip(stats.step, stats.name, strict=True)) == [
        (0, "1.weight"),
        *((1, f"{layer}.weight") for layer in range(3)),
    ]
    assert list(watch.run().stats("0", "activation").step) == [0, 1]


def test_a_sparse_gradients_repeated_rows_are_summed(watch):
    model = nn.Embedding(6, 2, sparse=True)
    optimizer = torch.optim.SparseAdam(model.parameters())
    with watch(model):
        step(model, optimizer, lambda model: model(torch.tensor([1, 1, 4])).sum())
    [row] = watch.run().stats("weight", "weight_grad").itertuples()
    assert (row.count, row.zeros, row.max, row.norm) == (12, 8, 2, pytest.approx(10**0.5))


@pytest.mark.parametrize("fused", [False, True])
def test_autocast_with_a_scale_that_overflows_at_first(watch, fused):
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24, backoff_factor=2.0**-20)
    with watch(model):
        for _ in range(2):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = model(X).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    run = watch.run()
    assert list(run.scalars("skipped").value) == [1, 0]
    assert list(run.scalars("loss").value) == pytest.approx([loss.item()] * 2)
    assert list(run.stats("0.weight", "update").norm > 0) == [False, True]
    assert_close(run.tensor("0.weight", "weight_grad", 1), model[0].weight.grad)


def test_lbfgs_is_recorded_where_its_step_began(watch):
    model = nn.Sequential(nn.Linear(3, 1))
    twin, optimizer = copy.deepcopy(model), torch.optim.LBFGS(model.parameters(), max_iter=4)
    loss = step(twin, sgd(twin, 0))

    def closure():
        optimizer.zero_grad()
        (loss := model(X).square().sum()).backward()
        return loss

    with watch(model):
        optimizer.step(closure)
    run = watch.run()
    assert list(run.scalars("loss").value) == pytest.approx([loss])
    assert_close(run.tensor("0", "activation", 0), twin(X))
    assert_close(run.tensor("0.weight", "weight_grad", 0), twin[0].weight.grad)
    assert_close(run.tensor("0.weight", "update", 0), model[0].weight - twin[0].weight)


def test_a_gan_with_a_penalty_is_found_with_no_target(tmp_path):
    generator, critic = nn.Sequential(nn.Linear(3, 3)), nn.Sequential(nn.Linear(3, 2), nn.Tanh())
    losses = []

    def critic_loss(_):
        real = X.clone().requires_grad_()
        score = critic(real).sum()
        [slope] = torch.autograd.grad(score, real, create_graph=True)
        return critic(generator(X).detach()).sum() - score + slope.square().sum()

    with gs.watch(dir=tmp_path, every=1):
        one, two = sgd(critic), torch.optim.Adam(generator.parameters())
        for _ in range(2):
            losses.append(step(critic, one, critic_loss))
            losses.append(step(generator, two, lambda _: -critic(generator(X)).sum()))
    for name, own in (("SGD", losses[::2]), ("Adam", losses[1::2])):
        assert list(gs.load(tmp_path, optimizer=name).scalars("loss").value) == pytest.approx(own)
    stats = gs.load(tmp_path, optimizer="SGD").stats(kind="activation_grad").query("step == 1")
    assert list(stats.name[:2]) == ["critic.0", "critic.1"] and "critic.0#2" in set(stats.name)
    assert set(gs.load(tmp_path, optimizer="Adam").stats(kind="update").name) == {
        "generator.0.weight",
        "generator.0.bias",
    }


def test_bare_tensors_trained_by_hand_are_named_by_their_variables(tmp_path):
    slope = torch.tensor([3.0], requires_grad=True)
    with gs.watch(dir=tmp_path, elements="slope"):
        for _ in range(3):
            gs.tap(2 * slope, "twice").square().sum().backward()
            with torch.no_grad():
                slope -= slope.grad / 16
            slope.grad = None
    run = gs.load(tmp_path)
    assert list(run.elements("slope").value) == [3, 1.5, 0.75]
    assert list(run.stats("twice", "activation_grad")["mean"]) == [12, 6, 3]


def test_a_parameter_that_the_optimizer_lacks_is_seen_not_to_move(watch):
    model = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 1))
    optimizer = sgd(model[1])
    with watch(model):
        step(model, optimizer), step(model, optimizer)
    stats = watch.run().stats("0.weight").groupby("kind").norm.min()
    assert stats["update"] == 0 < stats["weight_grad"]


def test_steps_go_on_from_the_optimizers_count_and_evaluation_is_none(watch):
    model = nn.Sequential(nn.Linear(3, 2))
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    step(model, optimizer)
    with watch(model, every=2):
        for _ in range(4):
            with torch.no_grad():
                model(torch.ones(9, 3))
            step(model, optimizer), schedule.step()
    run = watch.run()
    assert (run.steps(), set(run.stats("0")["count"])) == ([2, 4], {16})
    assert list(run.scalars("learning_rate").value) == [1e-3, 5e-4, 2.5e-4, 1.25e-4]


def test_copies_workers_and_closing_leave_nothing_of_ours(watch):
    model = nn.Sequential(nn.Linear(3, 2), nn.Dropout())
    before = dict(vars(nn.Module)), torch.autograd.backward
    collate = lambda rows: model(torch.stack(rows)).detach()[..., :1] * torch.ones(3)  # noqa: E731
    loader = torch.utils.data.DataLoader(list(X), 2, num_workers=1, collate_fn=collate)
    optimizer, file = sgd(model), io.BytesIO()
    with watch(model):
        for batch in loader:
            step(model, optimizer, lambda model, batch=batch: model(batch).sum())
            torch.save((model, optimizer), file)
            twin = copy.deepcopy(model)
            step(twin, sgd(twin))
    assert b"gradsight" not in file.getvalue()
    assert list(watch.run().scalars("loss").step) == [0, 1]
    assert (dict(vars(nn.Module)), torch.autograd.backward) == before


def test_a_layer_whose_weights_are_used_without_a_call_needs_no_warning(watch):
    model = nn.ModuleDict({"inner": nn.Linear(3, 1)})
    with watch(model):
        step(model, sgd(model), lambda model: (X @ model.inner.weight.T).sum())
    assert watch.run().names("weight_grad") == ["inner.weight"]


def test_the_target_of_a_built_in_loss_is_recorded(watch):
    model, labels = nn.Sequential(nn.Flatten(), nn.Linear(6, 3)), torch.tensor([0, 2, 2, 1])
    with watch(model):
        step(model, sgd(model), lambda model: nn.CrossEntropyLoss()(model(X), labels) / 2)
    assert_close(watch.run().tensor(":target", "activation", 0), labels)
