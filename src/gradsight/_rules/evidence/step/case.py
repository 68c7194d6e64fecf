"""What the rules are given to judge."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence, Set
from contextlib import ExitStack
from functools import cached_property

import numpy as np

from gradsight._core.facts import Facts, OptimizerFacts, optimizer_key
from gradsight._core.ops import Float64Step, OpGraph
from gradsight._core.snapshot import Snapshot
from gradsight._core.tensors import Array

# A warm-up from 0 costs one step and each zero-initialised layer in a row another. Old momentum
# loses half its speed in seven. Only a suspicion that lasts makes us take so many.
_PATIENCE = 8

ONE_STEP = "the step cannot be run again"
IF_MEANT = "If that is meant, name the weights in frozen=."


class Case(ExitStack):
    """One optimizer's step, with its ops. Use it in a `with` block."""

    def __init__(
        self, first: Snapshot, frozen: Set[str], take_next: Callable[[], Snapshot | None]
    ) -> None:
        super().__init__()
        assert first.ops
        self.first = first
        self.ops: OpGraph = first.ops.outline or first.ops
        self.facts, self.wording = Facts(first.facts), first.ops.traits.wording
        self.optimizer_facts = self.facts.of(optimizer_key(first.optimizer), OptimizerFacts)
        self.frozen = frozen  # weights that the user means not to train
        self.unchecked: list[str] = []
        self._steps, self._take_next = [first], take_next

    def step(self, later: int) -> Snapshot | None:
        """The step that many after the first, on the same arguments, with its ops too.

        Each is taken when first asked for. None if the step cannot be run again.
        """
        while len(self._steps) <= later and (snapshot := self._take_next()):
            self._steps.append(snapshot)
        return self._steps[later] if later < len(self._steps) else None

    def lasting(
        self, names: Iterable[str], holds: Callable[[Snapshot, str], bool]
    ) -> tuple[list[str], list[Snapshot]]:
        """The weights of which something holds at every step, and the steps that were looked at.

        Many healthy models look ill at their first.
        """
        left, steps = list(names), list[Snapshot]()
        while left and len(steps) < _PATIENCE and (step := self.step(len(steps))):
            left = [name for name in left if holds(step, name)]
            steps.append(step)
        return left, steps

    def trained(self) -> list[str]:
        """The weights that the step has a gradient for and is meant to train, in forward order."""
        weights = self.ops.weights
        names = (name for name in self.first.names("weight_grad") if name in weights)
        return [name for name in names if weights[name].is_held and name not in self.frozen]

    def not_excused(self) -> list[str]:
        weights = self.ops.weights.items()
        return [name for name, w in weights if name not in self.frozen and not w.is_held_elsewhere]

    def expected_to_train(self) -> list[str]:
        """A model that is left alone as a whole is another step's."""
        weights = self.ops.weights
        models = {None, *(weight.model for weight in weights.values() if weight.is_held)}
        return [name for name in self.not_excused() if weights[name].model in models]

    def mirror_the_trained(self, names: Sequence[str]) -> bool:
        return len(names) > 1 and self.shapes_of(names) == self.shapes_of(self.trained())

    def shapes_of(self, names: Iterable[str]) -> Counter[object]:
        return Counter(self.ops.specs[name].shape for name in names)

    @cached_property
    def float64(self) -> Float64Step:
        """Of the first step. If this raises a GradsightError, the rule is listed as unchecked."""
        return self.enter_context(self.ops.in_float64(self.ops))

    def skip(self, code: str, reason: str) -> None:
        """Say what a rule could not check, and why."""
        self.unchecked.append(f"{code}: {reason}")


def span(steps: list[Snapshot]) -> str:
    return f"in each of {len(steps)} steps" if len(steps) > 1 else "in the one step that was seen"


def is_zero(step: Snapshot, name: str, kind: str) -> bool:
    return (name, kind) in step and not step[name, kind].any()


def l2_norm(values: Array) -> float:
    return float(np.linalg.norm(values.astype(np.float64, copy=False).ravel()))
