"""How far back the gradient reaches: a SimpleRNN's dies over 100 steps, and an LSTM's lasts.

Both must recall the first number of a sequence. Run it with `gradsight run`.
"""

import keras
import numpy as np

LENGTH, UNITS = 100, 32


def long_memory(shape, dtype=None):
    """An LSTM's bias, with the forget gate, the second of four, held open."""
    return keras.ops.repeat(keras.ops.array([0.0, 2.5, 0.0, 0.0], dtype), UNITS)


keras.utils.set_random_seed(0)
sequences = np.random.normal(size=(512, LENGTH, 1))

inputs = keras.Input((LENGTH, 1))
simple = keras.layers.SimpleRNN(UNITS, name="simple")
lstm = keras.layers.LSTM(UNITS, unit_forget_bias=False, bias_initializer=long_memory, name="lstm")
outputs = [keras.layers.Dense(1, name=f"{rnn.name}_out")(rnn(inputs)) for rnn in (simple, lstm)]
model = keras.Model(inputs, outputs)
model.compile("adam", ["mse", "mse"])
model.fit(sequences, [sequences[:, 0]] * 2, epochs=2, verbose=2)
