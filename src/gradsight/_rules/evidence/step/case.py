"""What the rules are given to judge."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from contextlib import ExitStack
from functools import cached_property

import numpy as np

from gradsight._core.budget import Budget, OverBudget
from gradsight._core.errors import counted
from gradsight._core.facts import Facts, OptimizerFacts, optimizer_key
from gradsight._core.ops import Float64Step, OpGraph
from gradsight._core.snapshot import Snapshot
from gradsight._core.tensors import Array
from .dataflow import Dataflow

# A warm-up from 0 costs one step and each zero-initialised layer in a row another. Old momentum
# loses half its speed in seven. Only a suspicion that lasts makes us take so many.
_PATIENCE = 8

ONE_STEP = "the step cannot be run again"
IF_MEANT = "If that is meant, name the weights in frozen=."


class Case(ExitStack):
    """One optimizer's step, with its ops. Use it in a `with` block."""

    def __init__(
        self,
        first: Snapshot,
        frozen: Set[str],
        take_next: Callable[[], Snapshot | None],
        budget: Budget | None = None,
    ) -> None:
        super().__init__()
        assert first.ops
        self.first = first
        self.ops: OpGraph = first.ops.outline or first.ops
        self.facts, self.wording = Facts(first.facts), first.ops.traits.wording
        self.optimizer_facts = self.facts.of(optimizer_key(first.optimizer), OptimizerFacts)
        self.frozen = frozen  # weights that the user means not to train
        self.unchecked: list[str] = []
        self.budget = budget or Budget()
        self._steps, self._take_next = [first], take_next
        self._is_cut_short = False  # the budget allows no further step

    def step(self, later: int) -> Snapshot | None:
        """The step that many after the first, on the same arguments, with its ops too.

        Each is taken when first asked for. None if the step cannot be run again.
        """
        try:
            while len(self._steps) <= later and not self._is_cut_short:
                if not (snapshot := self._take_next()):
                    break
                self._steps.append(snapshot)
        except OverBudget as lack:
            self._is_cut_short = True
            self.skip(
                "all", f"what would show after {counted(len(self._steps), 'step')}, as {lack}"
            )
        return self._steps[later] if later < len(self._steps) else None

    def lasting(
        self, names: Iterable[str], holds: Callable[[Snapshot, str], bool]
    ) -> tuple[list[str], list[Snapshot]]:
        """The weights of which something holds at every step, and the steps that were looked at.

        Many healthy models look ill at their first.
        """
        left, steps = list(names), list[Snapshot]()
        while left and len(steps) < _PATIENCE and (step := self.step(len(steps))):
            left = [name for name in left if is_kept(step, name) and holds(step, name)]
            steps.append(step)
        # A few steps prove no more than one, which the rules know to be wary of.
        return left, steps[:1] if self._is_cut_short and len(steps) < _PATIENCE else steps

    def trained(self) -> list[str]:
        """The weights that the step has a gradient for and is meant to train, in forward order."""
        weights = self.ops.weights
        names = (name for name in self.first.names("weight_grad") if name in weights)
        return [name for name in names if weights[name].is_held and name not in self.frozen]

    def trained_and_kept(self) -> list[str]:
        return [name for name in self.trained() if is_kept(self.first, name)]

    def not_excused(self) -> list[str]:
        """The weights that are neither frozen nor trained by another optimizer."""
        weights = self.ops.weights.items()
        return [name for name, w in weights if name not in self.frozen and not w.is_held_elsewhere]

    def expected_to_train(self) -> list[str]:
        """`not_excused`, less the models that this optimizer leaves alone as a whole."""
        weights = self.ops.weights
        models = {None, *(weight.model for weight in weights.values() if weight.is_held)}
        return [name for name in self.not_excused() if weights[name].model in models]

    def mirror_the_trained(self, names: Sequence[str]) -> bool:
        """Whether the weights have the trained ones' shapes, as a target network's do."""
        return len(names) > 1 and self.shapes_of(names) == self.shapes_of(self.trained())

    def shapes_of(self, names: Iterable[str]) -> Counter[object]:
        return Counter(self.ops.specs[name].shape for name in names)

    @cached_property
    def flow(self) -> Dataflow:
        return Dataflow(self.ops)

    @cached_property
    def float64(self) -> Float64Step:
        """The first step in float64. If this raises, the rule is listed as unchecked."""
        self.budget.require_time()
        if self.float64_size > self.budget.memory_left:
            raise OverBudget(f"it takes the step in float64, and {self.budget.lack_of_memory}")
        return _Timed(self.enter_context(self.ops.in_float64(self.ops)), self.budget)

    @cached_property
    def float64_size(self) -> int:
        """The bytes of the forward pass's results, which its backward pass keeps."""
        ops = self.ops
        made = (x for x in ops.forward if ops.producers[x].role not in ("copy", "move", "weight"))
        return 8 * sum(ops.values[x].size for x in made if x in ops.values)

    def skip(self, code: str, reason: str) -> None:
        """Say what a rule could not check, and why."""
        self.unchecked.append(f"{code}: {reason}")


class _Timed:
    """A float64 step that stops when the budget's time is up."""

    def __init__(self, step: Float64Step, budget: Budget) -> None:
        self._step, self._budget = step, budget
        self.coarse, self.stopping = step.coarse, step.stopping

    def evaluate(self, wanted: Sequence[str], given: Mapping[str, Array]) -> dict[str, Array]:
        self._budget.require_time()
        found = self._step.evaluate(wanted, given)
        self.coarse = self._step.coarse
        return found


def span(steps: list[Snapshot]) -> str:
    """A phrase that says in how many steps something was seen."""
    return f"in each of {len(steps)} steps" if len(steps) > 1 else "in the one step that was seen"


def is_zero(step: Snapshot, name: str, kind: str) -> bool:
    if step._is_summarised(name, kind):
        moments = step.summary(name, kind).moments
        return bool(moments.is_finite and moments.zeros == moments.finite)
    return (name, kind) in step and not step[name, kind].any()


def is_kept(step: Snapshot, weight: str) -> bool:
    """Whether its values, gradient and update all fitted in memory."""
    return not any(step._is_summarised(weight, x) for x in ("weight", "weight_grad", "update"))


def l2_norm(values: Array) -> float:
    return float(np.linalg.norm(values.astype(np.float64, copy=False).ravel()))
