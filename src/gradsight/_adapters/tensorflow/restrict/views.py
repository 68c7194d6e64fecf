"""Stand-ins for a variable, on which a Keras optimizer runs its own update."""

from collections.abc import Callable
from typing import Any, Protocol

import tensorflow as tf

from gradsight._adapters.keras.compat import backend_variable


class Window(Protocol):
    def read(self, variable: Any) -> Any: ...

    def write(self, variable: Any, values: Any) -> Any: ...


class Masked:
    """Reads the whole variable, and writes where the mask is True."""

    def __init__(self, mask: Any) -> None:
        self._mask = mask

    def read(self, variable: Any) -> Any:
        return variable.read_value()

    def write(self, variable: Any, values: Any) -> Any:
        return variable.assign(tf.where(self._mask, values, variable.read_value()))


class OnesElsewhere(Masked):
    """Reads 1 where the mask is False."""

    def read(self, variable: Any) -> Any:
        return tf.where(self._mask, variable.read_value(), tf.ones([], variable.dtype))


def _operator(name: str) -> Callable[..., Any]:
    return lambda view, *other: getattr(view.read_value(), name)(*other)


class View:
    """A variable seen through a window. It holds no values, so it works in a `cond` and in XLA."""

    def __init__(self, variable: Any, window: Window) -> None:
        self._real, self._window = backend_variable(variable), window
        self._unique_id = self._real._unique_id  # by which an optimizer finds its state
        self.dtype, self._constraint = self._real.dtype, variable.constraint
        self.name, self.path = variable.name, getattr(variable, "path", variable.name)

    @property
    def shape(self) -> Any:
        """A size that is known only when the step runs is a tensor."""
        values = self.read_value()
        return values.shape if values.shape.is_fully_defined() else tf.unstack(tf.shape(values))

    @property
    def value(self) -> "View":
        """As a Keras variable's, it is live: it sees later assignments."""
        return self

    def read_value(self) -> Any:
        return self._window.read(self._real)

    def constraint(self, _: "View") -> Any:
        """The user's function gets a tensor, which has every operator."""
        return self._constraint(self.read_value())

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> Any:
        return tf.convert_to_tensor(self.read_value(), dtype, name=name)

    def assign(self, value: Any) -> None:
        self._window.write(self._real, tf.convert_to_tensor(value, self.dtype))

    def assign_add(self, value: Any) -> None:
        self.assign(self.read_value() + value)

    def assign_sub(self, value: Any) -> None:
        self.assign(self.read_value() - value)

    __add__, __radd__ = _operator("__add__"), _operator("__radd__")
    __sub__, __rsub__ = _operator("__sub__"), _operator("__rsub__")
    __mul__, __rmul__ = _operator("__mul__"), _operator("__rmul__")
    __truediv__, __rtruediv__ = _operator("__truediv__"), _operator("__rtruediv__")
    __pow__, __neg__ = _operator("__pow__"), _operator("__neg__")
