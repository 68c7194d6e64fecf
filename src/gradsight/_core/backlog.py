"""Reports that wait for numbers from a device, and those that must not overtake them."""

import time
from collections import deque
from collections.abc import Callable

PATIENCE = 1.0  # seconds


class Backlog:
    """It has no thread: a call to CUDA from one would break the capture of a graph in another."""

    def __init__(self) -> None:
        self._reports: deque[tuple[Callable[[], None], Callable[[], bool], float]] = deque()

    def add(self, report: Callable[[], None], is_ready: Callable[[], bool] | None = None) -> None:
        """Queue a report. Make those that are ready or overdue, in order."""
        now = time.monotonic()
        self._reports.append((report, is_ready or (lambda: True), now + PATIENCE))
        while self._reports:
            _, is_first_ready, due = self._reports[0]
            if now < due and not is_first_ready():
                return
            self._reports.popleft()[0]()

    def clear(self) -> None:
        """Make every report, waiting where need be."""
        while self._reports:
            self._reports.popleft()[0]()
