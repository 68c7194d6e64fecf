"""A toy framework in NumPy, which knows nothing of gradsight. It has dense layers and SGD."""

import numpy as np

FUNCTIONS = {  # each with its slope, from its output
    "linear": (lambda z: z, np.ones_like),
    "relu": (lambda z: np.maximum(z, 0), lambda h: h > 0),
    "tanh": (np.tanh, lambda h: 1 - h**2),
}


class Weight:
    def __init__(self, values):
        self.values, self.shape = np.array(values), np.shape(values)
        self.grad = 0


class Dense:
    def __init__(self, kernel, bias, activation="linear"):
        self.kernel, self.bias, self.activation = Weight(kernel), Weight(bias), activation

    def forward(self, x):
        self._x, self._h = (
            x,
            FUNCTIONS[self.activation][0](x @ self.kernel.values + self.bias.values),
        )
        return self._h

    def backward(self, gradient):
        gradient = gradient * FUNCTIONS[self.activation][1](self._h)
        self.kernel.grad += self._x.T @ gradient
        self.bias.grad += gradient.sum(axis=0)
        return gradient @ self.kernel.values.T


class Network:
    def __init__(self, **layers):
        self.layers = layers

    def weights(self):
        return [weight for each in self.layers.values() for weight in (each.kernel, each.bias)]

    def learn(self, x, y):
        """Add the gradient of the mean squared error to each weight's, and return that error."""
        for layer in self.layers.values():
            x = layer.forward(x)
        gradient = 2 * (x - y) / x.size
        for layer in reversed(self.layers.values()):
            gradient = layer.backward(gradient)
        return np.mean((x - y) ** 2)


class SGD:
    def __init__(self, weights, rate):
        self.weights, self.rate, self.micro_batches = weights, rate, 1

    def step(self):
        for weight in self.weights:
            weight.values = weight.values - self.rate * weight.grad / self.micro_batches
            weight.grad = 0
