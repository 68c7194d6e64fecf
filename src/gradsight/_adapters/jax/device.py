"""Reduces a large JAX array on its GPU, in place of copying it to the host."""

from functools import partial
from typing import Any

import jax
import numpy as np
from jax import numpy as jnp

from gradsight._adapters import immutable_arrays
from gradsight._adapters.immutable_arrays import Immutable, Library
from gradsight._core.tensors import Change, Values, dense
from gradsight._stats import tallies

PLATFORMS = {"gpu"}  # which have float64. The tests add the CPU


def on_device(array: Any) -> Immutable | None:
    """None for an array that is better read on the host."""
    if not isinstance(array, jax.Array) or next(iter(array.devices())).platform not in PLATFORMS:
        return None
    is_float = array.dtype in (jnp.float32, jnp.float16, jnp.bfloat16)
    return Immutable(_LIBRARY, array) if is_float and array.size > tallies.SMALL else None


def values_of(array: Any) -> Values:
    """On the CPU, a view of the array's memory."""
    return on_device(array) or np.asarray(array)


def change_of(before: Any, after: Any) -> Values:
    start, end = values_of(before), values_of(after)
    if isinstance(start, Immutable) and isinstance(end, Immutable):
        return end.since(start)
    return Change(dense(start), dense(end))


@partial(jax.jit, static_argnums=(2, 3))
def _traced(after: Any, before: Any, block: tuple[int, ...], rows: int, start: Any) -> Any:
    def piece_of(array: Any) -> Any:
        return jax.lax.dynamic_slice_in_dim(array.reshape(block), start, rows).astype(jnp.float32)

    piece = piece_of(after) if before is None else piece_of(after) - piece_of(before)
    return immutable_arrays.tally(jnp, piece)


def _tally(after: Any, before: Any, block: tuple[int, ...], start: int, end: int) -> Any:
    with jax.enable_x64(True):
        return _traced(after, before, block, min(end, block[0]) - start, start)


_take = jax.jit(lambda array, places: array.ravel()[places].astype(jnp.float32))
_LIBRARY = Library(_tally, _take, jnp.split, jax.device_get)
