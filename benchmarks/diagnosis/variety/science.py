"""Healthy physics-informed and time-series models."""

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.diagnosis.registry import healthy
from benchmarks.diagnosis.tuning._torch import mlp
from benchmarks.diagnosis.variety._loops import train


def derivative(y, x):
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def poisson(model, x):
    ends = model(torch.tensor([[-1.0], [1.0]]))
    residual = derivative(derivative(model(x), x), x) + torch.pi**2 * torch.sin(torch.pi * x)
    return residual.square().mean() + 10 * ends.square().mean()


@healthy
def poissons_equation(watch):
    model = mlp(1, 24, 24, 24, 1, activation=nn.Tanh)
    return train(
        watch, model, lambda: poisson(model, torch.empty(64, 1).uniform_(-1, 1).requires_grad_())
    )


@healthy
def poissons_equation_by_lbfgs(watch):
    model, x = (
        mlp(1, 16, 16, 1, activation=nn.Tanh),
        torch.linspace(-1, 1, 48)[:, None].requires_grad_(),
    )
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=10, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        (loss := poisson(model, x)).backward()
        return loss

    with watch(model):
        return [optimizer.step(closure).item() for _ in range(40)][-1]


@healthy
def hamiltonian_network(watch):
    """Only its derivatives are fitted, so its last bias has nothing to learn from."""
    energy = mlp(2, 32, 32, 1, activation=nn.Softplus)

    def loss():
        state = torch.randn(64, 2, requires_grad=True)
        truth = torch.stack([state[:, 0].sin(), state[:, 1]], 1).detach()
        return F.mse_loss(derivative(energy(state), state), truth)

    return train(watch, energy, loss, 1e-2)


@healthy
def neural_differential_equation(watch):
    field, turn = mlp(2, 32, 2, activation=nn.Tanh), torch.tensor([[-0.1, 1.0], [-1.0, -0.1]])

    def loss():
        state = start = torch.randn(32, 2)
        for _ in range(10):
            state = state + 0.1 * field(state)
        return (state - start @ turn.matrix_exp()).abs().mean()

    return train(watch, field, loss, steps=150)


class Sine(nn.Module):
    def forward(self, x):
        return torch.sin(30 * x)


@healthy
def sine_network_fits_a_signal(watch):
    model, x = mlp(1, 32, 32, 1, activation=Sine), torch.linspace(-1, 1, 256)[:, None]
    for layer in model[2::2]:
        nn.init.uniform_(layer.weight, -0.014, 0.014)
    return train(watch, model, lambda: F.mse_loss(model(x), (20 * x**2).sin()), 1e-4)


def waves(count=32, length=32):
    time = torch.arange(length + 4) + 100 * torch.rand(count, 1)
    series = (time / 3).sin() + 0.5 * (time / 7).sin() + 0.2 * torch.randn(time.shape)
    return series[:, :length], series[:, length:]


def forecasting(forecast, loss=F.mse_loss):
    return lambda: loss(forecast((window := waves())[0]), window[1])


@healthy
def linear_forecast(watch):
    return train(watch, model := nn.Linear(32, 4), forecasting(model))


@healthy
def dilated_convolutions(watch):
    layers = [
        m
        for n, d in [(1, 1), (16, 2), (16, 4)]
        for m in (nn.Conv1d(n, 16, 3, dilation=d), nn.ReLU())
    ]
    model = nn.Sequential(nn.Unflatten(1, (1, 32)), *layers, nn.Flatten(), nn.Linear(16 * 18, 4))
    return train(watch, model, forecasting(model, F.l1_loss))


@healthy
def lstm_with_a_gaussian_likelihood(watch):
    model = nn.ModuleList([nn.LSTM(1, 24, batch_first=True), nn.Linear(24, 8)])

    def likelihood(output, y):
        return F.gaussian_nll_loss(output[:, :4], y, F.softplus(output[:, 4:]))

    loss = forecasting(lambda x: model[1](model[0](x[..., None])[0][:, -1]), likelihood)
    return train(watch, model, loss, 1e-2, 150)


@healthy
def quantiles_from_patches(watch):
    encoder = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model = nn.Sequential(
        nn.Unflatten(1, (4, 8)), nn.Linear(8, 16), encoder, nn.Flatten(), nn.Linear(64, 4)
    )

    def pinball(output, y):
        return torch.max(0.9 * (y - output), 0.1 * (output - y)).mean()

    return train(watch, model, forecasting(model, pinball), steps=200)


@healthy
def prices_in_the_tens(watch):
    """Targets that were never standardised, and that the model reaches all the same."""
    model = mlp(8, 64, 64, 1)

    def loss():
        x = torch.randn(32, 8)
        return F.mse_loss(model(x), 22 + 6 * x[:, :1] + 3 * x[:, 1:2].abs() + torch.randn(32, 1))

    return train(watch, model, loss, 1e-3, 600)
