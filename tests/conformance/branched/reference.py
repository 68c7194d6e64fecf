"""A network with what the dense one lacks, and its gradients by finite differences in float64.

A signal goes through a convolution with batch normalisation, and tokens through an embedding. Their
sum passes twice through one shared layer, with a residual branch around it, and then two heads.
"""

import numpy as np

STEPS, BATCH, LEARNING_RATE, EPSILON, CLIP = 3, 8, 0.1, 1e-3, 0.05
SHAPES = {
    "conv/kernel": (2, 2, 3), "norm/gamma": (3,), "norm/beta": (3,), "embed/embeddings": (6, 3),
    "shared/kernel": (3, 3), "shared/bias": (3,), "score/kernel": (3, 1), "score/bias": (1,),
    "label/kernel": (3, 2), "label/bias": (2,),
}  # fmt: skip
# Each layer, in forward order, with the layers that feed it. None stands for the model's input.
INPUTS = {
    "conv": None, "norm": ["conv"], "squash": ["norm"], "pool": ["squash"], "embed": None,
    "bag": ["embed"], "join": ["pool", "bag"], "shared": ["join"], "bend": ["shared"],
    "shared#2": ["bend"], "residual": ["join", "shared#2"], "score": ["residual"],
    "label": ["residual"],
}  # fmt: skip

_random = np.random.default_rng(3)
INITIAL = {
    name: _random.normal(0.1, 0.6, shape).astype(np.float32) for name, shape in SHAPES.items()
}
BATCHES = [
    (
        _random.normal(size=(BATCH, 5, 2)).astype(np.float32),  # signal
        _random.integers(6, size=(BATCH, 4)).astype(np.int32),  # tokens
        _random.normal(size=(BATCH, 1)).astype(np.float32),  # score
        _random.integers(2, size=BATCH),  # label
    )
    for _ in range(STEPS)
]


def split(batch, parts):
    return list(zip(*(np.split(each, parts) for each in batch), strict=True))


def forward(given, batch):
    """The loss, and each layer's output. `given` has the weights, and may replace an output."""
    signal, tokens, score, label = batch
    made = {}

    def layer(name, value):
        made[name] = given.get(name, value)
        return made[name]

    def dense(name, x):
        stem = name.partition("#")[0]
        return layer(name, x @ given[f"{stem}/kernel"] + given[f"{stem}/bias"])

    kernel = given["conv/kernel"]
    h = layer("conv", signal[:, :-1] @ kernel[0] + signal[:, 1:] @ kernel[1])
    h = (h - h.mean((0, 1))) / np.sqrt(h.var((0, 1)) + EPSILON)
    h = layer("squash", np.tanh(layer("norm", h * given["norm/gamma"] + given["norm/beta"])))
    pooled = layer("pool", h.mean(1))
    bag = layer("bag", layer("embed", given["embed/embeddings"][tokens]).mean(1))
    h = layer("join", pooled + bag)
    h = layer("residual", h + dense("shared#2", layer("bend", np.tanh(dense("shared", h)))))
    error, logits = dense("score", h) - score, dense("label", h)
    entropy = np.log(np.exp(logits).sum(1)) - logits[np.arange(len(label)), label]
    return np.mean(error**2) + entropy.mean(), made


def _slopes(weights, batch, name, value):
    slopes = np.zeros(value.shape)
    for place in np.ndindex(value.shape):
        nudge = np.zeros(value.shape)
        nudge[place] = 1e-6
        up, down = (forward(weights | {name: value + x}, batch)[0] for x in (nudge, -nudge))
        slopes[place] = (up - down) / 2e-6
    return slopes


def training_step(weights, batch, micro_batches):
    """The micro-batches' mean loss, and the tensors by name and kind.

    A weight's gradient is that of the mean. An output's is that of its own micro-batch's loss.
    """
    losses, found = [], {}
    for part in split(batch, micro_batches):
        loss, made = forward(weights, part)
        losses.append(loss)
        for name, value in (weights | made).items():
            kind = "weight" if name in weights else "activation"
            found.setdefault((name, kind), []).append(value)
            found.setdefault((name, f"{kind}_grad"), []).append(_slopes(weights, part, name, value))
    return np.mean(losses), {
        (name, kind): np.mean(parts, 0) if name in weights else np.concatenate(parts)
        for (name, kind), parts in found.items()
    }


def training(micro_batches, clips):
    """Each step's loss and tensors under SGD, with the global norm clipped if asked."""
    weights = {name: value.astype(np.float64) for name, value in INITIAL.items()}
    for batch in BATCHES:
        loss, tensors = training_step(weights, batch, micro_batches)
        norm = np.sqrt(sum(np.sum(tensors[name, "weight_grad"] ** 2) for name in weights))
        rate = LEARNING_RATE * (min(1, CLIP / norm) if clips else 1)
        tensors |= {(name, "update"): -rate * tensors[name, "weight_grad"] for name in weights}
        weights = {name: value + tensors[name, "update"] for name, value in weights.items()}
        yield loss, tensors
