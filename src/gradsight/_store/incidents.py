"""The files of a run's incidents."""

import json
import warnings
import zipfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from gradsight._core.errors import GradsightWarning
from gradsight._core.findings import Finding
from gradsight._core.incident import Incident
from . import layout, snapshots
from .course import Course
from .layout import Source
from .reader import Reader

_DAMAGE = (*layout.DAMAGE, EOFError, zipfile.BadZipFile)


def write(run: Path, source: Source, number: int, incident: Incident, **marks: bool) -> None:
    """`marks` are `is_dropped` and `is_elsewhere`. The JSON comes last, and makes it count."""
    path, arrays = run / layout.INCIDENTS / f"{source}_{number}.json", snapshots.Arrays()
    batch, snapshot = incident.batch, incident.snapshot
    contents: dict[str, Any] = {
        "batch": batch and {name: arrays.put(values) for name, values in batch.items()},
        "snapshot": snapshot and snapshots.packed(snapshot, arrays),
    }
    if is_whole := bool(batch or snapshot):
        text = np.frombuffer(json.dumps(contents).encode(), np.uint8)
        with layout.publishing(path.with_suffix(".npz")) as temporary, temporary.open("wb") as file:
            np.savez(file, allow_pickle=False, contents=text, **arrays)
    plain = asdict(replace(incident, batch=None, snapshot=None))
    layout.write_json(path, plain | marks | {"is_whole": is_whole})


@dataclass
class _Stored:
    incident: Incident
    path: Path
    source: Source
    is_whole: bool
    is_dropped: bool
    is_elsewhere: bool


def read(reader: Reader, with_arrays: bool = True) -> list[Incident]:
    """The incidents in view, in step order, each with what the run's scalars say of it."""
    found, has_ranks = list(_in_view(reader)), reader.description().world_size > 1
    courses = {x: Course(reader.of(x)) for x in {each.incident.optimizer for each in found}}
    incidents = []
    for _, alike in groupby(sorted(found, key=_moment), _moment):
        for each in _of_best_rank(list(alike)):
            incident, course = each.incident, courses[each.incident.optimizer]
            opening = f"On rank {each.source.rank}: " if has_ranks and not each.is_elsewhere else ""
            story = course.story(incident, each.is_dropped)
            message = " ".join([opening + incident.finding.message, *story])
            incident = replace(incident, finding=replace(incident.finding, message=message))
            is_wanted = with_arrays and each.is_whole
            incidents.append(_with_arrays(incident, each.path) if is_wanted else incident)
    return incidents


def _moment(stored: _Stored) -> tuple[int, str, bool]:
    return stored.incident.step, stored.incident.optimizer, not stored.is_dropped


def _of_best_rank(alike: list[_Stored]) -> list[_Stored]:
    """Every rank meets a gradient that one rank's batch spoilt. That one's account counts."""
    best = min(alike, key=lambda x: (x.is_elsewhere, not x.incident.examples, x.source.rank))
    return [each for each in alike if each.source == best.source]


def _in_view(reader: Reader) -> Iterator[_Stored]:
    for path, source in layout.incidents(reader.run):
        try:
            stored = layout.read_json(path)
            marks = [bool(stored.pop(key)) for key in ("is_whole", "is_dropped", "is_elsewhere")]
            known = {key: stored[key] for key in ("optimizer", "cause", "examples", "reproduced")}
            incident = Incident(int(stored["step"]), finding=Finding(**stored["finding"]), **known)
        except _DAMAGE as error:
            _tell_of_damage(path, error)
        else:
            if reader.shows(source, incident.optimizer, incident.step):
                yield _Stored(incident, path, source, *marks)


def _with_arrays(incident: Incident, path: Path) -> Incident:
    try:
        path = path.with_suffix(".npz")
        with path.open("rb") as raw, np.load(raw, allow_pickle=False) as file:
            arrays: dict[str, Any] = dict(file)
        stored = json.loads(arrays["contents"].tobytes())
        batch = stored["batch"] and {name: arrays[key] for name, key in stored["batch"].items()}
        at = incident.optimizer, incident.step
        snapshot = stored["snapshot"] and snapshots.unpacked(*at, stored["snapshot"], arrays)
        return replace(incident, batch=batch, snapshot=snapshot)
    except _DAMAGE as error:
        _tell_of_damage(path, error)
        return incident


def _tell_of_damage(path: Path, error: Exception) -> None:
    message = f"gradsight: skipped the file '{path}' ({error}). Restore it from a copy."
    warnings.warn(message, GradsightWarning, stacklevel=2)
