"""The arithmetic of torch's recurrent cells, forward and backward, with no autograd."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import linear

State = tuple[Any, ...]  # (h,), or an LSTM's (h, c)


@dataclass(frozen=True)
class Cell:
    """One direction of one layer. The fields are in the order of torch's own weights."""

    weight_ih: Any
    weight_hh: Any
    bias_ih: Any = None
    bias_hh: Any = None
    weight_hr: Any = None

    def forward(self, drive: Any, state: State) -> tuple[State, State]:
        """The next state, and what `backward` needs. `drive` is the input's share of the gates."""
        raise NotImplementedError

    def backward(self, arrived: State, saved: State) -> tuple[State, State, Any]:
        """The gradients of this step's state in total, of the state before, and of the drive."""
        raise NotImplementedError

    def feedback(self, h: Any) -> Any:
        return linear(h, self.weight_hh, self.bias_hh)


class Tanh(Cell):
    def forward(self, drive: Any, state: State) -> tuple[State, State]:
        h = (drive + self.feedback(state[0])).tanh_()
        return (h,), (h,)

    def backward(self, arrived: State, saved: State) -> tuple[State, State, Any]:
        d_drive = _through_tanh(arrived[0], saved[0])
        return arrived, (d_drive @ self.weight_hh,), d_drive


class Relu(Cell):
    def forward(self, drive: Any, state: State) -> tuple[State, State]:
        h = (drive + self.feedback(state[0])).relu_()
        return (h,), (h,)

    def backward(self, arrived: State, saved: State) -> tuple[State, State, Any]:
        d_drive = arrived[0].masked_fill(saved[0] <= 0, 0)
        return arrived, (d_drive @ self.weight_hh,), d_drive


class Gru(Cell):
    def forward(self, drive: Any, state: State) -> tuple[State, State]:
        [h] = state
        x_reset, x_update, x_new = drive.chunk(3, 1)
        h_reset, h_update, h_new = self.feedback(h).chunk(3, 1)
        reset, update = (x_reset + h_reset).sigmoid_(), (x_update + h_update).sigmoid_()
        new = x_new.addcmul(reset, h_new).tanh_()
        gap = h - new
        return (new.addcmul(update, gap),), (reset, update, new, h_new, gap)

    def backward(self, arrived: State, saved: State) -> tuple[State, State, Any]:
        [dh], (reset, update, new, h_new, gap) = arrived, saved
        d_new = _through_tanh(dh * (1 - update), new)
        d_gates = [_through_sigmoid(d_new * h_new, reset), _through_sigmoid(dh * gap, update)]
        before = (dh * update).addmm_(torch.cat([*d_gates, d_new * reset], 1), self.weight_hh)
        return arrived, (before,), torch.cat([*d_gates, d_new], 1)


class Lstm(Cell):
    def forward(self, drive: Any, state: State) -> tuple[State, State]:
        h, c_before = state
        gates = drive + self.feedback(h)
        admit, forget, _, emit = gates.sigmoid().chunk(4, 1)
        new = gates.chunk(4, 1)[2].tanh()
        c = (forget * c_before).addcmul_(admit, new)
        squashed = c.tanh()
        h = emit * squashed
        h = h if self.weight_hr is None else linear(h, self.weight_hr)
        return (h, c), (admit, forget, new, emit, c_before, squashed)

    def backward(self, arrived: State, saved: State) -> tuple[State, State, Any]:
        (dh, dc), (admit, forget, new, emit, c_before, squashed) = arrived, saved
        d_emitted = dh if self.weight_hr is None else dh @ self.weight_hr
        dc = dc + _through_tanh(d_emitted * emit, squashed)
        d_gates = [
            _through_sigmoid(dc * new, admit),
            _through_sigmoid(dc * c_before, forget),
            _through_tanh(dc * admit, new),
            _through_sigmoid(d_emitted * squashed, emit),
        ]
        d_drive = torch.cat(d_gates, 1)
        return (dh, dc), (d_drive @ self.weight_hh, dc * forget), d_drive


BY_MODE: dict[str, type[Cell]] = {"RNN_TANH": Tanh, "RNN_RELU": Relu, "GRU": Gru, "LSTM": Lstm}


class Sweep:
    """A cell run over a sequence. All is (time, batch, ...), in input order."""

    def __init__(
        self, cell: Cell, inputs: Any, state: State, mask: Any | None, backwards: bool
    ) -> None:
        self.backwards = backwards
        self._cell = cell
        self._mask = None if mask is None else mask.unsqueeze(-1)
        self._times = range(len(inputs))[:: -1 if backwards else 1]
        self._saved: list[State] = []
        drives, states = linear(inputs, cell.weight_ih, cell.bias_ih).unbind(), []
        for time in self._times:
            stepped, saved = cell.forward(drives[time], state)
            state = self._unless_padded(time, stepped, state)
            states.append(state)
            self._saved.append(saved)
        self.last, self.states = state, self._stacked(states, self.backwards)
        self.gradients: State = ()

    def carry_back(self, d_outputs: Any, d_last: State) -> Any:
        """Fill in `gradients`, and return the gradient of the inputs."""
        carried, found = d_last, []
        for time, saved in zip(reversed(self._times), reversed(self._saved), strict=True):
            arrived = (carried[0] + d_outputs[time], *carried[1:])
            totals, before, d_drive = self._cell.backward(arrived, saved)
            carried = self._unless_padded(time, before, carried)
            found.append((*totals, d_drive))
        stacked = self._stacked(found, not self.backwards)
        self.gradients = stacked[:-1]
        return stacked[-1] @ self._cell.weight_ih

    def _unless_padded(self, time: int, new: State, old: State) -> State:
        if self._mask is None:
            return new
        return tuple(torch.where(self._mask[time], *pair) for pair in zip(new, old, strict=True))

    def _stacked(self, steps: Sequence[State], flip: bool) -> State:
        """With zeros where padded."""
        whole = (torch.stack(each) for each in zip(*(steps[::-1] if flip else steps), strict=True))
        return tuple(each if self._mask is None else each.where(self._mask, 0) for each in whole)


def _through_tanh(gradient: Any, output: Any) -> Any:
    return torch.ops.aten.tanh_backward.default(gradient, output)


def _through_sigmoid(gradient: Any, output: Any) -> Any:
    return torch.ops.aten.sigmoid_backward.default(gradient, output)
