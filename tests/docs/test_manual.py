"""Runs every Python example of the manual, with the things that it takes for granted."""

import io
import re
from collections import OrderedDict
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import jax
import keras
import numpy as np
import optax
import pytest
import tensorflow as tf
import torch
from flax import linen
from flax.training.train_state import TrainState

import gradsight as gs

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [
    pytest.param(page.stem, code, id=f"{page.stem}-{place}")
    for page in PAGES
    for place, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
]
TOKENS, TARGETS = np.arange(12).reshape(4, 3) % 5, np.float32([0.5, -1, 1, 0])


def a_port():
    layer, x, y = torch.nn.Linear(3, 1), TOKENS.astype(np.float32), TARGETS[:, None]
    optimizer = torch.optim.SGD(layer.parameters(), 0.01)
    port = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    port.set_weights([each.detach().numpy().T for each in layer.parameters()])
    port.compile("sgd", "mse")

    def torch_step():
        torch.nn.functional.mse_loss(layer(torch.tensor(x)), torch.tensor(y)).backward()
        optimizer.step()

    return {"torch_step": torch_step, "keras_model": port, "x": x, "y": y}


@contextmanager
def in_keras(code):
    layers = keras.layers
    embedding = layers.Embedding(5, 3)
    hidden = [layers.LSTM(3, name="lstm"), layers.Dense(4, "tanh", name="hidden1")]
    hidden = hidden if "timesteps" in code else [layers.Flatten(), hidden[1]]
    model = keras.Sequential([keras.Input((3,)), embedding, *hidden, layers.Dense(1, name="out")])
    model.compile("sgd", "mse")
    if "gs.watch" not in code and re.search(r"run\.|runs/a", code):
        with gs.watch(model, dir="runs/a"):
            model.train_on_batch(TOKENS, TARGETS)
    if "torch_step" in code:
        yield a_port()
        return
    variables = [tf.Variable(tf.ones([3, 3])) for _ in range(2)]
    yield {
        "model": model, "embedding": embedding, "x": TOKENS, "y": TARGETS, "batch": TOKENS,
        "run": gs.load("runs/a") if Path("runs/a").exists() else None,
        "loss_of": model, "variable": variables[0], "variables": variables, "rows": [1],
        "V": variables[0], "W": variables[1], "gradients": [tf.ones([3, 3])] * 2,
        "optimizer": keras.optimizers.Adam(), "tf": tf,
    }  # fmt: skip


@contextmanager
def in_a_graph(code):
    v1 = tf.compat.v1
    with tf.Graph().as_default() as graph:
        weight, optimizer = v1.Variable(tf.ones([3, 3])), v1.train.GradientDescentOptimizer(0.1)
        loss = tf.reduce_sum(weight * weight)
        session = v1.Session()
        session.run(weight.initializer)
        known = {"graph": graph, "V": weight, "loss": loss, "optimizer": optimizer, "feed_dict": {}}
        known["tf"] = SimpleNamespace(Session=lambda: session, compat=tf.compat, int64=tf.int64)
        known["train_op"] = optimizer.minimize(loss)
        if "add_tensor_filter" not in code:
            yield known
            return
        with gs.debug(session) as known["sess"]:
            yield known
            session.run(known["train_op"])


@contextmanager
def in_torch(code):
    nn = torch.nn
    layers = OrderedDict(embedding=nn.Embedding(5, 1), flat=nn.Flatten(), hidden1=nn.Linear(3, 1))
    model, x, y = nn.Sequential(layers), torch.tensor(TOKENS), torch.tensor(TARGETS[:, None])
    optimizer = torch.optim.SGD(model.parameters())

    def train_step(x=x, y=y):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()

    train_step()
    yield {
        "model": model, "optimizer": optimizer, "embedding": model.embedding, "loader": [(x, y)],
        "loss_of": nn.functional.mse_loss, "trainer": SimpleNamespace(train=train_step),
        "train_step": train_step, "x": x, "y": y,
    }  # fmt: skip


@contextmanager
def in_jax(code):
    class Model(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.Dense(1, name="hidden1")(x)

    @jax.jit
    def train_step(state, x):
        gradients = jax.grad(lambda w: (state.apply_fn({"params": w}, x) ** 2).mean())(state.params)
        return state.apply_gradients(grads=gradients)

    batch = TOKENS.astype(np.float32)
    params = Model().init(jax.random.key(0), batch)["params"]
    state = TrainState.create(apply_fn=Model().apply, params=params, tx=optax.sgd(0.01))
    yield {"train_step": train_step, "state": state, "batch": batch, "batches": [batch]}


@pytest.mark.parametrize(("page", "code"), EXAMPLES)
def test_an_example_runs(page, code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdin", io.StringIO("continue\n"))
    setting = in_a_graph if re.search("train_op|sess", code) else in_keras
    if page == "pytorch" or "PyTorch" in code:
        setting = in_torch
    with (in_jax if page == "jax" else setting)(code) as known:
        names = {"gs": gs, "np": np, **known}
        exec(code, names)
        names.get("test_the_step", lambda: None)()


def test_every_public_name_is_listed_and_every_link_leads_somewhere():
    listed = (ROOT / "docs/api.md").read_text()
    assert [name for name in gs.__all__ if not re.search(rf"`{name}[`(]", listed)] == []
    for page in PAGES:
        for link in re.findall(r"\]\(([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), (page, link)
