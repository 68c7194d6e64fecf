"""Loops that people write, against what each applied. tests/loops composes the commonest moves."""

import copy
import gc
import pickle
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.nn.functional import cross_entropy

import gradsight as gs
from gradsight._adapters.torch.tensors import values

X = torch.randn(16, 6, generator=torch.Generator().manual_seed(0))
Y = torch.arange(16) % 3


def job(optimizer=torch.optim.SGD):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))
    return model, optimizer(model.parameters(), 0.1)


def train(model, optimizer, steps=1):
    for _ in range(steps):
        optimizer.zero_grad()
        cross_entropy(model(X), Y).backward()
        optimizer.step()


def plain_step(loss_of=lambda out: cross_entropy(out, Y)):
    """The loss, and its gradients at the first weight and the first layer's output."""
    model, _ = job()
    hidden = model[0](X)
    loss = loss_of(model[1:](hidden))
    return loss.item(), *torch.autograd.grad(loss, [model[0].weight, hidden])


def assert_step(run, loss, weight_grad, activation_grad, rtol=1e-5):
    assert run.scalars("loss").value.tolist() == pytest.approx([loss], rtol)
    for key, expected in [
        (("0.weight", "weight_grad"), weight_grad),
        (("0", "activation_grad"), activation_grad),
    ]:
        found = run.tensor(*key, 0)
        assert np.linalg.norm(found - expected.numpy()) <= rtol * expected.norm(), key


def both_terms(out):
    return cross_entropy(out, Y) + out.square().mean()


def test_first_order_maml_applies_only_its_outer_pass(watch):
    model, optimizer = job()
    with watch(model):
        torch.autograd.grad(cross_entropy(model(3 * X), Y), list(model.parameters()))
        outer = torch.autograd.grad(cross_entropy(model(X), Y), list(model.parameters()))
        torch.autograd.grad(cross_entropy(model(-X), Y), list(model.parameters()))
        for parameter, gradient in zip(model.parameters(), outer, strict=True):
            parameter.grad = gradient
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
    assert_step(watch.run(), *plain_step())


def test_a_gradient_of_unknown_make_is_left_out_with_a_warning(watch):
    model, optimizer = job()
    with pytest.warns(gs.GradsightWarning, match="no weighted sum"), watch(model):
        a, b = (torch.autograd.grad(model(x).sum(), model.parameters()) for x in (X, X**2))
        for parameter, *both in zip(model.parameters(), a, b, strict=True):
            parameter.grad = both[0].sin() * both[1]
        optimizer.step()
    assert watch.run().scalars().name.tolist() == ["learning_rate"]
    assert set(watch.run().stats().kind) == {"weight", "update"}


def test_check_takes_a_probe_on_held_out_data_for_no_unused_input():
    model, optimizer = job()

    def step(x, y, held_out):
        optimizer.zero_grad()
        cross_entropy(model(x), y).backward()
        torch.autograd.grad(cross_entropy(model(held_out), y), model[2].weight)
        optimizer.step()

    assert gs.check(step, X, Y, X.flip(0)).findings == []


def test_two_losses_of_one_forward_pass_add_up(watch):
    model, optimizer = job()
    with watch(model):
        out = model(X)
        cross_entropy(out, Y).backward(retain_graph=True)
        out.square().mean().backward()
        optimizer.step()
    assert_step(watch.run(), *plain_step(both_terms))


def test_bfloat16_losses_add_up_in_float64(watch):
    model, optimizer = job()
    model.bfloat16()
    with watch(model, tensors=()):
        for _ in range(300):
            loss = cross_entropy(model(X.bfloat16()), Y) / 300
            loss.backward()
        optimizer.step()
    assert watch.run().scalars("loss").value.tolist() == [300 * loss.item()]


def scaled_as_a_list(model, scaler):
    out = model(X)
    torch.autograd.backward(scaler.scale([cross_entropy(out, Y), out.square().mean()]))


def scaled_before_any_pass(model, scaler):
    out = model(X)
    first, second = scaler.scale(cross_entropy(out, Y)), scaler.scale(out.square().mean())
    first.backward(retain_graph=True)
    second.backward()


def split_in_two(model, scaler):
    hidden = model[1](model[0](X))
    cut = hidden.detach().requires_grad_()
    scaler.scale(both_terms(model[2](cut))).backward()
    hidden.backward(cut.grad)


def scaled_whole(model, scaler):
    scaler.scale(both_terms(model(X))).backward()


@pytest.mark.parametrize("scaler_class", [torch.amp.GradScaler, ShardedGradScaler])
@pytest.mark.parametrize(
    "backward", [scaled_whole, scaled_as_a_list, scaled_before_any_pass, split_in_two]
)
def test_the_loss_scale_is_divided_out(backward, scaler_class, watch):
    model, optimizer = job()
    with watch(model):
        backward(model, scaler_class("cpu"))
        optimizer.step()
    assert_step(watch.run(), *plain_step(both_terms))


def test_float16_gradients_are_unscaled_in_float32(watch):
    model, scaler = nn.LSTM(6, 4).half(), torch.amp.GradScaler("cpu")
    with watch(model):
        scaler.scale(1e-7 * model(X.half()[:, None])[0].float().sum()).backward()
        torch.optim.SGD(model.parameters(), 0).step()
    gradients = watch.run().stats(kind="state_grad")
    assert len(gradients) == 2 and not gradients.zeros.any() and (gradients["max"] < 1e-6).all()


def test_a_pass_from_a_given_gradient_has_the_product_for_its_loss(watch):
    model, optimizer = job()
    with watch(model):
        model(X).backward(X[:, :3])
        optimizer.step()
    assert_step(watch.run(), *plain_step(lambda out: (out * X[:, :3]).sum()))


def test_evaluation_with_grad_mode_on_neither_enters_a_step_nor_leaks(watch):
    class Positions(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.same = nn.Parameter(torch.ones(6)), nn.Identity()

        def forward(self, x):
            return x + self.same(self.table)

    model = nn.Sequential(Positions(), job()[0])
    with watch(model):
        for _ in range(20):
            model(100 * X)
        gc.collect()
        assert len(model[0].table._backward_hooks) <= 1
        train(model, torch.optim.SGD(model.parameters(), 0.1))
    np.testing.assert_array_equal(watch.run().tensor(":input", "activation", 0), X)


def test_two_trainers_and_an_actor_keep_their_steps_apart(tmp_path):
    jobs, is_over = [job(), job()], threading.Event()

    def act():
        while not is_over.is_set():
            jobs[0][0](100 * X[:1])

    watchers = [
        gs.watch(model, dir=tmp_path / str(i), every=1) for i, (model, _) in enumerate(jobs)
    ]
    threads = [threading.Thread(target=train, args=(*each, 30)) for each in jobs]
    for thread in [actor := threading.Thread(target=act), *threads]:
        thread.start()
    for thread in threads:
        thread.join()
    is_over.set()
    actor.join()
    for watcher in watchers:
        watcher.close()
    first, second = (gs.load(watcher.dir) for watcher in watchers)
    assert first.steps() == second.steps() == list(range(30))
    assert first.stats().equals(second.stats())
    assert set(first.stats(":input", "activation")["count"]) == {X.numel()}


def test_the_count_and_the_loss_survive_a_copy_that_runs_out_of_memory(watch, monkeypatch):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError("out of memory")

    model, optimizer = job()
    with pytest.warns(gs.GradsightWarning, match="out of memory"), watch(model):
        train(model, optimizer)
        cross_entropy(model(X), Y).backward()
        with monkeypatch.context() as patch:
            patch.setattr(values, "view_of", out_of_memory)
            optimizer.step()
        train(model, optimizer)
    assert watch.run().scalars("loss").step.tolist() == [0, 1, 2]
    assert watch.run().stats("0.weight", "weight").step.tolist() == [0, 2]


@pytest.fixture
def frozen_job():
    made = job(torch.optim.Adam)
    train(*made)
    gc.freeze()
    return made


def test_an_optimizer_first_met_at_its_step_counts_its_weights_once(frozen_job, watch, tmp_path):
    with gs.watch(dir=tmp_path, every=1):
        train(*frozen_job)
        model, optimizer = pickle.loads(pickle.dumps(job()))
        train(model, optimizer)
    for name in ("Adam", "SGD"):
        assert sorted(watch.run(optimizer=name).stats(kind="weight")["count"]) == [3, 8, 24, 48]


def test_check_restores_an_optimizer_that_gc_freeze_hides(frozen_job):
    model, optimizer = frozen_job
    before = copy.deepcopy(optimizer.state_dict()["state"])
    gs.check(lambda: train(model, optimizer))
    torch.testing.assert_close(optimizer.state_dict()["state"], before, rtol=0, atol=0)


def test_a_name_bound_to_a_new_tensor_is_a_step_by_hand(tmp_path):
    w, losses = torch.zeros(6, 1), []
    with gs.watch(dir=tmp_path, every=1):
        for _ in range(3):
            loss = (X @ w.requires_grad_() - 1).square().mean()
            loss.backward()
            losses.append(loss.item())
            w = (w - 0.1 * w.grad).detach()
    run = gs.load(tmp_path)
    assert run.scalars("loss").value.tolist() == losses
    gradients, updates = (run.stats("w", kind).norm for kind in ("weight_grad", "update"))
    np.testing.assert_allclose(updates, 0.1 * gradients, rtol=1e-5)


def test_a_sharpness_aware_step_applies_its_second_pass(watch):
    model, optimizer = job()
    with watch(model):
        cross_entropy(model(X), Y).backward()
        nudges = [0.05 * each.grad for each in model.parameters()]
        torch._foreach_add_([each.data for each in model.parameters()], nudges)
        optimizer.zero_grad()
        loss = cross_entropy(model(X), Y)
        loss.backward()
        torch._foreach_sub_([each.data for each in model.parameters()], nudges)
        optimizer.step()
    assert watch.run().scalars("loss")[["optimizer", "value"]].values.tolist() == [
        ["SGD", loss.item()]
    ]


def test_replicas_pool_under_their_modules_names(watch):
    def replica(module):
        made = module._replicate_for_data_parallel()
        made._modules = {name: replica(child) for name, child in module.named_children()}
        for name, parameter in module.named_parameters(recurse=False):
            setattr(made, name, parameter * 1)
        return made

    model, optimizer = job()
    with watch(model):
        cross_entropy(torch.cat([replica(model)(part) for part in X.chunk(2)]), Y).backward()
        optimizer.step()
    assert_step(watch.run(), *plain_step())


def test_optimizers_that_step_inside_the_backward_pass_take_one_step(watch):
    model, _ = job()
    optimizers = {each: torch.optim.SGD([each], 0.1) for each in model.parameters()}

    def apply(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(apply)
    with watch(model):
        cross_entropy(model(X), Y).backward()
    assert_step(watch.run(), *plain_step())


def test_torch_func_is_named_as_the_cause(watch):
    model, optimizer = job()

    def loss_of(parameters):
        return cross_entropy(torch.func.functional_call(model, parameters, X), Y)

    with pytest.warns(gs.GradsightWarning, match="torch.func") as told, watch(model):
        gradients = torch.func.grad(loss_of)(dict(model.named_parameters()))
        for name, parameter in model.named_parameters():
            parameter.grad = gradients[name].detach()
        optimizer.step()
    assert not any("torch.compile" in str(each.message) for each in told)
    found = watch.run().tensor("0.weight", "weight_grad", 0)
    np.testing.assert_allclose(found, plain_step()[1], atol=1e-7)


@pytest.mark.filterwarnings("ignore:.*already holds a run")
class TestResuming:
    def first_attempt(self, watch, **options):
        model, optimizer = job()
        with watch(model, **options):
            train(model, optimizer, 3)
            halfway = copy.deepcopy(model)
            train(model, optimizer, 3)
        return halfway, model

    @pytest.mark.parametrize(("checkpoint", "step"), [(0, 3), (1, 6)])
    def test_weights_equal_to_a_steps_mean_that_it_resumes_there(self, checkpoint, step, watch):
        model = self.first_attempt(watch)[checkpoint]
        with pytest.warns(gs.GradsightWarning, match=f"resume at step {step}"), watch(model):
            train(model, torch.optim.SGD(model.parameters(), 0.1), 4)
        assert watch.run().steps() == list(range(step + 4))

    def test_a_rerun_from_the_same_seed_starts_over(self, watch):
        self.first_attempt(watch)
        model, optimizer = job()
        with watch(model):
            train(model, optimizer, 2)
        assert watch.run().steps() == [0, 1]

    @pytest.mark.filterwarnings("ignore:Detected call")
    def test_a_scheduler_tells_the_step_and_the_attempt_begins_densely(self, watch):
        model, optimizer = job()
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 10**6)
        scheduler.load_state_dict(scheduler.state_dict() | {"last_epoch": 50_050})
        with pytest.warns(gs.GradsightWarning, match="scheduler"), watch(model, every="auto"):
            train(model, optimizer, 3)
        assert watch.run().steps() == [50_050, 50_051, 50_052]


def test_a_closures_first_step_has_its_weights_with_no_target(tmp_path):
    model, optimizer = job()
    with gs.watch(dir=tmp_path, tensors="*"):
        optimizer.step(lambda: cross_entropy(model(X), Y).backward())
    assert_step(gs.load(tmp_path), *plain_step())
