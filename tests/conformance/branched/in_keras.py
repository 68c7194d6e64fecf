"""The branched network in Keras, on any backend."""

import numpy as np

from tests.conformance.branched.reference import (
    BATCH,
    BATCHES,
    CLIP,
    EPSILON,
    INITIAL,
    LEARNING_RATE,
    split,
)


def build(keras):
    layers = keras.layers
    signal, tokens = keras.Input((5, 2)), keras.Input((4,), dtype="int32")
    h = layers.Conv1D(3, 2, use_bias=False, name="conv")(signal)
    h = layers.BatchNormalization(epsilon=EPSILON, name="norm")(h)
    h = layers.GlobalAveragePooling1D(name="pool")(layers.Activation("tanh", name="squash")(h))
    bag = layers.GlobalAveragePooling1D(name="bag")(layers.Embedding(6, 3, name="embed")(tokens))
    h, shared = layers.Add(name="join")([h, bag]), layers.Dense(3, name="shared")
    branch = shared(layers.Activation("tanh", name="bend")(shared(h)))
    h = layers.Add(name="residual")([h, branch])
    heads = [layers.Dense(1, name="score")(h), layers.Dense(2, name="label")(h)]
    model = keras.Model([signal, tokens], heads)
    for name, value in INITIAL.items():
        layer, weight = name.split("/")
        getattr(model.get_layer(layer), weight).assign(value)
    entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return model, [keras.losses.MeanSquaredError(), entropy]


def fit(keras, watch, micro_batches=1, clips=False, **options):
    model, losses = build(keras)
    settings = {"global_clipnorm": CLIP} if clips else {}
    if micro_batches > 1:
        settings["gradient_accumulation_steps"] = micro_batches
    model.compile(keras.optimizers.SGD(LEARNING_RATE, **settings), losses, **options)
    signal, tokens, *targets = map(np.concatenate, zip(*BATCHES, strict=True))
    with watch(model):
        model.fit([signal, tokens], targets, BATCH // micro_batches, shuffle=False, verbose=0)


def tape_loop(keras, watch, compiled, micro_batches=1, clips=False):
    import tensorflow as tf

    model, losses = build(keras)
    weights, optimizer = model.trainable_variables, keras.optimizers.SGD(LEARNING_RATE)

    @compiled
    def gradients(signal, tokens, *targets):
        with tf.GradientTape() as tape:
            outputs = model([signal, tokens], training=True)
            loss = sum(f(y, x) for f, y, x in zip(losses, targets, outputs, strict=True))
        return [tf.convert_to_tensor(each) for each in tape.gradient(loss, weights)]

    with watch(model):
        for batch in BATCHES:
            parts = [gradients(*map(tf.constant, part)) for part in split(batch, micro_batches)]
            means = [sum(each) / micro_batches for each in zip(*parts, strict=True)]
            optimizer.apply(tf.clip_by_global_norm(means, CLIP)[0] if clips else means, weights)
