"""Runs written through the recorder, with no framework."""

import numpy as np

from gradsight._core.launch import Launch
from gradsight._core.tensors import Tensor
from gradsight._recording.recorder import Recorder
from gradsight._recording.schedule import Schedule
from gradsight._recording.selection import Selection
from gradsight._recording.sinks.tensorboard import TensorBoardSink


class Recording:
    """A run being written. Other keywords are `Selection`'s."""

    def __init__(self, dir, *, start_step=None, events=None, **selection):
        def sinks(parquet, _):
            if events:
                events.folder = parquet.run / events.folder
            return [TensorBoardSink(events, parquet.source)] if events else []

        self.recorder = Recorder(Schedule(1), Selection(**selection), start_step)
        self.recorder.open(lambda _: dir, Launch, sinks)
        self.next_steps = {}  # by optimizer

    def step(self, tensors=None, optimizer="adam", **scalars):
        """One step, from arrays or `Tensor`s by (name, kind). With none, it has only scalars."""
        step = self.next_steps.get(optimizer, self.recorder.start_step or 0)
        self.next_steps[optimizer] = step + 1
        draft = self.recorder.draft() if tensors else None
        for (name, kind), values in (tensors or {}).items():
            ready = isinstance(values, Tensor)
            draft.add(values if ready else Tensor(name, kind, np.asarray(values)))
        self.recorder.on_step(optimizer, step, scalars, draft)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.recorder.close(complain=False)


def states(norms):
    """One example with one unit, which has these norms through time."""
    return np.reshape(norms, (1, -1, 1)).astype(np.float64)


def network(step):
    """The tensors of a two-layer network: random, but the same for the same step."""
    random = np.random.default_rng(step)
    tensors = {(":input", "activation"): random.normal(size=(8, 5))}
    for layer, (inputs, units) in {"hidden": (5, 4), "out": (4, 2)}.items():
        for weight, shape in {"kernel": (inputs, units), "bias": (units,)}.items():
            for kind, size in {"weight": 1, "weight_grad": 0.1, "update": 1e-3}.items():
                tensors[f"{layer}/{weight}", kind] = random.normal(0, size, shape)
        tensors[layer, "activation"] = random.normal(size=(8, units)).clip(0)
        tensors[layer, "activation_grad"] = random.normal(size=(8, units)) / (step + 1)
    return tensors


def write_run(dir, steps=5, files_of=2, **options):
    """Steps of `network`, whose loss is 1 / (step + 1), a few to a file."""
    first = options.get("start_step") or 0
    with Recording(dir, **options) as recording:
        for name in (name for name, kind in network(0) if kind == "weight"):
            recording.recorder.describe(name, layer=name.partition("/")[0])
        for step in range(first, first + steps):
            recording.step(network(step), loss=1 / (step + 1), learning_rate=0.01)
            if (step + 1) % files_of == 0:
                recording.recorder.flush()
    return dir


def stack(step, blocks=12, odd=None):
    """A transformer's tensors, whose gradient doubles with each block. `odd` is 1,000 times off."""
    random, tensors = np.random.default_rng(step), {}

    def layer(name, size=1.0, has_weights=True):
        size *= 1000 if name == odd else 1
        tensors[name, "activation"] = random.normal(size=(4, 8))
        tensors[name, "activation_grad"] = size * random.choice([-1e-6, 1e-6], (4, 8))
        if has_weights:
            tensors[f"{name}.weight", "weight"] = random.normal(size=4)
            tensors[f"{name}.weight", "weight_grad"] = np.full(4, 1e-3)

    def same(name, source):
        tensors.update({(name, x): tensors[source, x] for x in ("activation", "activation_grad")})

    layer("model.embed")
    for block in range(blocks):
        for part in ("norm", "attn.qkv", "attn.out", "mlp.up", "mlp.down"):
            layer(f"model.h.{block}.{part}", 2 ** (12 * block / blocks))
        same(f"model.h.{block}.mlp", f"model.h.{block}.mlp.down")
        layer(f"model.h.{block}", 2 ** (12 * block / blocks), has_weights=False)
    layer("head")
    same(":output", "head")
    return tensors


def write_stack(dir, steps=3, **options):
    with Recording(dir) as recording:
        for name, kind in stack(0, **options):
            if kind == "weight":
                recording.recorder.describe(name, layer=name.removesuffix(".weight"))
            elif kind == "activation":
                recording.recorder.describe(name, type="LayerNorm" if "norm" in name else "Linear")
        for step in range(steps):
            recording.step(
                stack(step, **options), loss=1 / (step + 1), grad_norm=4, clip_factor=0.5
            )
    return dir
