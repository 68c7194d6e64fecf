"""`dynamic_rnn` and `v1.layers`, which exist only with TF_USE_LEGACY_KERAS=1. Run as a program."""

import warnings

import numpy as np
import tensorflow as tf

from gradsight._adapters.tensorflow.graph.objectives import find_objectives
from tests.adapters.tensorflow.session.support import (
    assert_close,
    dialect_graph,
    session,
    v1,
    watching,
)

for dialect in ("resource", "ref"):
    with dialect_graph(dialect):
        tokens = v1.placeholder(tf.int32, [None, 4])
        words = tf.nn.embedding_lookup(v1.get_variable("table", [7, 3]), tokens)
        outputs, _ = v1.nn.dynamic_rnn(v1.nn.rnn_cell.LSTMCell(3), words, dtype=tf.float32)
        normal = v1.layers.batch_normalization(outputs[:, -1], training=True)
        logits = v1.layers.dense(normal, 2)
        loss = v1.losses.sparse_softmax_cross_entropy([0, 1, 1], logits)
        with tf.control_dependencies(v1.get_collection(v1.GraphKeys.UPDATE_OPS)):
            train = v1.train.AdamOptimizer().minimize(loss)

        (objective,) = find_objectives([train])
        variables = v1.trainable_variables()
        assert objective.losses == [loss]
        assert {v.name for v in objective.variables} == {v.op.name for v in variables}

        keys = [(v.op.name, "weight_grad") for v in variables]
        keys += [(edge.op.name, "activation_grad") for edge in (outputs, normal, logits)]
        gradients = tf.gradients(loss, [*variables, outputs, normal, logits])
        feed = {tokens: np.arange(12).reshape(3, 4) % 7}
        wanted = [tf.convert_to_tensor(gradient) for gradient in gradients]
        with session() as sess, watching(sess) as seen, warnings.catch_warnings(action="ignore"):
            expected = sess.run(wanted, feed)
            sess.run(train, feed)
        for key, value in zip(keys, expected, strict=True):
            assert_close(seen.tensors[0][key], value, key[0])
        assert not seen.warned, seen.warned
