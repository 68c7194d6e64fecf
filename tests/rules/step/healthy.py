"""Models with nothing wrong. Each function gives the arguments of `gs.check`."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

MODELS = {}
BATCH = 8


def healthy(function):
    MODELS[function.__name__] = function
    return function


def normal(*shape):
    return np.random.normal(size=(BATCH, *shape)).astype("float32")


def classes(count, *shape):
    return np.random.randint(count, size=(BATCH, *shape))


def compiled(parts, x, y, loss="mse", optimizer="adam"):
    model = parts if isinstance(parts, keras.Model) else keras.Sequential(parts)
    model.compile(optimizer, loss)
    return model, x, y


def classifier(parts, x, **options):
    head = layers.Dense(3, "softmax")
    return compiled([*parts, head], x, classes(3), "sparse_categorical_crossentropy", **options)


def tape_step(loss_of, models, *args):
    optimizer = keras.optimizers.Adam()

    @tf.function
    def step(*args):
        with tf.GradientTape() as tape:
            loss = loss_of(*args)
        weights = [weight for model in models for weight in model.trainable_variables]
        optimizer.apply(tape.gradient(loss, weights), weights)

    return step, *args


def mlp(*sizes):
    hidden = [layers.Dense(size, "relu") for size in sizes[1:-1]]
    return keras.Sequential([keras.Input(sizes[:1]), *hidden, layers.Dense(sizes[-1])])


@healthy
def dense_with_dropout():
    return classifier([layers.Dense(16, "relu"), layers.Dropout(0.5)], normal(5))


@healthy
def convolutions_on_blank_borders():
    images = np.pad(np.random.rand(BATCH, 4, 4, 1), [(0, 0), (3, 3), (3, 3), (0, 0)])
    parts = [layers.Conv2D(6, 3, activation="relu"), layers.MaxPooling2D(), layers.Flatten()]
    return classifier(parts, images)


@healthy
def bias_before_batch_norm():
    parts = [layers.Conv2D(4, 3), layers.BatchNormalization(), layers.ReLU()]
    return classifier([*parts, layers.GlobalAveragePooling2D()], normal(6, 6, 2))


@healthy
def separable_convolutions():
    parts = [layers.SeparableConv1D(6, 3, activation="gelu"), layers.GlobalMaxPooling1D()]
    return classifier(parts, normal(7, 3))


@healthy
def rescaled_pixels():
    parts = [layers.Rescaling(1 / 255), layers.Dense(8, "tanh")]
    return classifier(parts, classes(256, 12).astype("float32"))


@healthy
def causal_transformer():
    tokens = keras.Input((5,), dtype="int32")
    x = layers.Embedding(200, 8)(tokens)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True))
    model = keras.Model(tokens, layers.Dense(200)(x + layers.Dense(8)(layers.Dense(16, "gelu")(x))))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return compiled(model, classes(200, 5), classes(200, 5), loss, "adamw")


@healthy
def masked_lstm():
    tokens = (1 + classes(20, 4)) * (np.arange(4) < 2 + classes(3, 1))
    return classifier([layers.Embedding(21, 4, mask_zero=True), layers.LSTM(5)], tokens)


@healthy
def bidirectional_gru():
    both = layers.Bidirectional(layers.GRU(3, dropout=0.2, recurrent_dropout=0.2))
    return compiled([both, layers.Dense(1)], normal(3, 2), normal())


@healthy
def binary_head():
    parts = [layers.Dense(6, "elu"), layers.Dense(1, "sigmoid")]
    return compiled(parts, normal(4), classes(2), "binary_crossentropy", "rmsprop")


@healthy
def two_inputs_and_two_outputs():
    left, right = keras.Input((3,)), keras.Input((2,))
    x = layers.Dense(8, "silu")(layers.Concatenate()([left, right]))
    model = keras.Model([left, right], [layers.Dense(1)(x), layers.Dense(4, "softmax")(x)])
    targets = [normal(1), np.eye(4)[classes(4)]]
    return compiled(model, [normal(3), normal(2)], targets, ["huber", "categorical_crossentropy"])


@healthy
def frozen_base():
    return classifier([layers.Dense(8, "relu", trainable=False)], normal(4))


@healthy
def lora():
    model, x, y = compiled(mlp(5, 8, 2), normal(5), normal(2))
    model.layers[0].enable_lora(2)
    return model, x, y


@healthy
def zero_initialised_head():
    head = layers.Dense(2, kernel_initializer="zeros")
    return compiled([layers.Dense(8, "relu"), head], normal(4), normal(2))


@healthy
def warm_up_with_weight_decay():
    rate = keras.optimizers.schedules.CosineDecay(0.0, 1000, warmup_target=1e-3, warmup_steps=100)
    hidden = layers.Dense(8, "relu", kernel_regularizer=keras.regularizers.L2(1e-3))
    return classifier([hidden], normal(4), optimizer=keras.optimizers.AdamW(rate, clipnorm=1.0))


@healthy
def accumulation():
    optimizer = keras.optimizers.SGD(momentum=0.9, gradient_accumulation_steps=2)
    return compiled(mlp(4, 8, 1), normal(4), normal(), optimizer=optimizer)


@healthy
def loss_scaling():
    parts = [layers.Dense(8, "relu", dtype="mixed_float16"), layers.Dense(1)]
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(), 2.0**18)
    return compiled(parts, normal(4), normal(), optimizer=optimizer)


@healthy
def linear_bottleneck():
    parts = [layers.Dense(12, "relu"), layers.Dense(2), layers.Dense(12, "relu"), layers.Dense(6)]
    return compiled(parts, x := normal(6), x)


@healthy
def converged_with_momentum():
    x = normal(3)
    optimizer = keras.optimizers.SGD(0.1, momentum=0.9)
    model, x, y = compiled(mlp(3, 1), x, x.sum(1) + normal() / 10, optimizer=optimizer)
    for _ in range(60):
        model.train_on_batch(x, y)
    return model, x, y


@healthy
def vae():
    encoder, decoder = mlp(6, 8, 4), mlp(2, 8, 6)

    def loss_of(x):
        mean, log_variance = tf.split(encoder(x), 2, axis=1)
        logits = decoder(mean + tf.exp(log_variance / 2) * tf.random.normal(tf.shape(mean)))
        divergence = tf.square(mean) + tf.exp(log_variance) - log_variance - 1
        error = tf.nn.sigmoid_cross_entropy_with_logits(x, logits)
        return (tf.reduce_sum(error) + tf.reduce_sum(divergence) / 2) / BATCH

    return tape_step(loss_of, [encoder, decoder], np.random.rand(BATCH, 6).astype("float32"))


@healthy
def gan_with_gradient_penalty():
    generator, critic = mlp(2, 8, 3), mlp(3, 8, 1)
    optimizers = keras.optimizers.Adam(1e-3, 0.5), keras.optimizers.Adam(1e-3, 0.5)

    def step(real):
        with tf.GradientTape(persistent=True) as tape:
            fake = generator(tf.random.normal((BATCH, 2)))
            with tf.GradientTape() as inner:
                inner.watch(real)
                score = critic(real)
            penalty = tf.reduce_mean(tf.square(inner.gradient(score, real)))
            fooled = tf.reduce_mean(tf.nn.softplus(-critic(fake)))
            told = tf.reduce_mean(tf.nn.softplus(critic(fake)) + tf.nn.softplus(-score)) + penalty
        jobs = zip(optimizers, (fooled, told), (generator, critic), strict=True)
        jobs = [(o, tape.gradient(loss, m.weights), m.weights) for o, loss, m in jobs]
        for optimizer, gradients, weights in jobs:
            optimizer.apply(gradients, weights)

    return step, tf.constant(normal(3))


@healthy
def target_network():
    online, target = mlp(4, 8, 3), mlp(4, 8, 3)

    def loss_of(state, action, reward, following):
        aim = tf.stop_gradient(reward + 0.9 * tf.reduce_max(target(following), axis=1))
        return tf.reduce_mean(tf.square(tf.gather(online(state), action, batch_dims=1) - aim))

    return tape_step(loss_of, [online], normal(4), classes(3), normal(), normal(4))


@healthy
def straight_through():
    encoder, decoder = mlp(4, 8, 3), mlp(3, 8, 4)

    def loss_of(x):
        code = 3 * encoder(x)
        return tf.reduce_mean((decoder(code + tf.stop_gradient(tf.round(code) - code)) - x) ** 2)

    return tape_step(loss_of, [encoder, decoder], normal(4))


@healthy
def contrastive():
    encoder = mlp(5, 16, 4)

    def loss_of(first, second):
        left, right = (tf.math.l2_normalize(encoder(view), axis=1) for view in (first, second))
        scores = tf.matmul(left, right, transpose_b=True) / 0.2
        return tf.reduce_mean(
            tf.nn.sparse_softmax_cross_entropy_with_logits(tf.range(BATCH), scores)
        )

    return tape_step(loss_of, [encoder], x := normal(5), x + normal(5) / 4)


@healthy
def matrix_factorisation():
    users, items = layers.Embedding(50, 3), layers.Embedding(40, 3)

    def loss_of(user, item, rating):
        return tf.reduce_mean(tf.square(tf.reduce_sum(users(user) * items(item), 1) - rating))

    return tape_step(loss_of, [users, items], classes(50), classes(40), normal())
