"""PyTorch loops that train well, most with a pattern that looks ill."""

import copy

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.diagnosis.held_out import _common as sets
from benchmarks.diagnosis.held_out._torch import (
    Recurrent,
    Transformer,
    adam,
    batches,
    convnet,
    error,
    mlp,
    seeded,
    sgd,
    train,
)
from benchmarks.diagnosis.registry import healthy


@healthy
def bias_before_batch_norm(watch):
    data, model = seeded(sets.digits(1, 8, 8)), convnet()
    model.insert(3, nn.BatchNorm2d(12))
    model.insert(1, nn.BatchNorm2d(8))
    return train(watch, model, data, sgd(model, 0.05, momentum=0.9, weight_decay=5e-4))


@healthy
def transformer_with_warm_up(watch):
    data, model = seeded(sets.digits(8, 8)), Transformer()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1e-3, total_iters=80)
    return train(watch, model, data, optimizer, steps=250, after=schedule.step)


@healthy
def lora_on_a_frozen_model(watch):
    class Adapted(nn.Module):
        def __init__(self, base):
            super().__init__()
            self.base = base
            self.a, self.b = nn.Linear(64, 6, bias=False), nn.Linear(6, 32, bias=False)
            nn.init.zeros_(self.b.weight)

        def forward(self, x):
            return self.base(x) + self.b(self.a(x))

    data, model = seeded(sets.digits()), mlp(64, 32, 10)
    train(sets.unwatched, model, data, adam(model, 0.01), steps=100)
    model[0] = Adapted(model.requires_grad_(False)[0])
    mirrored = sets.digits(8, 8).inputs(lambda x: x[:, :, ::-1].reshape(-1, 64))
    return train(watch, model.train(), mirrored, adam(model, 0.01))


@healthy
def language_model_at_a_rate_of_20(watch):
    data = seeded(sets.text())
    model = nn.ModuleList(
        [nn.Embedding(60, 16), nn.LSTM(16, 24, batch_first=True), nn.Linear(24, 60)]
    )
    nn.init.uniform_(model[0].weight, -0.1, 0.1)
    optimizer = sgd(model, 20)

    def predict(x):
        return model[2](model[1](model[0](x))[0])

    with watch(model):
        for x, y in batches(data, 200):
            optimizer.zero_grad()
            F.cross_entropy(predict(x).flatten(0, 1), y.flatten()).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
    return data.error(predict(torch.as_tensor(data.test_x)).detach())


@healthy
def causal_mask_of_minus_infinity(watch):
    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(60, 16), nn.Linear(16, 60)
            self.query, self.key, self.value = (nn.Linear(16, 16) for _ in range(3))
            self.softmax = nn.Softmax(-1)

        def forward(self, x):
            x, future = self.embed(x), torch.ones(10, 10, dtype=torch.bool).triu(1)
            scores = (self.query(x) @ self.key(x).mT / 4).masked_fill(future, -torch.inf)
            return self.head(x + self.softmax(scores) @ self.value(x))

    data, model = seeded(sets.text()), Decoder()
    return train(watch, model, data, adam(model, 0.01), lambda out, y: F.cross_entropy(out.mT, y))


@healthy
def loss_scaling_skips_some_steps(watch):
    data, model = seeded(sets.digits()), mlp(64, 32, 10)
    optimizer, scaler = adam(model, 0.01), torch.amp.GradScaler("cpu", 2.0**19, growth_interval=25)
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
def accumulation_over_four_batches(watch):
    data, model = seeded(sets.table("breast_cancer")), mlp(30, 16, 2, activation=nn.GELU)
    optimizer = adam(model)
    with watch(model):
        for index, (x, y) in enumerate(batches(data, 600, 8), 1):
            (F.cross_entropy(model(x), y) / 4).backward()
            if index % 4 == 0:
                optimizer.step()
                optimizer.zero_grad()
    return error(model, data)


@healthy
def gan(watch):
    """The error is the distance between the real and the generated mean, at first about 1.4."""
    data = seeded(sets.circles().inputs(lambda x: x / 2 + 1))
    model = nn.ModuleDict({"maker": mlp(4, 24, 2), "judge": mlp(2, 32, 1, activation=nn.LeakyReLU)})
    makers, judges = (adam(part, 2e-3, betas=(0.5, 0.999)) for part in model.values())

    def loss(x, label):
        return F.binary_cross_entropy_with_logits(model.judge(x), torch.full((32, 1), label))

    with watch(model):
        for x, _ in batches(data, 300):
            fake = model.maker(torch.randn(32, 4))
            judges.zero_grad()
            (loss(x, 1.0) + loss(fake.detach(), 0.0)).backward()
            judges.step()
            makers.zero_grad()
            loss(fake, 1.0).backward()
            makers.step()
    return (model.maker(torch.randn(500, 4)).detach().mean(0) - 1).norm()


@healthy
def straight_through_binary_code(watch):
    class Sign(nn.Module):
        def forward(self, x):
            return x + (x.sign() - x).detach()

    data = seeded(sets.digits())
    model = nn.Sequential(
        nn.Linear(64, 48), nn.BatchNorm1d(48), nn.Hardtanh(), Sign(), nn.Linear(48, 10)
    )
    return train(watch, model, data, adam(model))


@healthy
def contrastive_views(watch):
    """The error is the share of digits whose nearest neighbour is another digit."""
    data, model = seeded(sets.digits()), mlp(64, 48, 16)
    optimizer = adam(model)
    with watch(model):
        for x, _ in batches(data, 200):
            first, second = (F.normalize(model(x + 0.2 * torch.randn_like(x))) for _ in range(2))
            optimizer.zero_grad()
            F.cross_entropy(first @ second.T / 0.2, torch.arange(32)).backward()
            optimizer.step()
    known, new = (F.normalize(model(torch.as_tensor(x))) for x in (data.x, data.test_x))
    return np.mean(data.y[(new @ known.T).argmax(1).numpy()] != data.test_y)


@healthy
def value_learning_with_a_target_network(watch):
    """A state halves at each move and pays its first coordinate, so its value is known."""
    data = seeded(sets.surface())
    data = data._replace(test_y=data.test_x[:, :1] / (1 - 0.9 * 0.5))
    model = mlp(4, 32, 1)
    target, optimizer = copy.deepcopy(model), adam(model, 5e-3)
    with watch(model):
        for step, (x, _) in enumerate(batches(data, 300)):
            optimizer.zero_grad()
            F.smooth_l1_loss(model(x), x[:, :1] + 0.9 * target(x / 2).detach()).backward()
            optimizer.step()
            if step % 25 == 0:
                target.load_state_dict(model.state_dict())
    return error(model, data)


@healthy
def converged_before_the_watch(watch):
    data, model = seeded(sets.table("wine")), mlp(13, 16, 3)
    optimizer = adam(model, 0.01)
    train(sets.unwatched, model, data, optimizer, steps=300)
    return train(watch, model.train(), data, optimizer, steps=150)


@healthy
def gru_forecast(watch):
    data, model = seeded(sets.waves()), Recurrent(nn.GRU(1, 16), 1)
    return train(watch, model, data, torch.optim.RMSprop(model.parameters(), 3e-3), F.mse_loss)


@healthy
def residual_blocks_with_zero_gates(watch):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.branch, self.gate = mlp(24, 24, 24), nn.Parameter(torch.zeros(()))

        def forward(self, x):
            return x + self.gate * self.branch(x)

    data = seeded(sets.surface())
    model = nn.Sequential(nn.Linear(4, 24), Block(), Block(), Block(), nn.Linear(24, 1))
    return train(watch, model, data, adam(model, 0.01), F.mse_loss, steps=250)
