"""What the page may ask about one run."""

import hashlib
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Generic, TypeVar

import pyarrow.compute as pc

from gradsight._adapters.stored_facts import read_facts
from gradsight._core.errors import GradsightError, listing, nearest
from gradsight._rules.judge_run import report_on
from gradsight._store import incidents, layout
from gradsight._store.layers import homes_of, layers
from gradsight._store.reader import Reader
from gradsight._store.remote import RemotePath
from gradsight._store.rows import SCALAR, STEP
from .comparison import Compared
from .fates import Fates
from .layer import Layers
from .overview import METRICS, overview
from .points import Answer, Detail

T = TypeVar("T")


class NotFound(GradsightError):
    """A question about something that the run does not have."""


class _Latest(Generic[T]):
    """A cache of one answer. Threads that ask the same at once share the work."""

    def __init__(self) -> None:
        self._known: tuple[object, T] | None = None
        self._lock = threading.Lock()

    def get(self, question: object, answer: Callable[[], T]) -> T:
        with self._lock:
            if self._known is None or self._known[0] != question:
                self._known = question, answer()
            return self._known[1]


class Answers:
    def __init__(self, reader: Reader, name: str) -> None:
        self.name, self._reader = name, reader
        self._readers: dict[str, Reader] = {}  # kept, since each remembers its files' footers
        self._summary, self._overview, self._findings = (_Latest[Answer]() for _ in range(3))
        self._fates, self._compared = _Latest[Fates](), _Latest[Compared]()

    def version(self) -> str:
        """A hash that changes with new rows or a new description, but not with a merge."""
        run = self._reader.run
        ends = {chunk.source: chunk.last for chunk in layout.chunks(run)[0]}
        digest = hashlib.sha256(ascii((ends, layout.incidents(run))).encode())
        for source in layout.sources(run):
            with suppress(OSError):  # the reader tells of that
                digest.update(source.description(run).read_bytes())
        return digest.hexdigest()[:16]

    def idle_seconds(self) -> float | None:
        """The time since the last write, which is all that tells a live run from a killed one."""
        times = []
        for folder in (layout.RECORDS, layout.ATTEMPTS):
            for file in (self._reader.run / folder).glob("attempt-*"):
                with suppress(OSError):  # merged since the listing
                    times.append(
                        file.modified() if isinstance(file, RemotePath) else file.stat().st_mtime
                    )
        return round(max(time.time() - max(times), 0), 1) if times else None

    def optimizers(self) -> list[str]:
        only = self._reader.optimizer
        return [only] if only else list(self._reader.description().first_steps)

    def summary(self) -> Answer:
        version = self.version()
        return self._summary.get(version, lambda: self._summarize(version))

    def findings(self) -> Answer:
        return self._findings.get(self.version(), self._judge)

    def overview(self, optimizer: str | None, steps: range, detail: Detail) -> Answer:
        if optimizer is None and not self.optimizers():
            heat: Answer = {metric: [] for metric in METRICS}
            return {"first": [], "last": [], "layers": [], "heat": heat, "scalars": {}}
        reader = self._reader_of(optimizer)
        question = self.version(), reader.optimizer, steps, detail
        return self._overview.get(question, lambda: overview(reader, steps, detail))

    def layers(
        self, optimizer: str | None, names: Sequence[str], steps: range, detail: Detail
    ) -> Layers:
        known = layers(self._reader.description())
        for name in names:
            if name not in known:
                raise NotFound(f"The run has no layer {name!r}. {nearest(name, list(known))}")
        members = {name: known[name] for name in names}
        reader = self._reader_of(optimizer)
        question = self.version(), reader.optimizer, list(names)
        fates = self._fates.get(question, lambda: Fates(reader, members))
        return Layers(reader, members, steps, detail, fates)

    def comparison(
        self, other: "Answers", optimizer: str | None, steps: range, detail: Detail
    ) -> Answer:
        """Compare with the other run's optimizer of the same name, or else with its first."""
        reader = self._reader_of(optimizer)
        partner = other._reader_of(
            reader.optimizer if reader.optimizer in other.optimizers() else None
        )
        question = self.version(), other.name, other.version(), reader.optimizer
        try:
            compared = self._compared.get(question, lambda: Compared(reader, partner))
            return compared.answer(steps, detail)
        except GradsightError as refusal:  # runs of different models are laid over each other too
            return {"ok": False, "message": str(refusal), "parting": None, "heat": None}

    def _summarize(self, version: str) -> Answer:
        description = self._reader.description()
        ends = pc.min_max(self._reader.read([], kind=[SCALAR, STEP])["step"]).as_py()
        return {
            "name": self.name,
            "closed": description.closed,
            "version": version,
            "optimizers": self.optimizers(),
            "first_step": ends["min"],
            "last_step": ends["max"],
            "warnings": description.warnings,
            "gaps": description.gaps,
            "thinned": None,
        }

    def _judge(self) -> Answer:
        report = report_on(self._reader, read_facts)
        home = homes_of(layers(self._reader.description()))
        caught = [
            {"step": x.step, "optimizer": x.optimizer, "cause": x.cause, "examples": x.examples}
            | {"finding": asdict(x.finding) | {"layer": home(x.finding.name)}}
            for x in incidents.read(self._reader, with_arrays=False)
        ]
        return {
            "findings": [asdict(each) | {"layer": home(each.name)} for each in report.findings],
            "unchecked": report.unchecked,
            "incidents": caught,
        }

    def _reader_of(self, optimizer: str | None) -> Reader:
        known = self.optimizers()
        optimizer = next(iter(known), None) if optimizer is None else optimizer
        if optimizer is None or optimizer not in known:
            choices = listing(known) if known else "none yet"
            raise NotFound(f"The run has no optimizer {optimizer!r}. It has: {choices}.")
        if optimizer not in self._readers:
            self._readers[optimizer] = self._reader.of(optimizer)
        return self._readers[optimizer]
