"""The parts of Keras's recurrent layers, and what they are called."""

from collections.abc import Callable, Iterator
from typing import Any

from . import layers

_LSTM_GATES = ("input", "forget", "cell", "output")
_GATES = {
    "LSTMCell": _LSTM_GATES,
    "ConvLSTMCell": _LSTM_GATES,
    "GRUCell": ("update", "reset", "candidate"),
}


def gates(cell: Any, weight: str) -> tuple[str, ...]:
    """The gates that lie side by side on the last axis of one of a cell's weights."""
    return _gates(cell) if weight in ("kernel", "recurrent_kernel", "bias") else ()


def state_names(
    cell: Any, name: str, count: Callable[[Any], int], name_of: Callable[[Any], str | None]
) -> Iterator[str]:
    """A name for each flattened state: `lstm` and `lstm:c`, or those of each stacked cell."""
    if layers.is_a(cell, "StackedRNNCells"):
        for inner in cell.cells:
            yield from state_names(inner, name_of(inner) or name, count, name_of)
    elif _gates(cell) == _LSTM_GATES:
        yield from (name, f"{name}:c")
    else:
        yield from (name, *(f"{name}:{place}" for place in range(1, count(cell.state_size))))


def _gates(cell: Any) -> tuple[str, ...]:
    # A user's own class may bear one of these names, and have its gates in another order.
    own = (c for c in type(cell).__mro__ if c.__module__.startswith(("keras.", "tf_keras.")))
    return next((_GATES[c.__name__] for c in own if c.__name__ in _GATES), ())
