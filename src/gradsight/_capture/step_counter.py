"""Numbers each optimizer's steps, and tells whether the next may be recorded."""

from collections.abc import MutableMapping
from dataclasses import dataclass
from typing import Any

from gradsight._core.identity import IdentityMap
from gradsight._core.observer import Draft, Observer, StepHint
from gradsight._core.patterns import unique

IDLE_AFTER = 256  # steps of other optimizers, after which one is not expected to step again


@dataclass(eq=False)
class _Count:
    last_active: float  # the steps that all optimizers had taken by then
    name: str | None = None  # None before its first step
    step: int = 0  # the number that its next step will have
    first: int | None = None  # the step at which it began or was restored, once that has ended
    hint: StepHint | None = None


class StepCounter:
    """Counts the steps of each optimizer.

    An optimizer is any object, which is not kept alive, or else a string that stands for one.
    """

    def __init__(self, observer: Observer) -> None:
        self.is_due = True  # whether the next step may be wanted, whoever takes it
        self.total = 0  # the steps of all optimizers so far
        self._observer = observer
        self._by_object: IdentityMap[_Count] = IdentityMap()
        self._by_string: dict[str, _Count] = {}

    def expect(self, optimizer: object, is_certain: bool = False) -> None:
        """Stay due for its first step: for `IDLE_AFTER` steps, or for good if it is certain."""
        last_active = float("inf") if is_certain else self.total
        self._counts(optimizer).setdefault(optimizer, _Count(last_active))
        self.look_ahead()

    def forget(self, optimizer: object) -> None:
        self._counts(optimizer).pop(optimizer, None)

    def name_of(self, optimizer: object) -> str | None:
        """None until its steps are counted."""
        count = self._counts(optimizer).get(optimizer)
        return count.name if count else None

    def start(self, optimizer: object, name: str, own_count: int | StepHint | None) -> None:
        """Start counting, or catch up with an optimizer whose checkpoint was restored."""
        count = self._counts(optimizer).setdefault(optimizer, _Count(self.total))
        start_step = self._observer.start_step
        if count.name is None:
            count.name, count.step = unique(name, self._observer.optimizers), start_step or 0
            self._observer.optimizers.append(count.name)
        if isinstance(own_count, StepHint):
            count.hint = own_count
        elif start_step is None and own_count and own_count > count.step:
            count.step, count.first = own_count, None

    def wants_step(self, optimizer: object, ahead: int = 0) -> bool:
        """Whether its next step is wanted, or a later one. True while the number is not known."""
        count = self._counts(optimizer).get(optimizer)
        return count is None or self._wants(count, ahead)

    def next_step(self, optimizer: object) -> int:
        return self._counts(optimizer)[optimizer].step

    def has_living(self) -> bool:
        """Whether an optimizer that has taken a step may take another."""
        return any(x.name for x in (*self._by_object.values(), *self._by_string.values()))

    def is_new(self, optimizer: object) -> bool:
        return self._counts(optimizer)[optimizer].first is None

    def settle(self, optimizer: object, draft: Draft | None) -> None:
        """At its first step: if nothing says otherwise, the observer may know it to resume."""
        count = self._counts(optimizer)[optimizer]
        if count.first is None and not count.step and self._observer.start_step is None:
            count.step = self._observer.first_step(count.name or "", draft, count.hint)

    def advance(self, optimizer: object) -> tuple[str, int]:
        """Count a step. Returns the optimizer's name and the step's number."""
        count = self._counts(optimizer)[optimizer]
        count.first = count.step if count.first is None else count.first
        self.total += 1
        count.step, count.last_active = count.step + 1, self.total
        return count.name or "", count.step - 1

    def look_ahead(self) -> None:
        counts = *self._by_object.values(), *self._by_string.values()
        active = [count for count in counts if self.total - count.last_active < IDLE_AFTER]
        self.is_due = not active or any(map(self._wants, active))

    def _wants(self, count: _Count, ahead: int = 0) -> bool:
        first = count.step if count.first is None else count.first
        return not count.name or self._observer.wants_step(count.step + ahead, first)

    def _counts(self, optimizer: object) -> MutableMapping[Any, _Count]:
        return self._by_string if isinstance(optimizer, str) else self._by_object
