"""The branched network in PyTorch."""

import torch
from torch import nn

from tests.conformance.branched.reference import (
    BATCHES,
    CLIP,
    EPSILON,
    INITIAL,
    LEARNING_RATE,
    split,
)

NAMES = {name: name.split("/")[0] + (".bias" if "/b" in name else ".weight") for name in INITIAL}


def laid_out(name, values):
    """From the reference's layout to PyTorch's."""
    if name.endswith("kernel"):
        return values.T
    return values.swapaxes(1, 2) if name in ("conv", "norm", "squash") else values


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(2, 3, 2, bias=False), nn.BatchNorm1d(3, EPSILON)
        self.squash, self.bend, self.embed = nn.Tanh(), nn.Tanh(), nn.Embedding(6, 3)
        self.pool, self.bag = Function(lambda x: x.mean(2)), Function(lambda x: x.mean(1))
        self.join, self.residual = Function(torch.add), Function(torch.add)
        self.shared, self.score, self.label = nn.Linear(3, 3), nn.Linear(3, 1), nn.Linear(3, 2)
        for name, value in INITIAL.items():
            self.get_parameter(NAMES[name]).data = torch.tensor(laid_out(name, value).copy())

    def forward(self, signal, tokens):
        pooled = self.pool(self.squash(self.norm(self.conv(signal))))
        h = self.join(pooled, self.bag(self.embed(tokens)))
        h = self.residual(h, self.shared(self.bend(self.shared(h))))
        return self.score(h), self.label(h)


def train(watch, micro_batches=1, clips=False):
    model = Network()
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
    with watch(model):
        for batch in BATCHES:
            optimizer.zero_grad()
            for part in split(batch, micro_batches):
                signal, tokens, score, label = map(torch.tensor, part)
                scores, logits = model(signal.transpose(1, 2), tokens)
                loss = nn.functional.mse_loss(scores, score)
                loss = loss + nn.functional.cross_entropy(logits, label)
                (loss / micro_batches).backward()
            if clips:
                nn.utils.clip_grad_norm_(model.parameters(), CLIP)
            optimizer.step()
