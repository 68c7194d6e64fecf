"""A recurrent layer's cell, run forwards and then backwards one time step at a time."""

import inspect
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from gradsight._adapters.keras import compat as keras_compat
from . import keras_calls


class SidePass:
    def __init__(self, layer: Any, training: bool, given: dict[str, Any], upstream: list[Any]):
        self._layer, self._first_state = layer, given["state"]
        sequences, self._dropout = given["sequences"], {}
        for key, masks in given["dropout"].items():
            if is_for_sequence(first := tf.nest.flatten(masks)[0], given):
                sequences *= first
            else:
                self._dropout[key] = masks
        self._sequences = tf.nest.map_structure(lambda x: time_first(layer, x), sequences)
        self._length = tf.shape(tf.nest.flatten(self._sequences)[0])[0]
        self._mask = (
            tf.cast(time_first(layer, given["mask"][0]), tf.bool) if given["mask"] else None
        )
        self._options = {"constants": given["constants"]} if given["constants"] else {}
        if "training" in inspect.signature(layer.cell.call).parameters:
            self._options["training"] = training
        self._from_outputs, self._from_states = outputs_and_states(layer, given, upstream)
        if layer.return_sequences and not getattr(layer, "time_major", False):
            self._from_outputs = [_swap(gradient) for gradient in self._from_outputs]
        # A cell may hold a Dropout layer, whose seed moves on at each time step.
        self._seeds = [
            keras_compat.backend_variable(part.seed_generator.state)
            for part in keras_compat.all_layers(layer.cell)
            if hasattr(part, "seed_generator") and not keeps_masks(part)
        ]

    def run(self) -> tuple[Any, list[Any], list[Any]]:
        """The last output, and the states and their gradients as (batch, time, ...)."""
        with keras_calls.dropout_masks(self._layer, self._dropout, replaying=True):
            last, states, seeds = self._forward()
            gradients = self._backward(states, seeds)
        states = [state[1:] for state in states]
        return last, self._in_input_order(states), self._in_input_order(gradients)

    def _in_input_order(self, tensors: list[Any]) -> list[Any]:
        return [_swap(x[::-1] if self._layer.go_backwards else x) for x in tensors]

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


def outputs_and_states(
    layer: Any, given: dict[str, Any], results: list[Any]
) -> tuple[list[Any], list[Any]]:
    """The layer's results as its outputs, and the last states if it returns them."""
    states = len(tf.nest.flatten(given["state"])) if layer.return_state else 0
    outputs = len(results) - states
    return results[:outputs], results[outputs:]


def keeps_masks(layer: Any) -> bool:
    return hasattr(layer, "reset_dropout_mask")


def is_for_sequence(mask: Any, given: dict[str, Any]) -> bool:
    """tf_keras's fused layers draw one input mask for the whole sequence, and not for one step."""
    return mask.shape.rank == tf.nest.flatten(given["sequences"])[0].shape.rank


def time_first(layer: Any, tensor: Any) -> Any:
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
