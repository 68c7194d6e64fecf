"""Writes one process's part of a run, off the training thread."""

import concurrent.futures.thread  # noqa: F401  # pyarrow imports it on first use: too late at exit
import copy
import hashlib
import queue
import threading
from collections.abc import Callable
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

DiskError = (OSError, pa.ArrowException)


class Writer:
    """Takes entries at once and never raises for the disk: it notes a gap and sets `problem`."""

    def __init__(
        self,
        run: Path,
        description: Description,
        launch: Launch,
    ) -> None:
        self.run = run
        self.problem: str | None = None
        self.mirror: Callable[[pa.Table], None] | None = None
        self._description = description
        description.started = datetime.now(UTC).isoformat(timespec="seconds")
        self._changed = False
        self.source = self._begin(run, launch)

        self._lock = threading.Lock()  # over the queue and the description
        self._writing = threading.Lock()
        self._queue: list[Entry] = []
        self._queued = 0
        self._batches = 0
        self._closing = threading.Event()
        self._wake = threading.Event()
        self._to_merge: queue.SimpleQueue[tuple[Chunk, int, int] | None] = queue.SimpleQueue()
        # Merges have their own thread, so that a long one does not hold back the newest rows.
        self._threads = [
            threading.Thread(target=loop, name="gradsight", daemon=True)
            for loop in (self._write_loop, self._merge_loop)
        ]
        for thread in self._threads:
            thread.start()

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
                self._lose([entry], "it is too slow")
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
        with self._writing:
            with self._lock:
                entries, self._queue = self._queue, []
                nbytes, changed, self._changed = self._queued, self._changed, False
                stale = changed or not self.source.description(self.run).exists()
                description = copy.deepcopy(self._description) if stale else None
            try:
                if description:
                    _write_description(self.run, self.source, description)
                if entries:
                    self._write(entries)
            except DiskError as error:
                with self._lock:
                    self._lose(entries, str(error))
            finally:
                with self._lock:
                    self._queued -= nbytes

    def close(self) -> None:
        self._closing.set()
        self._wake.set()
        self._threads[0].join()
        self.flush()
        self.amend(lambda description: setattr(description, "closed", True))
        self.flush()
        self._to_merge.put(None)
        self._threads[1].join()

    def _write(self, entries: list[Entry]) -> None:
        for entry in entries:
            self._write_tensors(entry)
        chunk = Chunk(self.source, self._batches, self._batches)
        table = rows.to_table(chunk, entries)
        with layout.publishing(chunk.path(self.run)) as temporary:
            rows.write_table(table, temporary)
        self._batches += 1
        self._to_merge.put((chunk, len(table), table.nbytes))
        if self.mirror:
            try:
                self.mirror(table)
            except OSError as error:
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

    def _lose(self, entries: list[Entry], cause: str) -> None:
        self.problem = self.problem or f"cannot write to '{self.run}' ({cause})"
        self._changed = True
        gaps = self._description.gaps
        for step in (entry.step for entry in entries):
            if gaps and gaps[-1][0] <= step <= gaps[-1][1] + 1:
                gaps[-1][1] = max(gaps[-1][1], step)
            else:
                gaps.append([step, step])

    def _write_loop(self) -> None:
        while not self._closing.is_set():
            self._wake.wait(INTERVAL)
            self._wake.clear()
            self.flush()

    def _merge_loop(self) -> None:
        written = self._to_merge.get()
        merger = merging.Merger(self.run, self._closing)  # the run is final once it has a file
        # A merge that fails loses nothing: the small files stay, and read as before.
        while written:
            with suppress(*DiskError):
                merger.add(*written)
            written = self._to_merge.get()
        with suppress(*DiskError):
            merger.finish()


def _write_description(run: Path, source: Source, description: Description) -> None:
    if not (run / layout.MARKER).exists():
        layout.write_json(run / layout.MARKER, {"format": layout.FORMAT})
    layout.write_json(source.description(run), asdict(description))
