"""`gs.diagnose`."""

import os
from collections.abc import Iterable

from gradsight._adapters.stored_facts import read_facts
from gradsight._core.errors import GradsightError
from gradsight._core.findings import Report
from gradsight._rules.judge_run import report_on
from gradsight._rules.registry import as_codes
from gradsight._store.run import Run

from .load import load


def diagnose(
    run_or_dir: Run | str | os.PathLike[str], *, ignore: str | Iterable[str] = ()
) -> Report:
    """Say what is wrong with a recorded run, where, and what to do. It needs no framework.

    Args:
        run_or_dir: A run or its folder. It may still be being written.
        ignore: Codes of findings to leave out.
    """
    if not isinstance(run_or_dir, Run | str | os.PathLike):
        raise GradsightError(
            f"diagnose takes a run or its folder, not a {type(run_or_dir).__name__}. For a watch, "
            "pass watcher.dir. To test a model without training it, use gs.check."
        )
    run = run_or_dir if isinstance(run_or_dir, Run) else load(run_or_dir)
    return report_on(run._reader, read_facts, as_codes(ignore))
