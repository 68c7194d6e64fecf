"""Writes one process's part of a run, off the training thread."""

import concurrent.futures.thread  # noqa: F401  # pyarrow imports it on first use: too late at exit
import copy
import hashlib
import queue
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pyarrow as pa

from gradsight._core.errors import GradsightError
from gradsight._core.launch import Launch
from gradsight._store import attempts, latest_neurons, layout, merging, rows
from gradsight._store.description import Description
from gradsight._store.layout import Chunk, Source
from gradsight._store.remote import is_remote, located
from gradsight._store.rows import Entry
from .neuron_budget import NeuronBudget
from .sink import Sink
from .upload import local_copy_for

_NEURON_INTERVAL = 30  # seconds between writes of the latest neurons, which may take megabytes


class ParquetSink(Sink):
    """The run itself. Steps that cannot be written are noted as gaps in its description."""

    loses_rows = True

    def __init__(
        self, run: Path, description: Description, launch: Launch, thins: bool = False
    ) -> None:
        """`thins` keeps to the budget for neurons. For a URL, `run` is the local copy."""
        self.url = run if is_remote(run) else None
        self.run = run = local_copy_for(run) if self.url else run
        self.merge_problem = ""
        self._budget = NeuronBudget() if thins else None
        self._latest_due = 0.0  # the time at which the latest neurons may be written again
        self._description, self._changed = description, False
        description.started = datetime.now(UTC).isoformat(timespec="seconds")
        self.source = self._begin(run, launch)
        self._writing = threading.Lock()
        self._batches = 0
        self._oldest = 0  # the first batch that should be on disk
        self._spans: dict[str, tuple[int, int]] = {}  # the steps written since, by optimizer
        self._to_merge: queue.SimpleQueue[tuple[Chunk, int, int] | None] = queue.SimpleQueue()
        # Merges have their own thread, so that a long one does not hold back the newest rows.
        self._merging = threading.Thread(target=self._merge_loop, name="gradsight", daemon=True)
        super().__init__()
        self._merging.start()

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
            shared = located(self.url) if self.url else run
            if (shared / layout.MARKER).exists():
                layout.require_run(shared)
            source = attempts.source_for(shared, launch, None if self.url else own)
            _write_description(run, source, part)
            for chunk in layout.chunks(run)[1]:  # left by a crash in the middle of a merge
                if chunk.source.attempt < source.attempt:
                    merging.remove(run, chunk)
        except OSError as error:
            raise GradsightError(
                f"Cannot write a run into '{run}' ({error}). Choose another dir."
            ) from None
        return source

    def amend(self, change: Callable[[Description], object]) -> None:
        """Change the description. It reaches the disk before any row put after this."""
        with self._lock:
            change(self._description)
            self._changed = True

    def write(self, entries: list[Entry]) -> None:
        with self._lock:
            changed, self._changed = self._changed, False
        with self._writing:
            self._describe(changed)
            if entries:
                self._write(entries)
            self._write_latest_neurons()

    def flush(self) -> None:
        super().flush()
        if self._budget and self._budget.has_news:
            self._latest_due = 0.0
            super().flush()

    def note_loss(self, entries: list[Entry], cause: str) -> str:
        return self._note_gaps([(entry.step, entry.step) for entry in entries], cause)

    def finish(self) -> None:
        self.amend(lambda description: vars(description).update(closed=True, batches=self._batches))
        self._latest_due = 0.0
        self._round()
        self._to_merge.put(None)
        self._merging.join()

    def _describe(self, changed: bool) -> None:
        """Write the description if it changed or vanished. Rows that vanished too become a gap."""
        vanished = not self.source.description(self.run).exists()
        if changed or vanished:
            with self._lock:
                description = copy.deepcopy(self._description)
            _write_description(self.run, self.source, description)
        # Only now, since a folder that cannot be written may come back with all that it had.
        if vanished and self._spans:
            oldest = Chunk(self.source, self._oldest, self._oldest)
            if not any(chunk.holds(oldest) for chunk in layout.chunks(self.run)[0]):
                cause = "it vanished, with the steps written so far"
                self.problems[cause] = self._note_gaps(self._spans.values(), cause)
                self._oldest, self._spans = self._batches, {}
                self._describe(changed=True)

    def _write(self, entries: list[Entry]) -> None:
        chunk = Chunk(self.source, self._batches, self._batches)
        try:
            for entry in entries:
                self._write_tensors(entry)
            table = rows.to_table(chunk, entries)
            table = self._budget.thinned(table) if self._budget else table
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

    def _write_latest_neurons(self) -> None:
        if self._budget and self._budget.has_news and time.monotonic() >= self._latest_due:
            self._latest_due, self._budget.has_news = time.monotonic() + _NEURON_INTERVAL, False
            latest = pa.concat_tables(self._budget.latest.values())
            try:
                latest_neurons.write(self.run, self.source, self._batches, latest)
            except OSError as error:  # the steps' own rows are safe, so this is no gap
                self.problems.setdefault("neurons", f"cannot write the latest neurons ({error}).")

    def _write_tensors(self, entry: Entry) -> None:
        for record in entry.records:
            if record.whole is not None:
                # A hash, since a name may hold anything, `..` included.
                series = hashlib.sha256(repr((entry.optimizer, record.name)).encode()).hexdigest()
                record.tensor_file = f"{self.source}_{entry.step}_{record.kind}_{series[:12]}.npy"
                path = self.run / layout.TENSORS / record.tensor_file
                with layout.publishing(path) as temporary, temporary.open("wb") as file:
                    np.save(file, record.whole, allow_pickle=False)

    def _note_gaps(self, spans: Iterable[tuple[int, int]], cause: str) -> str:
        self.amend(lambda description: description.add_gaps(spans))
        return (
            f"cannot write to '{self.run}' ({cause}). Training goes on, the run notes the steps "
            "that it lacks, and recording resumes when it can. Free some space, or record less "
            "with every=."
        )

    def _merge_loop(self) -> None:
        written = self._to_merge.get()
        merger = merging.Merger(self.run, self._closing)  # the run is final once it has a file
        while written:
            self._try_merging(merger.add, *written)
            written = self._to_merge.get()
        self._try_merging(merger.finish)

    def _try_merging(self, merge: Callable[..., None], *args: object) -> None:
        try:
            merge(*args)
        except Exception as error:  # noqa: BLE001  # the small files stay, and read as before
            self.merge_problem = self.merge_problem or str(error)


def _write_description(run: Path, source: Source, description: Description) -> None:
    if not (run / layout.MARKER).exists():
        layout.write_json(run / layout.MARKER, {"format": layout.FORMAT})
    layout.write_json(source.description(run), asdict(description))
