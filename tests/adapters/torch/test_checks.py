"""`gs.check` on PyTorch steps: each fault beside its repaired twin, and healthy models."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import gradsight as gs


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def mlp(*last, outputs=3, middle=nn.Tanh):
    return nn.Sequential(nn.Linear(5, 8), middle(), nn.Linear(8, outputs), *last)


def batch():
    return torch.randn(12, 5), torch.arange(12) % 3


def step_of(model, loss=F.cross_entropy, optimizer=None, forward=None):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 1e-2)

    def step(x, y):
        optimizer.zero_grad()
        loss((forward or model)(x), y).backward()
        optimizer.step()

    return step


def check_with(between):
    """An MLP with a function between its layers."""
    model = mlp()
    return gs.check(step_of(model, forward=lambda x: model[2](between(model[:2](x)))), *batch())


def non_finite(faulty):
    return check_with(lambda h: ((h - h.detach()).square() + (0 if faulty else 1)).sqrt() + h)


def detached(faulty):
    return check_with(lambda h: h.detach() if faulty else h)


def dead_relu(faulty):
    model = mlp(middle=nn.ReLU)
    nn.init.constant_(model[0].bias, -50 if faulty else 0)
    return gs.check(step_of(model), *batch())


def left_out(faulty):
    model = mlp()
    optimizer = torch.optim.SGD((model[2] if faulty else model).parameters(), 0.1)
    return gs.check(step_of(model, optimizer=optimizer), *batch())


def wrong_gradient(faulty):
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x**3

        @staticmethod
        def backward(ctx, arriving):
            return arriving * (3.03 if faulty else 3) * ctx.saved_tensors[0] ** 2

    return check_with(Cube.apply)


def wrong_in_numpy(faulty):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return torch.from_numpy(np.sin(x.detach().numpy()))

        @staticmethod
        def backward(ctx, arriving):
            return arriving * (torch.sin if faulty else torch.cos)(ctx.saved_tensors[0])

    return check_with(Sine.apply)


def climbing(faulty):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, maximize=faulty)
    return gs.check(step_of(model, optimizer=optimizer), *batch())


def stale(faulty):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(x, y):
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        if not faulty:
            optimizer.zero_grad(set_to_none=False)

    return gs.check(step, *batch())


def unused(faulty):
    inner = step_of(mlp())
    return gs.check(
        lambda x, extra, y: inner(x + (x if faulty else extra), y), torch.randn(12, 5), *batch()
    )


def mixing(faulty):
    return check_with(lambda h: h.t().reshape(12, 8) if faulty else h.t().t())


def softmax_over_the_batch(faulty):
    model = mlp(nn.LogSoftmax(dim=0 if faulty else 1))
    return gs.check(step_of(model, F.nll_loss), *batch())


def broadcast(faulty, loss=F.mse_loss):
    target = torch.randn(12) if faulty else torch.randn(12, 1)
    return gs.check(step_of(mlp(outputs=1), loss), batch()[0], target)


def broadcast_in_l1(faulty):
    return broadcast(faulty, F.l1_loss)


def softmax_twice(faulty):
    return gs.check(step_of(mlp(nn.Softmax(1) if faulty else nn.Identity())), *batch())


def likelihood_of_logits(faulty):
    model = mlp(nn.Identity() if faulty else nn.LogSoftmax(1))
    return gs.check(step_of(model, F.nll_loss), *batch())


def sigmoid_twice(faulty):
    loss = F.binary_cross_entropy_with_logits if faulty else F.binary_cross_entropy
    return gs.check(step_of(mlp(nn.Sigmoid()), loss), batch()[0], torch.rand(12, 3).round())


def unscaled(faulty):
    return gs.check(step_of(mlp()), torch.rand(12, 5) * (255 if faulty else 1), batch()[1])


def identical(faulty):
    model = mlp()
    for parameter in model.parameters() if faulty else ():
        nn.init.constant_(parameter, 0.1)
    return gs.check(step_of(model), *batch())


def linear(faulty):
    return gs.check(step_of(mlp(middle=nn.Identity if faulty else nn.GELU)), *batch())


def penalty(faulty):
    model = mlp()

    def loss(logits, y):
        squares = sum(each.pow(2).sum() for each in model.parameters())
        return F.cross_entropy(logits, y) + (100 if faulty else 1e-4) * squares

    return gs.check(step_of(model, loss), *batch())


FAULTS = [
    (non_finite, "non-finite", "sqrt"),
    (detached, "no-gradient", "Remove the detach()"),
    (dead_relu, "no-gradient", "is off for every example"),
    (left_out, "not-updated", "0.weight"),
    (wrong_gradient, "wrong-gradient", "'Cube' gives 1.01 times"),
    (wrong_in_numpy, "wrong-gradient", "'Sine'"),
    (climbing, "wrong-direction", "goes up"),
    (stale, "stale-gradients", "zero_grad()"),
    (unused, "unused-input", "extra"),
    (mixing, "batch-mixing", "transpose"),
    (softmax_over_the_batch, "batch-mixing", "log_softmax"),
    (broadcast, "shape-broadcast", "(12, 12)"),
    (broadcast_in_l1, "shape-broadcast", "(12, 12)"),
    (softmax_twice, "output-loss-mismatch", "CrossEntropyLoss"),
    (likelihood_of_logits, "output-loss-mismatch", "log_softmax"),
    (sigmoid_twice, "output-loss-mismatch", "sigmoid is applied twice"),
    (unscaled, "unscaled-inputs", "Where x first meets"),
    (identical, "identical-neurons", "0.weight"),
    (linear, "linear-stack", "whole network"),
    (penalty, "penalty-dominates", "Regularisation"),
]


def serious(report):
    return [finding for finding in report.findings if finding.severity != "note"]


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize(("case", "code", "words"), FAULTS, ids=[f[0].__name__ for f in FAULTS])
def test_a_fault_is_found_and_its_repair_passes(case, code, words):
    report = case(True)
    said = [f"{each.message} {each.fix}" for each in serious(report) if each.code == code]
    assert any(words in text for text in said), report
    repaired = case(False)
    assert (serious(repaired), repaired.unchecked) == ([], [])


def convolutional():
    layers = nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(12, 3))
    return step_of(model), torch.randn(12, 1, 6, 6), batch()[1]


def transformer(dropout=0.1):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)
    model = nn.ModuleList([nn.Embedding(9, 8), encoder, nn.Linear(8, 9)])
    mask = nn.Transformer.generate_square_subsequent_mask(5)

    def forward(ids):
        return model[2](encoder(model[0](ids), mask)).transpose(1, 2)

    ids = torch.randint(9, (6, 6))
    return step_of(model, forward=forward), ids[:, :-1], ids[:, 1:]


def fused_attention():
    return transformer(dropout=0)


def recurrent(kind=nn.LSTM):
    model = nn.ModuleList([kind(5, 6, batch_first=True), nn.Linear(6, 3)])
    step = step_of(model, forward=lambda x: model[1](model[0](x)[0][:, -1]))
    return step, torch.randn(12, 3, 5), batch()[1]


def gated():
    return recurrent(nn.GRU)


def sparse_embedding():
    model = nn.Sequential(nn.Embedding(50, 4, sparse=True), nn.Flatten(), nn.Linear(8, 3))
    step = step_of(model, optimizer=torch.optim.SGD(model.parameters(), 0.1))
    return step, torch.randint(50, (12, 2)), batch()[1]


def dropout_and_views_in_place():
    layers = nn.Linear(5, 8), nn.ReLU(inplace=True), nn.Dropout(0.3), nn.Flatten()
    return step_of(nn.Sequential(*layers, nn.Linear(16, 3))), torch.randn(12, 2, 5), batch()[1]


def writes_into_slices():
    model = mlp()

    def forward(x):
        hidden = model[:2](x).clone()
        hidden[:, :4] *= 2
        hidden[:, 4] = x[:, 0]
        return model[2](hidden)

    return step_of(model, forward=forward), *batch()


def lora():
    base = mlp().requires_grad_(False)
    model = nn.ModuleList([base, nn.Linear(5, 2, bias=False), nn.Linear(2, 8, bias=False)])
    nn.init.zeros_(model[2].weight)
    return step_of(model, forward=lambda x: base[1:](base[0](x) + model[2](model[1](x)))), *batch()


def vae():
    model = nn.ModuleList([mlp(outputs=10), mlp(nn.Sigmoid(), outputs=5)])
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)

    def step(x):
        mean, log_variance = model[0](x).chunk(2, dim=1)
        code = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        divergence = -0.5 * (1 + log_variance - mean**2 - log_variance.exp()).sum()
        optimizer.zero_grad()
        (F.binary_cross_entropy(model[1](code), x, reduction="sum") + divergence).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return step, torch.rand(12, 5)


def gan():
    maker, critic = mlp(outputs=5), mlp(outputs=1)
    makers, critics = (torch.optim.Adam(each.parameters()) for each in (maker, critic))

    def loss(x, label):
        return F.binary_cross_entropy_with_logits(critic(x), torch.full((12, 1), label))

    def step(real):
        fake = maker(torch.randn(12, 5))
        critics.zero_grad()
        loss(real, 1.0).backward()
        loss(fake.detach(), 0.0).backward()
        critics.step()
        makers.zero_grad()
        loss(fake, 1.0).backward()
        makers.step()

    return step, batch()[0]


def gradient_penalty():
    model = mlp()

    def forward(x):
        forward.x = x.clone().requires_grad_()
        return model(forward.x)

    def loss(logits, y):
        (slope,) = torch.autograd.grad(logits.sum(), forward.x, create_graph=True)
        return F.cross_entropy(logits, y) + slope.square().mean()

    return step_of(model, loss, forward=forward), *batch()


def mixed_precision():
    model, scaler = mlp(), torch.amp.GradScaler("cpu", init_scale=2.0**20)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(x, y):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    return step, *batch()


def checkpointed(reentrant=False):
    model = nn.Sequential(nn.Linear(5, 5), nn.Tanh(), mlp(middle=nn.ReLU))

    def forward(x):
        return checkpoint(model[2], model[:2](x), use_reentrant=reentrant)

    return step_of(model, forward=forward), *batch()


def checkpointed_reentrantly():
    return checkpointed(reentrant=True)


def by_hand():
    weight = torch.randn(5, 3, requires_grad=True)

    def step(x, y):
        F.cross_entropy(x @ weight, y).backward()
        with torch.no_grad():
            weight.sub_(0.1 * weight.grad)
            weight.grad.zero_()

    return step, *batch()


def with_a_closure():
    model = mlp()
    optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=2)

    def step(x, y):
        def closure():
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            return loss

        optimizer.step(closure)

    return step, *batch()


HEALTHY = [
    with_a_closure,
    convolutional,
    transformer,
    fused_attention,
    recurrent,
    gated,
    sparse_embedding,
    dropout_and_views_in_place,
    writes_into_slices,
    lora,
    vae,
    gan,
    gradient_penalty,
    mixed_precision,
    checkpointed,
    checkpointed_reentrantly,
    by_hand,
]


@pytest.mark.parametrize("make", HEALTHY)
def test_a_healthy_model_gets_a_note_at_most_and_all_is_checked(make):
    report = gs.check(*make())
    assert (serious(report), report.unchecked) == ([], [])


def test_a_restricted_parameter_need_not_move_and_is_put_back():
    model = nn.Sequential(nn.Embedding(9, 5), mlp())
    optimizer, before = torch.optim.Adam(model.parameters()), model[0].weight.clone()
    with gs.restrict(optimizer, (model[0].weight, [7, 8])):
        step = step_of(model, optimizer=optimizer)
        assert serious(gs.check(step, torch.arange(12) % 6, batch()[1])) == []
        gs.snapshot(step, torch.arange(12) % 9, batch()[1])
    assert torch.equal(model[0].weight, before)
    assert not optimizer.state


@pytest.mark.slow
def test_the_command_checks_a_loop_that_is_written_inline(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import torch\n"
        "model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Softmax(1))\n"
        "optimizer = torch.optim.SGD(model.parameters(), 0.1)\n"
        "for x in torch.randn(5, 8, 4):\n"
        "    optimizer.zero_grad()\n"
        "    torch.nn.functional.cross_entropy(model(x), torch.arange(8) % 3).backward()\n"
        "    optimizer.step()\n"
        "print('went on')\n"
    )
    command = [sys.executable, "-m", "gradsight", "check", str(script)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 1, done.stderr
    assert "output-loss-mismatch" in done.stdout
    assert "went on" not in done.stdout
