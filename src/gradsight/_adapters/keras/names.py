"""The names that the user knows for layers and weights."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from gradsight._adapters.keras import layers, recurrent
from gradsight._adapters.keras.compat import sublayers, weights_of
from gradsight._core.identity import IdentityMap
from gradsight._core.observer import Observer
from gradsight._core.patterns import unique
from gradsight._core.tensors import INPUT, OUTPUT


class Names:
    """Names what lies below its roots. With no targets, it adopts whatever is trained as a root.

    A name, once given, never changes.
    """

    def __init__(self, observer: Observer, targets: Sequence[Any]) -> None:
        self._observer = observer
        self.discovering = not targets
        self._roots: IdentityMap[str] = IdentityMap()  # each with the prefix of all below it
        self._names: IdentityMap[str | None] = IdentityMap()  # None for what is not ours
        self._owners: IdentityMap[str] = IdentityMap()  # the layer that answers for each weight
        self._sighted: IdentityMap[None] = IdentityMap()
        self._taken: set[str] = set()
        self.gates: dict[str, tuple[str, ...]] = {}  # of the fused weights, by name
        self._adopt(targets)

    def of(self, thing: Any) -> str | None:
        if thing not in self._names:
            self._walk_roots()  # layers and weights may be made at the first call
            self._names.setdefault(thing, None)
        return self._names[thing]

    def owner(self, weight: Any) -> str | None:
        return self._owners.get(weight)

    def roots(self) -> list[Any]:
        return list(self._roots)

    def is_taken(self, name: str) -> bool:
        return name in self._taken

    def is_root(self, subject: Any) -> bool:
        """Whether it is a whole model, whose ends are called `:input` and `:output`."""
        return subject in self._roots and not _is_plain_layer(subject)

    def wants(self, subject: Any) -> bool:
        """Whether a call of this layer, or this tap, might be recorded."""
        if isinstance(subject, str):
            return self._observer.wants_name(subject)
        name = self.of(subject)
        if name is None:
            return self.discovering
        if self.is_root(subject):
            return any(self._observer.wants_name(name + end) for end in (INPUT, OUTPUT))
        return self._observer.wants_layer(name)

    def concern(self, weights: Sequence[Any]) -> bool:
        return self.discovering or any(self.of(weight) is not None for weight in weights)

    def sight(self, model: Any) -> None:
        """Note a model that ran outside any tape, as a GAN's generator may before its own turn."""
        if self.discovering and not self._roots:
            self._sighted[model] = None

    def discover(self, models: Sequence[Any], weights: Sequence[Any] = ()) -> None:
        """Adopt these models, and the weights that none of them holds."""
        if not self.discovering:
            return
        new = list({id(model): model for model in models if self.of(model) is None}.values())
        if new and weights and not self._roots:
            new += [model for model in self._sighted if not any(model is other for other in new)]
        inside = {id(part) for model in new for part in descendants(model, self._children)}
        self._adopt([model for model in new if id(model) not in inside])
        self._adopt([weight for weight in weights if self.of(weight) is None])

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {self._names[w] or "": tuple(map(int, w.shape)) for w in self._owners}

    def _adopt(self, targets: Sequence[Any]) -> None:
        if not targets:
            return
        models = [t for t in targets if not self._is_variable(t)]
        several = len([m for m in models if not self.discovering or self._has_weights(m)]) > 1
        for model in models:
            alone = not (several or self._roots or _is_plain_layer(model))
            alone &= not self.discovering or self._has_weights(model)
            self._roots[model] = "" if alone else self._claim(model.name)
        self._walk_roots()
        for variable in filter(self._is_variable, targets):
            self._name_weight(variable, short_name(variable), owner="")

    def _walk_roots(self) -> None:
        for root, prefix in self._roots.items():
            if self._names.get(root) is None:
                self._names[root] = prefix
            self._walk(root, prefix, prefix, set())

    def _walk(self, module: Any, path: str, owner: str, seen: set[int]) -> None:
        """`owner` is the nearest layer whose output is recorded."""
        seen.add(id(module))
        below = f"{path}/" if path else ""
        opaque = owner != path or layers.is_opaque(module)
        for label, child in self._children(module):
            if id(child) not in seen:
                name = self._names.get(child) or self._claim(below + label)
                self._names[child] = name
                self._walk(child, name, owner if opaque else name, seen)
        for label, variable in self._variables(module):  # its children's are named by now
            self._name_weight(variable, below + label, owner)
            if gates := recurrent.gates(module, label):
                self.gates[below + label] = gates

    def _name_weight(self, variable: Any, name: str, owner: str) -> None:
        weight = self._weight(variable)
        if weight is not None and self._names.get(weight) is None:
            self._names[weight] = self._claim(name)
            self._owners[weight] = owner

    def _claim(self, name: str) -> str:
        name = unique(name, self._taken)
        self._taken.add(name)
        return name

    def _has_weights(self, model: Any) -> bool:
        is_unbuilt = layers.is_model(model) and not model.built
        return is_unbuilt or any(map(self._variables, [model, *descendants(model, self._children)]))

    # A backend with modules and variables of its own overrides the rest.

    def _is_variable(self, thing: Any) -> bool:
        return isinstance(thing, sys.modules["keras"].Variable)

    def _weight(self, variable: Any) -> Any | None:
        """The object by which a variable is asked for."""
        return variable

    def _children(self, module: Any) -> list[tuple[str, Any]]:
        return named_sublayers(module)

    def _variables(self, module: Any) -> list[tuple[str, Any]]:
        return named_weights(module)


def named_sublayers(layer: Any) -> list[tuple[str, Any]]:
    return [(child.name, child) for child in sublayers(layer)]


def named_weights(layer: Any) -> list[tuple[str, Any]]:
    return [(short_name(weight), weight) for weight in weights_of(layer)]


def descendants(module: Any, children: Callable[[Any], list[tuple[str, Any]]]) -> list[Any]:
    found, waiting = {id(module): module}, [module]
    while waiting:
        for _, child in children(waiting.pop()):
            if id(child) not in found:
                found[id(child)] = child
                waiting.append(child)
    return list(found.values())[1:]


def short_name(variable: Any) -> str:
    return variable.name.removesuffix(":0").rsplit("/", 1)[-1]


def _is_plain_layer(thing: Any) -> bool:
    return layers.is_a(thing, "Layer") and not layers.is_model(thing)
