"""Time profiles against cells unrolled by hand in float64. Needs TF_USE_LEGACY_KERAS=1."""

import random
import warnings
from contextlib import nullcontext

import numpy as np
import tensorflow as tf

from tests.adapters.tensorflow.session.support import dialect_graph, session, v1, watching

cells = v1.nn.rnn_cell
X = np.random.default_rng(0).normal(size=(3, 4, 2)).astype("float32")
LENGTHS = np.array([4, 2, 3])


def by_hand(name, weights, x, h, c):
    def affine(part, state):
        kernel, bias = (weights[f"{name}/{part}{w}"] for w in ("kernel", "bias"))
        return tf.concat([x, state], 1) @ tf.cast(kernel, tf.float64) + tf.cast(bias, tf.float64)

    if "lstm" in name:
        i, j, f, o = tf.split(affine("", h), 4, 1)
        c = c * tf.sigmoid(f + 1) + tf.sigmoid(i) * tf.tanh(j)
        return tf.tanh(c) * tf.sigmoid(o), c
    if "gru" in name:
        r, u = tf.split(tf.sigmoid(affine("gates/", h)), 2, 1)
        return u * h + (1 - u) * tf.tanh(affine("candidate/", r * h)), c
    return tf.tanh(affine("", h)), c


def reference(stack, weights, lengths, backwards, kept):
    """Each example alone, under a loss that is the sum of squared outputs."""
    expected = {}
    for row, length in enumerate(lengths):
        states = {}
        with tf.GradientTape() as tape:
            inputs = tf.constant(X[row, :, None], tf.float64)
            tape.watch(inputs)
            loss, last = 0, dict.fromkeys(stack, (tf.zeros([1, 3], tf.float64),) * 2)
            for time in range(length)[:: -1 if backwards else 1]:
                x = inputs[time]
                for name in stack:
                    x, c = last[name] = by_hand(name, weights, x, *last[name])
                    states[name, time] = x
                    if "lstm" in name:
                        states[f"{name}:c", time] = c
                loss += tf.reduce_sum(tf.square(x * kept[row, time]))
        for (name, time), gradient in tape.gradient(loss, states).items():
            for kind, value in (("state", states[name, time]), ("state_grad", gradient)):
                expected.setdefault((name, kind), np.zeros((3, 4, 3)))[row, time] = value[0]
    return expected


def stacked():
    cell = cells.MultiRNNCell([cells.LSTMCell(3), cells.GRUCell(3), cells.BasicRNNCell(3)])
    kinds = enumerate(["lstm", "gru", "basic_rnn"])
    return cell, [f"rnn/multi_rnn_cell/cell_{i}/{kind}_cell" for i, kind in kinds]


def dropped(x):
    cell, stack = stacked()
    cell = cells.DropoutWrapper(cell, output_keep_prob=0.5)
    output, _ = v1.nn.dynamic_rnn(cell, x, LENGTHS, dtype=tf.float32)
    return [(stack, output, False)], LENGTHS


def static(x):
    cell, stack = stacked()
    outputs, _ = v1.nn.static_rnn(cell, tf.unstack(x, axis=1), dtype=tf.float32)
    return [(stack, tf.stack(outputs, 1), False)], [4] * 3


def both_ways(x):
    pair, x = (cells.GRUCell(3), cells.BasicLSTMCell(3)), tf.transpose(x, [1, 0, 2])
    (fw, bw), _ = v1.nn.bidirectional_dynamic_rnn(*pair, x, LENGTHS, dtype="float32", time_major=1)
    return [
        (["bidirectional_rnn/fw/gru_cell"], tf.transpose(fw, [1, 0, 2]), False),
        (["bidirectional_rnn/bw/basic_lstm_cell"], tf.transpose(bw, [1, 0, 2]), True),
    ], LENGTHS


def train(dialect, build, watched):
    random.seed(0)  # tf_keras seeds its initialisers from this
    with dialect_graph(dialect), watching() if watched else nullcontext() as seen:
        x = v1.placeholder(tf.float32, [None, 4, 2])
        parts, lengths = build(x)
        outputs = [output for _, output, _ in parts]
        step = v1.train.AdamOptimizer(0.1).minimize(tf.reduce_sum(tf.square(tf.stack(outputs))))
        variables = {v.op.name: v for v in v1.trainable_variables()}
        with session() as sess:
            start = sess.run(variables)
            values = [sess.run([step, outputs], {x: X})[1] for _ in range(2)]
            later = tf.random.normal([2])
            end = later.name, sess.run([variables, later])
    return seen, zip(parts, values[0], strict=True), lengths, start, end


warnings.filterwarnings("error", "gradsight")
for dialect in ("resource", "ref"):
    for build in (dropped, static, both_ways):
        seen, parts, lengths, start, end = train(dialect, build, watched=True)
        found = seen.tensors[0]
        for (stack, _, backwards), output in parts:
            kept = 2.0 * (output != 0) if build is dropped else np.ones(output.shape)
            for key, value in reference(stack, start, lengths, backwards, kept).items():
                assert np.linalg.norm(found[key] - value) < 1e-5 * np.linalg.norm(value), key
                assert seen.facts[key[0]]["backwards"] == backwards
        if build is dropped:
            kernel = "rnn/multi_rnn_cell/cell_0/lstm_cell/kernel"
            np.testing.assert_equal(found[f"{kernel}:forget", "weight"], start[kernel][:, 6:9])
            np.testing.assert_equal(end, train(dialect, build, watched=False)[-1])
        print(dialect, build.__name__, flush=True)
