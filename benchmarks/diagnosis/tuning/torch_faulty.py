"""Faults in PyTorch programs."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam

from benchmarks.diagnosis.registry import faulty
from benchmarks.diagnosis.tuning import _common as sets
from benchmarks.diagnosis.tuning._torch import (
    Reader,
    Transformer,
    batches,
    convnet,
    error,
    fit,
    mlp,
    next_word_loss,
    seeded,
)


@faulty("non-finite", repair="above 0")
@seeded
def root_of_zero_in_the_loss(watch, faulty):
    """A hand-written distance has no gradient where a hinge has reached zero."""

    def loss(output, y):
        excess = F.relu((output - y).abs() - 0.05)
        return (excess * (output - y).abs() + (0 if faulty else 1e-8)).sqrt().mean()

    return fit(watch, mlp(4, 32, 1), sets.surface(), loss=loss)


@faulty("no-gradient", "body.*", repair="detach")
@seeded
def detached_features(watch, faulty):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = convnet()[:-1], nn.Linear(128, 10)

        def forward(self, x):
            features = self.body(x)
            return self.head(features.detach() if faulty else features)

    return fit(watch, Net(), sets.digits((1, 8, 8)))


@faulty("not-updated", "4.*", is_certain=True, repair="after the last change")
@seeded
def head_replaced_after_the_optimizer_was_made(watch, faulty):
    model = mlp(64, 32, 32, 100)
    optimizer = Adam(model.parameters(), 3e-3)
    model[4] = nn.Linear(32, 10)
    return fit(watch, model, sets.digits(), optimizer if faulty else None)


@faulty("wrong-direction", repair="maximize")
@seeded
def maximize_left_on(watch, faulty):
    model = mlp(13, 16, 3)
    return fit(watch, model, sets.wine(), Adam(model.parameters(), maximize=faulty))


@faulty("stale-gradients", repair="zero_grad")
@seeded
def no_zero_grad(watch, faulty):
    model, data = mlp(64, 32, 10), sets.digits()
    optimizer = SGD(model.parameters(), 0.1)
    with watch(model):
        for x, y in batches(data, 300):
            if not faulty:
                optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
    return error(model, data)


@faulty("stale-gradients", repair="zero_grad")
@seeded
def zero_grad_once_an_epoch(watch, faulty):
    model, data = Reader(nn.GRU(8, 24, batch_first=True), 10), sets.digits((8, 8))
    optimizer = Adam(model.parameters(), 1e-2)
    with watch(model):
        for step, (x, y) in enumerate(batches(data, 200)):
            if step % 42 == 0 or not faulty:
                optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
    return error(model, data)


@faulty("shape-broadcast", repair="same shape")
@seeded
def column_against_flat_targets(watch, faulty):
    def loss(output, y):
        return F.mse_loss(output, y[:, 0] if faulty else y)

    return fit(watch, mlp(10, 16, 1), sets.diabetes(), loss=loss)


@faulty("output-loss-mismatch", is_certain=True, repair="Remove the first softmax")
@seeded
def softmax_before_cross_entropy(watch, faulty):
    return fit(
        watch, convnet().append(nn.Softmax(1) if faulty else nn.Identity()), sets.digits((1, 8, 8))
    )


@faulty("output-loss-mismatch", repair="CrossEntropyLoss")
@seeded
def logits_into_nll_loss(watch, faulty):
    return fit(
        watch, mlp(64, 32, 10), sets.digits(), loss=F.nll_loss if faulty else F.cross_entropy
    )


@faulty("unscaled-inputs", ":input", repair="mean 0")
@seeded
def raw_wine_measurements(watch, faulty):
    model = mlp(13, 16, 3)
    return fit(watch, model, sets.wine(scaled=not faulty), SGD(model.parameters(), 0.01))


@faulty("identical-neurons", repair="at random")
@seeded
def constant_initialisation(watch, faulty):
    model = mlp(64, 32, 10)
    if faulty:
        for parameter in model.parameters():
            nn.init.constant_(parameter, 0.01)
    return fit(watch, model, sets.digits())


@faulty("linear-stack", repair="activation")
@seeded
def forgotten_activations(watch, faulty):
    model = nn.Sequential(nn.Linear(2, 16), nn.Linear(16, 16), nn.Linear(16, 2))
    return fit(watch, model if faulty else mlp(2, 16, 16, 2), sets.rings())


@faulty("learning-rate-high", repair="Divide")
@seeded
def transformer_at_a_rate_for_sgd(watch, faulty):
    model = Transformer()
    return fit(
        watch, model, sets.text(), Adam(model.parameters(), 0.5 if faulty else 5e-3), next_word_loss
    )


@faulty("learning-rate-high", repair="Divide")
@seeded
def regression_diverges(watch, faulty):
    model = mlp(10, 32, 1)
    return fit(
        watch, model, sets.diabetes(), SGD(model.parameters(), 0.6 if faulty else 0.02), F.mse_loss
    )


@faulty("learning-rate-low", repair="Multiply")
@seeded
def sgd_at_a_rate_for_adam(watch, faulty):
    model = convnet()
    return fit(
        watch, model, sets.digits((1, 8, 8)), SGD(model.parameters(), 3e-4 if faulty else 0.1)
    )


@faulty("exploding-gradients", "rnn*", repair="orthogonal")
@seeded
def recurrent_weights_too_large(watch, faulty):
    model = Reader(nn.RNN(2, 32, batch_first=True), 10)
    nn.init.orthogonal_(model.rnn.weight_hh_l0, gain=3 if faulty else 1)
    return fit(watch, model, sets.digits((32, 2)))


@faulty("vanishing-gradients", repair="in place of sigmoids")
@seeded
def deep_sigmoid_stack(watch, faulty):
    model = mlp(13, *[24] * 7, 3, activation=nn.Sigmoid if faulty else nn.Tanh)
    return fit(watch, model, sets.wine(), SGD(model.parameters(), 0.1, momentum=0.9))


@faulty("dead-neurons", "[23]*", repair="biases at 0")
@seeded
def negative_biases(watch, faulty):
    model = mlp(64, 32, 32, 10)
    nn.init.constant_(model[2].bias, -1 if faulty else 0)
    return fit(watch, model, sets.digits())


@faulty("saturated-neurons", "[01]*", repair="Draw the weights")
@seeded
def wide_uniform_weights_before_tanh(watch, faulty):
    """`torch.rand` draws positive weights only, and the pixels are positive too."""
    model = mlp(64, 32, 10, activation=nn.Tanh)
    if faulty:
        model[0].weight = nn.Parameter(torch.rand(32, 64))
    return fit(watch, model, sets.digits())


@faulty("penalty-dominates", repair="Divide")
@seeded
def summed_l1_penalty(watch, faulty):
    model = mlp(64, 32, 10)

    def loss(output, y):
        penalty = sum(weight.abs().sum() for weight in model.parameters())
        return F.cross_entropy(output, y) + (0.02 if faulty else 1e-5) * penalty

    return fit(watch, model, sets.digits(), loss=loss)


@faulty("stalled", repair="paired")
@seeded
def inputs_shuffled_without_their_labels(watch, faulty):
    data = sets.digits()
    if faulty:
        data = data._replace(x=data.x[torch.randperm(len(data.x))])
    model = mlp(64, 32, 10)
    return fit(watch, model, data, SGD(model.parameters(), 0.1))


@faulty("stopped-early", repair="longer")
@seeded
def too_few_steps(watch, faulty):
    model = mlp(64, 32, 10)
    return fit(watch, model, sets.digits(), Adam(model.parameters()), steps=100 if faulty else 400)


@faulty("overfitting", repair="Stop near")
@seeded
def wide_model_on_few_patients(watch, faulty):
    """The twin stops early."""
    model, data = mlp(10, 64, 64, 1), sets.diabetes()
    data, optimizer = data._replace(x=data.x[:100], y=data.y[:100]), Adam(model.parameters(), 3e-3)
    with watch(model) as watcher:
        for step, (x, y) in enumerate(batches(data, 400 if faulty else 30)):
            optimizer.zero_grad()
            F.mse_loss(model.train()(x), y).backward()
            optimizer.step()
            if watcher and step % 10 == 9:
                watcher.log("val_loss", error(model, data))
    return error(model, data)
