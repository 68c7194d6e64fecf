"""Healthy contrastive, graph, recommending and image models."""

import copy

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD

from benchmarks.diagnosis.registry import healthy
from benchmarks.diagnosis.tuning._torch import convnet, mlp
from benchmarks.diagnosis.variety._loops import classifying, descend, digits, train


def view(x):
    return F.dropout(x, 0.15) + 0.1 * torch.randn_like(x)


def projector(*widths):
    return mlp(*widths).insert(1, nn.BatchNorm1d(widths[1]))


@healthy
def two_towers_with_a_learnt_temperature(watch):
    model = nn.ModuleList([mlp(32, 48, 16), mlp(32, 48, 16)])
    model.log_scale = nn.Parameter(torch.tensor(2.6))

    def loss():
        halves = zip(model, digits(64)[0].chunk(2, 1), strict=True)
        top, bottom = (F.normalize(tower(half)) for tower, half in halves)
        logits, own = model.log_scale.exp() * top @ bottom.T, torch.arange(64)
        return (F.cross_entropy(logits, own) + F.cross_entropy(logits.T, own)) / 2

    return train(watch, model, loss)


@healthy
def siamese_views_with_a_stopped_gradient(watch):
    model = nn.ModuleList([projector(64, 64, 32).append(nn.BatchNorm1d(32)), projector(32, 16, 32)])

    def loss():
        x = digits(64)[0]
        return -F.cosine_similarity(model[1](model[0](view(x))), model[0](view(x)).detach()).mean()

    return train(watch, model, loss, SGD(model.parameters(), 0.05, 0.9, weight_decay=1e-4))


@healthy
def triplets(watch):
    model = mlp(64, 32, 8)

    def loss():
        x = digits()[0]
        return F.triplet_margin_loss(model(x), model(view(x)), model(x.roll(1, 0)))

    return train(watch, model, loss)


@healthy
def distillation(watch):
    teacher, student = mlp(64, 64, 10), mlp(64, 16, 10)
    optimizer = torch.optim.Adam(teacher.parameters(), 1e-2)
    for _ in range(100):
        descend(optimizer, classifying(teacher)())
    teacher.eval().requires_grad_(False)

    def loss():
        x = digits()[0]
        odds = (student(x) / 2).log_softmax(1), (teacher(x) / 2).softmax(1)
        return F.kl_div(*odds, reduction="batchmean")

    return train(watch, nn.ModuleDict({"teacher": teacher, "student": student}), loss)


def communities(nodes=200):
    labels = torch.randint(4, (nodes,))
    links = torch.rand(nodes, nodes) < torch.where(labels[:, None] == labels, 0.06, 0.005)
    features = F.pad(F.one_hot(labels), (0, 12)) + torch.randn(nodes, 16)
    return features, (links | links.T | torch.eye(nodes, dtype=torch.bool)).float(), labels


@healthy
def graph_convolutions(watch):
    x, links, labels = communities()
    mean, model = (
        F.normalize(links, 1),
        nn.ModuleList([nn.Linear(16, 16), nn.Dropout(), nn.Linear(16, 4)]),
    )

    def loss():
        logits = mean @ model[2](model[1](F.relu(mean @ model[0](x))))
        return F.cross_entropy(logits[:60], labels[:60])

    return train(
        watch, model, loss, torch.optim.Adam(model.parameters(), 1e-2, weight_decay=5e-4), 200
    )


@healthy
def graph_attention(watch):
    x, links, labels = communities(100)
    model = nn.ModuleList([nn.Linear(16, 16), nn.Linear(16, 2, bias=False), nn.Linear(16, 4)])

    def loss():
        own, other = model[1](h := model[0](x)).T
        scores = F.leaky_relu(own[:, None] + other, 0.2).masked_fill(links == 0, -torch.inf)
        return F.cross_entropy(model[2](F.elu(scores.softmax(1) @ h))[:50], labels[:50])

    return train(watch, model, loss, 5e-3, 200)


@healthy
def messages_summed_over_edges(watch):
    x, links, labels = communities()
    (senders, receivers), model = (
        links.nonzero().T,
        nn.ModuleList([mlp(32, 24, 16), mlp(16, 24, 4)]),
    )

    def loss():
        messages = model[0](torch.cat([x[senders], x[receivers]], 1))
        return F.cross_entropy(model[1](x.index_add(0, receivers, messages)), labels)

    return train(watch, model, loss, steps=150)


@healthy
def matrix_factorisation(watch):
    ratings = 3 + torch.randn(200, 3) @ torch.randn(3, 100) / 2
    tables = nn.ModuleList(nn.Embedding(count, 8, sparse=True) for count in ratings.shape)
    for table in tables:
        nn.init.normal_(table.weight, std=0.1)

    def loss():
        users, films = (torch.randint(count, (256,)) for count in ratings.shape)
        return F.mse_loss(3 + (tables[0](users) * tables[1](films)).sum(1), ratings[users, films])

    return train(watch, tables, loss, torch.optim.SparseAdam(list(tables.parameters()), 2e-2))


@healthy
def rare_positives(watch):
    model = mlp(64, 16, 1)

    def loss():
        x, y = digits(64)
        return F.binary_cross_entropy_with_logits(model(x)[:, 0], (y == 8).float())

    return train(watch, model, loss)


@healthy
def half_of_the_labels_wrong(watch):
    model = mlp(64, 32, 10)

    def loss():
        x, y = digits()
        return F.cross_entropy(model(x), y.where(torch.rand(32) < 0.5, torch.randint(10, (32,))))

    return train(watch, model, loss, steps=400)


@healthy
def one_example_a_step(watch):
    return train(
        watch,
        model := mlp(64, 32, 10),
        classifying(model, count=1),
        SGD(model.parameters(), 0.05),
        1500,
    )


class Residual(nn.Sequential):
    def forward(self, x):
        return F.relu(x + super().forward(x))


@healthy
def residual_network_in_one_cycle(watch):
    def unit(inputs=16):
        return nn.Conv2d(inputs, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16)

    blocks = (Residual(*unit(), nn.ReLU(), *unit()) for _ in range(5))
    model = nn.Sequential(
        *unit(1), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)
    )
    optimizer = SGD(model.parameters(), 0.2, 0.9, weight_decay=5e-4)
    loss = classifying(model, (1, 8, 8), label_smoothing=0.1)
    return train(
        watch, model, loss, optimizer, 120, lambda step: min((step + 1) / 36, (120 - step) / 84)
    )


@healthy
def rate_cut_tenfold_twice(watch):
    optimizer = SGD((model := convnet()).parameters(), 0.05, 0.9)
    loss = classifying(model, (1, 8, 8))
    return train(watch, model, loss, optimizer, 450, lambda step: 0.1 ** (step // 150))


@healthy
def segmentation_with_a_dice_loss(watch):
    model = nn.Sequential(
        nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 1, 1), nn.Sigmoid()
    )

    def loss():
        x = digits(shape=(1, 8, 8))[0]
        found, ink = model(view(x)), x > 0.5
        return 1 - 2 * (found * ink).sum() / (found.sum() + ink.sum())

    return train(watch, model, loss, 1e-2)


@healthy
def second_stage_from_a_copy_with_frozen_statistics(watch):
    first = projector(64, 32, 32, 10)
    optimizer = torch.optim.Adam(first.parameters(), 1e-2)
    for _ in range(150):
        descend(optimizer, classifying(first)())
    model = copy.deepcopy(first)
    model[1].eval()
    return train(watch, model, classifying(model), 2e-5, 150)
