"""The gradient through time, from a side pass over one recurrent layer.

The layer's own loop is fused or traced, and its states cannot be tapped. So its cell is run again
on the step's own inputs and dropout masks, and the gradient that reached the layer's outputs is
carried back one time step at a time. It runs on copies of the variables, so it changes nothing.
"""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from gradsight._core.tensors import Array
from gradsight._frameworks.keras import private as keras_private
from gradsight._frameworks.tf_eager import forward, private, recurrent

# How far the replayed last output may lie from the real one, by the size of a number in bytes.
_ROUNDING = {2: 5e-2, 4: 1e-3, 8: 1e-6}


class Through(NamedTuple):
    """Each flattened state and its gradient as (batch, time, ...), in input order."""

    states: list[Array]
    gradients: list[Array]
    mask: Array | None


class Replays:
    """Traces each layer's side pass once, for every batch size and sequence length."""

    def __init__(self) -> None:
        self._traces: dict[tuple[Any, ...], Any] = {}

    def run(
        self,
        layer: Any,
        given: dict[str, Any],
        training: Any,
        results: list[Any],
        upstream: list[Any],
    ) -> Through | None:
        """None if the step cannot be reproduced. `upstream` has the gradient of each result."""
        if _draws_outside_variables(layer):
            return None
        given = dict(given)
        copies = {
            id(handle): private.ResourceVariable(value, trainable=False)
            for variable, value in zip(
                recurrent.variables_of(layer), given.pop("variables"), strict=True
            )
            for handle in private.handles(variable)
        }
        upstream = [
            tf.zeros_like(x) if g is None else g for x, g in zip(results, upstream, strict=True)
        ]
        structure = given, upstream
        flat = tf.nest.flatten(structure)
        key = (
            id(layer),
            bool(training),
            *given["dropout"],
            *((x.dtype, x.shape.rank) for x in flat),
        )
        if key not in self._traces:
            self._traces[key] = _trace(layer, structure, bool(training))
        trace = self._traces[key]
        if not all(id(handle) in copies for handle in private.written_captures(trace)):
            return None
        captures = [copies[id(x)].handle if id(x) in copies else x for x in trace.captured_inputs]
        last, states, gradients = private.call_with_captures(trace, flat, captures)

        time_axis = 0 if getattr(layer, "time_major", False) else 1
        real = np.asarray(results[0])
        if not _agree(
            np.asarray(last), real.take(-1, time_axis) if layer.return_sequences else real
        ):
            return None
        mask = np.asarray(_time_first(layer, given["mask"][0])).T if given["mask"] else None
        direction = -1 if layer.go_backwards else 1
        states, gradients = (
            [private.host_memory(x)[::direction].swapaxes(0, 1) for x in part]
            for part in (states, gradients)
        )
        return Through(
            states, gradients, None if mask is None else mask[:, ::direction].astype(bool)
        )


def _trace(layer: Any, structure: tuple[dict[str, Any], list[Any]], training: bool) -> Any:
    shapes = tf.nest.map_structure(lambda x: None, structure)  # so the trace keeps no tensor alive

    @private.unconverted
    def side_pass(*flat: Any) -> Any:
        return _SidePass(layer, training, *tf.nest.pack_sequence_as(shapes, flat)).run()

    def spec(tensor: Any, free_axes: int) -> Any:
        return tf.TensorSpec([None] * free_axes + tensor.shape[free_axes:].as_list(), tensor.dtype)

    given, upstream = structure
    timed = [
        given["sequences"],
        given["mask"],
        _split(layer, given, upstream)[0] if layer.return_sequences else [],
    ]
    timed += [mask for mask in tf.nest.flatten(given["dropout"]) if _is_for_sequence(mask, given)]
    with_time = set(map(id, tf.nest.flatten(timed)))
    specs = [spec(x, 2 if id(x) in with_time else 1) for x in tf.nest.flatten(structure)]
    with forward.unseen(), private.recording_allowed():
        return tf.function(side_pass).get_concrete_function(*specs)


class _SidePass:
    def __init__(self, layer: Any, training: bool, given: dict[str, Any], upstream: list[Any]):
        self._layer, self._first_state = layer, given["state"]
        sequences, self._dropout = given["sequences"], {}
        for key, masks in given["dropout"].items():
            if _is_for_sequence(first := tf.nest.flatten(masks)[0], given):
                sequences *= first
            else:
                self._dropout[key] = masks
        self._sequences = tf.nest.map_structure(lambda x: _time_first(layer, x), sequences)
        self._length = tf.shape(tf.nest.flatten(self._sequences)[0])[0]
        self._mask = (
            tf.cast(_time_first(layer, given["mask"][0]), tf.bool) if given["mask"] else None
        )
        self._options = {"constants": given["constants"]} if given["constants"] else {}
        if "training" in inspect.signature(layer.cell.call).parameters:
            self._options["training"] = training
        self._from_outputs, self._from_states = _split(layer, given, upstream)
        if layer.return_sequences and not getattr(layer, "time_major", False):
            self._from_outputs = [_swap(gradient) for gradient in self._from_outputs]
        # A cell may hold a Dropout layer, whose seed moves on at each time step.
        self._seeds = [
            keras_private.backend_variable(part.seed_generator.state)
            for part in keras_private.all_layers(layer.cell)
            if hasattr(part, "seed_generator") and not _keeps_masks(part)
        ]

    def run(self) -> tuple[Any, list[Any], list[Any]]:
        with recurrent.dropout_masks(self._layer, self._dropout, replaying=True):
            last, states, seeds = self._forward()
            return last, [state[1:] for state in states], self._backward(states, seeds)

    def _cell(self, time: Any, state: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        inputs = tf.nest.map_structure(lambda x: x[time], self._sequences)
        packed = tf.nest.pack_sequence_as(self._first_state, list(state))
        output, new_state = self._layer.cell(inputs, packed, **self._options)
        return tf.nest.flatten(output), tf.nest.flatten(new_state)

    def _where_real(self, time: Any, real: Sequence[Any], padded: Sequence[Any]) -> list[Any]:
        if self._mask is None:
            return list(real)
        masks = (tf.reshape(self._mask[time], [-1] + [1] * (x.shape.rank - 1)) for x in real)
        return [tf.where(*each) for each in zip(masks, real, padded, strict=True)]

    def _forward(self) -> tuple[Any, list[Any], list[Any]]:
        """The last output, the states from the first on, and the seeds before each step."""
        first = tf.nest.flatten(self._first_state)
        if self._seeds and not self._layer.unroll:
            self._cell(0, first)  # as Keras does before its loop, to learn the output's shape

        def step(time: Any, output: Any, state: Any, states: Any, seeds: Any) -> Any:
            seeds = _write(seeds, time, [tf.cast(seed, tf.int64) for seed in self._seeds])
            outputs, new = self._cell(time, state)
            carried = _zeros([output]) if self._layer.zero_output_for_mask else [output]
            [output] = self._where_real(time, _like(outputs[:1], [output]), carried)
            state = self._where_real(time, _like(new, state), state)
            return time + 1, output, state, _write(states, time + 1, state), seeds

        blank = self._from_outputs[0][0] if self._layer.return_sequences else self._from_outputs[0]
        states = _write([tf.TensorArray(x.dtype, self._length + 1) for x in first], 0, first)
        seeds = [tf.TensorArray(tf.int64, self._length) for _ in self._seeds]
        _, last, _, states, seeds = tf.while_loop(
            lambda time, *_: time < self._length,
            step,
            (0, tf.zeros_like(blank), first, states, seeds),
        )
        return last, [array.stack() for array in states], [array.stack() for array in seeds]

    def _backward(self, states: list[Any], seeds: list[Any]) -> list[Any]:
        def step(time: Any, at_output: Any, at_state: Any, totals: Any) -> Any:
            if self._layer.return_sequences:
                at_output = [
                    a + g[time] for a, g in zip(at_output, self._from_outputs, strict=True)
                ]
            for seed, values in zip(self._seeds, seeds, strict=True):
                seed.assign(tf.cast(values[time], seed.dtype))
            before = [state[time] for state in states]
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(before)
                outputs, after = self._cell(time, before)
            arriving = [*at_output, *at_state]
            arriving = _like(self._where_real(time, arriving, _zeros(arriving)), outputs + after)
            # The tape adds what passes inside the cell, as from an LSTM's h to its c.
            total, earlier = tape.gradient(outputs + after, [after, before], arriving, "zero")
            passed_on = _zeros(at_output)
            if not self._layer.zero_output_for_mask:
                passed_on = self._where_real(time, passed_on, at_output)
            earlier = self._where_real(time, _like(earlier, at_state), at_state)
            return time - 1, passed_on, earlier, _write(totals, time, _like(total, at_state))

        first = [state[0] for state in states]
        at_output = self._from_outputs
        if self._layer.return_sequences:
            at_output = _zeros([gradient[0] for gradient in at_output])
        at_state = _like(self._from_states, first) if self._from_states else _zeros(first)
        totals = [tf.TensorArray(x.dtype, self._length) for x in first]
        start = self._length - 1, at_output, at_state, totals
        *_, totals = tf.while_loop(lambda time, *_: time >= 0, step, start)
        return [array.stack() for array in totals]


def _split(layer: Any, given: dict[str, Any], results: list[Any]) -> tuple[list[Any], list[Any]]:
    """The layer's results as its outputs, and the last states if it returns them."""
    outputs = len(results) - len(tf.nest.flatten(given["state"])) * layer.return_state
    return results[:outputs], results[outputs:]


def _keeps_masks(layer: Any) -> bool:
    return hasattr(layer, "reset_dropout_mask")


def _draws_outside_variables(layer: Any) -> bool:
    parts = keras_private.all_layers(layer.cell)
    return any(keras_private.draws_of_its_own(part) and not _keeps_masks(part) for part in parts)


def _is_for_sequence(mask: Any, given: dict[str, Any]) -> bool:
    """tf_keras's fused layers draw one input mask for the whole sequence, and not for one step."""
    return mask.shape.rank == tf.nest.flatten(given["sequences"])[0].shape.rank


def _agree(replayed: Array, real: Array) -> bool:
    finite = np.isfinite(real) & np.isfinite(replayed)
    error = np.abs(replayed[finite].astype(float) - real[finite].astype(float)).max(initial=0)
    return error <= _ROUNDING[real.itemsize] * np.abs(real[finite].astype(float)).max(initial=0)


def _time_first(layer: Any, tensor: Any) -> Any:
    """As (time, batch, ...), in the order in which the layer reads it."""
    tensor = tensor if getattr(layer, "time_major", False) else _swap(tensor)
    return tensor[::-1] if layer.go_backwards else tensor


def _swap(tensor: Any) -> Any:
    return tf.transpose(tensor, [1, 0, *range(2, tensor.shape.rank)])


def _zeros(tensors: Sequence[Any]) -> list[Any]:
    return [tf.zeros_like(tensor) for tensor in tensors]


def _like(tensors: Sequence[Any], models: Sequence[Any]) -> list[Any]:
    pairs = zip(tensors, models, strict=True)
    return [tf.ensure_shape(tf.cast(tensor, model.dtype), model.shape) for tensor, model in pairs]


def _write(arrays: Sequence[Any], time: Any, values: Sequence[Any]) -> list[Any]:
    return [array.write(time, value) for array, value in zip(arrays, values, strict=True)]
