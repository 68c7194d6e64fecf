"""The data, the small transformer and the loop that these cases share."""

import pydoc_data.topics

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

PAGES = list(pydoc_data.topics.topics.values())
TEXT = torch.tensor(list("".join(PAGES).encode("ascii", "ignore")))
PIXELS, DIGITS = map(torch.as_tensor, load_digits(return_X_y=True))
PIXELS = PIXELS.float() / 16


def digits(count=32, shape=(64,)):
    at = torch.randint(len(DIGITS), (count,))
    return PIXELS[at].view(-1, *shape), DIGITS[at]


def characters(count=16, length=16, shift=1):
    at = torch.randint(len(TEXT) - length - 2, (count, 1)) + torch.arange(length)
    return TEXT[at], TEXT[at + shift]


def classifying(model, shape=(64,), count=32, **options):
    def loss():
        x, y = digits(count, shape)
        return F.cross_entropy(model(x), y, **options)

    return loss


def next_character(model, **options):
    def loss():
        x, y = characters(**options)
        return F.cross_entropy(model(x).flatten(0, 1).float(), y.flatten())

    return loss


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def train(watch, model, loss, optimizer=3e-3, steps=300, schedule=None, clip=None, before=None):
    """Returns the mean of the last tenth of the losses. `optimizer` may be a rate for AdamW."""
    if isinstance(optimizer, float):
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], optimizer)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, schedule) if schedule else None
    losses = []
    with watch(model):
        for step in range(steps):
            if before:
                before(step)
            optimizer.zero_grad()
            (value := loss()).backward()
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            if scheduler:
                scheduler.step()
            losses.append(value.item())
    return torch.tensor(losses[-steps // 10 :]).mean().item()


class Experts(nn.Module):
    def __init__(self, width, count=4, chosen=1):
        super().__init__()
        self.router, self.chosen = nn.Linear(width, count), chosen
        self.experts = nn.ModuleList(feed_forward(width) for _ in range(count))

    def forward(self, x):
        tokens = x.flatten(0, -2)
        odds = self.router(tokens).softmax(-1)
        weights, choices = odds.topk(self.chosen)
        result = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            rows, ranks = torch.where(choices == number)
            result = result.index_add(0, rows, weights[rows, ranks, None] * expert(tokens[rows]))
        shares = F.one_hot(choices, len(self.experts)).to(x.dtype).mean((0, 1))
        self.imbalance = len(self.experts) * (shares * odds.mean(0)).sum()
        return result.view_as(x)


def feed_forward(width):
    return nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))


class Block(nn.Module):
    def __init__(self, width, feed, causal):
        super().__init__()
        self.norms, self.causal = nn.ModuleList(nn.LayerNorm(width) for _ in range(2)), causal
        self.qkv, self.out, self.feed = nn.Linear(width, 3 * width), nn.Linear(width, width), feed

    def forward(self, x):
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.feed(self.norms[1](x))


class Writer(nn.Module):
    """A language model with tied embeddings."""

    def __init__(self, depth=2, width=32, feed=feed_forward, causal=True):
        super().__init__()
        self.tokens, self.places = nn.Embedding(128, width), nn.Embedding(16, width)
        self.blocks = nn.Sequential(*(Block(width, feed(width), causal) for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 128, bias=False)
        self.head.weight = nn.init.normal_(self.tokens.weight, std=0.02)
        nn.init.normal_(self.places.weight, std=0.02)

    def forward(self, ids):
        x = self.tokens(ids) + self.places(torch.arange(ids.shape[1]))
        return self.head(self.norm(self.blocks(x)))

    def imbalance(self):
        return sum(block.feed.imbalance for block in self.blocks)

    @torch.no_grad()
    def error(self):
        """Its loss on the character after a text, which no leak can help with."""
        x, y = characters(2048)
        return F.cross_entropy(self(x)[:, -1].float(), y[:, -1]).item()
