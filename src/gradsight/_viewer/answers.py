"""What the page may ask about one run."""

import hashlib
import threading
from collections.abc import Callable, Sequence
from dataclasses import asdict

import pyarrow.compute as pc

from gradsight._adapters.stored_facts import read_facts
from gradsight._core.errors import GradsightError, listing, nearest
from gradsight._rules.judge_run import report_on
from gradsight._store import layout
from gradsight._store.layers import layers, whole
from gradsight._store.reader import Reader
from gradsight._store.rows import SCALAR, STEP
from .layer import Layers
from .overview import METRICS, overview
from .points import Answer, Detail


class NotFound(GradsightError):
    """A question about something that the run does not have."""


class _Latest:
    """The answer to the latest question. Several that ask at once share the work."""

    def __init__(self) -> None:
        self._known: tuple[object, Answer] = None, {}
        self._lock = threading.Lock()

    def get(self, question: object, answer: Callable[[], Answer]) -> Answer:
        with self._lock:
            if self._known[0] != question:
                self._known = question, answer()
            return self._known[1]


class Answers:
    def __init__(self, reader: Reader, name: str) -> None:
        self.name, self._reader = name, reader
        self._readers: dict[str, Reader] = {}  # kept, since each remembers its files' footers
        self._summary, self._overview, self._findings = _Latest(), _Latest(), _Latest()

    def version(self) -> str:
        """Changes with new rows or a new description, and not when files are merged."""
        ends = {chunk.source: chunk.last for chunk in layout.chunks(self._reader.run)[0]}
        return hashlib.sha256(ascii((ends, self._reader.description())).encode()).hexdigest()[:16]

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
        return Layers(self._reader_of(optimizer), members, steps, detail)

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
        known = layers(self._reader.description())
        homes = {name: layer for layer, members in known.items() for name, _ in members.series}
        homes |= {layer: layer for layer in known}
        findings = [
            asdict(finding)
            | {"layer": homes.get(finding.name or "") or homes.get(whole(finding.name or ""))}
            for finding in report.findings
        ]
        return {"findings": findings, "unchecked": report.unchecked}

    def _reader_of(self, optimizer: str | None) -> Reader:
        known = self.optimizers()
        optimizer = next(iter(known), None) if optimizer is None else optimizer
        if optimizer is None or optimizer not in known:
            choices = listing(known) if known else "none yet"
            raise NotFound(f"The run has no optimizer {optimizer!r}. It has: {choices}.")
        if optimizer not in self._readers:
            self._readers[optimizer] = self._reader.of(optimizer)
        return self._readers[optimizer]
