"""PyTorch loops."""

from collections import OrderedDict

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.conformance.reference import INITIAL, LAYERS, LEARNING_RATE, X, Y
from tests.conformance.registry import mode

ACTIVATIONS = {"tanh": torch.tanh, "relu": torch.relu_, None: lambda x: x}


class Dense(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.kernel = nn.Parameter(torch.tensor(INITIAL[f"{name}/kernel"]))
        self.bias = nn.Parameter(torch.tensor(INITIAL[f"{name}/bias"]))
        self.activation = ACTIVATIONS[LAYERS[name][2]]

    def forward(self, x):
        return self.activation(x @ self.kernel + self.bias)


def torch_mode(name, **traits):
    """Registers `steps(model, optimizer)`, which gives a function that takes one step."""

    def register(steps):
        def train(watch):
            model = nn.Sequential(OrderedDict((layer, Dense(layer)) for layer in LAYERS))
            by_hand = "hand" in name
            optimizer = None if by_hand else torch.optim.Adam(model.parameters(), LEARNING_RATE)

            def weights():
                named = model.state_dict().items()
                return {key.replace(".", "/"): value.numpy().copy() for key, value in named}

            step, history = steps(model, optimizer), [weights()]
            with watch(model):
                for x, y in zip(X, Y, strict=True):
                    model.zero_grad()
                    step(torch.tensor(x), torch.tensor(y))
                    history.append(weights())
            return history

        names = {weight: weight.replace("/", ".") for weight in INITIAL}
        return mode(f"torch-{name}", names=names, exact=True, **traits)(train)

    return register


def mse(prediction, y):
    return nn.functional.mse_loss(prediction, y)


@torch_mode("clipping")
def clipping(model, optimizer):
    def step(x, y):
        model(x)  # evaluated with gradients on, and never differentiated
        mse(model(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()

    return step


@torch_mode("closure")
def closure(model, optimizer):
    return lambda x, y: optimizer.step(lambda: mse(model(x), y).backward())


@torch_mode("accumulation")
def accumulation(model, optimizer):
    def step(x, y):
        for part, target in zip(x.chunk(2), y.chunk(2), strict=True):
            (mse(model(part), target) / 2).backward()
        optimizer.step()

    return step


@torch_mode("two-backward-passes")
def two_backward_passes(model, optimizer):
    def step(x, y):
        errors = (model(x) - y).square() / y.numel()
        errors[:, 0].sum().backward(retain_graph=True)
        errors[:, 1:].sum().backward()
        optimizer.step()

    return step


@torch_mode("grad-scaler")
def grad_scaler(model, optimizer):
    scaler = torch.amp.GradScaler("cpu")

    def step(x, y):
        scaler.scale(mse(model(x), y)).backward()
        scaler.step(optimizer)
        scaler.update()

    return step


for reentrant in (False, True):

    @torch_mode("checkpoint" + "-reentrant" * reentrant)
    def checkpointing(model, optimizer, reentrant=reentrant):
        model.forward = lambda x: model.out(
            checkpoint(model.hidden2, model.hidden1(x), use_reentrant=reentrant)
        )
        return lambda x, y: (mse(model(x), y).backward(), optimizer.step())


@torch_mode("by-hand-through-data")
def by_hand(model, _):
    def step(x, y):
        mse(model(x), y).backward()
        for parameter in model.parameters():
            parameter.data -= LEARNING_RATE * parameter.grad

    return step


@torch_mode("by-hand-from-autograd-grad")
def from_autograd_grad(model, _):
    def step(x, y):
        gradients = torch.autograd.grad(mse(model(x), y), model.parameters())
        with torch.no_grad():
            for parameter, gradient in zip(model.parameters(), gradients, strict=True):
                parameter -= LEARNING_RATE * gradient

    return step
