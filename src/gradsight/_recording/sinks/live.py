"""Diagnoses the run while it is written, and tells of each new warning or error."""

import time
from collections.abc import Callable, Sequence
from dataclasses import asdict

from gradsight._core.findings import Finding, Report
from gradsight._rules.registry import RULES
from gradsight._store.reader import Reader
from gradsight._store.rows import Entry
from .parquet import ParquetSink
from .sink import Sink

Key = tuple[str, str, int | None]  # an optimizer, a code, and for a spike its step
Listener = Callable[[Finding], object]

_INTERVAL = 4.0  # seconds between two looks, at least
# Looking takes at most this share of the time, after some seconds that let a large model begin.
_SHARE, _HEAD_START = 0.015, 2.0
# Until this step a healthy run often looks stuck. A fault of structure is told before that.
_FEWEST_STEPS = 150
_OF_THE_WHOLE_RUN = "stopped-early", "schedule-mismatch"  # which its end decides
_SUDDEN = "non-finite", "loss-spike", "replica-drift"


class LiveDiagnosis(Sink):
    """Findings that it announces are stored in the run, so that no later report takes them back."""

    patience = 60.0

    def __init__(
        self,
        parquet: ParquetSink,
        diagnose: Callable[[Reader], Report],
        listeners: Sequence[Listener],
        last_listeners: Sequence[Listener],
    ) -> None:
        """`last_listeners` are also told what only the finished run shows."""
        self._parquet, self._diagnose = parquet, diagnose
        self._listeners, self._last_listeners = listeners, last_listeners
        self._steps: dict[str, range] = {}  # by optimizer
        self._looks: dict[str, list[range]] = {}  # the disk lags, so the same steps get two
        self._told: set[Key] = set()
        self._suspected: set[Key] = set()  # at the last look
        self._began, self._spent = time.monotonic(), 0.0
        self._due = self._began + _INTERVAL / 2
        super().__init__()

    def put(self, entry: Entry) -> None:
        first = self._steps.get(entry.optimizer, range(entry.step, 0)).start
        self._steps[entry.optimizer] = range(first, entry.step + 1)

    def flush(self) -> None:
        """Nothing to wait for: this sink writes no rows."""

    def write(self, entries: list[Entry]) -> None:
        now = time.monotonic()
        can_afford = self._spent <= _HEAD_START + _SHARE * (now - self._began)
        if now >= self._due and can_afford and not self._closing.is_set():
            began, self._due = time.thread_time(), now + _INTERVAL
            for optimizer, steps in list(self._steps.items()):
                if self._looks.get(optimizer, [])[-2:] != [steps, steps]:
                    self._look(optimizer, steps)
            self._spent += time.thread_time() - began

    def finish(self) -> None:
        if not self._last_listeners:
            return
        try:
            for optimizer in self._steps:
                for key, finding in self._news(optimizer).items():
                    self._tell(key, finding, self._last_listeners)
        except Exception as error:  # noqa: BLE001
            self.problems.setdefault("last", self.note_loss([], str(error)))

    def note_loss(self, entries: list[Entry], cause: str) -> str:
        return f"could not diagnose the run while it went on ({cause}). Use gradsight diagnose."

    def _news(self, optimizer: str) -> dict[Key, Finding]:
        reader = Reader(self._parquet.run, is_quiet=True)
        if not optimizer or optimizer not in reader.description().first_steps:
            return {}
        found: dict[Key, Finding] = {}
        for each in self._diagnose(reader.of(optimizer)).findings:
            key = optimizer, each.code, each.step if each.code == "loss-spike" else None
            if each.severity != "note" and key not in self._told:
                found.setdefault(key, each)
        return found

    def _look(self, optimizer: str, steps: range) -> None:
        news, suspected = self._news(optimizer), self._suspected
        self._looks[optimizer] = [*self._looks.get(optimizer, [])[-1:], steps]
        self._suspected = {key for key in suspected if key[0] != optimizer} | news.keys()
        for key, finding in news.items():
            if _is_settled(finding, len(steps), key in suspected):
                self._keep({"optimizer": optimizer, "step": steps[-1], "finding": asdict(finding)})
                self._tell(key, finding, self._listeners)

    def _keep(self, said: dict[str, object]) -> None:
        self._parquet.amend(lambda description: description.said.append(said))

    def _tell(self, key: Key, finding: Finding, listeners: Sequence[Listener]) -> None:
        self._told.add(key)
        for listener in listeners:
            try:
                listener(finding)
            except (Exception, SystemExit) as error:  # noqa: BLE001  # it is the program's code
                self.problems.setdefault(
                    "listener",
                    f"on_finding raised {type(error).__name__}: {error}. It runs on a thread of "
                    "its own, so training goes on. To stop, set a flag that the loop reads.",
                )


def _is_settled(finding: Finding, steps: int, was_seen_before: bool) -> bool:
    """Whether to announce it now. A symptom must last through two looks, as a plateau may end."""
    rule = RULES[finding.code]
    if finding.code in _OF_THE_WHOLE_RUN:
        return False
    if finding.code in _SUDDEN or (rule.for_step and finding.severity == "error"):
        return True
    is_early = steps < _FEWEST_STEPS and not rule.for_step and rule.symptom != "runaway"
    return was_seen_before and not is_early
