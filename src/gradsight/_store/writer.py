"""Writes one process's part of a run, off the training thread."""

import concurrent.futures.thread  # noqa: F401  # pyarrow imports it on first use: too late at exit
import copy
import hashlib
import math
import queue
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pyarrow as pa

from gradsight._core.errors import GradsightError
from gradsight._core.launch import Launch
from gradsight._store import attempts, layout, merging, rows
from gradsight._store.description import Description
from gradsight._store.layout import Chunk, Source
from gradsight._store.rows import Entry

INTERVAL = 1.0  # seconds between files
MOST_QUEUED = 256 * 2**20  # bytes waiting for the disk, beyond which steps are dropped
_WAKE_AT = 16 * 2**20


class Writer:
    """Takes entries at once and never raises for the disk: it notes a gap and sets `problem`.

    Only its own threads write rows, so that Ctrl-C cannot land in the middle of a write.
    """

    def __init__(
        self,
        run: Path,
        description: Description,
        launch: Launch,
    ) -> None:
        self.run = run
        self.problem: str | None = None
        self.merge_problem: str | None = None
        self.mirror: Callable[[pa.Table], None] | None = None
        self._description = description
        description.started = datetime.now(UTC).isoformat(timespec="seconds")
        self._changed = False
        self.source = self._begin(run, launch)

        self._lock = threading.RLock()  # over the queue, the description and the rounds
        self._progress = threading.Condition(self._lock)
        self._writing = threading.Lock()
        self._queue: list[Entry] = []
        self._queued = 0
        self._batches = 0
        self._rounds_begun, self._rounds_done = 0, 0.0
        self._oldest = 0  # the first batch that should be on disk
        self._spans: dict[str, tuple[int, int]] = {}  # the steps written since, by optimizer
        self._ended = threading.Event()
        self._closing = threading.Event()
        self._wake = threading.Event()
        self._to_merge: queue.SimpleQueue[tuple[Chunk, int, int] | None] = queue.SimpleQueue()
        # Merges have their own thread, so that a long one does not hold back the newest rows.
        for loop in (self._write_loop, self._merge_loop):
            threading.Thread(target=loop, name="gradsight", daemon=True).start()

    def move(self, run: Path, launch: Launch) -> None:
        """Before the first row: look again for this rank's place, and leave one that was wrong."""
        with self._writing, self._lock:
            before = self.run, self.source
            self.source = self._begin(run, launch, self.source if run == self.run else None)
            self.run = run
            if before != (self.run, self.source):
                attempts.withdraw(*before)

    def _begin(self, run: Path, launch: Launch, own: Source | None = None) -> Source:
        part = self._description
        part.world_size, part.job, part.restart = launch.world_size, launch.job, launch.restart
        try:
            if (run / layout.MARKER).exists():
                layout.require_run(run)
            source = attempts.source_for(run, launch, own)
            _write_description(run, source, part)
            for chunk in layout.chunks(run)[1]:  # left by a crash in the middle of a merge
                if chunk.source.attempt < source.attempt:
                    merging.remove(run, chunk)
        except OSError as error:
            raise GradsightError(
                f"Cannot write a run into '{run}' ({error}). Choose another dir."
            ) from None
        return source

    def put(self, entry: Entry) -> None:
        nbytes = 500 + sum(record.nbytes for record in entry.records)
        with self._lock:
            if self._queued > MOST_QUEUED:
                self._lose([(entry.step, entry.step)], "it is too slow")
                return
            self._queue.append(entry)
            self._queued += nbytes
        if self._queued > _WAKE_AT:
            self._wake.set()

    def amend(self, change: Callable[[Description], object]) -> None:
        """Change the description. It reaches the disk before any row put after this."""
        with self._lock:
            change(self._description)
            self._changed = True

    def flush(self) -> None:
        """Return when everything put so far is on disk, or noted as lost."""
        with self._lock:
            begun = self._rounds_begun
            self._wake.set()
            self._progress.wait_for(lambda: self._rounds_done > begun)

    def close(self) -> None:
        self._closing.set()
        self._wake.set()
        try:
            self._ended.wait()
        finally:
            self._ended.wait()  # one Ctrl-C does not cost the last rows, but a second gets out

    def _round(self) -> None:
        """Write what is queued. The disk may hang, so it is never touched under the lock."""
        with self._lock:
            entries, self._queue = self._queue, []
            nbytes, changed, self._changed = self._queued, self._changed, False
            self._rounds_begun += 1
        try:
            with self._writing:
                self._describe(changed)
                if entries:
                    self._write(entries)
        except Exception as error:  # noqa: BLE001  # whatever it was, the next round may work
            self._lose([(entry.step, entry.step) for entry in entries], str(error))
        with self._lock:
            self._queued -= nbytes
            self._rounds_done += 1
            self._progress.notify_all()

    def _describe(self, changed: bool) -> None:
        vanished = not self.source.description(self.run).exists()
        if changed or vanished:
            with self._lock:
                description = copy.deepcopy(self._description)
            _write_description(self.run, self.source, description)
        # Only now, since a folder that cannot be written may come back with all that it had.
        if vanished and self._spans:
            oldest = Chunk(self.source, self._oldest, self._oldest)
            if not any(chunk.holds(oldest) for chunk in layout.chunks(self.run)[0]):
                self._lose(self._spans.values(), "it vanished, with the steps written so far")
                self._oldest, self._spans = self._batches, {}
                self._describe(changed=True)

    def _write(self, entries: list[Entry]) -> None:
        chunk = Chunk(self.source, self._batches, self._batches)
        try:
            for entry in entries:
                self._write_tensors(entry)
            table = rows.to_table(chunk, entries)
            with layout.publishing(chunk.path(self.run)) as temporary:
                rows.write_table(table, temporary)
        except Exception:
            for file in filter(None, (r.tensor_file for e in entries for r in e.records)):
                with suppress(OSError):  # no row names it, and it would keep a full disk full
                    (self.run / layout.TENSORS / file).unlink()
            raise
        self._batches += 1
        for entry in entries:
            first, _ = self._spans.get(entry.optimizer, (entry.step, entry.step))
            self._spans[entry.optimizer] = first, entry.step
        self._to_merge.put((chunk, len(table), table.nbytes))
        if self.mirror:
            try:
                self.mirror(table)
            except Exception as error:  # noqa: BLE001  # the rows are safe, so this is no gap
                self.problem = self.problem or f"cannot write event files ({error})"

    def _write_tensors(self, entry: Entry) -> None:
        for record in entry.records:
            if record.whole is not None:
                # A hash, since a name may hold anything, `..` included.
                series = hashlib.sha256(repr((entry.optimizer, record.name)).encode()).hexdigest()
                record.tensor_file = f"{self.source}_{entry.step}_{record.kind}_{series[:12]}.npy"
                path = self.run / layout.TENSORS / record.tensor_file
                with layout.publishing(path) as temporary, temporary.open("wb") as file:
                    np.save(file, record.whole, allow_pickle=False)

    def _lose(self, spans: Iterable[tuple[int, int]], cause: str) -> None:
        self.problem = self.problem or f"cannot write to '{self.run}' ({cause})"
        self.amend(lambda description: description.add_gaps(spans))

    def _write_loop(self) -> None:
        while not self._closing.is_set():
            self._wake.wait(INTERVAL)
            self._wake.clear()
            self._round()
        self._round()
        self.amend(lambda description: setattr(description, "closed", True))
        self._round()
        with self._lock:
            self._rounds_done = math.inf
            self._progress.notify_all()
        self._to_merge.put(None)

    def _merge_loop(self) -> None:
        written = self._to_merge.get()
        merger = merging.Merger(self.run, self._closing)  # the run is final once it has a file
        while written:
            self._try_merging(merger.add, *written)
            written = self._to_merge.get()
        self._try_merging(merger.finish)
        self._ended.set()

    def _try_merging(self, merge: Callable[..., None], *args: object) -> None:
        try:
            merge(*args)
        except Exception as error:  # noqa: BLE001  # the small files stay, and read as before
            self.merge_problem = self.merge_problem or str(error)


def _write_description(run: Path, source: Source, description: Description) -> None:
    if not (run / layout.MARKER).exists():
        layout.write_json(run / layout.MARKER, {"format": layout.FORMAT})
    layout.write_json(source.description(run), asdict(description))
