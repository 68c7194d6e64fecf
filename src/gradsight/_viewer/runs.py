"""The runs in some folders, also those that appear while the viewer is up."""

import os
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

from gradsight._core.errors import GradsightError
from gradsight._store.layout import MARKER
from gradsight._store.reader import Reader
from gradsight._store.remote import is_remote, located
from .answers import Answers


class Runs:
    """A folder that is no run stands for those in it. Each is named by what tells it apart."""

    def __init__(self, dirs: Sequence[Path]) -> None:
        self._dirs, self._lock = list(map(located, dirs)), threading.Lock()
        self._known: dict[Path, Answers] = {}  # in the order in which they were found
        self._refused: set[Path] = set()
        self._shared = os.path.commonpath([Path(_holder(x)).absolute() for x in self._dirs])
        for run in self._listed():
            self._open(run)

    def current(self) -> list[Answers]:
        with self._lock:
            present = {run.resolve(): run for run in self._listed() if (run / MARKER).exists()}
            for run in (given for path, given in present.items() if path not in self._known):
                try:
                    self._open(run)
                except GradsightError as error:
                    if run not in self._refused:
                        print(f"gradsight: {error}", file=sys.stderr)
                    self._refused.add(run)
            self._known = {path: x for path, x in self._known.items() if path in present}
            return list(self._known.values())

    def _listed(self) -> list[Path]:
        return [run for dir in self._dirs for run in _runs_in(dir)]

    def _open(self, run: Path) -> None:
        is_link = not is_remote(run) and run.is_symlink()
        name = (run.parent.resolve() / run.name) if is_link else run.resolve()
        label = Path(os.path.relpath(name, self._shared)).as_posix()
        self._known.setdefault(
            run.resolve(), Answers(Reader(run), name.name if label == "." else label)
        )


def _holder(dir: Path) -> Path:
    return dir.resolve().parent if (dir / MARKER).exists() else dir.resolve()


def _runs_in(dir: Path) -> list[Path]:
    """What is no folder is passed on, for the reader to refuse."""
    if (dir / MARKER).exists() or not dir.is_dir():
        return [dir]
    return sorted(marker.parent for marker in dir.glob(f"*/{MARKER}"))
