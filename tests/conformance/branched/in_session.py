"""The branched network in a graph, where each layer is the op that ends it."""

import tensorflow as tf

from tests.adapters.tensorflow.session.support import dialect_graph, session, v1
from tests.conformance.branched.reference import (
    BATCHES,
    CLIP,
    EPSILON,
    INITIAL,
    INPUTS,
    LEARNING_RATE,
)

NAMES = {layer: layer.replace("#", "") + "_out" for layer in INPUTS}


def build(signal, tokens, score, label):
    w = {name: v1.get_variable(name, initializer=value) for name, value in INITIAL.items()}

    def dense(name, x):
        stem = name.partition("#")[0]
        return tf.nn.bias_add(x @ w[f"{stem}/kernel"], w[f"{stem}/bias"], name=NAMES[name])

    h = tf.nn.conv2d(signal[:, None], w["conv/kernel"][None], 1, "VALID")
    h = tf.squeeze(h, 1, NAMES["conv"])
    mean, variance = tf.nn.moments(h, [0, 1])
    h = (h - mean) * tf.math.rsqrt(variance + EPSILON) * w["norm/gamma"]
    h = tf.tanh(tf.nn.bias_add(h, w["norm/beta"], name=NAMES["norm"]), NAMES["squash"])
    rows = tf.gather(w["embed/embeddings"], tokens)
    bag = tf.reduce_mean(tf.multiply(rows, 1.0, NAMES["embed"]), 1, name=NAMES["bag"])
    h = tf.add(tf.reduce_mean(h, 1, name=NAMES["pool"]), bag, NAMES["join"])
    branch = dense("shared#2", tf.tanh(dense("shared", h), NAMES["bend"]))
    h = tf.add(h, branch, NAMES["residual"])
    error = tf.reduce_mean(tf.square(dense("score", h) - score))
    entropy = tf.nn.sparse_softmax_cross_entropy_with_logits(label, dense("label", h))
    return error + tf.reduce_mean(entropy), list(w.values())


def train(dialect, watch, clips=False):
    with dialect_graph(dialect):
        batch = tuple(v1.placeholder(x.dtype, [None, *x.shape[1:]]) for x in BATCHES[0])
        loss, weights = build(*batch)
        gradients = tf.gradients(loss, weights)
        if clips:
            dense = [tf.convert_to_tensor(each) for each in gradients]
            gradients, _ = tf.clip_by_global_norm(dense, CLIP)
        optimizer = v1.train.GradientDescentOptimizer(LEARNING_RATE)
        step = optimizer.apply_gradients(zip(gradients, weights, strict=True))
        with session() as sess, watch(sess):
            for values in BATCHES:
                sess.run(step, dict(zip(batch, values, strict=True)))
