"""Notes the weights that training leaves alone, in whole or in part."""

from dataclasses import replace
from typing import Any

from gradsight._adapters.keras.compat import backend_variable
from gradsight._capture.assembler import StepAssembler
from gradsight._core.facts import WeightFacts
from gradsight._core.identity import IdentityMap
from ..restrict.keras_optimizer import EVER_RESTRICTED
from .names import Names


class LeftOut:
    def __init__(self, names: Names, steps: StepAssembler) -> None:
        self._names, self._steps = names, steps
        self._held: IdentityMap[None] = IdentityMap()
        self._reported: set[str] = set()
        self._is_due = False

    def note_held(self, weight: Any, name: str) -> None:
        if weight not in self._held:
            self._held[weight], self._is_due = None, True
            if name in self._reported:  # by another optimizer, whose turn came later
                self._steps.describe(name, WeightFacts(held=True))
        if weight in EVER_RESTRICTED:
            self._steps.describe(name, WeightFacts(restricted=True))

    def report(self) -> None:
        """Describe the trainable weights that no optimizer holds, in each partly trained model."""
        if not self._is_due:
            return
        self._is_due = False
        for model in self._names.roots:
            variables = list(map(backend_variable, model.trainable_variables))
            left = [self._names.weight(each) for each in variables if each not in self._held]
            for weight in filter(None, left):
                if len(left) < len(variables) and self._steps.wants_weight(weight):
                    self._reported.add(weight.name)
                    self._steps.describe(weight.name, replace(weight.facts, held=False))
