"""The names that the user knows for modules and parameters."""

import gc
from collections.abc import Callable, Iterator, Sequence, Set
from functools import cache
from typing import Any

import torch

from gradsight._adapters.keras.compat import backend_variable, flavours
from gradsight._adapters.torch import compat
from gradsight._adapters.torch.rnn import side_pass
from gradsight._core.identity import IdentityMap
from gradsight._core.patterns import unique
from gradsight._core.source import is_users, live_frames
from gradsight._core.walk import reachable


class Names:
    """Names what lies below its roots. With no targets, it adopts whatever is trained as a root.

    A name, once given, never changes.
    """

    def __init__(self, targets: Sequence[Any]) -> None:
        self.discovering = not targets
        self._roots: IdentityMap[str] = IdentityMap()  # each with the prefix of all below it
        self._names: IdentityMap[str | None] = IdentityMap()  # None for what is not ours
        self._parameters: IdentityMap[tuple[str, tuple[str, ...]]] = (
            IdentityMap()
        )  # layer and gates
        self._tried: IdentityMap[None] = IdentityMap()
        self._bare: set[str] = set()
        self._stand_ins: IdentityMap[Any] = IdentityMap()
        self._sharded: IdentityMap[None] = IdentityMap()  # modules
        models = [unwrapped(target) for target in targets if is_module(target)]
        for model in models:
            self._adopt(model, is_alone=len(models) == 1)
        for tensor in (target for target in targets if not is_module(target)):
            self.adopt_tensor(tensor, fallback="parameter")

    def of(self, thing: Any) -> str | None:
        if thing not in self._names:
            self.refresh()  # modules and parameters may be added at any time
            known = self._names.get(unwrapped(thing)) if is_module(thing) else None
            self._names.setdefault(thing, known)
        return self._names[thing]

    def is_root(self, module: Any) -> bool:
        return unwrapped(module) in self._roots

    def roots(self) -> list[Any]:
        return list(self._roots)

    def parameters(self) -> list[Any]:
        return list(self._parameters)

    def withheld(self) -> list[Any]:
        """The parameters whose `.grad` a backward pass leaves alone for now."""
        return [each for module in self._sharded for each in compat.withheld(module)]

    def layer(self, parameter: Any) -> str:
        """The nearest module around it that is meant to be called."""
        return self._parameters[parameter][0]

    def gates(self, parameter: Any) -> tuple[str, ...]:
        return self._parameters[parameter][1]

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Nothing, until lazy modules have made theirs."""
        if any(map(torch.nn.parameter.is_lazy, self._parameters)):
            return {}
        return {self._names[each] or "": tuple(each.shape) for each in self._parameters}

    def discover(self, things: Sequence[Any], trained: Set[int]) -> None:
        """Adopt the models that hold these modules or tensors, though they may never be called."""
        models, kerases = cache(_outermost_models), cache(_keras_tensors)
        for thing in things if self.discovering else ():
            if self.of(thing) is None and thing not in self._tried:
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
            self._adopt(unwrapped(model), is_alone=not (others or self._roots))
            self._names[thing] = self._names.get(unwrapped(thing) if is_module(thing) else thing)
        elif isinstance(thing, torch.Tensor):
            self.adopt_tensor(thing, fallback="parameter" if id(thing) in trained else None)

    def adopt_tensor(self, tensor: Any, fallback: str | None = None) -> None:
        """Name a tensor outside any module by the user's variable that holds it."""
        if self.of(tensor) is None and (label := _variable_name(tensor) or fallback):
            name = self._names[tensor] = unique(label, self._bare)
            self._bare.add(name)
            self._parameters[tensor] = "", ()

    def refresh(self) -> None:
        for root, prefix in list(self._roots.items()):
            for path, layer, module in _walk(root, prefix, prefix, set()):
                self._give(module, path)
                for stand_in, parameter in compat.stand_ins(module):
                    self._stand_ins[stand_in] = parameter
                    self._tried[stand_in] = self._sharded[module] = None
                for attribute, held in module.named_parameters(recurse=False):
                    parameter = self._stand_ins.get(held, held)
                    if self._give(parameter, _join(path, attribute)):
                        self._parameters[parameter] = layer, side_pass.gates(module, attribute)

    def _give(self, thing: Any, name: str) -> bool:
        if is_new := self._names.get(thing) is None:
            self._names[thing] = name
        return is_new

    def _adopt(self, model: Any, is_alone: bool) -> None:
        is_generic = type(model).__module__.startswith("torch.")
        label = (is_generic and _variable_name(model)) or type(model).__name__
        self._roots[model] = "" if is_alone else unique(label, set(self._roots.values()))
        self.refresh()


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


def _walk(module: Any, path: str, layer: str, seen: set[int]) -> Iterator[tuple[str, str, Any]]:
    seen.add(id(module))
    yield path, layer, module
    # Attention uses the weights of its projection, and never calls it.
    is_opaque = isinstance(module, torch.nn.MultiheadAttention)
    for label, child in module.named_children():
        if id(child) not in seen:
            own = path if child is compat.wrapped_module(module) else _join(path, label)
            forward = getattr(type(child), "forward", None)  # TorchScript's classes have none
            is_layer = forward is not torch.nn.Module.forward and not is_opaque
            yield from _walk(child, own, own if is_layer else layer, seen)


def _join(path: str, label: str) -> str:
    return f"{path}.{label}" if path else label


def _variable_name(thing: Any) -> str | None:
    frames = [frame for frame in live_frames() if is_users(frame.f_code.co_filename)]
    scopes = [scope for frame in reversed(frames) for scope in (frame.f_globals, frame.f_locals)]
    variables = [pair for scope in scopes for pair in scope.items() if pair[0][0].isalpha()]
    direct = (name for name, value in variables if value is thing)
    held = (
        _join(name, str(key))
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
