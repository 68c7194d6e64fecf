"""What the rules are given to judge."""

from collections.abc import Callable, Set
from contextlib import ExitStack
from functools import cached_property

from gradsight._core.facts import Facts
from gradsight._core.ops import Float64Step, OpGraph
from gradsight._core.snapshot import Snapshot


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

    @cached_property
    def float64(self) -> Float64Step:
        """Of the first step. If this raises a GradsightError, the rule is listed as unchecked."""
        return self.enter_context(self.ops.in_float64(self.ops))

    def skip(self, code: str, reason: str) -> None:
        """Say what a rule could not check, and why."""
        self.unchecked.append(f"{code}: {reason}")
