"""A generated loop, as JAX's users write it."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import optax
from jax import numpy as jnp

import gradsight as gs
from tests.loops import programs
from tests.loops.programs import Accumulate, Clip, Discard, Evaluate, Measure

LAYERS = "hidden", "out"


def loss_of(trained, others, x, y, is_checkpointed=False):
    def forward(x):
        hidden, out = ((others | trained)[name] for name in LAYERS)
        z = gs.tap(x @ hidden["weight"].T + hidden["bias"], "hidden")
        return jnp.tanh(z) @ out["weight"].T + out["bias"]

    return jnp.mean(((jax.checkpoint(forward) if is_checkpointed else forward)(x) - y) ** 2)


class JittedSteps:
    """Each whole step is one jitted function."""

    names = ("hidden/weight", "hidden/bias", "out/weight", "out/bias")
    combine_losses = staticmethod(np.mean)
    as_stored = staticmethod(np.asarray)
    model = None

    def __init__(self, loop, weights):
        pairs = zip(LAYERS, (weights[:2], weights[2:]), strict=True)
        self.params = {
            name: {"weight": jnp.array(w), "bias": jnp.array(b)} for name, (w, b) in pairs
        }
        self.loop, self.optimizer, self.gradient = loop, optax.sgd(programs.RATE), jax.grad(loss_of)

    @staticmethod
    def adapted(loop):
        """optax has no loss scaling, and plain SGD no count to resume from."""
        return replace(loop, is_scaled=False, resumes_at=None)

    @staticmethod
    def optimizer_names(loop):
        taken = dict.fromkeys(loop.optimizer(step) for step in loop.steps if not step.is_skipped)
        return dict(zip(("sgd", "sgd_1"), taken, strict=False))

    @staticmethod
    def may_warn(step):
        moves = [type(move) for move in programs.counted(step)]
        return Clip in moves

    def weights(self):
        return [np.array(self.params[x][y]) for x in LAYERS for y in ("weight", "bias")]

    def take(self, step):
        self.params = jax.jit(partial(self.updated, step))(self.params)

    def updated(self, step, params):
        trained = {
            LAYERS[place // 2]: params[LAYERS[place // 2]] for place in self.loop.trained(step)
        }
        total = None
        for move in step.moves:
            match move:
                case Accumulate(seed, is_checkpointed, _):
                    new = self.gradient(trained, params, *programs.batch(seed), is_checkpointed)
                    total = new if total is None else jax.tree.map(jnp.add, total, new)
                case Measure(seed, last_layer_only):
                    measured = {"out": params["out"]} if last_layer_only else params
                    self.gradient(measured, params, *programs.batch(seed), False)
                case Discard():
                    total = None
                case Clip("value", limit) if total:
                    total = jax.tree.map(partial(jnp.clip, min=-limit, max=limit), total)
                case Clip(_, limit) if total:
                    total = optax.tree.scale(
                        limit / jnp.maximum(optax.tree.norm(total), limit), total
                    )
                case Evaluate(seed):
                    loss_of(params, {}, *programs.batch(seed))
        if step.is_skipped:
            return params
        updates, _ = self.optimizer.update(total, self.optimizer.init(trained))
        return params | optax.apply_updates(trained, updates)


class JittedGradients(JittedSteps):
    """One jitted function gives the micro-batches' gradients, and Python does the rest."""

    def take(self, step):
        self.gradient = jax.jit(jax.grad(loss_of), static_argnums=4)
        self.params = self.updated(step, self.params)
