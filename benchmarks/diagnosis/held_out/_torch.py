"""Models and the loop that the PyTorch cases share."""

from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional as F


def seeded(data):
    torch.manual_seed(0)
    return data


def mlp(*widths, activation=nn.ReLU):
    layers = [each for pair in pairwise(widths) for each in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def convnet(activation=nn.ReLU):
    first = nn.Conv2d(1, 8, 3), activation(), nn.Conv2d(8, 12, 3), activation()
    return nn.Sequential(*first, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(48, 10))


class Recurrent(nn.Module):
    def __init__(self, rnn, outputs):
        super().__init__()
        self.rnn, self.head = rnn, nn.Linear(rnn.hidden_size, outputs)

    def forward(self, x):
        return self.head(self.rnn(x.transpose(0, 1))[0][-1])


class Transformer(nn.Module):
    """Reads the rows of a digit."""

    def __init__(self):
        super().__init__()
        self.embed, self.position = nn.Linear(8, 16), nn.Parameter(torch.randn(8, 16) * 0.3)
        self.block = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
        self.head = nn.Linear(16, 10)

    def forward(self, x):
        return self.head(self.block(self.embed(x) + self.position).mean(1))


def adam(model, rate=3e-3, **options):
    return torch.optim.Adam(model.parameters(), rate, **options)


def sgd(model, rate, **options):
    return torch.optim.SGD(model.parameters(), rate, **options)


def batches(data, steps, size=32):
    return (map(torch.as_tensor, batch) for batch in data.batches(steps, size))


@torch.no_grad()
def error(model, data):
    return data.error(model.eval()(torch.as_tensor(data.test_x)))


def train(watch, model, data, optimizer, loss=F.cross_entropy, steps=200, zero=None, after=None):
    with watch(model):
        for x, y in batches(data, steps):
            (zero or optimizer.zero_grad)()
            loss(model(x), y).backward()
            optimizer.step()
            if after:
                after()
    return error(model, data)
