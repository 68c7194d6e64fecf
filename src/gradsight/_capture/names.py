"""The names that the user knows for a model's layers, its weights and the parts of an output."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from gradsight._core.facts import WeightFacts
from gradsight._core.identity import IdentityMap
from gradsight._core.patterns import unique
from .events import NamedWeight


class Member(NamedTuple):
    """A layer or a weight that a layer holds."""

    label: str  # "" for the layer inside a wrapper, which shares its wrapper's name
    thing: Any
    is_weight: bool = False
    is_called: bool = True  # if not, the layer that holds it owns its weights


class NameTree(ABC):
    """Names all that lies below its roots, by its path. A name, once given, never changes."""

    separator = "/"

    def __init__(self, discovering: bool) -> None:
        self.discovering = discovering  # it was given no target, and adopts whatever is trained
        self.roots: IdentityMap[str] = IdentityMap()  # each with the prefix of all below it
        self.weights: IdentityMap[NamedWeight] = IdentityMap()
        self.taken: set[str] = set()
        self.go_on_to_model: Callable[[bool], bool] = lambda _: False  # as `StepAssembler`'s
        self._names: IdentityMap[str | None] = IdentityMap()  # None for what is not below a root

    @abstractmethod
    def members(self, layer: Any) -> Iterable[Member]:
        """What the layer holds itself. Of two paths to one thing, the first gives its name."""

    @abstractmethod
    def describe_weight(self, layer: Any, label: str, name: str, owner: str) -> NamedWeight:
        """For a member of the layer. `owner` is the nearest layer whose output is recorded."""

    def is_opaque(self, layer: Any) -> bool:
        """Whether it uses its sublayers in a way of its own, so its output speaks for them."""
        return False

    def is_container(self, layer: Any) -> bool:
        """Whether it only holds other layers, and is never called."""
        return False

    def claim(self, path: str) -> str:
        """The name for something new at this path."""
        name = unique(path, self.taken)
        self.taken.add(name)
        return name

    def of(self, thing: Any) -> str | None:
        """The name of a layer or a weight, or None if it is not below a root."""
        if (name := self._names.get(thing)) is not None:
            return name
        if thing not in self._names:
            self.refresh()  # layers and weights may be added at any time
            self._names.setdefault(thing, None)
        return self._names[thing]

    def weight(self, thing: Any) -> NamedWeight | None:
        known = self.weights.get(thing)
        return known if known or self.of(thing) is None else self.weights.get(thing)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {named.name: tuple(map(int, x.shape)) for x, named in self.weights.items()}

    def add_root(self, model: Any, prefix: str) -> None:
        self.roots[model] = prefix
        self.refresh()

    def start_over(self) -> None:
        """For the next model of a sweep. An earlier one that comes back is named anew."""
        for known in (self.roots, self.weights, self.taken, self._names):
            known.clear()

    def add_bare_weight(self, weight: Any, name: str) -> None:
        """One that no layer holds."""
        self._names[weight] = name
        self.weights[weight] = NamedWeight(name, WeightFacts(layer=""))

    def refresh(self) -> None:
        for root, prefix in list(self.roots.items()):
            if self._names.get(root) is None:
                self._names[root] = prefix
            self._walk(root, prefix, prefix, False, set())

    def _walk(self, layer: Any, path: str, owner: str, is_hidden: bool, seen: set[int]) -> None:
        seen.add(id(layer))
        is_hidden = is_hidden or self.is_opaque(layer)
        for label, thing, is_weight, is_called in self.members(layer):
            name = self._names.get(thing)
            if name is None:
                below = f"{path}{self.separator}{label}" if path else label
                name = self._names[thing] = self.claim(below) if label else path
                if is_weight:
                    self.weights[thing] = self.describe_weight(layer, label, name, owner)
            if not is_weight and id(thing) not in seen:
                is_called &= not (is_hidden or self.is_container(thing))
                self._walk(thing, name, name if is_called else owner, is_hidden, seen)


def parts_of(structure: Any, as_tensor: Callable[[Any], Any | None]) -> dict[str, Any]:
    """The tensors in a layer's input or output, keyed "" or, of several, ":0" or ":key"."""
    found: dict[str, Any] = {}
    _find(structure, "", as_tensor, found)
    is_single = len(found) == 1 and isinstance(structure, tuple | list)
    return {"": found.popitem()[1]} if is_single else found


def _find(
    structure: Any, path: str, as_tensor: Callable[[Any], Any | None], found: dict[str, Any]
) -> None:
    items: Iterable[tuple[Any, Any]] = ()
    if (tensor := as_tensor(structure)) is not None:
        found[path] = tensor
    elif isinstance(structure, (tuple, list)):
        items = zip(getattr(structure, "_fields", range(len(structure))), structure, strict=True)
    elif isinstance(structure, Mapping):
        items = structure.items()
    elif dataclasses.is_dataclass(structure):
        items = ((f.name, getattr(structure, f.name)) for f in dataclasses.fields(structure))
    for key, item in items:
        _find(item, f"{path}:{key}", as_tensor, found)
