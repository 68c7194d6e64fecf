"""Healthy PyTorch programs, most with something that looks ill."""

from copy import deepcopy

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW

from benchmarks.diagnosis.registry import healthy
from benchmarks.diagnosis.tuning import _common as sets
from benchmarks.diagnosis.tuning._torch import (
    Transformer,
    batches,
    convnet,
    error,
    fit,
    mlp,
    next_word_loss,
    seeded,
)


@healthy
@seeded
def bias_before_batch_norm(watch):
    model = convnet().insert(1, nn.BatchNorm2d(8)).insert(4, nn.BatchNorm2d(8))
    return fit(watch, model, sets.digits((1, 8, 8)))


@healthy
@seeded
def masked_attention_with_warm_up(watch):
    model, data = Transformer(), sets.text()
    optimizer = AdamW(model.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1e-4, total_iters=100)
    with watch(model):
        for x, y in batches(data, 250):
            optimizer.zero_grad()
            next_word_loss(model(x), y).backward()
            optimizer.step()
            schedule.step()
    return error(model, data)


@healthy
@seeded
def lora_on_a_frozen_model(watch):
    class Lora(nn.Module):
        def __init__(self, base):
            super().__init__()
            self.base, self.a, self.b = base, nn.Linear(64, 8, False), nn.Linear(8, 32, False)
            nn.init.zeros_(self.b.weight)

        def forward(self, x):
            return self.base(x) + self.b(self.a(x))

    model = mlp(64, 32, 10).requires_grad_(False)
    model[0] = Lora(model[0])
    return fit(watch, model, sets.digits(), Adam(model.parameters(), 1e-2), steps=300)


@healthy
@seeded
def language_model_at_a_rate_of_20(watch):
    class Words(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.lstm = nn.Embedding(50, 24), nn.LSTM(24, 24, batch_first=True)
            self.out = nn.Linear(24, 50)

        def forward(self, ids):
            return self.out(self.lstm(self.embed(ids))[0])

    model = Words()
    return fit(watch, model, sets.text(), SGD(model.parameters(), 20), next_word_loss, clip=0.25)


@healthy
@seeded
def already_converged(watch):
    """The watch starts when there is nothing left to learn."""
    model, data = mlp(13, 16, 3), sets.wine()
    optimizer = Adam(model.parameters(), 1e-2)
    fit(lambda _: torch.enable_grad(), model, data, optimizer, steps=400)
    return fit(watch, model, data, SGD(model.parameters(), 0.01), steps=100)


@healthy
@seeded
def loss_scaling(watch):
    """The scale starts too high for half precision, so some steps are skipped."""
    model, data = mlp(64, 32, 10), sets.digits()
    optimizer = Adam(model.parameters(), 5e-3)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20, growth_interval=30)
    with watch(model):
        for x, y in batches(data, 200):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = F.cross_entropy(model(x), y)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    return error(model, data)


@healthy
@seeded
def accumulation(watch):
    model, data = mlp(64, 32, 10), sets.digits()
    optimizer = SGD(model.parameters(), 0.1, momentum=0.9)
    with watch(model):
        for count, (x, y) in enumerate(batches(data, 480, size=8), 1):
            (F.cross_entropy(model(x), y) / 4).backward()
            if count % 4 == 0:
                optimizer.step()
                optimizer.zero_grad()
    return error(model, data)


@healthy
@seeded
def gan(watch):
    """Its error is the distance of the generated mean from the real one, which starts near 1.4."""
    model = nn.ModuleDict({"generator": mlp(4, 16, 2), "critic": mlp(2, 32, 1)})
    optimizers = {name: Adam(part.parameters(), 2e-3, (0.5, 0.999)) for name, part in model.items()}

    def update(name, loss):
        optimizers[name].zero_grad()
        loss.backward()
        optimizers[name].step()

    def judged(points, label):
        return F.binary_cross_entropy_with_logits(model.critic(points), torch.full((64, 1), label))

    with watch(model):
        for _ in range(400):
            real, fake = 1 + 0.5 * torch.randn(64, 2), model.generator(torch.randn(64, 4))
            update("critic", judged(real, 1.0) + judged(fake.detach(), 0.0))
            update("generator", judged(fake, 1.0))
    return (model.generator(torch.randn(500, 4)).mean(0) - 1).norm().item()


@healthy
@seeded
def target_network(watch):
    """Learns the value of a state that shrinks by half, whose reward is its first coordinate."""
    online = mlp(2, 32, 1)
    target, optimizer = deepcopy(online), Adam(online.parameters(), 3e-3)
    with watch(nn.ModuleDict({"online": online, "target": target})):
        for step in range(300):
            state = torch.randn(32, 2)
            with torch.no_grad():
                goal = state[:, :1] + 0.9 * target(state / 2)
            optimizer.zero_grad()
            F.smooth_l1_loss(online(state), goal).backward()
            optimizer.step()
            if step % 25 == 24:
                target.load_state_dict(online.state_dict())
    return F.mse_loss(online(state), state[:, :1] / (1 - 0.9 / 2)).item()


@healthy
@seeded
def straight_through_estimator(watch):
    class Sign(nn.Module):
        def forward(self, x):
            return x + (x.sign() - x).detach()

    return fit(watch, mlp(64, 48, 10, activation=Sign), sets.digits())


@healthy
@seeded
def contrastive_loss(watch):
    """Its error is the share of noisy images that are not matched with their other view."""
    model = mlp(64, 32, 16)
    optimizer, own = Adam(model.parameters(), 3e-3), torch.arange(32)

    def similarity(x):
        one, other = (F.normalize(model(x + 0.1 * torch.randn_like(x))) for _ in range(2))
        return one @ other.T / 0.1

    data = sets.digits()
    with watch(model):
        for x, _ in batches(data, 200):
            optimizer.zero_grad()
            F.cross_entropy(similarity(x), own).backward()
            optimizer.step()
    return (similarity(torch.tensor(data.x_test[:32])).argmax(1) != own).float().mean().item()


@healthy
@seeded
def noisy_regression(watch):
    """Half of the target's variance cannot be explained, so the loss soon levels off."""
    return fit(watch, mlp(10, 16, 1), sets.diabetes(), loss=F.mse_loss, steps=300)
