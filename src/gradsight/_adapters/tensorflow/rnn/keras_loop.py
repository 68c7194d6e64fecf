"""Reads a recurrent layer's states, and their gradients, out of the loops that training runs.

In a trace the layer is a `while_loop`, and its gradient is a second one, which meets each state and
the whole of its gradient. That loop is given lists to put them in. TensorFlow prunes those from a
function that does not return them, so a step that is not recorded pays nothing.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from gradsight._adapters.keras import layers
from gradsight._capture.patches import Original, Patches, temporarily
from gradsight._core.tensors import Array
from ..tape import compat, forward, functions, hook_set
from ..tape.hook_set import HOOKS
from ..tape.step_outputs import Loop, Through


class _Tap(NamedTuple):
    """What one backward pass is to read. Both are keyed by the body of a forward loop."""

    states: dict[Any, list[Any]]  # that the body makes
    lists: dict[Any, list[Any]]  # a tensor list for each state, then one for each gradient


class _Thread(threading.local):
    tap: _Tap | None = None


_this_thread = _Thread()


def install(patches: Patches) -> None:
    hook_set.hook(patches, *compat.LOOP_GRADIENT, _body_gradient)


def install_keras(patches: Patches, keras: Any) -> None:
    for cell in layers.stock_cells(keras):
        hook_set.hook(patches, cell, "call", _step)


@contextmanager
def tapping(loops: list[Loop], allowed: bool) -> Iterator[None]:
    """Give `stacks` to each of these loops that the block differentiates."""
    wanted = {loop.states[0].graph: loop.states for loop in loops if loop.states and allowed}
    tap = _Tap(wanted, {})
    with temporarily(_this_thread, tap=tap):
        yield
    for loop in loops:
        loop.stacks = None
        if loop.states and (filled := tap.lists.get(loop.states[0].graph)):
            with HOOKS.guard("reading a recurrent layer's loop"), compat.stop_recording():
                stacks, count = list(map(_stacked, filled, loop.states * 2)), len(loop.states)
                loop.stacks = {"states": stacks[:count], "gradients": stacks[count:]}


def read(layer: Any, stacks: dict[str, list[Array]]) -> Through:
    def in_input_order(stack: Array) -> Array:
        return np.swapaxes(stack if layer.go_backwards else stack[::-1], 0, 1)

    states = [in_input_order(stack) for stack in stacks["states"]]
    return Through(states, [in_input_order(stack) for stack in stacks["gradients"]])


def _step(original: Original, cell: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = original(cell, *args, **kwargs)
    graph, loop = functions.current_graph(), forward.loop_of(cell)
    # Where XLA compiles, or in another cell, one more reader of a tensor might change its rounding.
    if loop and layers.is_stock_cell(cell) and compat.is_branch(graph):
        loop.states = [] if compat.under_xla(graph) else tf.nest.flatten(result[1])
    return result


def _body_gradient(original: Original, outputs: Any, inputs: Any, arguments: Any, body: Any) -> Any:
    tap = _this_thread.tap
    if not (tap and (states := tap.states.get(body))):
        return original(outputs, inputs, arguments, body)
    results = original(outputs, [*inputs, *states], arguments, body)
    own, gradients = results[: -len(states)], results[-len(states) :]
    with HOOKS.guard("reading a recurrent layer's loop"):
        tap.lists[body] = list(map(compat.gather_in_loop, [*states, *gradients]))
    return own


def _stacked(empty: Any, like: Any) -> Any:
    """What the loop that was given this list has put in it."""
    [loop] = empty.consumers()
    place = next(i for i, given in enumerate(loop.inputs) if given is empty)
    return tf.raw_ops.TensorListStack(
        input_handle=loop.outputs[place], element_shape=-1, element_dtype=like.dtype
    )
