"""What the prompt is given when training stops, and what it answers with."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from gradsight._core.findings import Finding, Report
from gradsight._core.snapshot import Snapshot
from .filters import Filter


@dataclass(frozen=True)
class Stop:
    optimizer: str
    step: int
    snapshot: Snapshot | None  # with its ops. None after `run -n`
    filters: Mapping[str, Filter]
    check: Callable[[], Report]
    passed_filter: str | None = None  # the one that `run -f` was waiting for
    origin: Finding | None = None  # where a NaN or Inf began in this step, if one did
    was_interrupted: bool = False
    is_stored: bool = False  # it is an incident of a run, so there is no training to go on with


@dataclass(frozen=True)
class Resume:
    """How training goes on. To end the script, the prompt raises SystemExit."""

    times: float = 1  # steps until the next stop; infinite to run to the end
    captures: bool = True  # whether the last of them is captured
    until: str | None = None  # a filter's name: stop at the first step in which a tensor passes
