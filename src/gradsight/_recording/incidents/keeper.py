"""Decides which steps are incidents, and which of those are kept whole."""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace

from gradsight._core.errors import GradsightError
from gradsight._core.findings import Finding
from gradsight._core.incident import Cause, Incident
from gradsight._core.observer import Examination
from ..schedule import is_whole
from . import examples, non_finite, spike
from .alarm import Alarms
from .case import Suspect, Verdict

LARGEST_BATCH = 64 * 2**20  # bytes
MOST_NOTED = 100  # incidents that are kept as statistics
# Loss scaling halves its scale at each skip. After this many in a row, no scale would have helped.
_HOPELESS_SKIPS = 20
_WORDS = {"loss": "The loss", "grad_norm": "The gradient's norm"}


@dataclass
class _History:
    """What one optimizer's earlier steps showed."""

    alarms: Alarms = field(default_factory=Alarms)
    skips: int = 0  # by loss scaling, in a row


@dataclass
class Caught:
    incident: Incident
    is_whole: bool  # it is within the number that `incidents=` keeps with their batch
    is_dropped: bool  # the loop dropped the batch without a step
    is_elsewhere: bool  # another rank's batch brought it


class Keeper:
    def __init__(self, most_whole: int) -> None:
        if not (is_whole(most_whole) and most_whole >= 0):
            raise GradsightError(f"incidents= takes a number from 0 up, not {most_whole!r}.")
        self.most_whole = most_whole
        self.has_peers = False
        self._histories: dict[str, _History] = defaultdict(_History)
        self._poisoned: set[str] = set()  # the optimizers whose latest step was not finite
        self._causes: list[Cause] = []

    def examine(self, optimizer: str, step: int, seen: Examination) -> Caught | None:
        if not all(map(math.isfinite, seen.scalars.values())):
            return self._examine_non_finite(optimizer, step, seen)
        if not seen.is_complete:
            return None
        history = self._histories[optimizer]
        self._poisoned.discard(optimizer)
        history.skips = 0
        leaps = [
            f"{_WORDS[name]} leapt to {seen.scalars[name]:.4g} from about {level:.4g}."
            for name, level in history.alarms.leaps(seen.scalars).items()
        ]
        return self._catch(optimizer, step, seen, " ".join(leaps)) if leaps else None

    def _examine_non_finite(self, optimizer: str, step: int, seen: Examination) -> Caught | None:
        history = self._histories[optimizer]
        if seen.is_scaled and math.isfinite(seen.scalars.get("loss", 0)):
            if not seen.is_dropped:
                history.skips += 1
            if history.skips != _HOPELESS_SKIPS:
                return None
        is_news = not self._poisoned  # once the weights hold NaN, so does every step
        if not seen.is_dropped:
            self._poisoned.add(optimizer)
        return self._catch(optimizer, step, seen) if is_news else None

    def _catch(self, optimizer: str, step: int, seen: Examination, leap: str = "") -> Caught | None:
        cause: Cause = "spike" if leap else "non-finite"
        is_first_nan = not leap and cause not in self._causes
        is_kept = len(self._causes) < self.most_whole or is_first_nan
        if not is_kept and len(self._causes) >= self.most_whole + MOST_NOTED:
            return None
        self._causes.append(cause)
        limit = f"incidents={self.most_whole} are kept whole, and this came later"
        suspect = Suspect(seen.micro_batches(), "" if is_kept else limit)
        if leap:
            verdict = spike.explain(suspect, leap)
        else:
            verdict = non_finite.explain(suspect, seen.scalars.get("loss"), self.has_peers)
        if self._histories[optimizer].skips == _HOPELESS_SKIPS:
            verdict.message += f" Loss scaling has skipped {_HOPELESS_SKIPS} steps in a row."
        incident = _incident(optimizer, step, suspect, verdict, is_kept)
        return Caught(incident, is_kept, seen.is_dropped, verdict.is_elsewhere)


def _incident(
    optimizer: str, step: int, suspect: Suspect, verdict: Verdict, is_kept: bool
) -> Incident:
    message, batch, obstacle = verdict.message, None, verdict.replay.obstacle
    if obstacle:
        message += f" No op is named, because {obstacle}."
    size = sum(values.nbytes for each in suspect.batches for values in each.values())
    if is_kept and size > LARGEST_BATCH:
        message += f" The batch is not kept, as it takes over {LARGEST_BATCH // 2**20} MiB."
    elif is_kept and size:
        batch = examples.joined(suspect.batches, suspect.layouts[0])
    if snapshot := verdict.replay.snapshot:
        snapshot = replace(snapshot, optimizer=optimizer, step=step)
    finding = Finding(
        "non-finite", "error", verdict.name, message, verdict.fix, step, verdict.source
    )
    if verdict.cause == "spike":
        finding = replace(finding, code="loss-spike", severity="warning")
    return Incident(
        step,
        optimizer,
        verdict.cause,
        finding,
        verdict.examples,
        reproduced=not obstacle,
        batch=batch,
        snapshot=snapshot,
    )
