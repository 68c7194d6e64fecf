"""The models and the ordinary loop that the PyTorch cases share."""

from functools import wraps
from itertools import pairwise

import torch
from torch import nn
from torch.nn.functional import cross_entropy


def seeded(train):
    @wraps(train)
    def seeded_train(*args):
        torch.manual_seed(0)
        return train(*args)

    return seeded_train


def mlp(*widths, activation=nn.ReLU):
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def convnet():
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(128, 10)),
    )


class Reader(nn.Module):
    """Classifies a sequence from a recurrent layer's last output."""

    def __init__(self, rnn, classes):
        super().__init__()
        self.rnn, self.out = rnn, nn.Linear(rnn.hidden_size, classes)

    def forward(self, x):
        return self.out(self.rnn(x)[0][:, -1])


class Transformer(nn.Module):
    """One block of a language model, with a causal mask of -inf."""

    def __init__(self, words=50, width=16):
        super().__init__()
        self.embed, self.norm = nn.Embedding(words, width), nn.LayerNorm(width)
        self.query, self.key, self.value = (nn.Linear(width, width) for _ in range(3))
        self.feed, self.out = mlp(width, 32, width, activation=nn.GELU), nn.Linear(width, words)

    def forward(self, ids):
        h = self.embed(ids)
        scores = self.query(h) @ self.key(h).mT / h.shape[-1] ** 0.5
        mask = torch.full(scores.shape[1:], -torch.inf).triu(1)
        h = self.norm(h + (scores + mask).softmax(-1) @ self.value(h))
        return self.out(h + self.feed(h))


def next_word_loss(logits, ids):
    return cross_entropy(logits.flatten(0, 1), ids.flatten())


def batches(data, steps, size=32):
    return ((torch.tensor(x), torch.tensor(y)) for x, y in data.batches(steps, size))


@torch.no_grad()
def error(model, data):
    return data.error(model.eval()(torch.tensor(data.x_test)))


def fit(watch, model, data, optimizer=None, loss=cross_entropy, steps=200, clip=None):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 3e-3)
    with watch(model):
        for x, y in batches(data, steps):
            optimizer.zero_grad()
            loss(model(x), y).backward()
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
    return error(model, data)
