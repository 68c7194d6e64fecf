"""What the page may ask about one run."""

import hashlib
import threading
from collections.abc import Sequence
from dataclasses import asdict

import pyarrow.compute as pc

from gradsight._core.errors import GradsightError, listing, nearest
from gradsight._diagnosis.report import report_on
from gradsight._store import layout
from gradsight._store.layers import layers, whole
from gradsight._store.reader import Reader
from gradsight._store.rows import SCALAR, STEP
from gradsight._viewer.layer import Layers
from gradsight._viewer.overview import METRICS, overview
from gradsight._viewer.points import Answer, Detail


class NotFound(GradsightError):
    """A question about something that the run does not have."""


class Answers:
    def __init__(self, reader: Reader, name: str) -> None:
        self.name, self._reader = name, reader
        self._readers: dict[str, Reader] = {}  # kept, since each remembers its files' footers
        self._summary: Answer = {}
        self._findings: tuple[str, Answer] = ("", {})
        self._judging = threading.Lock()

    def version(self) -> str:
        """Changes with new rows or a new description, and not when files are merged."""
        ends = {chunk.source: chunk.last for chunk in layout.chunks(self._reader.run)[0]}
        return hashlib.sha256(ascii((ends, self._reader.description())).encode()).hexdigest()[:16]

    def optimizers(self) -> list[str]:
        only = self._reader.optimizer
        return [only] if only else list(self._reader.description().first_steps)

    def summary(self) -> Answer:
        version = self.version()
        if self._summary.get("version") != version:
            description = self._reader.description()
            ends = pc.min_max(self._reader.read([], kind=[SCALAR, STEP])["step"]).as_py()
            self._summary = {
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
        return self._summary

    def findings(self) -> Answer:
        with self._judging:  # several pages that ask at once share the work
            version = self.version()
            if self._findings[0] != version:
                self._findings = version, self._judge()
            return self._findings[1]

    def overview(self, optimizer: str | None, steps: range, detail: Detail) -> Answer:
        if optimizer is None and not self.optimizers():
            heat: Answer = {metric: [] for metric in METRICS}
            return {"first": [], "last": [], "layers": [], "heat": heat, "scalars": {}}
        return overview(self._reader_of(optimizer), steps, detail)

    def layers(
        self, optimizer: str | None, names: Sequence[str], steps: range, detail: Detail
    ) -> Layers:
        known = layers(self._reader.description())
        for name in names:
            if name not in known:
                raise NotFound(f"The run has no layer {name!r}. {nearest(name, list(known))}")
        members = {name: known[name] for name in names}
        return Layers(self._reader_of(optimizer), members, steps, detail)

    def _judge(self) -> Answer:
        report = report_on(self._reader)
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
            own = self._reader
            self._readers[optimizer] = Reader(own.run, optimizer, own.rank, own.attempt)
        return self._readers[optimizer]
