"""The names that the user knows for modules and parameters."""

import gc
from collections.abc import Callable, Iterator, Sequence, Set
from functools import cache
from typing import Any

import torch

from gradsight._adapters.keras.compat import backend_variable, flavours
from gradsight._adapters.vocabulary import weight_purpose
from gradsight._capture.events import NamedWeight
from gradsight._capture.names import Member, NameTree
from gradsight._core.facts import WeightFacts
from gradsight._core.identity import IdentityMap
from gradsight._core.patterns import unique
from gradsight._core.source import is_users, live_frames
from gradsight._core.walk import reachable
from .. import compat
from ..rnn import side_pass
from . import layers


class Names(NameTree):
    separator = "."

    def __init__(self, targets: Sequence[Any]) -> None:
        super().__init__(discovering=not targets)
        self._tried: IdentityMap[None] = IdentityMap()
        self._stand_ins: IdentityMap[Any] = IdentityMap()
        self._sharded: IdentityMap[None] = IdentityMap()  # modules
        models = [unwrapped(target) for target in targets if is_module(target)]
        for model in models:
            self._adopt(model, is_alone=len(models) == 1)
        for tensor in (target for target in targets if not is_module(target)):
            self._adopt_tensor(tensor, fallback="parameter")

    def members(self, layer: Any) -> Iterator[Member]:
        for stand_in, parameter in compat.stand_ins(layer):
            self._stand_ins[stand_in] = parameter
            self._tried[stand_in] = self._sharded[layer] = None
        for label, held in layer.named_parameters(recurse=False):
            yield Member(label, self._stand_ins.get(held, held), is_weight=True)
        for label, child in layer.named_children():
            yield Member("" if child is compat.wrapped_module(layer) else label, child)

    def describe_weight(self, layer: Any, label: str, name: str, owner: str) -> NamedWeight:
        facts = WeightFacts(owner, weight_purpose(label), layers.unit_axis(layer))
        return NamedWeight(name, facts, side_pass.gates(layer, label))

    def is_opaque(self, layer: Any) -> bool:
        return isinstance(layer, torch.nn.MultiheadAttention)  # it never calls its projection

    def is_container(self, layer: Any) -> bool:
        # TorchScript's classes have no `forward` at all.
        return getattr(type(layer), "forward", None) is torch.nn.Module.forward

    def claim(self, path: str) -> str:
        """Paths cannot clash, and a module that replaces another takes over its name."""
        return path

    def of(self, thing: Any) -> str | None:
        """A wrapper around a root has that root's name."""
        name = super().of(thing)
        return super().of(unwrapped(thing)) if name is None and is_module(thing) else name

    def is_root(self, module: Any) -> bool:
        return unwrapped(module) in self.roots

    def withheld(self) -> list[Any]:
        """The parameters whose `.grad` a backward pass leaves alone for now."""
        return [each for module in self._sharded for each in compat.withheld(module)]

    def discover(self, things: Sequence[Any], trained: Set[int]) -> None:
        """Adopt the models that hold these modules or tensors, though they may never be called."""
        models, kerases = cache(_outermost_models), cache(_keras_tensors)
        for thing in things:
            if self.discovering and self.of(thing) is None and thing not in self._tried:
                self._tried[thing] = None
                if id(thing) not in kerases():
                    self._discover(thing, trained, models)

    def _discover(self, thing: Any, trained: Set[int], models: Callable[[], list[Any]]) -> None:
        parts = thing.parameters() if is_module(thing) else [thing]
        own = {id(part) for part in parts if isinstance(part, torch.nn.Parameter)}
        held = {model: set(map(id, model.parameters())) for model in (models() if own else ())}
        if holders := [model for model, ids in held.items() if own <= ids]:
            model = max(holders, key=lambda each: len(held[each]))
            others = any(ids & trained and not ids & held[model] for ids in held.values())
            self._adopt(unwrapped(model), is_alone=not (others or self.roots))
        elif isinstance(thing, torch.Tensor):
            self._adopt_tensor(thing, fallback="parameter" if id(thing) in trained else None)

    def _adopt_tensor(self, tensor: Any, fallback: str | None) -> None:
        """Name a tensor outside any module by the user's variable that holds it."""
        if self.of(tensor) is None and (label := _variable_name(tensor) or fallback):
            self.add_bare_weight(tensor, super().claim(label))

    def _adopt(self, model: Any, is_alone: bool) -> None:
        is_generic = type(model).__module__.startswith("torch.")
        label = (is_generic and _variable_name(model)) or type(model).__name__
        self.add_root(model, "" if is_alone else unique(label, set(self.roots.values())))


def is_module(thing: Any) -> bool:
    """Keras's layers are modules too on its torch backend, and have an adapter of their own."""
    is_keras = any(cls.__module__.startswith("keras.") for cls in type(thing).__mro__)
    return issubclass(type(thing), torch.nn.Module) and not is_keras


def unwrapped(module: Any) -> Any:
    while (inner := compat.wrapped_module(module)) is not None:
        module = inner
    return module


def living(kind: type) -> list[Any]:
    """Every object of this class, wherever the program keeps it."""
    classes = set(reachable([kind], type.__subclasses__))
    return [thing for thing in gc.get_objects() if type(thing) in classes]


def _outermost_models() -> list[Any]:
    built = [each for each in living(torch.nn.Module) if is_module(each) and vars(each)]
    inner = {id(child) for module in built for child in module.children()}
    return [module for module in built if id(module) not in inner]


def _variable_name(thing: Any) -> str | None:
    frames = [frame for frame in live_frames() if is_users(frame.f_code.co_filename)]
    scopes = [scope for frame in reversed(frames) for scope in (frame.f_globals, frame.f_locals)]
    variables = [pair for scope in scopes for pair in scope.items() if pair[0][0].isalpha()]
    direct = (name for name, value in variables if value is thing)
    held = (
        f"{name}.{key}"
        for name, value in variables
        if type(value) in (list, tuple, dict) and len(value) < 1000
        for key, item in (value.items() if isinstance(value, dict) else enumerate(value))
        if item is thing
    )
    return next(direct, None) or next(held, None)


def _keras_tensors() -> set[int]:
    """Keras's weights are parameters too on its torch backend."""
    classes = [keras.Variable for keras in flavours() if keras.backend.backend() == "torch"]
    return {id(backend_variable(variable)) for cls in classes for variable in living(cls)}
