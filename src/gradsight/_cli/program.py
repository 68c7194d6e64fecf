"""The watch that `gradsight run` keeps over a script, and over each worker of it that trains."""

import json
import os
import tempfile
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import click

from gradsight._api.outputs import Outputs, folder
from gradsight._api.watch import Watcher
from gradsight._core.errors import GradsightError
from gradsight._core.findings import Finding
from gradsight._core.launch import Launch
from gradsight._export.text import finding_lines
from gradsight._recording.recorder import Recorder
from gradsight._recording.schedule import Schedule
from gradsight._recording.selection import Selection
from gradsight._recording.sinks.parquet import ParquetSink
from gradsight._recording.sinks.sink import Sink
from gradsight._recording.sinks.upload import local_copy_for
from gradsight._store import layout
from gradsight._store.remote import is_remote, located
from .verdict import print_our_warnings_plainly


class ProgramWatch:
    """One process's watch. Its run opens at the first step, as the process may never train.

    All of a script's processes share the folder `scratch`. Each notes there which run it writes.
    """

    def __init__(self, options: dict[str, Any], scratch: Path) -> None:
        self._scratch = scratch
        self._dir = options["dir"] and folder(options["dir"], "--dir")
        selection = Selection(*(options[x] for x in ("include", "exclude", "elements", "tensors")))
        self.recorder = Recorder(
            Schedule(options["every"]),
            selection,
            options["start_step"],
            options["incidents"],
            options["inside_compiled"],
        )
        outputs = _ProgramOutputs(options, scratch)
        self.watcher = Watcher(None, None, self.recorder, self._place, outputs, is_lazy=True)

    def require_folder(self) -> None:
        """Refuse a `--dir` that cannot be written, before the script begins."""
        if is_remote(self._dir):
            local_copy_for(self._dir).rmdir()
        elif self._dir:
            try:
                self._dir.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=self._dir).close()
            except OSError as error:
                raise GradsightError(
                    f"Cannot write a run into '{self._dir}' ({error}). Choose another dir."
                ) from None
        if self._dir and (self._dir / layout.MARKER).exists():
            layout.require_run(self._dir)

    def finish(self, complain: bool) -> list[str]:
        """Close, and give the runs that have their first rank among the script's processes."""
        self.watcher.flush()
        is_idle = not (self.recorder.has_trained or self._runs())
        own = [str(self.watcher.dir)] if is_idle else []  # which is made, to say that it is empty
        self.watcher.__exit__(None if complain else SystemExit)
        return self._runs() + (own if self.recorder.launch.rank == 0 else [])

    def _runs(self) -> list[str]:
        notes = sorted(self._scratch.glob("run-*"), key=lambda note: note.stat().st_mtime_ns)
        return list(dict.fromkeys(json.loads(note.read_bytes()) for note in notes))

    def _place(self, launch: Launch) -> Path | None:
        """The ranks of a job share a run. Workers that each train alone get `DIR`, `DIR-2`..."""
        if not self._dir or launch.world_size > 1:
            return self._dir
        for number in count(1):
            with suppress(FileExistsError):
                (self._scratch / f"place-{number}").mkdir(parents=True)
                break
        return self._dir if number == 1 else located(f"{self._dir}-{number}")


class _ProgramOutputs(Outputs):
    """Also prints findings as they come, and notes the run's folder in `scratch`."""

    def __init__(self, options: dict[str, Any], scratch: Path) -> None:
        super().__init__(options["tensorboard"], options["log_to"], None)
        self._scratch, self.announce = scratch, _print

    def sinks(self, parquet: ParquetSink, launch: Launch) -> list[Sink]:
        if launch.rank == 0:
            with suppress(OSError):  # the script may have ended, and removed that folder
                layout.write_json(
                    self._scratch / f"run-{os.getpid()}", str(parquet.url or parquet.run)
                )
        return super().sinks(parquet, launch)


def _print(finding: Finding) -> None:
    """Print a finding in one write to stderr, so that the script's own output stays whole."""
    lines = finding_lines(str(finding))
    text = "\n".join(click.style(line, fg=colour, bold=bool(colour)) for line, colour in lines)
    click.echo(f"\ngradsight: found while training\n{text}", err=True)


def watch_worker(options: dict[str, Any], scratch: str) -> None:
    print_our_warnings_plainly()
    ProgramWatch(options, Path(scratch))  # its exit handler keeps it
