"""The toy framework, whose adapter lives in the tests."""

from functools import partial

import numpy as np

from gradsight._adapters import registry
from tests.conformance.reference import INITIAL, LAYERS, LEARNING_RATE, X, Y
from tests.conformance.registry import mode
from tests.toy.framework import SGD, Dense, Network

registry.ENTRIES.append(registry.Entry("tests.toy.adapter", "tests.toy.framework", "any version"))


def train(watch, micro_batches):
    layers = {
        name: Dense(INITIAL[f"{name}/kernel"], INITIAL[f"{name}/bias"], activation or "linear")
        for name, (_, _, activation) in LAYERS.items()
    }
    network = Network(**layers)
    optimizer = SGD(network.weights(), LEARNING_RATE)
    optimizer.micro_batches = micro_batches

    def weights():
        return dict(zip(INITIAL, (weight.values for weight in network.weights()), strict=True))

    history = [weights()]
    with watch(network):
        for x, y in zip(X, Y, strict=True):
            for part in zip(np.split(x, micro_batches), np.split(y, micro_batches), strict=True):
                network.learn(*part)
            optimizer.step()
            history.append(weights())
    return history


mode("toy", exact=True)(partial(train, micro_batches=1))
mode("toy-accumulation", exact=True, micro_batches=2)(partial(train, micro_batches=2))
