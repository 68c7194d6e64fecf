"""`tf.compat.v1` sessions, with resource and with ref variables."""

from functools import partial

import tensorflow as tf

from tests.adapters.tensorflow.session.support import dialect_graph, session, v1
from tests.conformance.reference import INITIAL, LAYERS, LEARNING_RATE, X, Y
from tests.conformance.registry import mode

ACTIVATIONS = {"tanh": tf.tanh, "relu": tf.nn.relu}


def build():
    x, y = (v1.placeholder(tf.float32, [None, batches.shape[-1]]) for batches in (X, Y))
    weights = {name: v1.get_variable(name, initializer=value) for name, value in INITIAL.items()}
    h = x
    for layer, (_, _, activation) in LAYERS.items():
        name = f"{layer}/output"
        product = h @ weights[f"{layer}/kernel"]
        h = tf.add(product, weights[f"{layer}/bias"], name=None if activation else name)
        h = ACTIVATIONS[activation](h, name=name) if activation else h
    step = v1.train.get_or_create_global_step()
    train = v1.train.AdamOptimizer(LEARNING_RATE).minimize(tf.reduce_mean((h - y) ** 2), step)
    return x, y, weights, train


def run(dialect, open_session, watch):
    with dialect_graph(dialect):
        x, y, weights, train = build()
        with open_session() as sess, watch(sess):
            history = [sess.run(weights)]
            for inputs, targets in zip(X, Y, strict=True):
                sess.run(train, {x: inputs, y: targets})
                history.append(sess.run(weights))
    return history


NAMES = {layer: f"{layer}/output" for layer in LAYERS}
for dialect in ("resource", "ref"):
    mode(f"session-{dialect}", names=NAMES, exact=True)(partial(run, dialect, session))
    mode(f"monitored-session-{dialect}", names=NAMES)(
        partial(run, dialect, v1.train.MonitoredTrainingSession)
    )
