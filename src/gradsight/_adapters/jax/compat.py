"""The private names of JAX and optax that we use."""

from collections.abc import Iterator
from typing import Any

import jax
from jax._src import api, pjit, xla_bridge
from jax._src.sharding_impls import UnspecifiedValue

# `jax.grad` looks this up at each call, and so it also serves a function that was made earlier.
VJP = api, "vjp"
GRAD_FRAME = "value_and_grad_f"
# Runs a jaxpr. If it returns no executable, the next call of the jitted function comes here too.
RUN_JAXPR = pjit, "_pjit_call_impl_python"
assert hasattr(*VJP) and hasattr(*RUN_JAXPR)

has_started = xla_bridge.backends_are_initialized


def as_result(outputs: list[Any]) -> tuple[Any, ...]:
    return outputs, None, None, []


def shardings(given: tuple[Any, ...]) -> list[Any]:
    return [None if isinstance(each, UnspecifiedValue) else each for each in given]


def bind(equation: Any, values: list[Any], **changed: Any) -> list[Any]:
    primitive = equation.primitive
    with equation.ctx.manager:
        result = primitive.bind(*values, **primitive.get_bind_params(equation.params | changed))
    return result if primitive.multiple_results else [result]


def body_of(equation: Any) -> tuple[Any, list[Any]]:
    """The jaxpr that a call or a scan runs, and its constants."""
    body = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
    return getattr(body, "jaxpr", body), list(getattr(body, "consts", ()))


def contents(function: Any) -> Iterator[Any]:
    """What an optax transformation was made of. Its settings are only in closures."""
    for cell in getattr(function, "__closure__", None) or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not yet set
            continue


def closure(function: Any) -> dict[str, Any]:
    return dict(zip(function.__code__.co_freevars, contents(function), strict=False))


def micro_batches(multi_steps: Any, state: Any) -> Any:
    return multi_steps._every_k_schedule(state.gradient_step)


def inner_transformation(multi_steps: Any) -> Any:
    return multi_steps._opt


def is_float(value: Any) -> bool:
    dtype = getattr(value, "dtype", None)
    return dtype is not None and jax.dtypes.issubdtype(dtype, jax.numpy.inexact)


def is_key(array: Any) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.extended)
