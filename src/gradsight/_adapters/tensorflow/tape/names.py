"""The names that the user knows for layers, modules and weights."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from gradsight._adapters.keras import layers, names
from gradsight._adapters.keras.compat import backend_variable
from gradsight._adapters.keras.names import short_name
from . import compat

_UNNAMED = re.compile(r"[Vv]ariable(_\d+)?")


class Names(names.Names):
    """Knows tf.Modules too, and each weight by its tf.Variable."""

    def concern_handles(self, handles: Sequence[Any]) -> bool:
        self.refresh()
        given = set(map(id, handles))
        ours = (id(handle) for weight in self.weights for handle in compat.handles(weight))
        return self.discovering or not given.isdisjoint(ours)

    def _is_variable(self, thing: Any) -> bool:
        return is_variable(thing)

    def _weight(self, variable: Any) -> Any | None:
        return backend_variable(variable) if is_variable(variable) else None

    def children(self, module: Any) -> list[tuple[str, Any]]:
        if layers.is_a(module, "Layer"):
            return super().children(module)
        held = (pair for pair in _attributes(vars(module), "") if is_module(pair[1]))
        return [(path if _is_default_name(child) else child.name, child) for path, child in held]

    def _variables(self, module: Any) -> list[tuple[str, Any]]:
        if layers.is_a(module, "Layer"):
            return super()._variables(module)
        held = (pair for pair in _attributes(vars(module), "") if is_variable(pair[1]))
        return [
            (path if _UNNAMED.fullmatch(short_name(x)) else short_name(x), x) for path, x in held
        ]


def is_variable(thing: Any) -> bool:
    return isinstance(backend_variable(thing), tf.Variable)


def is_module(thing: Any) -> bool:
    return isinstance(thing, tf.Module) or layers.is_a(thing, "Layer")


def _attributes(holder: Any, path: str) -> Iterator[tuple[str, Any]]:
    """What a tf.Module holds, also inside lists and dicts, with the path to each."""
    if isinstance(holder, dict | list | tuple):
        for key, item in holder.items() if isinstance(holder, dict) else enumerate(holder):
            if not str(key).startswith("_self_"):  # TensorFlow's own bookkeeping
                yield from _attributes(item, f"{path}/{key}" if path else str(key))
    else:
        yield path, holder


def _is_default_name(module: Any) -> bool:
    """Whether the name only repeats the class, so that the attribute's says more."""
    stem = re.sub(r"_\d+$", "", module.name).replace("_", "")
    return stem == type(module).__name__.lower().replace("_", "")
