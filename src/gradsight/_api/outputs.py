"""Where a watch writes beside its run: TensorBoard, trackers, a bucket, and live findings."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from gradsight._adapters.stored_facts import read_facts
from gradsight._core.errors import GradsightError
from gradsight._core.findings import Finding, Report
from gradsight._core.launch import Launch
from gradsight._export.tensorboard import EventWriter
from gradsight._recording.sinks.live import Listener, LiveDiagnosis
from gradsight._recording.sinks.parquet import ParquetSink
from gradsight._recording.sinks.sink import Sink
from gradsight._recording.sinks.tensorboard import TensorBoardSink
from gradsight._recording.sinks.upload import UploadSink, local_copy_for
from gradsight._recording.trackers.sink import TrackerSink, trackers
from gradsight._rules.judge_run import report_on
from gradsight._store.reader import Reader
from gradsight._store.remote import is_remote, located

PathLike = str | os.PathLike[str]
_UPLOADED_EVENTS = 2**20  # bytes of a file, which is uploaded again each time that it grows


def folder(value: PathLike, argument: str) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise GradsightError(f"{argument}= takes a folder's path or a URL, not {value!r}.")
    return located(value).expanduser().absolute()  # the program may change directory later


class Outputs:
    """Checks a watch's output arguments at once, and makes their sinks at the first step."""

    def __init__(
        self, tensorboard: bool | PathLike, log_to: object, on_finding: Listener | None
    ) -> None:
        if on_finding is not None and not callable(on_finding):
            raise GradsightError(f"on_finding= takes a function of a Finding, not {on_finding!r}.")
        self._trackers, self._on_finding = trackers(log_to), on_finding
        self.announce: Listener | None = None  # is told only while training goes on
        self._events, self._events_url = None, None
        if tensorboard is False:
            return
        place = Path("tensorboard") if tensorboard is True else folder(tensorboard, "tensorboard")
        self._events = EventWriter(place)
        if is_remote(place):
            self._events_url, self._events.folder = place / "gradsight", local_copy_for(place)

    def sinks(self, parquet: ParquetSink, launch: Launch) -> list[Sink]:
        """The sinks beside `parquet`, in closing order. Ranks other than 0 only upload."""
        sinks = self._of_first_rank(parquet) if launch.rank == 0 else []
        if self._events and self._events_url:
            sinks.append(UploadSink(self._events.folder, self._events_url))
        if parquet.url:
            sinks.append(UploadSink(parquet.run, parquet.url))
        return sinks

    def _of_first_rank(self, parquet: ParquetSink) -> list[Sink]:
        conclude = partial(_conclusion, parquet)
        tracking = [TrackerSink(name, its, conclude) for name, its in self._trackers.items()]
        last = list(filter(None, [self._on_finding]))
        live = [*filter(None, [self.announce]), *last, *(each.on_finding for each in tracking)]
        diagnose: Callable[[Reader], Report] = partial(report_on, read_facts=read_facts)
        sinks: list[Sink] = [LiveDiagnosis(parquet, diagnose, live, last)] if live else []
        if self._events:
            self._events.folder = parquet.run / self._events.folder
            self._events.most_bytes = _UPLOADED_EVENTS if parquet.url or self._events_url else 0
            sinks.append(TensorBoardSink(self._events, parquet.source))
        return [*sinks, *tracking]


def _conclusion(parquet: ParquetSink) -> tuple[list[Finding], str]:
    """The run's findings and its HTML page, for a tracker."""
    from gradsight._viewer.page import page  # only a tracker pays for the import

    parquet.flush()
    reader = Reader(parquet.run, is_quiet=True)
    return report_on(reader, read_facts).findings, page(reader)
