"""The states of `nn.RNN`, `GRU` and `LSTM` at each time, and the gradient that reaches them.

The fused kernels keep both to themselves. So a recorded call is run once more on the side, and the
gradient that reached the layer's outputs is carried back through that.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from gradsight._capture.assembler import StepAssembler
from gradsight._core.facts import LayerFacts
from gradsight._core.tensors import Tensor
from .. import compat
from ..tensors.values import values_of
from . import cells

_FUSED_WEIGHT = re.compile(r"(weight|bias)_(ih|hh)(_l\d+(_reverse)?)?")
# How far the side pass may be from the layer's output, as a share of that output's largest value.
_TOLERANCE = {torch.float64: 1e-8, torch.float32: 2e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}


def gates(module: Any, parameter_name: str) -> tuple[str, ...]:
    """The gates that lie one after another on axis 0 of one of a module's own weights."""
    if not _FUSED_WEIGHT.fullmatch(parameter_name):
        return ()
    if isinstance(module, nn.LSTM | nn.LSTMCell):
        return ("input", "forget", "cell", "output")
    return ("reset", "update", "candidate") if isinstance(module, nn.GRU | nn.GRUCell) else ()


def begin(module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Loop | None":
    """Call just before the module runs. None unless it loops over time."""
    if not isinstance(module, nn.RNNBase):
        return None
    given = dict(zip(("input", "hx"), args, strict=False)) | dict(kwargs)
    return Loop(module, given.get("input"), given.get("hx"))


class Loop:
    """One call of a recurrent module. It keeps copies, as the user may change tensors in place."""

    def __init__(self, module: Any, inputs: Any, initial: Any) -> None:
        self._module = module
        self._packing = inputs[1:] if isinstance(inputs, PackedSequence) else None
        self._inputs, self._initial = _copies(inputs), _copies(initial)
        self._dropout = module.dropout if module.training and module.num_layers > 1 else 0
        self._random_state = torch.get_rng_state() if self._dropout else None
        self._directions = 2 if module.bidirectional else 1
        self._outputs: list[Any] = []

    def end(self, result: Any) -> None:
        self._outputs = _copies(result)
        self._weights = [weight.detach() for weight in compat.weights_used(self._module)]
        self._device, precision = self._weights[0].device, self._weights[0].dtype
        self._dtype = torch.promote_types(precision, torch.float32)
        if torch.is_autocast_enabled(self._device.type) and precision != torch.float64:
            precision = torch.get_autocast_dtype(self._device.type)
        self._tolerance = _TOLERANCE.get(precision, 0)

    def tensors(self, name: str, gradients: Sequence[Any], steps: StepAssembler) -> list[Tensor]:
        """`gradients` are those of the output, h_n and any c_n, with None where none arrived."""
        with torch.no_grad(), torch.autocast(self._device.type, enabled=False):
            layers = self._replay() if self._is_usual_call() else None
            if layers is None:
                steps.observer.warn(
                    f"states of {name}",
                    f"the states of {name!r} are not recorded, because running it again did not "
                    "give its output. That happens with a subclass that has its own forward, and "
                    "with dropout= on an accelerator. Use the plain class, with nn.Dropout between "
                    "single layers.",
                )
                return []
            if any(gradient is not None for gradient in gradients):
                self._carry_back(layers, gradients)
            return list(self._named(name, layers, steps))

    def _is_usual_call(self) -> bool:
        """Whether the call's tensors have the plain class's shapes. A subclass's may not."""
        states = 2 if self._module.mode == "LSTM" else 1
        if len(self._inputs) != 1 or len(self._outputs) != 1 + states:
            return False
        [inputs], (output, *last) = self._inputs, self._outputs
        return (
            inputs.shape == (*output.shape[:-1], self._module.input_size)
            and output.shape[-1] == last[0].shape[-1] * self._directions
            and all(len(each) == self._module.num_layers * self._directions for each in last)
            and [each.shape for each in self._initial] in ([], [each.shape for each in last])
        )

    def _replay(self) -> list[list[cells.Sweep]] | None:
        """Each layer's directions, or None if they do not give what the module gave."""
        sequence = self._sequence(self._inputs[0])
        last = self._states(self._outputs[1:])
        initial = self._states(self._initial) or [torch.zeros_like(each) for each in last]
        self._mask = None
        if self._packing:
            self._mask = self._sequence(self._inputs[0].new_ones(len(self._inputs[0]))) > 0
        self._keeps = self._dropout_masks()
        layers = []
        for layer, keep in enumerate(self._keeps):
            sequence, sweeps = sequence * keep, []
            for direction in range(self._directions):
                place = layer * self._directions + direction
                state = tuple(each[place] for each in initial)
                cell = self._cell(place)
                sweeps.append(cells.Sweep(cell, sequence, state, self._mask, bool(direction)))
            layers.append(sweeps)
            sequence = torch.cat([sweep.states[0] for sweep in sweeps], -1)
        ends = zip(*(sweep.last for sweeps in layers for sweep in sweeps), strict=True)
        ours, real = [sequence, *map(torch.stack, ends)], [self._sequence(self._outputs[0]), *last]
        return layers if all(map(self._agrees, ours, real)) else None

    def _carry_back(self, layers: list[list[cells.Sweep]], gradients: Sequence[Any]) -> None:
        d_output, *d_last = (
            torch.zeros_like(output) if gradient is None else gradient.to_dense()
            for output, gradient in zip(self._outputs, gradients, strict=True)
        )
        d_sequence, d_last = self._sequence(d_output), self._states(d_last)
        for layer in reversed(range(len(layers))):
            shares = zip(layers[layer], d_sequence.chunk(self._directions, -1), strict=True)
            d_sequence = self._keeps[layer] * sum(
                sweep.carry_back(share, tuple(each[place] for each in d_last))
                for place, (sweep, share) in enumerate(shares, layer * self._directions)
            )

    def _named(
        self, name: str, layers: list[list[cells.Sweep]], steps: StepAssembler
    ) -> Iterator[Tensor]:
        mask = None if self._mask is None else self._mask.T.numpy(force=True)
        for layer, sweeps in enumerate(layers):
            for sweep in sweeps:
                suffix = f":l{layer}_reverse" if sweep.backwards else f":l{layer}" if layer else ""
                for place, values in enumerate(sweep.states):
                    state = name + suffix + (":c" if place else "")
                    kind = type(self._module).__name__
                    steps.describe(state, LayerFacts(kind, "recurrent", backwards=sweep.backwards))
                    yield Tensor(state, "state", _batch_first(values), mask=mask)
                    if sweep.gradients:
                        gradient = _batch_first(sweep.gradients[place])
                        yield Tensor(state, "state_grad", gradient, mask=mask)

    def _cell(self, place: int) -> cells.Cell:
        count = len(self._weights) // (self._module.num_layers * self._directions)
        weights = [each.to(self._dtype) for each in self._weights[place * count :][:count]]
        projection = weights.pop() if self._module.proj_size else None
        return cells.BY_MODE[self._module.mode](*weights, weight_hr=projection)  # type: ignore[misc]

    def _dropout_masks(self) -> list[Any]:
        """What each layer's input was multiplied by, drawn again from a generator of our own."""
        if not 0 < self._dropout < 1:
            return [1] + [1 - self._dropout] * (self._module.num_layers - 1)
        generator, share = torch.Generator().set_state(self._random_state), 1 - self._dropout
        output = self._outputs[0]
        # torch draws in the order of packed data, or else with time first.
        shape = output.shape if self._packing else self._sequence(output).shape
        masks = [
            torch.empty(shape, dtype=self._dtype, device="cpu")
            .bernoulli_(share, generator=generator)
            .div_(share)
            .to(self._device)
            for _ in range(1, self._module.num_layers)
        ]
        return [1, *(map(self._sequence, masks) if self._packing else masks)]

    def _sequence(self, values: Any) -> Any:
        """From the layout of the module's input to (time, batch, ...), in the user's order."""
        values = values.to(self._dtype)
        if self._packing:
            return pad_packed_sequence(PackedSequence(values, *self._packing))[0]
        if values.ndim == 2:
            return values.unsqueeze(1)
        return values.transpose(0, 1) if self._module.batch_first else values

    def _states(self, states: Sequence[Any]) -> list[Any]:
        """Each as (layers and directions, batch, units)."""
        return [(each if each.ndim == 3 else each.unsqueeze(1)).to(self._dtype) for each in states]

    def _agrees(self, ours: Any, real: Any) -> bool:
        if ours.shape != real.shape or not real.numel():
            return bool(ours.shape == real.shape)
        largest = float(real.nan_to_num(0, 0, 0).abs().max())
        return bool(ours.allclose(real, rtol=0, atol=self._tolerance * largest, equal_nan=True))


def _copies(value: Any) -> list[Any]:
    if isinstance(value, PackedSequence):
        value = value.data
    if isinstance(value, tuple | list):
        return [copy for each in value for copy in _copies(each)]
    return [value.detach().clone()] if isinstance(value, torch.Tensor) else []


def _batch_first(values: Any) -> Any:
    return values_of(values.transpose(0, 1).contiguous())
