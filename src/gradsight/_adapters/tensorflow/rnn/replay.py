"""The gradient through time, from a side pass over one recurrent layer.

For a loop that `keras_loop` cannot read: an eager, fused or compiled one, or a custom cell's. The
cell is run again on the step's own inputs and dropout masks, and the gradient that reached the
layer's outputs is carried back one time step at a time. It runs on copies of the variables.
"""

from collections import Counter
from typing import Any

import numpy as np
import tensorflow as tf

from gradsight._adapters.keras import compat as keras_compat
from gradsight._adapters.keras import layers
from gradsight._core.identity import IdentityMap
from gradsight._core.tensors import Array
from ..shapes import full_shape
from ..tape import compat, forward
from ..tape.step_outputs import Through
from . import keras_calls
from .side_pass import SidePass, is_for_sequence, keeps_masks, outputs_and_states

# How far the replayed last output may lie from the real one, by the size of a number in bytes.
_ROUNDING = {2: 5e-2, 4: 1e-3, 8: 1e-6}
_WORK_BEFORE_COMPILING = 2**23  # elements of states, replayed at one shape
_MOST_SHAPES = 8  # that are compiled for one layer

Structure = tuple[dict[str, Any], list[Any]]  # what a call began from, and its results' gradients


class _Traces:
    """One layer's side passes, for inputs of one kind.

    One trace serves every batch size and sequence length. XLA runs it in under half the time, but
    takes seconds to compile each shape, so it gets only the shapes that keep coming.
    """

    def __init__(self, general: Any) -> None:
        self.general = general
        self._compiled: dict[Any, Any] = {}
        self._work: Counter[Any] = Counter()
        self._xla_failed = False

    def run(self, layer: Any, structure: Structure, training: bool, copies: dict[int, Any]) -> Any:
        flat = tf.nest.flatten(structure)
        shapes = tuple(map(full_shape, flat))
        has_room = shapes in self._compiled or len(self._compiled) < _MOST_SHAPES
        due = self._work[shapes] >= _WORK_BEFORE_COMPILING and has_room
        # A stock cell draws no random numbers here, which XLA would draw differently.
        if due and not self._xla_failed and layers.is_stock_cell(layer.cell):
            if shapes not in self._compiled:
                self._compiled[shapes] = _trace(layer, structure, training, xla=True)
            try:
                return _call(self._compiled[shapes], flat, copies)
            except tf.errors.OpError:  # as for an activation of the user's that XLA lacks
                self._xla_failed = True
        last, states, gradients = _call(self.general, flat, copies)
        self._work[shapes] += sum(state.shape.num_elements() for state in states)
        return last, states, gradients


# They last as long as their layer, and so serve later watches too.
_traces: IdentityMap[dict[tuple[Any, ...], _Traces]] = IdentityMap()


def through_time(
    layer: Any, given: dict[str, Any], training: Any, results: list[Any], upstream: list[Any]
) -> Through | None:
    """A layer's states and their gradients, or None if its call cannot be reproduced.

    `upstream` has the gradient of each result.
    """
    if _draws_outside_variables(layer):
        return None
    given = dict(given)
    values = zip(keras_calls.variables_of(layer), given.pop("variables"), strict=True)
    copies = {
        id(handle): compat.ResourceVariable(value, trainable=False)
        for variable, value in values
        for handle in compat.handles(variable)
    }
    upstream = [
        tf.zeros_like(x) if g is None else g for x, g in zip(results, upstream, strict=True)
    ]
    structure, training = (given, upstream), bool(training)
    key = (
        training,
        *copies,
        *given["dropout"],
        *((x.dtype, x.shape.rank) for x in tf.nest.flatten(structure)),
    )
    known = _traces.setdefault(layer, {})
    if key not in known:
        known[key] = _Traces(_trace(layer, structure, training, xla=False))
    if not all(id(handle) in copies for handle in compat.written_captures(known[key].general)):
        return None
    last, states, gradients = known[key].run(layer, structure, training, copies)

    time_axis = 0 if getattr(layer, "time_major", False) else 1
    real = compat.host_memory(results[0])
    if not _agree(np.asarray(last), real.take(-1, time_axis) if layer.return_sequences else real):
        return None
    return Through([*map(compat.host_memory, states)], [*map(compat.host_memory, gradients)])


def _call(trace: Any, inputs: list[Any], copies: dict[int, Any]) -> Any:
    captures = [copies[id(x)].handle if id(x) in copies else x for x in trace.captured_inputs]
    return compat.call_with_captures(trace, inputs, captures)


def _trace(layer: Any, structure: Structure, training: bool, xla: bool) -> Any:
    shapes = tf.nest.map_structure(lambda x: None, structure)  # so the trace keeps no tensor alive

    @compat.unconverted
    def side_pass(*flat: Any) -> Any:
        return SidePass(layer, training, *tf.nest.pack_sequence_as(shapes, flat)).run()

    def spec(tensor: Any, free_axes: int) -> Any:
        free_axes = 0 if xla else free_axes
        return tf.TensorSpec([None] * free_axes + tensor.shape[free_axes:].as_list(), tensor.dtype)

    given, upstream = structure
    timed = [  # these have a time axis, whose size is left free like the batch's
        given["sequences"],
        given["mask"],
        outputs_and_states(layer, given, upstream)[0] if layer.return_sequences else [],
    ]
    timed += [mask for mask in tf.nest.flatten(given["dropout"]) if is_for_sequence(mask, given)]
    with_time = set(map(id, tf.nest.flatten(timed)))
    specs = [spec(x, 2 if id(x) in with_time else 1) for x in tf.nest.flatten(structure)]
    with forward.unseen(), compat.recording_allowed():
        return tf.function(side_pass, jit_compile=xla or None).get_concrete_function(*specs)


def _draws_outside_variables(layer: Any) -> bool:
    parts = keras_compat.all_layers(layer.cell)
    return any(keras_compat.draws_of_its_own(part) and not keeps_masks(part) for part in parts)


def _agree(replayed: Array, real: Array) -> bool:
    finite = np.isfinite(real) & np.isfinite(replayed)
    error = np.abs(replayed[finite].astype(float) - real[finite].astype(float)).max(initial=0)
    return error <= _ROUNDING[real.itemsize] * np.abs(real[finite].astype(float)).max(initial=0)
