"""`gs.load` and `gs.diagnose`: reading a recorded run."""

import os
from collections.abc import Iterable

from gradsight._adapters.stored_facts import read_facts
from gradsight._core.errors import GradsightError
from gradsight._core.findings import Report
from gradsight._rules.judge_run import report_on
from gradsight._rules.registry import as_codes
from gradsight._store.reader import Reader
from gradsight._store.remote import located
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
        dir: The run's folder, or its URL.
        optimizer: Keep to the steps of the optimizer with this name.
        rank: Keep to one process's records.
        attempt: Read one attempt whole, counted from 0, with the rows that later ones hide.

    >>> len(gs.load("runs/a").steps())
    30
    """
    if not isinstance(dir, str | os.PathLike):
        raise GradsightError(
            f"load takes a run's folder, not a {type(dir).__name__}. For a watch, pass watcher.dir."
        )
    return Run(Reader(located(dir).expanduser().absolute(), optimizer, rank, attempt), _as_html)


def _as_html(reader: Reader) -> str:
    from gradsight._viewer.page import framed  # only a notebook pays for the import

    return framed(reader)


def diagnose(
    run_or_dir: Run | str | os.PathLike[str], *, ignore: str | Iterable[str] = ()
) -> Report:
    """Say what is wrong with a recorded run, where, and what to do. It needs no framework.

    Args:
        run_or_dir: A run or its folder. It may still be being written.
        ignore: Codes of findings to leave out.

    >>> gs.diagnose("runs/a").ok
    True
    """
    if not isinstance(run_or_dir, Run | str | os.PathLike):
        raise GradsightError(
            f"diagnose takes a run or its folder, not a {type(run_or_dir).__name__}. For a watch, "
            "pass watcher.dir. To test a model without training it, use gs.check."
        )
    run = run_or_dir if isinstance(run_or_dir, Run) else load(run_or_dir)
    return report_on(run._reader, read_facts, as_codes(ignore))
