"""The folder of a run that was given no `dir`."""

import itertools
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from gradsight._core.errors import GradsightError
from gradsight._core.launch import Launch
from gradsight._core.patterns import unique
from gradsight._store import attempts, layout
from gradsight._store.layout import Source


def default_folder(parent: Path, launch: Launch, own: tuple[Path, Source] | None = None) -> Path:
    """A new folder, or the job's. `own` is where this process has already put its description."""
    if launch.world_size == 1:
        return _named_by_time(parent)
    # Ranks start at different times, so the name comes from the job.
    names = (f"job-{launch.job}_{number}" for number in itertools.count())
    latest = parent / next(names)
    while (following := parent / next(names)).exists():
        latest = following
    parts = attempts.others(latest, own[1] if own and own[0] == latest else None)
    been_here = any(
        source.rank == launch.rank and part.restart >= launch.restart
        for source, part in parts.items()
    )
    return following if been_here else latest


def remove_if_unused(folder: Path) -> None:
    with suppress(OSError):
        (folder / layout.ATTEMPTS).rmdir()
        (folder / layout.MARKER).unlink()
        folder.rmdir()


def _named_by_time(parent: Path) -> Path:
    name = datetime.now().strftime("%Y-%m-%d_%H-%M-%S")
    while True:
        folder = parent / unique(name, [path.name for path in parent.glob(f"{name}*")])
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            continue  # another process took the name first
        except OSError as error:
            raise GradsightError(f"Cannot make '{folder}' ({error}). Pass a dir.") from None
        return folder
