"""Where things lie in a run's folder."""

import json
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from gradsight._core.errors import GradsightError

FORMAT = 1
MARKER = "gradsight.json"
ATTEMPTS, RECORDS, ROLLUPS, TENSORS = "attempts", "records", "rollups", "tensors"
INCIDENTS, NEURONS = "incidents", "neurons"
_CHUNK = re.compile(r"attempt-\d+_rank-\d+_\d+-\d+\.parquet")
# What reading a file may raise if it is not as it was written.
DAMAGE = (OSError, ValueError, LookupError, TypeError, OverflowError, RecursionError)


class Source(NamedTuple):
    """The process that wrote a file."""

    attempt: int
    rank: int

    def __str__(self) -> str:
        return f"attempt-{self.attempt}_rank-{self.rank}"

    def description(self, run: Path) -> Path:
        return run / ATTEMPTS / f"{self}.json"


class Chunk(NamedTuple):
    """A Parquet file that holds a source's batches from `first` to `last`."""

    source: Source
    first: int
    last: int

    def path(self, run: Path) -> Path:
        return run / RECORDS / f"{self.source}_{self.first:08}-{self.last:08}.parquet"

    def holds(self, other: "Chunk") -> bool:
        return self.source == other.source and self.first <= other.first <= other.last <= self.last


def sources(run: Path) -> list[Source]:
    found = _numbers(run / ATTEMPTS, r"attempt-(\d+)_rank-(\d+)\.json")
    return sorted(Source(*numbers) for numbers in found)


def incidents(run: Path) -> list[tuple[Path, Source]]:
    """The incidents' JSON files, each process's in the order in which it wrote them."""
    found = sorted(_numbers(run / INCIDENTS, r"attempt-(\d+)_rank-(\d+)_(\d+)\.json"))
    return [(run / INCIDENTS / f"{Source(*x[:2])}_{x[2]}.json", Source(*x[:2])) for x in found]


def with_rows(run: Path) -> set[Source]:
    return {chunk.source for chunk in chunks(run)[0]}


def chunks(run: Path) -> tuple[list[Chunk], list[Chunk]]:
    """The chunks that hold every row once, and those that a merge has replaced."""
    names = (path.name for path in (run / RECORDS).glob("attempt-*"))
    listed = [chunk_named(name) for name in names if _CHUNK.fullmatch(name)]
    current: list[Chunk] = []
    replaced: list[Chunk] = []
    for chunk in sorted(listed, key=lambda chunk: (chunk.source, chunk.first, -chunk.last)):
        (replaced if current and current[-1].holds(chunk) else current).append(chunk)
    return current, replaced


def chunk_named(name: str) -> Chunk:
    attempt, rank, first, last = map(int, re.findall(r"\d+", name))
    return Chunk(Source(attempt, rank), first, last)


def _numbers(folder: Path, pattern: str) -> list[list[int]]:
    found = (re.fullmatch(pattern, path.name) for path in folder.glob("attempt-*"))
    return [[int(number) for number in match.groups()] for match in found if match]


def require_run(run: Path) -> None:
    """Refuse a folder that this version cannot read."""
    if not (run / MARKER).is_file():
        inside = sorted(marker.parent for marker in run.glob(f"*/{MARKER}"))
        cure = (
            f"Did you mean '{inside[-1]}'?" if inside else "Pass the dir that was given to watch."
        )
        cause = f"it has no {MARKER}" if run.is_dir() else "there is no such folder"
        raise GradsightError(f"'{run}' is not a gradsight run: {cause}. {cure}")
    try:
        version = int(read_json(run / MARKER)["format"])
    except DAMAGE as error:
        raise GradsightError(
            f"'{run / MARKER}' is damaged ({error}). It should read {{\"format\": {FORMAT}}}."
        ) from None
    if version > FORMAT:
        raise GradsightError(
            f"'{run}' has format {version}, and this gradsight reads up to format {FORMAT}. "
            "Upgrade gradsight."
        )


@contextmanager
def publishing(path: Path) -> Iterator[Path]:
    """Give a temporary path that takes the real name only once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def write_json(path: Path, content: Any) -> None:
    with publishing(path) as temporary:
        temporary.write_text(json.dumps(content, indent=1))


def sync(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())
