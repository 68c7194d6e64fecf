"""One small network of each kind in PyTorch, with ports of it. Each argument plants a slip."""

import keras
import numpy as np
import tensorflow as tf
import torch
from torch import nn
from torch.nn import functional as F

import gradsight as gs

RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.normal(size=(8, 12, 12, 3)).astype(np.float32)
ROWS = RANDOM.normal(size=(8, 16)).astype(np.float32)
SEQUENCES = RANDOM.normal(size=(8, 5, 16)).astype(np.float32)
LABELS = RANDOM.integers(0, 4, 8)


def numbers(parameter):
    return parameter.detach().numpy().copy()


def in_torch(model, x, labels=LABELS, optimizer=None, autocast=None, **loss):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    dtype = next(model.parameters()).dtype

    def step(x, y):
        optimizer.zero_grad()
        with torch.autocast("cpu", autocast, enabled=autocast is not None):
            logits = model(x)
        F.cross_entropy(logits.float(), y, **loss).backward()
        optimizer.step()

    return gs.snapshot(step, torch.tensor(x).to(dtype), torch.tensor(labels))


def in_keras(model, x, labels=LABELS, optimizer=None, from_logits=True, **loss):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits, **loss)
    model.compile(optimizer or keras.optimizers.SGD(0.1), loss)
    return gs.snapshot(model, x, labels)


def seeded(make):
    def made(*args, **kwargs):
        torch.manual_seed(0)
        return make(*args, **kwargs)

    return made


@seeded
class Mlp(nn.Module):
    def __init__(self, middle=None):
        super().__init__()
        self.fc1, self.norm, self.fc2 = nn.Linear(16, 32), nn.LayerNorm(32), nn.Linear(32, 32)
        self.middle, self.head = middle or nn.GELU(), nn.Linear(32, 4)

    def forward(self, x):
        return self.head(self.middle(self.fc2(self.norm(F.relu(self.fc1(x))))))


def keras_mlp(source, first="relu", epsilon=1e-5, approximate=False, transposes=True, last=None):
    model = keras.Sequential(
        [
            keras.Input([16]),
            keras.layers.Dense(32, first, name="fc1"),
            keras.layers.LayerNormalization(epsilon=epsilon),
            keras.layers.Dense(32),
            keras.layers.Activation(lambda x: keras.ops.gelu(x, approximate)),
            keras.layers.Dense(4, last),
        ]
    )
    weights = [numbers(each).T for each in source.parameters()]
    weights[4] = weights[4] if transposes else weights[4].T
    model.set_weights(weights)
    return model


def graph_mlp(source, reduce=tf.reduce_mean, epsilon=1e-5, adds_bias=True):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        x, y = v1.placeholder(tf.float32, [None, 16]), v1.placeholder(tf.int64, [None])
        w = [
            v1.Variable(numbers(each).T, name=f"w{i}") for i, each in enumerate(source.parameters())
        ]
        h = tf.nn.relu(x @ w[0] + w[1])
        mean, variance = tf.nn.moments(h, [1], keepdims=True)
        h = tf.nn.batch_normalization(h, mean, variance, w[3], w[2], epsilon)
        h = tf.nn.gelu(tf.add(h @ w[4], w[5] if adds_bias else -w[5]))
        loss = reduce(tf.nn.sparse_softmax_cross_entropy_with_logits(y, h @ w[6] + w[7]))
        train = v1.train.GradientDescentOptimizer(0.1).minimize(loss)
        session.run(v1.global_variables_initializer())
        return gs.snapshot(train, feed_dict={x: ROWS, y: LABELS}, session=session)


@seeded
def Cnn(padding_mode="zeros"):
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1, padding_mode=padding_mode),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(8, 6, 3, stride=2, padding=1),
        nn.Tanh(),
        nn.Flatten(),
        nn.Linear(54, 4),
    )


def keras_cnn(source, epsilon=1e-5, momentum=0.9, pool="MaxPooling2D", pads=True, reorders=True):
    model = keras.Sequential(
        [
            keras.Input([12, 12, 3]),
            keras.layers.Conv2D(8, 3, padding="same"),
            keras.layers.BatchNormalization(epsilon=epsilon, momentum=momentum),
            keras.layers.ReLU(),
            getattr(keras.layers, pool)(2),
            *([keras.layers.ZeroPadding2D(1)] if pads else []),
            keras.layers.Conv2D(6, 3, 2, "valid" if pads else "same", activation="tanh"),
            keras.layers.Flatten(),
            keras.layers.Dense(4),
        ]
    )
    w = [numbers(each) for each in source.parameters()]
    w[0], w[4] = (each.transpose(2, 3, 1, 0) for each in (w[0], w[4]))
    w[6] = w[6].reshape(4, 6, 3, 3).transpose(2, 3, 1, 0).reshape(54, 4) if reorders else w[6].T
    for variable, values in zip(model.trainable_weights, w, strict=True):
        variable.assign(values)
    return model


@seeded
class Recurrent(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.rnn, self.head = cell(16, 12, batch_first=True), nn.Linear(12, 4)

    def forward(self, x):
        return self.head(self.rnn(x)[0][:, -1])


def keras_recurrent(source, reorders=True, backwards=False):
    is_gru = isinstance(source.rnn, nn.GRU)
    layer = (keras.layers.GRU if is_gru else keras.layers.LSTM)(12, go_backwards=backwards)
    model = keras.Sequential([keras.Input([5, 16]), layer, keras.layers.Dense(4)])
    w = [numbers(each).T for each in source.parameters()]
    if is_gru and reorders:
        w[:4] = [each[..., np.r_[12:24, 0:12, 24:36]] for each in w[:4]]
    model.set_weights([*w[:2], np.stack(w[2:4]) if is_gru else w[2] + w[3], *w[4:]])
    return model


@seeded
class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)
        self.norm, self.head = nn.LayerNorm(16), nn.Linear(16, 4)

    def forward(self, x):
        return self.head(self.norm(x + self.attention(x, x, x, need_weights=False)[0]).mean(1))


def keras_attending(source, is_causal=False):
    x = keras.Input([5, 16])
    h = keras.layers.MultiHeadAttention(2, 8)(x, x, use_causal_mask=is_causal)
    h = keras.layers.LayerNormalization(epsilon=1e-5)(x + h)
    model = keras.Model(x, keras.layers.Dense(4)(keras.layers.GlobalAveragePooling1D()(h)))
    w = [numbers(each).T for each in source.parameters()]
    parts = zip(np.split(w[0], 3, 1), np.split(w[1], 3), strict=True)
    projections = [
        x for kernel, bias in parts for x in (kernel.reshape(16, 2, 8), bias.reshape(2, 8))
    ]
    model.set_weights([*projections, w[2].reshape(2, 8, 16), *w[3:]])
    return model


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)
