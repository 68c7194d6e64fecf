"""Faults in programs that use Keras's `fit`."""

import keras
from keras import layers
from keras.layers import Dense
from keras.optimizers import Adam

from benchmarks.diagnosis.registry import faulty
from benchmarks.diagnosis.tuning import _common as sets
from benchmarks.diagnosis.tuning._keras import classifier, fit, seeded, stack


@faulty("non-finite", ":input", repair="divides by 0")
@seeded
def standardising_blank_pixels(watch, faulty):
    """Pixels that never vary are divided by zero."""
    data = sets.digits()
    mean, std = data.x.mean(0), data.x.std(0) + (0 if faulty else 0.1)
    data = data._replace(x=(data.x - mean) / std, x_test=(data.x_test - mean) / std)
    return fit(watch, classifier(data, Dense(32, "relu")), data, steps=130)


@faulty("output-loss-mismatch", "out*", repair="a sigmoid")
@seeded
def softmax_over_one_unit(watch, faulty):
    data = sets.cancer()
    model = stack(data, Dense(16, "relu"), Dense(1, "softmax" if faulty else "sigmoid", name="out"))
    return fit(watch, model, data, loss="binary_crossentropy", steps=130)


@faulty("output-loss-mismatch", "out*", repair="Remove the last sigmoid")
@seeded
def sigmoid_head_for_regression(watch, faulty):
    data = sets.surface()
    model = stack(data, Dense(32, "relu"), Dense(1, "sigmoid" if faulty else None, name="out"))
    return fit(watch, model, data, Adam(1e-2), "mse")


@faulty("output-loss-mismatch", "out*", repair="from_logits=True")
@seeded
def logits_taken_as_probabilities(watch, faulty):
    data = sets.digits()
    model = stack(data, Dense(32, "relu"), Dense(10, name="out"))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=not faulty)
    return fit(watch, model, data, loss=loss)


@faulty("unscaled-inputs", ":input", repair="pixels into 0 to 1")
@seeded
def pixels_up_to_255(watch, faulty):
    data = sets.digits((8, 8, 1), white=255 if faulty else 1)
    model = classifier(data, layers.Conv2D(8, 3, activation="relu"), layers.Flatten())
    return fit(watch, model, data, steps=170)


@faulty("identical-neurons", repair="at random")
@seeded
def kernels_of_ones(watch, faulty):
    data, start = sets.wine(), "ones" if faulty else "glorot_uniform"
    model = stack(
        data,
        Dense(12, "relu", kernel_initializer=start),
        Dense(3, "softmax", kernel_initializer=start),
    )
    return fit(watch, model, data, Adam(5e-3), steps=100)


@faulty("linear-stack", repair="activation")
@seeded
def dense_layers_with_the_default_activation(watch, faulty):
    data, activation = sets.surface(), None if faulty else "relu"
    model = stack(data, Dense(32, activation), Dense(32, activation), Dense(1))
    return fit(watch, model, data, loss="mse")


@faulty("learning-rate-high", repair="Divide")
@seeded
def adam_at_a_tenth(watch, faulty):
    data = sets.digits((8, 8))
    model = classifier(data, layers.SimpleRNN(32))
    return fit(watch, model, data, Adam(0.1 if faulty else 3e-3), steps=200)


@faulty("learning-rate-low", repair="Multiply")
@seeded
def rate_left_from_fine_tuning(watch, faulty):
    data = sets.digits()
    return fit(watch, classifier(data, Dense(32, "relu")), data, Adam(2e-6 if faulty else 2e-3))


@faulty("vanishing-gradients", "rnn*", repair="identity")
@seeded
def plain_rnn_forgets_the_start(watch, faulty):
    data = sets.first_of_sequence(40)
    start = keras.initializers.Orthogonal(0.3) if faulty else "identity"
    model = classifier(data, layers.SimpleRNN(16, recurrent_initializer=start, name="rnn"))
    return fit(watch, model, data, steps=150)


@faulty("dead-neurons", "hidden*", repair="weights around 0")
@seeded
def relu_on_negative_features(watch, faulty):
    """Weights that start positive meet inputs that are all negative."""
    data = sets.digits(white=-1)
    start = keras.initializers.RandomUniform(-0.1 if faulty else -0.15, 0.15)
    model = classifier(data, Dense(32, "relu", kernel_initializer=start, name="hidden"))
    return fit(watch, model, data)


@faulty("penalty-dominates", repair="Divide")
@seeded
def heavy_l2(watch, faulty):
    data, penalty = sets.digits(), keras.regularizers.L2(0.2 if faulty else 1e-4)
    model = classifier(data, *(Dense(32, "relu", kernel_regularizer=penalty) for _ in range(2)))
    return fit(watch, model, data, Adam(3e-3))


@faulty("stopped-early", repair="longer")
@seeded
def three_epochs(watch, faulty):
    data = sets.digits((8, 8, 1))
    model = classifier(data, layers.Conv2D(8, 3, activation="relu"), layers.Flatten())
    return fit(watch, model, data, steps=126 if faulty else 400)


@faulty("overfitting", repair="Stop near")
@seeded
def no_early_stopping(watch, faulty):
    data = sets.diabetes()
    model = stack(data, Dense(96, "relu"), Dense(96, "relu"), Dense(1))
    held_out = (data.x_test, data.y_test)
    return fit(
        watch, model, data, Adam(5e-3), "mse", 360 if faulty else 30, validation_data=held_out
    )
