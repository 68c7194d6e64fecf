"""The time and the memory that a check may take."""

import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from numbers import Real

from .errors import GradsightError

DEFAULT_SECONDS, DEFAULT_BYTES = 90.0, 4e9
_QUIET_SECONDS = 5  # between two lines of progress, and before the first

MORE_TIME = "Raise it with time_budget= or --time-budget."
MORE_MEMORY = "Raise it with memory_budget= or --memory-budget, or use a smaller batch."


class OverBudget(GradsightError):
    """Some work was left out. The message says why, and how to have it done."""


class Budget:
    """Limits on a check's time and memory. Costly work asks before each piece.

    The time is that of the rules, and counts from `start`.
    """

    def __init__(self, seconds: float = DEFAULT_SECONDS, memory: float = DEFAULT_BYTES) -> None:
        for name, given, example in (
            ("time_budget", seconds, "seconds, as in 600"),
            ("memory_budget", memory, "bytes, as in 16e9"),
        ):
            if isinstance(given, bool) or not isinstance(given, Real) or not float(given) > 0:
                raise GradsightError(
                    f"{name}= takes a positive number of {example}, not {given!r}."
                )
        self.seconds, self.memory = seconds, memory
        self.memory_used: Callable[[], float] = lambda: 0
        self.task = "taking the step op by op"
        self._began = self._shown = time.monotonic()
        self._end = math.inf

    def start(self) -> None:
        self._end = time.monotonic() + self.seconds

    @property
    def has_started(self) -> bool:
        return self._end < math.inf

    @property
    def memory_left(self) -> float:
        return self.memory - self.memory_used()

    @property
    def seconds_left(self) -> float:
        return self._end - time.monotonic()

    @contextmanager
    def half_of_the_time(self) -> Iterator[None]:
        """Allow the block half of the time that is left, so that later work gets its turn."""
        end, self._end = self._end, time.monotonic() + self.seconds_left / 2
        try:
            yield
        finally:
            self._end = end

    def require_time(self) -> None:
        self.show_progress()
        if self.seconds_left <= 0:
            raise OverBudget(self.lack_of_time)

    @property
    def lack_of_time(self) -> str:
        return f"the budget of {self.seconds:g} s has no time for it. {MORE_TIME}"

    @property
    def lack_of_memory(self) -> str:
        return f"the budget of {self.memory / 1e9:.3g} GB has no room for it. {MORE_MEMORY}"

    def show_progress(self) -> None:
        if (now := time.monotonic()) - self._shown > _QUIET_SECONDS:
            self._shown = now
            print(f"gradsight: {self.task} ({now - self._began:.0f} s so far)", file=sys.stderr)
