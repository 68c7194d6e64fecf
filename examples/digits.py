"""A plain Keras script. It does not know gradsight: `gradsight run examples/digits.py`."""

import keras
from sklearn.datasets import load_digits

images, labels = load_digits(return_X_y=True)

keras.utils.set_random_seed(0)
model = keras.Sequential(
    [
        keras.Input((64,)),
        keras.layers.Dense(64, "relu", name="hidden1"),
        keras.layers.Dense(48, "relu", name="hidden2"),
        keras.layers.Dense(32, "relu", name="hidden3"),
        keras.layers.Dense(10, "softmax", name="out"),
    ]
)
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(images / 16, labels, epochs=8, validation_split=0.2, verbose=2)
