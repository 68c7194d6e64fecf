"""What can be told of a layer or a loss by looking at it."""

from collections.abc import Callable, Iterator
from typing import Any

from gradsight._adapters import vocabulary
from gradsight._adapters.settings import settings_of
from gradsight._capture.events import Axes
from gradsight._core.facts import LayerFacts, LossFacts
from . import compat

_ACTIVATIONS = {
    "ReLU": "relu", "LeakyReLU": "leaky_relu", "PReLU": "prelu", "ELU": "elu", "Softmax": "softmax",
}  # fmt: skip


def is_a(thing: object, *classes: str) -> bool:
    """Whether it is an instance of one of these classes of `layers`, in either Keras."""
    return any(
        isinstance(thing, getattr(keras.layers, name))
        for keras in compat.flavours()
        for name in classes
    )


def is_model(thing: object) -> bool:
    return any(isinstance(thing, keras.Model) for keras in compat.flavours())


def is_opaque(layer: object) -> bool:
    """Whether it runs its sublayers in a loop of its own, so that its output speaks for them."""
    return is_a(layer, "RNN")


def repeats_over_time(layer: object) -> bool:
    """Whether it calls its sublayers for each time step, which together count as one call."""
    return is_a(layer, "TimeDistributed")


def stock_cells(keras: Any) -> tuple[type, ...]:
    return keras.layers.LSTMCell, keras.layers.GRUCell, keras.layers.SimpleRNNCell


def is_stock_cell(cell: object) -> bool:
    return any(type(cell) in stock_cells(keras) for keras in compat.flavours())


def axes(layer: Any, rank: int, inherited: int) -> Axes:
    """A layer's output's axes. `inherited` is the feature axis of an input of the same rank."""
    batch_axis = 0 if rank > 1 and not getattr(layer, "time_major", False) else None
    return Axes(_feature_axis(layer, inherited) if rank > 2 else -1, batch_axis)


def _feature_axis(layer: Any, inherited: int) -> int:
    if layout := getattr(layer, "data_format", None):
        return 1 if layout == "channels_first" else -1
    if is_a(layer, "BatchNormalization"):
        return layer.axis if isinstance(layer.axis, int) else layer.axis[0]
    reshapes = hasattr(layer, "units") or is_a(layer, "Permute", "Reshape", "EinsumDense")
    return -1 if reshapes else inherited


def facts(layer: Any) -> LayerFacts:
    activation = _ACTIVATIONS.get(type(layer).__name__)
    if callable(function := getattr(layer, "activation", None)) and is_a(layer, "Layer"):
        activation = getattr(function, "__name__", type(function).__name__)
    return vocabulary.class_facts(layer.__class__, ("keras.", "tf_keras."), "call", activation)


def settings(layer: Any) -> dict[str, Any]:
    found = settings_of(vars(layer))
    found.pop("training", None)  # on torch a layer has it as a module, and Keras does not read it
    if facts(layer).role == "batch_norm" and "momentum" in found:
        found["decay"] = found["momentum"]
    return found


def unit_axis(layer: Any) -> int | None:
    """Where the neurons lie in a layer's weights. In the user's own class, anywhere."""
    if facts(layer).role is None:
        return None
    return -2 if hasattr(layer, "output_padding") else -1  # as a transposed convolution has


def loss_facts(loss: Any) -> LossFacts:
    name = getattr(getattr(loss, "fn", None), "__name__", type(loss).__name__)
    return vocabulary.loss_facts(name, compat.takes_logits(loss))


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
    if is_a(cell, "StackedRNNCells"):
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
