"""The models that overhead.py trains, and the other tools that can watch each."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np

Mark = Callable[[], object]


class Training(Protocol):
    model: Any

    def run(self, steps: int, on_start: Mark, on_end: Mark) -> None:
        """Call these just before the first step and just after the last."""

    def peers(self, folder: Path) -> dict[str, Any]:
        """For each tool, what opens a context that yields its flush."""


def mlp(layers: Any) -> tuple[tuple[int, ...], list[Any]]:
    return (256, 784), [layers.Dense(512, "relu") for _ in range(3)]


def conv(layers: Any) -> tuple[tuple[int, ...], list[Any]]:
    stack = [layers.Conv2D(filters, 3, activation="relu") for filters in (32, 32, 64, 64)]
    return (64, 32, 32, 3), [*stack[:2], layers.MaxPool2D(), *stack[2:], layers.Flatten()]


def lstm(layers: Any) -> tuple[tuple[int, ...], list[Any]]:
    return (64, 64, 32), [layers.LSTM(128, return_sequences=True), layers.LSTM(128)]


class _Keras:
    def __init__(self, body: Callable[[Any], tuple[tuple[int, ...], list[Any]]]) -> None:
        import keras
        import tensorflow as tf

        keras.utils.set_random_seed(0)
        shape, layers = body(keras.layers)
        self.model = keras.Sequential([keras.Input(shape[1:]), *layers, keras.layers.Dense(10)])
        self.batch = tf.random.normal(shape), tf.random.uniform(shape[:1], 0, 10, tf.int32)
        self.loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        # So slow that the one batch is never learnt, and the gradients keep a usual size.
        self.optimizer = keras.optimizers.Adam(1e-6)


class Fit(_Keras):
    def run(self, steps: int, on_start: Mark, on_end: Mark) -> None:
        import keras
        import tensorflow as tf

        if not self.model.compiled:
            self.model.compile(self.optimizer, self.loss)
        marks = keras.callbacks.Callback()
        marks.on_train_batch_begin = lambda batch, logs=None: batch == 0 and on_start()
        marks.on_train_batch_end = lambda batch, logs=None: batch == steps - 1 and on_end()
        batches = tf.data.Dataset.from_tensors(self.batch).repeat(steps)
        self.model.fit(batches, verbose=0, shuffle=False, callbacks=[marks])

    def peers(self, folder: Path) -> dict[str, Any]:
        return {}  # they are timed on the tape loop, where they can reach every tensor


class TapeLoop(_Keras):
    _step: Any = None

    def run(self, steps: int, on_start: Mark, on_end: Mark) -> None:
        self._step = self._step or self._new_step()
        on_start()
        for _ in range(steps):
            self._step(*self.batch)
        on_end()

    def _new_step(self, read: Callable[[list[Any]], Any] | None = None) -> Any:
        """`read` is given the weights, the activations, and the gradients of both."""
        import tensorflow as tf

        def step(x: Any, y: Any) -> Any:
            tensors = list(weights := self.model.trainable_variables)
            with tf.GradientTape() as tape:
                for layer in self.model.layers if read else [self.model]:
                    x = layer(x, training=True)
                    tensors += [x] if read else []
                loss = self.loss(y, x)
            gradients = tape.gradient(loss, tensors)
            seen = read([*map(tf.convert_to_tensor, tensors), *gradients]) if read else None
            self.optimizer.apply(gradients[: len(weights)], weights)
            return loss, seen

        return tf.function(step, autograph=False)

    def peers(self, folder: Path) -> dict[str, Any]:
        import tensorflow as tf

        writer = tf.summary.create_file_writer(str(folder / "tensorboard"))

        def histograms(tensors: list[Any]) -> None:
            with writer.as_default():
                for index, tensor in enumerate(tensors):
                    tf.summary.histogram(str(index), tensor, self.optimizer.iterations.value)

        @contextmanager
        def stepping(step: Any, flush: Any) -> Iterator[Any]:
            own, self._step = self._step, step
            yield flush
            self._step = own

        @contextmanager
        def tfdbg2(step: Any) -> Iterator[Any]:
            debugging = tf.debugging.experimental
            fresh = tempfile.mkdtemp(dir=folder)  # it cannot write twice into one folder
            dump = debugging.enable_dump_debug_info(fresh, "FULL_HEALTH", -1)
            with stepping(step, dump.FlushExecutionFiles) as flush:
                yield flush
            debugging.disable_dump_debug_info()

        sums = self._new_step(lambda tensors: [tf.reduce_sum(tensor) for tensor in tensors])
        return {
            "one read of each tensor": partial(stepping, sums, lambda: None),
            "TensorBoard histograms": partial(stepping, self._new_step(histograms), writer.flush),
            "tfdbg2": lambda: tfdbg2(self._new_step()),
        }


def transformer(torch: Any) -> tuple[Any, Callable[[], Any]]:
    nn = torch.nn
    layer = partial(nn.TransformerEncoderLayer, 256, 4, 1024, dropout=0.0, batch_first=True)
    model = nn.Sequential(
        nn.Embedding(1000, 256), *(layer() for _ in range(4)), nn.Linear(256, 1000)
    )
    tokens, targets = torch.randint(1000, (2, 8, 128))
    return model, lambda: nn.functional.cross_entropy(model(tokens).flatten(0, 1), targets.ravel())


def narrow(torch: Any) -> tuple[Any, Callable[[], Any]]:
    nn, (x, y) = torch.nn, torch.randn(2, 32, 32)
    blocks = ((nn.Linear(32, 32), nn.LayerNorm(32), nn.Tanh()) for _ in range(120))
    model = nn.Sequential(*(module for block in blocks for module in block))
    return model, lambda: nn.functional.mse_loss(model(x), y)


def repeated(torch: Any) -> tuple[Any, Callable[[], Any]]:
    class Unrolled(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.cell = torch.nn.RNNCell(32, 32)

        def forward(self, sequence: Any) -> Any:
            state, states = None, []
            for x in sequence:
                states.append(state := self.cell(x, state))
            return torch.stack(states)

    model, (x, y) = Unrolled(), torch.randn(2, 1000, 32, 32)
    return model, lambda: torch.nn.functional.mse_loss(model(x), y)


class TorchLoop:
    def __init__(self, body: Callable[[Any], tuple[Any, Callable[[], Any]]]) -> None:
        import torch

        from gradsight._adapters.torch.record import grad_accumulation

        # Each block is a new watch, which would look harder at its first 12 steps than a run does.
        grad_accumulation._EARLY = 0
        torch.manual_seed(0)
        self.model, self._loss = body(torch)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-6)
        self._after_backward: Callable[[Any], object] = lambda loss: None

    def run(self, steps: int, on_start: Mark, on_end: Mark) -> None:
        on_start()
        for _ in range(steps):
            self.optimizer.zero_grad()
            (loss := self._loss()).backward()
            self._after_backward(loss)
            self.optimizer.step()
        on_end()

    @contextmanager
    def _reading(self, read: Callable[[str, Any], object], flush: Any) -> Iterator[Any]:
        """`read` is given the weights, the activations, and the gradients of both."""

        def activation(name: str, module: Any, inputs: Any, output: Any) -> None:
            read(name, output.detach())
            output.register_hook(lambda gradient: (read(f"{name}/grad", gradient), None)[1])

        def weights(loss: Any) -> None:
            for name, weight in self.model.named_parameters():
                read(name, weight.detach())
                read(f"{name}/grad", weight.grad)

        hooks = [
            module.register_forward_hook(partial(activation, name))
            for name, module in self.model.named_modules()
            if not list(module.children())
        ]
        self._after_backward = weights
        yield flush
        self._after_backward = lambda loss: None
        for hook in hooks:
            hook.remove()

    @contextmanager
    def _wandb(self, folder: Path) -> Iterator[Any]:
        os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")
        import wandb

        with wandb.init(dir=folder, mode="offline", settings={"x_disable_stats": True}) as run:
            run.watch(self.model, log="all", log_freq=1)
            self._after_backward = lambda loss: run.log({})
            yield lambda: None
            self._after_backward = lambda loss: None
            run.unwatch(self.model)

    @contextmanager
    def _trainscope(self, folder: Path) -> Iterator[Any]:
        from trainscope import TrainScope
        from trainscope.core.config import TrainScopeConfig

        settings = TrainScopeConfig(run_dir=tempfile.mkdtemp(dir=folder))
        scope = TrainScope(self.model, self.optimizer, settings).attach()
        self._after_backward = lambda loss: scope.step(loss.item())
        yield scope.writer.flush
        self._after_backward = lambda loss: None
        scope.detach()

    def peers(self, folder: Path) -> dict[str, Any]:
        from torch.utils.tensorboard import SummaryWriter

        writer = SummaryWriter(folder / "tensorboard")
        return {
            "one read of each tensor": partial(self._reading, lambda _, x: x.sum(), lambda: None),
            "TensorBoard histograms": partial(self._reading, writer.add_histogram, writer.flush),
            "wandb.watch": partial(self._wandb, folder),
            "trainscope": partial(self._trainscope, folder),
        }


def flax_mlp(nn: Any) -> tuple[Any, Any, Any]:
    random, hidden = (
        np.random.default_rng(0),
        (x for _ in range(3) for x in (nn.Dense(512), nn.relu)),
    )
    x = random.standard_normal((256, 784), np.float32)
    return nn.Sequential([*hidden, nn.Dense(10)]), x, random.integers(0, 10, 256)


def flax_transformer(nn: Any) -> tuple[Any, Any, Any]:
    class Transformer(nn.Module):
        @nn.compact
        def __call__(self, tokens: Any) -> Any:
            x = nn.Embed(1000, 256)(tokens)
            for _ in range(4):
                x = nn.LayerNorm()(x + nn.MultiHeadAttention(4)(x))
                wide = nn.relu(nn.Dense(1024)(x))
                x = nn.LayerNorm()(x + nn.Dense(256)(wide))
            return nn.Dense(1000)(x)

    tokens, targets = np.random.default_rng(0).integers(0, 1000, (2, 8, 128))
    return Transformer(), tokens, targets


class FlaxLoop:
    model = None  # whatever trains

    def __init__(self, body: Callable[[Any], tuple[Any, Any, Any]]) -> None:
        import jax
        import optax
        from flax import linen

        network, *batch = body(linen)
        self._batch, optimizer = jax.device_put(batch), optax.adam(1e-6)
        params = network.init(jax.random.key(0), batch[0])
        self._state, self._wait = (params, optimizer.init(params)), jax.block_until_ready

        def loss(params: Any, x: Any, y: Any) -> Any:
            logits = network.apply(params, x)
            return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

        def step(state: Any, x: Any, y: Any) -> Any:
            updates, moments = optimizer.update(jax.grad(loss)(state[0], x, y), state[1])
            return optax.apply_updates(state[0], updates), moments

        self._step = jax.jit(step, donate_argnums=0)

    def run(self, steps: int, on_start: Mark, on_end: Mark) -> None:
        on_start()
        for _ in range(steps):
            self._state = self._step(self._state, *self._batch)
        self._wait(self._state)
        on_end()

    def peers(self, folder: Path) -> dict[str, Any]:
        return {}


MODELS: dict[str, Callable[[], Training]] = {
    **{body.__name__: partial(TapeLoop, body) for body in (mlp, conv, lstm)},
    **{f"{body.__name__}-fit": partial(Fit, body) for body in (mlp, conv, lstm)},
    **{body.__name__: partial(TorchLoop, body) for body in (transformer, narrow, repeated)},
    "flax-mlp": partial(FlaxLoop, flax_mlp),
    "flax-transformer": partial(FlaxLoop, flax_transformer),
}
