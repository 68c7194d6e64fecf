"""What can be told of a layer or a loss by looking at it."""

from typing import Any

from gradsight._adapters.keras import compat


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
    return is_a(layer, "RNN", "TimeDistributed")


def stock_cells(keras: Any) -> tuple[type, ...]:
    return keras.layers.LSTMCell, keras.layers.GRUCell, keras.layers.SimpleRNNCell


def is_stock_cell(cell: object) -> bool:
    return any(type(cell) in stock_cells(keras) for keras in compat.flavours())


def feature_axis(layer: Any, inherited: int) -> int:
    """Where the layer's neurons lie. `inherited` is the axis of its input, if of the same rank."""
    if layout := getattr(layer, "data_format", None):
        return 1 if layout == "channels_first" else -1
    if is_a(layer, "BatchNormalization"):
        return layer.axis if isinstance(layer.axis, int) else layer.axis[0]
    reshapes = hasattr(layer, "units") or is_a(layer, "Permute", "Reshape", "EinsumDense")
    return -1 if reshapes else inherited


def layer_facts(layer: Any) -> dict[str, Any]:
    facts: dict[str, Any] = {"type": type(layer).__name__}
    if is_a(layer, "ReLU", "LeakyReLU", "PReLU", "ELU", "Softmax"):
        facts["activation"] = type(layer).__name__.lower().replace("leaky", "leaky_")
    elif is_a(layer, "Layer") and callable(activation := getattr(layer, "activation", None)):
        facts["activation"] = getattr(activation, "__name__", type(activation).__name__)
    return facts


def loss_facts(loss: Any) -> dict[str, Any]:
    function = getattr(loss, "fn", None)
    return {
        "loss": getattr(function, "__name__", type(loss).__name__),
        **compat.loss_options(loss),
    }
