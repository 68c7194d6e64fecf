"""PyTorch loops with one fault each."""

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
from benchmarks.diagnosis.registry import faulty


@faulty("non-finite", repair="fill in")
def missing_values_in_a_few_rows(watch, faulty):
    data, model = seeded(sets.table("breast_cancer")), mlp(30, 16, 2)
    data.x[[17, 230], 5] = np.nan if faulty else 0
    return train(watch, model, data, adam(model))


@faulty("no-gradient", "rnn*", repair="detach")
def state_detached_before_the_head(watch, faulty):
    """Meant as truncated backpropagation, but done a line too early."""

    class Reader(Recurrent):
        def forward(self, x):
            _, state = self.rnn(x.transpose(0, 1))
            return self.head((state.detach() if faulty else state)[-1])

    data, model = seeded(sets.digits(8, 8)), Reader(nn.GRU(8, 24), 10)
    return train(watch, model, data, adam(model, 0.01), steps=150)


@faulty("not-updated", "6*", is_certain=True, repair="after the last change")
def head_replaced_after_the_optimizer_was_made(watch, faulty):
    data, model = seeded(sets.digits(1, 8, 8)), convnet()
    optimizer = adam(model)
    model[6] = nn.Linear(48, 10)
    return train(watch, model, data, optimizer if faulty else adam(model))


@faulty("wrong-direction", repair="maximize")
def negative_log_likelihood_maximised(watch, faulty):
    data, model = seeded(sets.table("wine")), mlp(13, 16, 3, activation=nn.Tanh)
    return train(watch, model, data, adam(model, 1e-3, maximize=faulty))


@faulty("stale-gradients", repair="zero_grad")
def zero_grad_never_called(watch, faulty):
    data, model = seeded(sets.digits(1, 8, 8)), convnet()
    zero = (lambda: None) if faulty else None
    return train(watch, model, data, sgd(model, 0.1), steps=300, zero=zero)


@faulty("stale-gradients", "rnn*", repair="optimizer.zero_grad")
def only_the_head_is_zeroed(watch, faulty):
    data, model = seeded(sets.waves()), Recurrent(nn.LSTM(1, 16), 1)
    zero = (model.head if faulty else model).zero_grad
    return train(watch, model, data, adam(model, 0.01), F.mse_loss, zero=zero)


@faulty("shape-broadcast", repair="same shape")
def flat_targets_in_mse_loss(watch, faulty):
    data, model = seeded(sets.diabetes()), mlp(10, 16, 1)
    return train(watch, model, data.targets(np.ravel) if faulty else data, adam(model), F.mse_loss)


@faulty("output-loss-mismatch", is_certain=True, repair="Remove the first softmax")
def softmax_before_cross_entropy(watch, faulty):
    data, model = seeded(sets.digits(1, 8, 8)), convnet()
    if faulty:
        model.append(nn.Softmax(1))
    return train(watch, model, data, adam(model))


@faulty("output-loss-mismatch", repair="log_softmax")
def logits_in_nll_loss(watch, faulty):
    data, model = seeded(sets.digits()), mlp(64, 32, 10)
    if not faulty:
        model.append(nn.LogSoftmax(1))
    return train(watch, model, data, adam(model), F.nll_loss)


@faulty("unscaled-inputs", repair="mean 0")
def raw_wine_measurements(watch, faulty):
    data, model = seeded(sets.table("wine", is_scaled=not faulty)), mlp(13, 16, 3)
    return train(watch, model, data, adam(model, 1e-3))


@faulty("identical-neurons", repair="at random")
def constant_initialisation(watch, faulty):
    data, model = seeded(sets.surface()), mlp(4, 32, 1, activation=nn.Tanh)
    if faulty:
        for layer in model[::2]:
            nn.init.constant_(layer.weight, 0.1)
            nn.init.zeros_(layer.bias)
    return train(watch, model, data, adam(model, 0.02), F.mse_loss, steps=300)


@faulty("linear-stack", repair="activation")
def result_of_relu_is_dropped(watch, faulty):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.hidden = nn.ModuleList([nn.Linear(2, 16), nn.Linear(16, 16)])
            self.head = nn.Linear(16, 2)

        def forward(self, x):
            for layer in self.hidden:
                x = layer(x)
                rectified = F.relu(x)
                x = x if faulty else rectified
            return self.head(x)

    data, model = seeded(sets.circles()), Net()
    return train(watch, model, data, adam(model))


@faulty("learning-rate-high", repair="Divide")
def transformer_at_an_sgd_rate(watch, faulty):
    data, model = seeded(sets.digits(8, 8)), Transformer()
    return train(watch, model, data, adam(model, 0.2 if faulty else 5e-3), steps=150)


@faulty("schedule-mismatch", repair="once an epoch")
def scheduler_stepped_every_batch(watch, faulty):
    data, model = seeded(sets.digits()), mlp(64, 32, 10)
    optimizer = adam(model)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3 if faulty else 3 * 43, gamma=0.1)
    return train(watch, model, data, optimizer, after=schedule.step)


@faulty("exploding-gradients", repair="orthogonal")
def recurrent_weights_from_randn(watch, faulty):
    data, model = seeded(sets.waves(30)), Recurrent(nn.RNN(1, 48), 1)
    if faulty:
        nn.init.normal_(model.rnn.weight_hh_l0)
    return train(watch, model, data, adam(model), F.mse_loss, steps=120)


@faulty("vanishing-gradients", repair="orthogonal")
def long_memory_in_a_plain_rnn(watch, faulty):
    data, model = seeded(sets.recall(40)), Recurrent(nn.RNN(4, 32), 4)
    if not faulty:
        nn.init.orthogonal_(model.rnn.weight_hh_l0)
        nn.init.normal_(model.rnn.weight_ih_l0, std=0.02)
        nn.init.zeros_(model.rnn.bias_ih_l0)
        nn.init.zeros_(model.rnn.bias_hh_l0)
    return train(watch, model, data, adam(model, 1e-3), steps=150)


@faulty("dead-neurons", repair="biases at 0")
def negative_biases_in_a_convolution(watch, faulty):
    """A prior meant for a detection head is given to every convolution's bias."""
    data, model = seeded(sets.digits(1, 8, 8)), convnet()
    if faulty:
        for layer in model[0], model[2]:
            nn.init.constant_(layer.bias, -0.5)
    return train(watch, model, data, adam(model))


@faulty("saturated-neurons", repair="Draw the weights")
def sigmoids_with_weights_from_rand(watch, faulty):
    data, model = seeded(sets.digits()), mlp(64, 32, 10, activation=nn.Sigmoid)
    if faulty:
        nn.init.uniform_(model[0].weight)
    return train(watch, model, data, sgd(model, 0.5), steps=300)


@faulty("penalty-dominates", repair="Divide")
def summed_l1_against_a_mean_loss(watch, faulty):
    def loss(output, y):
        penalty = sum(weight.abs().sum() for weight in model.parameters())
        return F.cross_entropy(output, y) + (0.02 if faulty else 1e-5) * penalty

    data, model = seeded(sets.digits()), mlp(64, 32, 10)
    return train(watch, model, data, adam(model), loss)


@faulty("stalled", repair="paired")
def inputs_shuffled_without_their_labels(watch, faulty):
    data, model = seeded(sets.digits(1, 8, 8)), convnet()
    if faulty:
        np.random.default_rng(0).shuffle(data.x)
    return train(watch, model, data, adam(model))


@faulty("stopped-early", repair="longer")
def too_few_steps(watch, faulty):
    data, model = seeded(sets.digits()), mlp(64, 32, 10)
    return train(watch, model, data, adam(model, 1e-3), steps=100 if faulty else 400)


@faulty("overfitting", repair="Stop near")
def wide_network_on_few_patients(watch, faulty):
    data, model = seeded(sets.diabetes()), mlp(10, 96, 96, 1)
    data, optimizer = data._replace(x=data.x[:120], y=data.y[:120]), adam(model, 2e-3)
    with watch(model) as watcher:
        for step, (x, y) in enumerate(batches(data, 400 if faulty else 30)):
            optimizer.zero_grad()
            F.mse_loss(model.train()(x), y).backward()
            optimizer.step()
            if watcher and step % 10 == 0:
                watcher.log("val_loss", error(model, data))
    return error(model, data)
