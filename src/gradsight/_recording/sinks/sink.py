"""A queue of rows with a thread of its own, so that a slow or broken sink holds up no other."""

import math
import threading
from abc import ABC, abstractmethod

from gradsight._core.guard import signature
from gradsight._store.rows import Entry

INTERVAL = 1.0  # seconds between writes
MOST_QUEUED = 256 * 2**20  # bytes waiting to be written, beyond which steps are dropped
_WAKE_AT = 48 * 2**20


class Sink(ABC):
    """Takes entries at once, and never raises. Ctrl-C cannot land in a write on its thread."""

    loses_rows = False  # whether its problems leave gaps in the run itself
    patience: float | None = None  # the seconds for which the program waits for it

    def __init__(self) -> None:
        self.problems: dict[object, str] = {}  # a warning for each distinct failure
        self._lock = threading.RLock()  # over the queue and the rounds
        self._progress = threading.Condition(self._lock)
        self._queue: list[Entry] = []
        self._queued = 0
        self._rounds_begun, self._rounds_done = 0, 0.0
        self._wake, self._closing, self._ended = (threading.Event() for _ in range(3))
        threading.Thread(target=self._loop, name="gradsight", daemon=True).start()

    @abstractmethod
    def write(self, entries: list[Entry]) -> None:
        """Called about once a second, also with no entries."""

    @abstractmethod
    def note_loss(self, entries: list[Entry], cause: str) -> str:
        """These will never be written. Returns the warning."""

    def finish(self) -> None:  # noqa: B027
        """Called once, after the last entries."""

    def put(self, entry: Entry) -> None:
        with self._lock:
            if self._queued > MOST_QUEUED:
                self.problems.setdefault("slow", self.note_loss([entry], "it is too slow"))
                return
            self._queue.append(entry)
            self._queued += entry.nbytes
        if self._queued > _WAKE_AT:
            self._wake.set()

    def flush(self) -> None:
        """Return when everything put so far is written, or noted as lost."""
        with self._lock:
            begun = self._rounds_begun
            self._wake.set()
            self._progress.wait_for(lambda: self._rounds_done > begun, self.patience)

    def close(self) -> None:
        self._closing.set()
        self._wake.set()
        try:
            has_ended = self._ended.wait(self.patience)
        except BaseException:  # one Ctrl-C does not cost the last rows, but a second gets out
            self._ended.wait(self.patience)
            raise
        if not has_ended:
            self.problems.setdefault("slow", self.note_loss([], "it is too slow"))

    def _round(self) -> None:
        """Write what is queued. A disk may hang, so it is never touched under the lock."""
        with self._lock:
            entries, self._queue, nbytes = self._queue, [], self._queued
            self._rounds_begun += 1
        try:
            self.write(entries)
        except Exception as error:  # noqa: BLE001  # whatever it was, the next round may work
            failure = getattr(error, "errno", None) or signature(error)
            self.problems.setdefault(failure, self.note_loss(entries, str(error)))
        with self._lock:
            self._queued -= nbytes
            self._rounds_done += 1
            self._progress.notify_all()

    def _loop(self) -> None:
        while not self._closing.is_set():
            self._wake.wait(INTERVAL)
            self._wake.clear()
            self._round()
        self._round()
        self.finish()
        with self._lock:
            self._rounds_done = math.inf
            self._progress.notify_all()
        self._ended.set()
