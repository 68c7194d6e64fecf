"""Copies a local folder to a bucket while it is being written, and removes it once that is safe."""

import json
import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from gradsight._core.errors import GradsightError
from gradsight._store import layout
from gradsight._store.remote import RemotePath, as_os_errors
from gradsight._store.rows import Entry
from .sink import Sink

PATIENCE = 60.0  # seconds without any progress, after which closing gives up
_SILENT_FOR = 30.0  # seconds of failure that need no word, since nothing is lost
# A file comes after all that it refers to.
_FOLDERS = ["", layout.ATTEMPTS, layout.TENSORS, layout.RECORDS, layout.ROLLUPS, layout.NEURONS]


def local_copy_for(url: Path) -> Path:
    """A new folder to write into. It first proves that the URL can be written."""
    remote, probe = cast(RemotePath, url), f".{time.time_ns()}.tmp"
    try:
        _put(remote / probe, b"")
    except OSError as error:
        raise GradsightError(
            f"Cannot write to '{url}' ({error}). Check that the bucket exists, and the network and "
            "the credentials."
        ) from None
    with suppress(OSError), as_os_errors():
        remote.fs.rm_file(str(remote.path / probe))
    return Path(tempfile.mkdtemp(prefix="gradsight-"))


class UploadSink(Sink):
    """Uploads in an order that leaves a readable run in the bucket at each moment.

    No row comes before its description, no file is missing between two others, and small files go
    only after the one that they were merged into has come.
    """

    def __init__(self, local: Path, url: Path) -> None:
        self._local, self._remote = local, cast(RemotePath, url)
        self._sent: dict[str, object] = {}  # what each file was when it was uploaded
        self._progressed = time.monotonic()
        super().__init__()

    def put(self, entry: Entry) -> None:
        """Entries are ignored: this sink reads the local files."""

    def flush(self) -> None:
        """Does not wait: the rows are safe on the local disk, and the bucket may be away."""

    def write(self, entries: list[Entry]) -> None:
        try:
            self._upload()
        except OSError as error:
            if time.monotonic() - self._progressed > _SILENT_FOR and not self._closing.is_set():
                self.problems.setdefault("away", self.note_loss([], str(error)))

    def note_loss(self, entries: list[Entry], cause: str) -> str:
        return (
            f"cannot upload to '{self._remote}' ({cause}). Nothing is lost: the files wait in "
            f"'{self._local}', and uploading goes on when it can."
        )

    def close(self) -> None:
        self._progressed = time.monotonic()
        if not threading.main_thread().is_alive() and self._remote.fs.async_impl:
            self._remote.fs.loop.set_default_executor(_InlineExecutor())
        self._closing.set()
        self._wake.set()
        while not self._ended.wait(0.1):
            if time.monotonic() - self._progressed > PATIENCE:
                self.problems["left"] = (
                    f"'{self._remote}' could not be reached for {PATIENCE:.0f} s, so the run is "
                    f"not whole there. The whole run is in '{self._local}'. Copy its files there."
                )
                return

    def finish(self) -> None:
        while "left" not in self.problems:
            try:
                self._upload()
            except OSError:
                time.sleep(1)
            else:
                shutil.rmtree(self._local, ignore_errors=True)
                return

    def _upload(self) -> None:
        """One round. If a merge takes a file away meanwhile, the rest waits for the next."""
        # In this order, so that all that a row refers to is among what is read after it.
        records = layout.chunks(self._local)[0]
        names = [name for name in self._names() if not name.startswith(f"{layout.RECORDS}/")]
        names += [f"{layout.RECORDS}/{chunk.path(self._local).name}" for chunk in records]
        closing = []
        for name in sorted(names, key=_order):
            path = self._local / name
            if path.parent.name != layout.ATTEMPTS:
                self._send(name, (path.stat().st_size, path.stat().st_mtime_ns), path)
            elif self._sent.get(name) != (text := path.read_bytes()):
                description = json.loads(text)
                if description["closed"]:  # which the bucket may say only after the last rows
                    closing.append((name, text))
                still_open = json.dumps(description | {"closed": False, "batches": 0}).encode()
                self._send(name, "open" if description["closed"] else text, still_open)
        if records == layout.chunks(self._local)[0]:  # else the listing may have been torn
            for name in self._sent.keys() - names:
                if _is_replaced(name, records):
                    with suppress(FileNotFoundError), as_os_errors():
                        self._remote.fs.rm_file(str(self._remote.path / name))
                del self._sent[name]
            for name, text in closing:
                self._send(name, text, text)
        self._progressed = time.monotonic()

    def _names(self) -> list[str]:
        files = (x for x in self._local.rglob("[!.]*") if not x.is_dir())
        return [each.relative_to(self._local).as_posix() for each in files]

    def _send(self, name: str, version: object, content: Path | bytes) -> None:
        if self._sent.get(name) != version:
            _put(self._remote / name, content)
            self._sent[name], self._progressed = version, time.monotonic()


def _order(name: str) -> tuple[int, bool, str]:
    folder = name.rpartition("/")[0]
    return (
        _FOLDERS.index(folder) if folder in _FOLDERS else len(_FOLDERS),
        name.endswith(".json"),
        name,
    )


def _is_replaced(name: str, records: list[layout.Chunk]) -> bool:
    """Whether a file that is gone locally was merged or superseded, and so may leave the bucket."""
    if not name.startswith(f"{layout.RECORDS}/"):
        return name.startswith((layout.ROLLUPS, layout.NEURONS))
    return any(each.holds(layout.chunk_named(name.rpartition("/")[2])) for each in records)


def _put(target: RemotePath, content: Path | bytes) -> None:
    with as_os_errors():
        if not target.fs.async_impl:  # object stores have no folders
            target.fs.makedirs(str(target.path.parent), exist_ok=True)
        if isinstance(content, bytes):
            target.fs.pipe_file(str(target.path), content)
        else:
            target.fs.put_file(str(content), str(target.path))


class _InlineExecutor(ThreadPoolExecutor):
    """Runs work in the caller. DNS lookups need an executor, and at exit Python's are shut down."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        try:
            future.set_result(function(*args, **kwargs))
        except Exception as error:  # noqa: BLE001  # it is handed on
            future.set_exception(error)
        return future
