"""The names that the user knows for modules and parameters."""

import gc
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Container, Iterator, Sequence, Set
from dataclasses import replace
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
from gradsight._core.source import is_users, live_frames, locals_of
from gradsight._core.walk import reachable
from .. import compat
from ..rnn import side_pass
from . import layers


class Names(NameTree):
    separator = "."

    def __init__(self, targets: Sequence[Any]) -> None:
        super().__init__(discovering=not targets)
        self._tried: IdentityMap[None] = IdentityMap()  # what `discover` need not look at again
        self._finished: IdentityMap[None] = IdentityMap()  # the earlier models of a sweep
        self._shard_of: IdentityMap[Any] = IdentityMap()  # by `fully_shard`'s whole copy
        self._in_library: IdentityMap[bool] = IdentityMap()  # modules
        self._sharded: IdentityMap[None] = IdentityMap()  # modules
        self._originals: IdentityMap[weakref.ref[Any]] = IdentityMap()  # by what replicas share
        self._guessed: IdentityMap[None] = IdentityMap()  # named tensors that may be inputs
        self._holders: IdentityMap[tuple[weakref.ref[Any], str]] = IdentityMap()  # by parameter
        models = [compat.unwrapped(target) for target in targets if is_module(target)]
        for model in models:
            self._adopt(model, is_alone=len(models) == 1)
        for tensor in (target for target in targets if not is_module(target)):
            self._adopt_tensor(tensor, fallback="parameter")

    def members(self, layer: Any) -> Iterator[Member]:
        if isinstance(shared := compat.shared_with_replicas(layer), OrderedDict):
            self._originals.setdefault(shared, weakref.ref(layer))
        for unsharded, parameter in compat.unsharded_copies(layer):
            self._shard_of[unsharded] = parameter
            self._tried[unsharded] = self._sharded[layer] = None
        for label, held in layer.named_parameters(recurse=False):
            self._holders.setdefault(held, (weakref.ref(layer), label))
            yield Member(label, self._shard_of.get(held, held), is_weight=True)
        in_library = self._is_from_library(layer)
        for label, child in layer.named_children():
            self._in_library[child] = in_library
            yield Member("" if child is compat.wrapped_module(layer) else label, child)

    def refresh(self) -> None:
        if not self._knows_all():
            super().refresh()

    def _knows_all(self) -> bool:
        """Whether every module and parameter has a name. Far quicker than to name them again."""
        waiting, seen, named = list(self.roots), set(), self._names.get
        for module in waiting:
            if module is not None and id(module) not in seen:
                seen.add(id(module))
                parameters, children = compat.members_of(module)
                if named(module) is None or compat.is_fully_sharded(module):
                    return False
                if any(each is not None and named(each) is None for each in parameters):
                    return False
                waiting += children
        return True

    def describe_weight(self, layer: Any, label: str, name: str, owner: str) -> NamedWeight:
        facts = WeightFacts(owner, weight_purpose(label), layers.unit_axis(layer))
        facts = replace(facts, in_library=self._is_from_library(layer) or None)
        return NamedWeight(name, facts, side_pass.gates(layer, label))

    def _is_from_library(self, layer: Any) -> bool:
        """Whether the nearest class around it that is not torch's own is a library's."""
        if (home := type(layer).__module__).startswith("torch."):
            return bool(self._in_library.get(layer))
        return not is_users(getattr(sys.modules.get(home), "__file__", None) or "")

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
        return super().of(compat.unwrapped(thing)) if name is None and is_module(thing) else name

    def original(self, module: Any) -> Any:
        """What a replica is a copy of. nn.DataParallel makes new ones at each call."""
        if self._names.get(module) is not None:
            return module
        known = self._originals.get(compat.shared_with_replicas(module))
        return module if known is None or known() is None else known()

    def module(self, name: str) -> Any | None:
        found = (x for x, its in list(self._names.items()) if its == name and is_module(x))
        return next(map(compat.unwrapped, found), None)

    def is_trained(self, tensor: Any, held: Container[Any]) -> bool:
        """Whether it is meant as a weight. An input may require a gradient too."""
        is_named = tensor in self.weights and tensor not in self._guessed
        return is_named or isinstance(tensor, torch.nn.Parameter) or tensor in held

    def successors(self, weights: Sequence[Any]) -> dict[int, Any]:
        """New tensors that have taken these weights' places, as in `w = w - rate * w.grad`."""
        variables, found = cache(lambda: dict(reversed(list(_variables())))), {}
        for weight in weights:
            if (named := self.weights.get(weight)) is None:
                continue
            holder, label = self._holders.get(weight, (None, ""))
            new = getattr(holder(), label, None) if holder else variables().get(named.name)
            is_alike = isinstance(new, torch.Tensor) and new.shape == weight.shape
            if is_alike and new not in self.weights and new not in self._shard_of:
                found[id(weight)] = new
        return found

    def hand_over(self, weights: Sequence[Any], successors: dict[int, Any]) -> None:
        """Give each weight's name to its successor."""
        for weight in weights:
            if (new := successors.get(id(weight))) is not None:
                self.weights[new], self._names[new] = self.weights.pop(weight), self.of(weight)
                if weight in self._guessed:
                    self._guessed[new] = None

    def forget(self) -> None:
        for known in (self._names, self.weights, self._tried, self._shard_of, self._guessed):
            known.clear()
        self.roots.clear()
        self._holders.clear()

    def start_over(self) -> None:
        super().start_over()
        self._tried.clear()

    def is_root(self, module: Any) -> bool:
        return compat.unwrapped(module) in self.roots

    def withheld(self) -> list[Any]:
        """The parameters whose `.grad` a backward pass leaves alone for now."""
        return [each for module in self._sharded for each in compat.withheld(module)]

    def discover(self, things: Sequence[Any], trained: Set[int]) -> None:
        """Adopt the models that hold these modules or tensors, though they may never be called."""
        models, keras_ids = cache(_outermost_models), cache(_keras_tensors)
        for thing in things:
            if self.discovering and self.of(thing) is None and thing not in self._tried:
                self._tried[thing] = None
                if id(thing) not in keras_ids():
                    self._discover(thing, trained, models)

    def _discover(self, thing: Any, trained: Set[int], models: Callable[[], list[Any]]) -> None:
        parts = thing.parameters() if is_module(thing) else [thing]
        own = {id(part) for part in parts if isinstance(part, torch.nn.Parameter)}
        # `gc.freeze()` hides a model, which may be this module itself.
        candidates = [*models(), *filter(is_module, [thing])] if own else []
        held = {model: set(map(id, model.parameters())) for model in candidates}
        if holders := [model for model, ids in held.items() if own <= ids]:
            model = max(holders, key=lambda each: len(held[each]))
            is_new = held[model] & trained and held[model].isdisjoint(self.weights.ids)
            if is_new and model not in self._finished and self.go_on_to_model(False):
                self._finished.update((root, None) for root in self.roots)
                self.start_over()
            rivals = (ids for each, ids in held.items() if each not in self._finished)
            others = any(ids & trained and not ids & held[model] for ids in rivals)
            self._adopt(compat.unwrapped(model), is_alone=not (others or self.roots))
        elif isinstance(thing, torch.Tensor):
            self._adopt_tensor(thing, fallback="parameter" if id(thing) in trained else None)
            if not isinstance(thing, torch.nn.Parameter) and id(thing) not in trained:
                self._guessed[thing] = None

    def _adopt_tensor(self, tensor: Any, fallback: str | None) -> None:
        """Name a tensor outside any module by the user's variable that holds it."""
        if self.of(tensor) is None and (label := _variable_name(tensor) or fallback):
            is_held = any(named.name == label for named in self.weights.values())
            is_new_input = not is_held and label in self.taken and not fallback
            self.add_bare_weight(tensor, label if is_new_input else super().claim(label))

    def _adopt(self, model: Any, is_alone: bool) -> None:
        is_generic = type(model).__module__.startswith("torch.")
        label = (is_generic and _variable_name(model)) or type(model).__name__
        self.add_root(model, "" if is_alone else unique(label, set(self.roots.values())))


def is_module(thing: Any) -> bool:
    """Keras's layers are modules too on its torch backend, and have an adapter of their own."""
    is_keras = any(cls.__module__.startswith("keras.") for cls in type(thing).__mro__)
    return issubclass(type(thing), torch.nn.Module) and not is_keras


def living(kind: type) -> list[Any]:
    """Every object of this class, wherever the program keeps it."""
    classes = set(reachable([kind], type.__subclasses__))
    return [thing for thing in gc.get_objects() if type(thing) in classes]


def _outermost_models() -> list[Any]:
    gc.collect()  # a finished model must not change the names of the next
    built = [each for each in living(torch.nn.Module) if is_module(each) and vars(each)]
    inner = {id(child) for module in built for child in module.children()}
    return [module for module in built if id(module) not in inner]


def _variables() -> Iterator[tuple[str, Any]]:
    """The user's variables, and then what their small lists and dicts hold."""
    frames = [frame for frame in live_frames() if is_users(frame.f_code.co_filename)]
    scopes = [scope for frame in reversed(frames) for scope in (frame.f_globals, locals_of(frame))]
    variables = [pair for scope in scopes for pair in list(scope.items()) if pair[0][0].isalpha()]
    yield from variables
    for name, value in variables:
        if type(value) in (list, tuple, dict) and len(value) < 1000:
            for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
                if isinstance(item, torch.Tensor | torch.nn.Module):
                    yield f"{name}.{key}", item


def _variable_name(thing: Any) -> str | None:
    return next((name for name, value in _variables() if value is thing), None)


def is_keras_weight(tensor: Any) -> bool:
    return id(tensor) in _keras_tensors()


def _keras_tensors() -> set[int]:
    """Keras's weights are parameters too on its torch backend."""
    classes = [keras.Variable for keras in flavours() if keras.backend.backend() == "torch"]
    return {id(backend_variable(variable)) for cls in classes for variable in living(cls)}
