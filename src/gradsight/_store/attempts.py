"""How the ranks of a job come to the same attempt, each by looking at the folder alone."""

from contextlib import suppress
from pathlib import Path

from gradsight._core.launch import Launch
from . import layout
from .description import Description
from .layout import Source


def source_for(run: Path, launch: Launch, own: Source | None = None) -> Source:
    """The latest attempt if it is this job's and lacks this rank, else the next one."""
    if launch.world_size == 1:
        earlier = [s for s in (*layout.sources(run), *layout.with_rows(run)) if s != own]
        return Source(max((source.attempt for source in earlier), default=-1) + 1, 0)
    parts = others(run, own)
    latest = max((source.attempt for source in parts), default=-1)
    members = {source.rank: part for source, part in parts.items() if source.attempt == latest}
    jobs = {(part.job, part.world_size) for part in members.values()}
    joins = jobs == {(launch.job, launch.world_size)} and launch.rank not in members
    return Source(latest if joins else latest + 1, launch.rank)


def others(run: Path, own: Source | None) -> dict[Source, Description]:
    """The run's descriptions, less `own` and less idle lone ones, which may yet join our job."""
    # Rows may be good without their description, so they keep their place.
    parts = {source: Description(closed=True) for source in layout.with_rows(run) if source != own}
    for source in layout.sources(run):
        try:
            part = Description.read(source.description(run))
        except FileNotFoundError:
            continue  # withdrawn since the listing
        except layout.DAMAGE:
            part = Description(closed=True)
        if source != own and (part.world_size > 1 or part.first_steps or part.closed):
            parts[source] = part
    return parts


def withdraw(run: Path, source: Source) -> None:
    """Take back the description of a source that has written no row."""
    with suppress(OSError):
        source.description(run).unlink()
