"""Healthy GANs, diffusion models, flows and autoencoders."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import Adam

from benchmarks.diagnosis.registry import healthy
from benchmarks.diagnosis.tuning._torch import mlp
from benchmarks.diagnosis.variety._loops import descend, digits, train


def contest(watch, maker, judge, judge_loss, maker_loss, turns=1, steps=200):
    """Returns how far the mean of what is made lies from the mean digit."""
    makers, judges = (Adam(each.parameters(), 1e-3, (0.5, 0.9)) for each in (maker, judge))
    with watch(nn.ModuleDict({"maker": maker, "judge": judge})):
        for _ in range(steps):
            for _ in range(turns):
                descend(judges, judge_loss(digits()[0], maker(torch.randn(32, 8)).detach()))
            descend(makers, maker_loss(maker(torch.randn(32, 8))))
    return (maker(torch.randn(512, 8)).mean(0) - digits(512)[0].mean(0)).abs().mean().item()


@healthy
def convolutional_gan(watch):
    maker = nn.Sequential(
        *(nn.Unflatten(1, (8, 1, 1)), nn.ConvTranspose2d(8, 16, 4, bias=False), nn.BatchNorm2d(16)),
        *(nn.ReLU(), nn.ConvTranspose2d(16, 1, 4, 2, 1), nn.Sigmoid(), nn.Flatten()),
    )
    judge = nn.Sequential(
        *(nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 16, 4, 2, 1), nn.LeakyReLU(0.2)),
        *(nn.Conv2d(16, 1, 4), nn.Sigmoid(), nn.Flatten(0)),
    )

    def cost(x, label):
        return F.binary_cross_entropy(judge(x), torch.full((32,), label))

    return contest(
        watch, maker, judge, lambda x, z: cost(x, 1.0) + cost(z, 0.0), lambda z: cost(z, 1.0)
    )


@healthy
def wasserstein_gan_with_a_gradient_penalty(watch):
    maker, judge = mlp(8, 48, 64).append(nn.Sigmoid()), mlp(64, 48, 1)

    def loss(real, made):
        between = real.lerp(made, torch.rand(32, 1)).requires_grad_()
        (slope,) = torch.autograd.grad(judge(between).sum(), between, create_graph=True)
        return (judge(made) - judge(real)).mean() + 10 * ((slope.norm(dim=1) - 1) ** 2).mean()

    return contest(watch, maker, judge, loss, lambda made: -judge(made).mean(), 3, 120)


@healthy
def hinge_gan_with_spectral_norm(watch):
    maker, judge = mlp(8, 48, 64).append(nn.Sigmoid()), mlp(64, 48, 1, activation=nn.LeakyReLU)
    for layer in judge[::2]:
        nn.utils.parametrizations.spectral_norm(layer)

    def loss(real, made):
        return (F.relu(1 - judge(real)) + F.relu(1 + judge(made))).mean()

    return contest(watch, maker, judge, loss, lambda made: -judge(made).mean())


class Denoiser(nn.Module):
    """A U-Net of two levels, whose last layer starts at zero."""

    def __init__(self):
        super().__init__()
        self.time, self.enter = mlp(1, 16, 16, activation=nn.SiLU), nn.Conv2d(1, 16, 3, padding=1)
        self.inner = nn.Sequential(
            *(nn.GroupNorm(4, 16), nn.SiLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.GroupNorm(4, 32)),
            *(nn.SiLU(), nn.ConvTranspose2d(32, 16, 4, 2, 1), nn.SiLU()),
        )
        self.leave = nn.Conv2d(32, 1, 3, padding=1)
        for parameter in self.leave.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x, time):
        h = self.enter(x) + self.time(time.view(-1, 1))[..., None, None]
        return self.leave(torch.cat([h, self.inner(h)], 1))


@healthy
def diffusion(watch):
    model = Denoiser()

    def loss():
        x, time = 2 * digits(shape=(1, 8, 8))[0] - 1, torch.rand(32, 1, 1, 1)
        noise = torch.randn_like(x)
        return F.mse_loss(model((1 - time).sqrt() * x + time.sqrt() * noise, time), noise)

    return train(watch, model, loss, 1e-3, 200)


@healthy
def flow_matching_on_a_ring(watch):
    """Most of its loss is noise that no model can remove."""
    model = mlp(3, 64, 64, 2, activation=nn.ELU)

    def loss():
        start, time = torch.randn(256, 2), torch.rand(256, 1)
        end = 2 * F.normalize(torch.randn(256, 2))
        return F.mse_loss(model(torch.cat([start.lerp(end, time), time], 1)), end - start)

    return train(watch, model, loss, 1e-2)


@healthy
def variational_autoencoder(watch):
    model = nn.ModuleList([mlp(64, 48, 8), mlp(4, 48, 64).append(nn.Sigmoid())])

    def loss():
        centre, log_variance = model[0](x := digits()[0]).chunk(2, 1)
        made = model[1](centre + torch.randn_like(centre) * (log_variance / 2).exp())
        divergence = (centre**2 + log_variance.exp() - log_variance - 1).sum() / 2
        return F.binary_cross_entropy(made, x, reduction="sum") + divergence

    return train(watch, model, loss)


@healthy
def quantised_autoencoder(watch):
    model = nn.ModuleList([mlp(64, 32, 4), nn.Embedding(32, 4), mlp(4, 32, 64)])
    nn.init.uniform_(model[1].weight, -0.3, 0.3)

    def loss():
        code = model[0](x := digits()[0])
        nearest = model[1](torch.cdist(code, model[1].weight).argmin(1))
        pull = F.mse_loss(nearest, code.detach()) + 0.25 * F.mse_loss(code, nearest.detach())
        return F.mse_loss(model[2](code + (nearest - code).detach()), x) + pull

    return train(watch, model, loss)


@healthy
def normalising_flow(watch):
    """Its loss, a negative log-density, goes below zero."""
    couplings = nn.ModuleList(mlp(1, 24, 2, activation=nn.Tanh) for _ in range(4))

    def loss():
        a = 0.3 * torch.randn(128, 1)
        b, volume = 3 * a**2 + 0.05 * torch.randn(128, 1), 0
        for coupling in couplings:
            stretch, shift = coupling(a).chunk(2, 1)
            a, b, volume = b * stretch.exp() + shift, a, volume + stretch
        return ((a**2 + b**2) / 2 - volume).mean()

    return train(watch, couplings, loss)
