"""Feeds a tracker from a thread of its own. Whatever goes wrong there costs one warning."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple, Protocol, cast

from gradsight._core.errors import GradsightError, listing
from gradsight._core.findings import Finding
from gradsight._store.rows import Entry
from ..sinks.sink import Sink
from .curves import Curves

PREFIX = "gradsight"  # of all that we log, so that nothing mixes with the program's own
NAMES = "wandb", "mlflow"
_MOST_WAITING = 100_000  # rows, for a run that has yet to be opened


class Row(NamedTuple):
    section: str  # `PREFIX`, and below it any optimizer but the first
    step: int
    values: dict[str, float]


class TrackedRun(Protocol):
    def on_step(self, row: Row) -> None:
        """Called on the training thread, with the scalars. It must not wait."""

    def log(self, rows: Sequence[Row]) -> None: ...

    def log_findings(self, findings: Sequence[Finding]) -> None:
        """Log all findings so far, in place of the earlier ones."""

    def log_page(self, html: str) -> None: ...


class Tracker(Protocol):
    """A module of this package."""

    HOW_TO_OPEN: str

    def open_run(
        self, known: TrackedRun | None, before_end: Callable[[], None]
    ) -> TrackedRun | None:
        """`known` itself while that is the open one. Called at each step, on the training thread.

        `before_end` is to be called if the program ends a run that then takes nothing more.
        """


def trackers(log_to: object) -> dict[str, Tracker]:
    """The module of each tracker that `log_to=` names."""
    if log_to is None:
        return {}
    names = log_to if isinstance(log_to, list | tuple) else [log_to]
    for name in names:
        if not isinstance(name, str) or name not in NAMES:
            raise GradsightError(f"log_to= takes {listing(NAMES)} or a list, not {name!r}.")
        if not find_spec(name):
            raise GradsightError(f"log_to={name!r} needs that package: pip install {name}")
    return {str(name): cast(Tracker, import_module(f"{__package__}.to_{name}")) for name in names}


class TrackerSink(Sink):
    patience = 30.0

    def __init__(
        self, name: str, tracker: Tracker, conclude: Callable[[], tuple[list[Finding], str]]
    ) -> None:
        """`conclude` gives the run's findings and its page, as they are now."""
        self._name, self._tracker, self._conclude = name, tracker, conclude
        self._run: TrackedRun | None = None
        self._runs: dict[int, tuple[TrackedRun | None, str]] = {}  # of queued entries, by their ids
        self._sections: dict[str, str] = {}  # by optimizer, in the present run
        self._curves: defaultdict[str, Curves] = defaultdict(Curves)
        self._waiting: list[Row] = []
        self._findings: list[Finding] = []
        self._has_news = self._is_concluded = False
        super().__init__()

    def put(self, entry: Entry) -> None:
        try:
            run = self._tracker.open_run(self._run, self._before_end)
            if run not in (None, self._run):
                if self._run:
                    self._sections = {}
                self._run, self._findings, self._is_concluded = run, [], False
            plain = f"{PREFIX}/{entry.optimizer}" if self._sections else PREFIX
            section = self._sections.setdefault(entry.optimizer, plain)
            if self._run:
                self._run.on_step(Row(section, entry.step, dict(entry.scalars)))
        except Exception as error:  # noqa: BLE001  # whatever it was, training goes on
            self.note_loss([], str(error))
        else:
            self._runs[id(entry)] = self._run, section
            super().put(entry)

    def on_finding(self, finding: Finding) -> None:
        self._findings, self._has_news = [*self._findings, finding], True

    def write(self, entries: list[Entry]) -> None:
        by_run: defaultdict[TrackedRun | None, list[Row]] = defaultdict(list)
        for entry in entries:
            run, section = self._runs.pop(id(entry))
            by_run[run].append(Row(section, entry.step, self._curves[entry.optimizer].of(entry)))
        if unplaced := by_run.pop(None, None):
            self._waiting = [*self._waiting, *unplaced][-_MOST_WAITING:]
            if not self._run:
                self._warn(f"log_to={self._name!r} found no open run. {self._tracker.HOW_TO_OPEN}")
        for run, rows in by_run.items():
            assert run
            earlier, self._waiting = self._waiting, []
            run.log([*earlier, *rows])
        if self._run and self._has_news:
            self._has_news = False
            self._run.log_findings(self._findings)

    def flush(self) -> None:
        """The program does not wait for a tracker."""

    def finish(self) -> None:
        try:
            self._log_conclusion()
        except Exception as error:  # noqa: BLE001
            self.note_loss([], str(error))

    def _before_end(self) -> None:
        """On the program's thread, while it ends the tracker's run."""
        if not self._closing.is_set():
            super().flush()
            self.finish()

    def _log_conclusion(self) -> None:
        if self._run and not self._is_concluded:
            self._is_concluded = True
            findings, page = self._conclude()
            self._run.log_findings(findings)
            self._run.log_page(page)

    def note_loss(self, entries: list[Entry], cause: str) -> str:
        for entry in entries:
            self._runs.pop(id(entry), None)
        return self._warn(f"cannot log to {self._name} ({cause}). The run's folder lacks nothing.")

    def _warn(self, message: str) -> str:
        """The first problem stands for all."""
        return self.problems.setdefault("tracker", message)
