"""Faults of today's training, in Keras. Each twin applies the fix that is printed."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from keras.layers import Dense
from keras.optimizers import SGD, Adam

from benchmarks.diagnosis.registry import faulty
from benchmarks.diagnosis.tuning import _common as sets
from benchmarks.diagnosis.tuning._keras import classifier, stack
from benchmarks.diagnosis.variety._keras import characters, fit, writer


def error(watch, model, data, optimizer, epochs=6):
    fit(watch, model, data.x, data.y, optimizer=optimizer, epochs=epochs)
    return data.error(model(data.x_test))


@faulty("target-leak", is_certain=True, repair="causal mask")
def no_causal_mask(watch, faulty):
    return fit(watch, writer(causal=not faulty), *characters(), optimizer=Adam(3e-3))


@faulty("target-leak", repair="one position")
def inputs_as_labels(watch, faulty):
    fit(watch, model := writer(), *characters(shift=0 if faulty else 1), optimizer=Adam(3e-3))
    return model.evaluate(*characters(256), verbose=0)


@faulty("schedule-mismatch", repair="whole run")
def decay_steps_counted_in_epochs(watch, faulty):
    data, rate = sets.digits(), keras.optimizers.schedules.CosineDecay(5e-3, 25 if faulty else 250)
    return error(watch, classifier(data, Dense(32, "relu")), data, Adam(rate))


@faulty("clipping-dominates", repair="Raise the limit")
def tiny_clipnorm(watch, faulty):
    data, optimizer = sets.digits(), SGD(0.2, global_clipnorm=0.01 if faulty else 1)
    return error(watch, classifier(data, Dense(32, "relu")), data, optimizer)


@faulty("unscaled-targets", repair="Standardise the targets")
def targets_in_the_thousands(watch, faulty):
    data = sets.diabetes()
    y = 5000 + 2000 * data.y if faulty else data.y
    return (
        fit(watch, stack(data, Dense(32, "relu"), Dense(1)), data.x, y, "mse", epochs=25) / y.var()
    )


@faulty("output-loss-mismatch", "out*", repair="softmax")
def binary_cross_entropy_on_exclusive_classes(watch, faulty):
    data, (last, loss) = (
        sets.digits(),
        ("sigmoid", "binary") if faulty else ("softmax", "categorical"),
    )
    model = stack(data, Dense(32, "sigmoid"), Dense(10, last, name="out"))
    fit(watch, model, data.x, np.eye(10)[data.y], f"{loss}_crossentropy", epochs=6)
    return data.error(model(data.x_test))


def tape_loop(watch, model, optimizer, training=True, scaled=False):
    data = sets.digits()

    @tf.function
    def step(x, y):
        with tf.GradientTape() as tape:
            odds = model(x, training=True) if training else model(x)
            loss = tf.reduce_mean(keras.losses.sparse_categorical_crossentropy(y, odds))
            loss = optimizer.scale_loss(loss) if scaled else loss
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    with watch(model):
        for x, y in data.batches(200):
            step(x, y)
    return data.error(model(data.x_test))


@faulty("eval-mode", is_certain=True, repair="training=True")
def training_flag_forgotten(watch, faulty):
    model = classifier(sets.digits(), Dense(32), layers.BatchNormalization(), layers.ReLU())
    return tape_loop(watch, model, Adam(3e-3), training=not faulty)


@faulty("loss-scale-mismatch", repair="scale_loss")
def loss_never_scaled(watch, faulty):
    model, optimizer = classifier(sets.digits(), Dense(32, "relu")), SGD(0.2)
    return tape_loop(
        watch, model, keras.optimizers.LossScaleOptimizer(optimizer), scaled=not faulty
    )
