"""The names that the user knows for layers and weights."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from gradsight._adapters.vocabulary import weight_purpose
from gradsight._capture.events import NamedWeight
from gradsight._capture.names import Member, NameTree
from gradsight._core.facts import WeightFacts
from gradsight._core.identity import IdentityMap
from gradsight._core.observer import Observer
from gradsight._core.tensors import INPUT, OUTPUT
from . import layers
from .compat import sublayers, weights_of
from .measures import MASK


class Names(NameTree):
    def __init__(self, observer: Observer, targets: Sequence[Any]) -> None:
        super().__init__(discovering=not targets)
        self.observer = observer
        self._untaped: IdentityMap[None] = IdentityMap()
        self._finished: IdentityMap[None] = IdentityMap()  # the earlier models of a sweep
        self._adopt(targets)

    def members(self, layer: Any) -> Iterator[Member]:
        """Sublayers come first, since an attribute may hold one of their variables as well."""
        is_called = not layers.repeats_over_time(layer)  # which calls its layer's `call` directly
        yield from (Member(label, x, is_called=is_called) for label, x in self.children(layer))
        for label, variable in self._variables(layer):
            if (weight := self._weight(variable)) is not None:
                yield Member(label, weight, is_weight=True)

    def describe_weight(self, layer: Any, label: str, name: str, owner: str) -> NamedWeight:
        facts = WeightFacts(owner, weight_purpose(label), layers.unit_axis(layer))
        if getattr(layer, f"{label.removesuffix('_kernel')}_regularizer", None):
            facts = replace(facts, penalized=True)
        if "float16" in (dtype := str(getattr(layer, "variable_dtype", ""))):
            facts = replace(facts, half_precision=dtype)
        return NamedWeight(name, facts, layers.gates(layer, label))

    def is_opaque(self, layer: Any) -> bool:
        return layers.is_opaque(layer)

    def is_root(self, subject: Any) -> bool:
        """Whether it is a whole model, whose ends are called `:input` and `:output`."""
        return subject in self.roots and not is_plain_layer(subject)

    def wants(self, subject: Any) -> bool:
        """Whether a call of this layer, or this tap, might be recorded."""
        if subject is MASK:
            return True
        if isinstance(subject, str):
            return self.observer.wants_name(subject)
        name = self.of(subject)
        if name is None:
            return self.discovering
        if self.is_root(subject):
            return any(self.observer.wants_name(name + end) for end in (INPUT, OUTPUT))
        return self.observer.wants_layer(name)

    def concern(self, weights: Sequence[Any]) -> bool:
        """Whether any of these weights is watched, or may yet be."""
        return self.discovering or any(self.of(weight) is not None for weight in weights)

    def note_untaped(self, model: Any) -> None:
        """Note a model that ran outside any tape, as a GAN's generator may before its own turn."""
        if self.discovering and not self.roots:
            self._untaped[model] = None

    def discover(
        self, models: Sequence[Any], weights: Sequence[Any] = (), is_fit: bool = False
    ) -> None:
        """Adopt these models, and the weights that none of them holds."""
        if not self.discovering:
            return
        if (is_fit or weights) and self._are_unrelated(models, weights):
            self._go_on(models, is_fit)
        new = list({id(model): model for model in models if self.of(model) is None}.values())
        if new and weights and not self.roots:
            new += [model for model in self._untaped if not any(model is other for other in new)]
        inside = {id(part) for model in new for part in self.descendants(model)}
        self._adopt([model for model in new if id(model) not in inside])
        self._adopt([weight for weight in weights if self.of(weight) is None])

    def _are_unrelated(self, models: Sequence[Any], weights: Sequence[Any]) -> bool:
        """Whether they share nothing with the models so far."""
        if not models or any(self.of(each) is not None for each in (*models, *weights)):
            return False
        return all(self.of(part) is None for model in models for part in self.descendants(model))

    def _go_on(self, models: Sequence[Any], is_fit: bool) -> None:
        """Move on to a sweep's next model, or back to an earlier one.

        With `fit` a new model always follows the last, whose optimizer lives on in it.
        """
        if any(model in self._finished for model in models):
            if is_fit:  # compiled models that take turns each keep their own names
                self.taken.clear()
                self.add_root(models[0], "")
        elif self.go_on_to_model(is_fit):
            self._finished.update((root, None) for root in self.roots)
            self._untaped.clear()
            self.start_over()

    def descendants(self, module: Any) -> list[Any]:
        found, waiting = {id(module): module}, [module]
        while waiting:
            new = {id(x): x for _, x in self.children(waiting.pop()) if id(x) not in found}
            found |= new
            waiting += new.values()
        return list(found.values())[1:]

    def _adopt(self, targets: Sequence[Any]) -> None:
        models = [t for t in targets if not self._is_variable(t)]
        several = len([m for m in models if not self.discovering or self._has_weights(m)]) > 1
        for model in models:
            alone = not (several or self.roots or is_plain_layer(model))
            alone &= not self.discovering or self._has_weights(model)
            self.add_root(model, "" if alone else self.claim(model.name))
        for variable in filter(self._is_variable, targets):
            if (weight := self._weight(variable)) is not None and self.of(weight) is None:
                self.add_bare_weight(weight, self.claim(short_name(variable)))

    def _has_weights(self, model: Any) -> bool:
        is_unbuilt = layers.is_model(model) and not model.built
        return is_unbuilt or any(map(self._variables, [model, *self.descendants(model)]))

    # A backend with modules and variables of its own overrides the rest.

    def _is_variable(self, thing: Any) -> bool:
        return isinstance(thing, sys.modules["keras"].Variable)

    def _weight(self, variable: Any) -> Any | None:
        """The object by which a variable is asked for."""
        return variable

    def children(self, module: Any) -> list[tuple[str, Any]]:
        return [(child.name, child) for child in sublayers(module)]

    def _variables(self, module: Any) -> list[tuple[str, Any]]:
        return [(short_name(weight), weight) for weight in weights_of(module)]


def short_name(variable: Any) -> str:
    return variable.name.removesuffix(":0").rsplit("/", 1)[-1]


def is_plain_layer(thing: Any) -> bool:
    return layers.is_a(thing, "Layer") and not layers.is_model(thing)
