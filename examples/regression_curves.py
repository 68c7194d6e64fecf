"""Watch each of a linear regression's five weights converge, as a curve of its own.

python examples/regression_curves.py
tensorboard --logdir runs
"""

import keras
import numpy as np

import gradsight as gs

TRUE_WEIGHTS = np.array([3.0, -2.0, 0.5, 1.0, -4.0])

keras.utils.set_random_seed(0)
x = np.random.normal(size=(1024, 5))
y = x @ TRUE_WEIGHTS + np.random.normal(scale=0.1, size=1024)

model = keras.Sequential([keras.Input((5,)), keras.layers.Dense(1, use_bias=False, name="out")])
model.compile(keras.optimizers.SGD(0.02), loss="mse")

with gs.watch(model, elements="out/kernel", every=1, tensorboard=True) as watcher:
    model.fit(x, y, batch_size=32, epochs=6, verbose=0)

curves = gs.load(watcher.dir).elements("out/kernel")
table = curves.pivot(index="step", columns="element", values="value").iloc[::20]
table.loc["true"] = TRUE_WEIGHTS
print(table.round(2))
print(f"\nTo see the curves out/kernel[0, 0] to [4, 0]: tensorboard --logdir {watcher.dir}")
