"""`gs.load`."""

import os
from pathlib import Path

from gradsight._store.reader import Reader
from gradsight._store.run import Run


def load(
    dir: str | os.PathLike[str],
    *,
    optimizer: str | None = None,
    rank: int | None = None,
    attempt: int | None = None,
) -> Run:
    """Open a run. It needs no framework, and works while the run is being written.

    Args:
        dir: The run's folder.
        optimizer: Keep to the steps of the optimizer with this name.
        rank: Keep to one process's records.
        attempt: Read one attempt whole, counted from 0, with the rows that later ones hide.
    """
    return Run(Reader(Path(dir).expanduser().absolute(), optimizer, rank, attempt), _as_html)


def _as_html(reader: Reader) -> str:
    from gradsight._viewer.page import framed  # only a notebook pays for the import

    return framed(reader)
