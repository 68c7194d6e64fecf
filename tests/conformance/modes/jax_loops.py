"""JAX: Flax's two interfaces and a plain pytree, under each transformation."""

from functools import partial
from importlib.util import find_spec

import numpy as np

from tests.conformance.reference import INITIAL, LAYERS, LEARNING_RATE, X, Y
from tests.conformance.registry import mode

if find_spec("flax"):  # the oldest versions have none
    import jax
    import optax
    from flax import linen, nnx
    from jax import numpy as jnp

    import gradsight as gs

    FUNCTIONS = {"tanh": jnp.tanh, "relu": jax.nn.relu, None: lambda x: x}

    class Layer(linen.Module):
        units: int
        function: str | None

        @linen.compact
        def __call__(self, x):
            kernel = self.param("kernel", linen.initializers.zeros, (x.shape[-1], self.units))
            bias = self.param("bias", linen.initializers.zeros, (self.units,))
            return FUNCTIONS[self.function](x @ kernel + bias)

    class Linen(linen.Module):
        layer: type = Layer

        @linen.compact
        def __call__(self, x):
            for name, (_, units, function) in LAYERS.items():
                x = self.layer(units, function, name=name)(x)
            return x

    class NnxLayer(nnx.Module):
        def __init__(self, name):
            self.kernel, self.bias = (
                nnx.Param(jnp.array(INITIAL[f"{name}/{x}"])) for x in ("kernel", "bias")
            )
            self.function = LAYERS[name][2]

        def __call__(self, x):
            return FUNCTIONS[self.function](x @ self.kernel[...] + self.bias[...])

    class Nnx(nnx.Module):
        def __init__(self):
            self.hidden1, self.hidden2, self.out = map(NnxLayer, LAYERS)

        def __call__(self, x):
            return self.out(self.hidden2(self.hidden1(x)))

    def tapped(params, x):
        for name, (_, _, function) in LAYERS.items():
            x = gs.tap(FUNCTIONS[function](x @ params[name]["kernel"] + params[name]["bias"]), name)
        return x

    def read(params):
        return {name: np.array(params[name.split("/")[0]][name.split("/")[1]]) for name in INITIAL}

    def in_linen(params, x, layer=Layer):
        return Linen(layer).apply({"params": params}, x)

    def functional(watch, forward=in_linen, compile=jax.jit, parts=1, way="optax"):
        params = {
            x: {y: jnp.array(INITIAL[f"{x}/{y}"]) for y in ("kernel", "bias")} for x in LAYERS
        }
        optimizer = optax.sgd(LEARNING_RATE)
        if way == "multi-steps":
            optimizer = optax.MultiSteps(optimizer, parts)
        gradient = jax.value_and_grad(
            lambda p, x, y: (jnp.mean((forward(p, x) - y) ** 2), x), has_aux=True
        )

        def update(params, state, gradients):
            if way == "by hand":
                return jax.tree.map(lambda p, g: p - LEARNING_RATE * g, params, gradients), state
            updates, state = optimizer.update(gradients, state, params)
            return optax.apply_updates(params, updates), state

        def step(params, state, x, y):
            if way == "scan":
                halves = x.reshape(parts, -1, x.shape[1]), y.reshape(parts, -1, y.shape[1])
                each = jax.lax.map(lambda half: gradient(params, *half)[1], halves)
                return update(params, state, jax.tree.map(lambda g: g.mean(0), each))
            return update(params, state, gradient(params, x, y)[1])

        if way == "two functions":
            gradient, update = jax.jit(gradient), jax.jit(update, donate_argnums=(0, 1))
        step, state, history = compile(step), optimizer.init(params), [read(params)]
        with watch(params):
            for batch in zip(X, Y, strict=True):
                calls = parts if way == "multi-steps" else 1
                for x, y in zip(*(np.split(each, calls) for each in batch), strict=True):
                    params, state = step(params, state, x, y)
                history.append(read(params))
        return history

    def in_nnx(watch):
        model = Nnx()
        optimizer = nnx.Optimizer(model, optax.sgd(LEARNING_RATE), wrt=nnx.Param)

        @nnx.jit
        def step(model, optimizer, x, y):
            optimizer.update(model, nnx.grad(lambda m: jnp.mean((m(x) - y) ** 2))(model))

        history = [read(nnx.to_pure_dict(nnx.state(model)))]
        with watch(model):
            for x, y in zip(X, Y, strict=True):
                step(model, optimizer, x, y)
                history.append(read(nnx.to_pure_dict(nnx.state(model))))
        return history

    def as_it_is(function):
        return function

    mode("jax-nnx")(in_nnx)
    mode("jax-donated")(partial(functional, compile=partial(jax.jit, donate_argnums=(0, 1))))
    mode("jax-eager", exact=True)(partial(functional, compile=as_it_is))
    mode("jax-two-functions")(partial(functional, compile=as_it_is, way="two functions"))
    mode("jax-remat")(partial(functional, forward=partial(in_linen, layer=linen.remat(Layer))))
    mode("jax-vmap-taps-by-hand")(
        partial(functional, forward=jax.vmap(tapped, (None, 0)), way="by hand")
    )
    mode("jax-multi-steps", micro_batches=2)(partial(functional, parts=2, way="multi-steps"))
    mode("jax-scanned-micro-batches", micro_batches=2)(partial(functional, parts=2, way="scan"))
