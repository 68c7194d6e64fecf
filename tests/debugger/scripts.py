"""The same small training, as a session, a tape loop and `fit`. Each goes NaN at step 3."""

DATA = """
import numpy as np, tensorflow as tf
rng = np.random.default_rng(0)
W = np.float32(rng.uniform(0.5, 1, (2, 3)))
X = np.float32(rng.uniform(1, 2, (STEPS, 4, 2)))
X[3:4, 1] *= POISON
"""
SESSION = """
import gradsight as gs
v1 = tf.compat.v1
v1.disable_v2_behavior()
x, w = v1.placeholder(tf.float32, [4, 2], name="x"), v1.Variable(W, name="w")
hidden = tf.sqrt(x @ w, name="hidden")
train = v1.train.AdamOptimizer(0.01).minimize(tf.reduce_sum(tf.nn.dropout(hidden, 0.2, seed=1)))
sess = WRAP(v1.Session())
sess.run(v1.global_variables_initializer())
for batch in X:
    sess.run(train, {x: batch})
print("weights", sess.run(w).ravel().tolist())
"""
MODEL = """
import keras
class Root(keras.layers.Layer):
    def call(self, x):
        return tf.sqrt(x)
dense = keras.layers.Dense(3, use_bias=False, kernel_initializer=lambda *_, **__: W, name="dense")
parts = [keras.Input((2,)), dense, Root(name="hidden"), keras.layers.Dropout(0.2, seed=1)]
model, optimizer = keras.Sequential(parts), keras.optimizers.Adam(0.01)
"""
TAPE = """
@tf.function
def step(x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(model(x, training=True))
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
for batch in X:
    step(batch)
"""
FIT = """
model.compile(optimizer, "mse")
model.fit(X.reshape(-1, 2), np.ones((4 * len(X), 3)), batch_size=4, shuffle=False)
"""
WEIGHTS = 'print("weights", dense.kernel.numpy().ravel().tolist())'
FORMS = {"session": SESSION, "tape": MODEL + TAPE + WEIGHTS, "fit": MODEL + FIT + WEIGHTS}


def script(form, steps=8, poison=1, wrap=""):
    text = DATA + FORMS[form]
    return text.replace("STEPS", str(steps)).replace("POISON", str(poison)).replace("WRAP", wrap)


def line_of_sqrt(text):
    return next(i for i, line in enumerate(text.splitlines(), 1) if "tf.sqrt" in line)
