"""W&B's open run. It has one step counter, which each row moves and which is the program's.

So we commit no row while the run is open. The latest step rides along in each of the program's own
rows, and the other steps are added as the run ends. Our curves have an x axis of their own.
"""

import atexit
import os
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, fields
from typing import Any

from gradsight._core.findings import Finding
from .sink import PREFIX, Row, TrackedRun

HOW_TO_OPEN = "Call wandb.init() before training, or give the trainer its W&B logger."


class WandbRun:
    def __init__(self, run: Any, before_end: Callable[[], None]) -> None:
        self.run, self._before_end = run, before_end
        self._lock, self._has_ended = threading.Lock(), False
        self._process = os.getpid()
        self._unsent: dict[tuple[str, int], dict[str, float]] = {}  # by section and step
        self._first: dict[str, int] = {}  # by section: the step from which `on_step` has seen all
        self._latest_steps: dict[str, int] = {}  # by section. These go out with the program's rows
        self._last_values: dict[str, float] = {}
        self._defined: set[str] = set()
        # Private, but `wandb.log`, `run.log`, `finish` and a block's end all pass through them.
        self._log, self._finish = run._log, run._finish
        run._log, run._finish = self._log_with_ours, self._end_and_finish
        atexit.register(self._end)  # after wandb's own, and so called before it

    def on_step(self, row: Row) -> None:
        with self._lock:
            self._first.setdefault(row.section, row.step)
            self._unsent.setdefault(row[:2], {}).update(row.values)
            self._latest_steps[row.section] = row.step

    def log(self, rows: Sequence[Row]) -> None:
        if self._has_ended:
            raise RuntimeError("its run has been finished, and no other is open")
        for section, step, values in rows:
            curves = {name: x for name, x in values.items() if "_by_block/" in name}
            with self._lock:
                if step < self._first.get(section, step):  # it came before the run was opened
                    self._unsent[section, step] = {x: values[x] for x in values if x not in curves}
                if curves:
                    self._unsent[f"{section}/blocks", step] = curves
                    self._latest_steps[f"{section}/blocks"] = step
            self._last_values |= self._named(section, step, values)
        self.run.summary.update(dict(self._last_values))

    def log_findings(self, findings: Sequence[Finding]) -> None:
        columns = [each.name for each in fields(Finding)]
        rows = [[str(x or "") for x in asdict(each).values()] for each in findings]
        codes = ", ".join(f"{each.severity} {each.code}" for each in findings)
        table = sys.modules["wandb"].Table(columns=columns, data=rows)
        self.run.summary.update({f"{PREFIX}/findings": table, f"{PREFIX}/codes": codes or "none"})

    def log_page(self, html: str) -> None:
        self.run.summary[f"{PREFIX}/page"] = sys.modules["wandb"].Html(html, inject=False)

    def _named(self, section: str, step: int, values: dict[str, float]) -> dict[str, float]:
        """Curves by block come later than their step's scalars, so they have their own axis."""
        axis, stem = f"{section}/step", section.removesuffix("/blocks")
        return {axis: step} | {f"{stem}/{name}": value for name, value in values.items()}

    def _row(self, section: str, step: int) -> dict[str, float]:
        with self._lock:
            values = self._unsent.pop((section, step), None)
        axis, *names = row = self._named(section, step, values or {})
        for name in set(names) - self._defined:
            self.run.define_metric(name, step_metric=axis, step_sync=False)
            self._defined.add(name)
        return row if values else {}

    def _log_with_ours(self, data: Any, *args: Any, **kwargs: Any) -> None:
        ours: dict[str, float] = {}
        with suppress(Exception):  # the program's own row goes out whatever happens
            for section, step in list(self._latest_steps.items()):
                ours |= self._row(section, step)
        self._log(ours | data if isinstance(data, dict) else data, *args, **kwargs)

    def _end_and_finish(self, *args: Any, **kwargs: Any) -> None:
        self._end()
        self._finish(*args, **kwargs)

    def _end(self) -> None:
        if self._has_ended or os.getpid() != self._process:
            return
        atexit.unregister(self._end)
        self._before_end()
        self._has_ended = True
        with suppress(Exception):  # the program's run must still end
            self._log({}, commit=True)  # its last row may be open
            for section, step in sorted(self._unsent, key=lambda key: key[1]):
                self._log(self._row(section, step), commit=True)
            self.run.summary.update(self._last_values)


def open_run(known: TrackedRun | None, before_end: Callable[[], None]) -> TrackedRun | None:
    run = getattr(sys.modules.get("wandb"), "run", None)
    if run is None or (isinstance(known, WandbRun) and known.run is run):
        return known
    return WandbRun(run, before_end)
