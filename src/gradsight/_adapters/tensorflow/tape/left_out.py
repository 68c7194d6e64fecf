"""Notes the weights that training leaves alone, in whole or in part."""

from typing import Any

from gradsight._adapters.keras.compat import backend_variable
from gradsight._adapters.tensorflow.restrict.keras_optimizer import EVER_RESTRICTED
from gradsight._adapters.tensorflow.tape.names import Names
from gradsight._core.identity import IdentityMap
from gradsight._core.observer import Observer


class LeftOut:
    def __init__(self, names: Names, observer: Observer) -> None:
        self._names, self._observer = names, observer
        self._held: IdentityMap[None] = IdentityMap()
        self._reported: set[str] = set()
        self._is_due = False

    def note_held(self, weight: Any, name: str) -> None:
        if weight not in self._held:
            self._held[weight], self._is_due = None, True
            if name in self._reported:  # by another optimizer, whose turn came later
                self._observer.describe(name, held=True)
        if weight in EVER_RESTRICTED:
            self._observer.describe(name, restricted=True)

    def report(self) -> None:
        """The trainable weights that no optimizer has, of a model of which one has some."""
        for model in self._names.roots() if self._is_due else ():
            weights = list(map(backend_variable, model.trainable_variables))
            left = [weight for weight in weights if weight not in self._held]
            for weight in left if len(left) < len(weights) else ():
                if (name := self._names.of(weight)) and self._observer.wants_name(name):
                    self._reported.add(name)
                    self._observer.describe(name, held=False, layer=self._names.owner(weight))
        self._is_due = False
