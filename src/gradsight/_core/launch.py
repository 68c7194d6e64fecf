"""A process's place in a job of several."""

from typing import NamedTuple


class Launch(NamedTuple):
    rank: int = 0
    world_size: int = 1
    job: str = ""  # the same on every rank; a later job may have it too
    restart: int = 0  # how often the launcher has started this job again
