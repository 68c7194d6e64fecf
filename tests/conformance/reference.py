"""One small network, and its training step worked out by hand in float64."""

import numpy as np

STEPS = 4
BATCH = 8
LEARNING_RATE = 0.05
LAYERS = {"hidden1": (6, 5, "tanh"), "hidden2": (5, 4, "relu"), "out": (4, 3, None)}

_random = np.random.default_rng(7)
INITIAL = {
    f"{layer}/{part}": _random.normal(0.1, 0.6, shape).astype(np.float32)
    for layer, (inputs, units, _) in LAYERS.items()
    for part, shape in (("kernel", (inputs, units)), ("bias", (units,)))
}
X = _random.normal(size=(STEPS, BATCH, 6)).astype(np.float32)
Y = _random.normal(size=(STEPS, BATCH, 3)).astype(np.float32)


def training_step(weights, x, y):
    """The mean squared error, and every tensor but the updates, by name and kind."""
    weights = {name: np.asarray(value, np.float64) for name, value in weights.items()}
    tensors = {(name, "weight"): value for name, value in weights.items()}
    inputs, h = {}, x.astype(np.float64)
    for layer, (_, _, activation) in LAYERS.items():
        inputs[layer] = h
        z = h @ weights[f"{layer}/kernel"] + weights[f"{layer}/bias"]
        h = {"tanh": np.tanh(z), "relu": np.maximum(z, 0), None: z}[activation]
        tensors[layer, "activation"] = h

    loss, gradient = np.mean((h - y) ** 2), 2 * (h - y) / h.size
    for layer, (_, _, activation) in reversed(LAYERS.items()):
        tensors[layer, "activation_grad"] = gradient
        h = tensors[layer, "activation"]
        dz = gradient * {"tanh": 1 - h**2, "relu": h > 0, None: 1}[activation]
        tensors[f"{layer}/kernel", "weight_grad"] = inputs[layer].T @ dz
        tensors[f"{layer}/bias", "weight_grad"] = dz.sum(axis=0)
        gradient = dz @ weights[f"{layer}/kernel"].T
    return loss, tensors
