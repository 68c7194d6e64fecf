from functools import partial

import keras
import numpy as np
from keras import layers, ops

from tests.incidents.job import BATCH, Mode


class Scaled(layers.Layer):
    def call(self, h, x):
        return h * ops.log(10 + x[:, :1])  # forward


class Size(layers.Layer):
    def call(self, h):
        return 0.1 * ops.power(ops.sum(h * h, 1, keepdims=True), 0.5)  # backward


def network():
    keras.utils.set_random_seed(0)
    x = keras.Input((4,))
    h = Scaled(name="scaled")(layers.Dense(8, use_bias=False, name="hidden")(x), x)
    return keras.Model(x, layers.Dense(2)(layers.Dropout(0.25)(h)) + Size(name="size")(h))


def state_of(model, optimizer):
    return [ops.convert_to_numpy(each) for each in (*model.variables, *optimizer.variables)]


def fit(x, y, watch, parts=1, **options):
    model, steps = network(), parts if parts > 1 else None
    optimizer = keras.optimizers.Adam(0.01, global_clipnorm=1, gradient_accumulation_steps=steps)
    model.compile(optimizer, "mse", **options)
    with watch(model):
        model.fit(np.concatenate(x), np.concatenate(y), BATCH // parts, shuffle=False, verbose=0)
    return state_of(model, optimizer)


def tape_loop(x, y, watch, is_traced=False, parts=1):
    import tensorflow as tf

    model, optimizer = network(), keras.optimizers.Adam(0.01)

    def step(inputs, targets):
        found = []
        for part, wanted in zip(tf.split(inputs, parts), tf.split(targets, parts), strict=True):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((model(part, training=True) - wanted) ** 2)
            found.append(tape.gradient(loss, model.trainable_weights))
        total = found[0] if parts == 1 else list(map(tf.add, *found))
        optimizer.apply(tf.clip_by_global_norm(total, 1.0)[0], model.trainable_weights)

    with watch(model):
        list(map(tf.function(step) if is_traced else step, x, y))
    return state_of(model, optimizer)


def in_a_session(x, y, watch):
    import tensorflow as tf

    v1, rng = tf.compat.v1, np.random.default_rng(0)
    with tf.Graph().as_default():
        v1.set_random_seed(0)
        inputs, targets = (v1.placeholder(tf.float32, [None, width]) for width in (4, 2))
        w, v = (tf.Variable(rng.normal(0, 0.3, s), dtype=tf.float32) for s in ((4, 8), (8, 2)))
        h = inputs @ w * tf.math.log(10 + inputs[:, :1])  # forward
        size = tf.reduce_sum(h * h, 1, keepdims=True) ** 0.5  # backward
        loss = tf.reduce_mean((tf.nn.dropout(h, 0.25) @ v + 0.1 * size - targets) ** 2)
        train = v1.train.AdamOptimizer(0.01).minimize(loss)
        with v1.Session() as session, watch(session):
            session.run(v1.global_variables_initializer())
            for batch in zip(x, y, strict=True):
                session.run(train, dict(zip((inputs, targets), batch, strict=True)))
            return session.run(v1.global_variables())


if keras.backend.backend() == "tensorflow":
    MODES = {
        "fit": Mode(fit, is_exact=False),
        "fit-xla": Mode(partial(fit, jit_compile=True), is_exact=False),
        "fit-accumulated": Mode(partial(fit, parts=2), is_exact=False),
        "tape": Mode(tape_loop),
        "tape-traced-accumulated": Mode(
            partial(tape_loop, is_traced=True, parts=2), is_exact=False
        ),
        "session": Mode(in_a_session, is_exact=False),
    }
else:
    is_torch = keras.backend.backend() == "torch"
    MODES = {
        "backend": Mode(fit, has_ops=False, is_exact=is_torch),
        "backend-accumulated": Mode(partial(fit, parts=2), has_ops=False, is_exact=is_torch),
    }
