"""Finds the runs and a port, and serves until interrupted."""

import errno
import os
import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import uvicorn

from gradsight._core.errors import GradsightError
from gradsight._store.layout import MARKER
from gradsight._store.reader import Reader
from .answers import Answers
from .points import EVERY_STEP, Detail
from .server import application

USUAL_PORT = 6116


def open_runs(dirs: Sequence[Path]) -> list[Answers]:
    """A folder that holds runs stands for them. Each is named by what tells it from the others."""
    readers = {run.resolve(): Reader(run) for dir in dirs for run in _runs_in(dir)}
    shared = os.path.commonpath([run.parent for run in readers])
    return [Answers(reader, run.relative_to(shared).as_posix()) for run, reader in readers.items()]


def _runs_in(dir: Path) -> list[Path]:
    if (dir / MARKER).exists():
        return [dir]
    return sorted(marker.parent for marker in dir.glob(f"*/{MARKER}")) or [dir]


def listen(host: str, port: int | None) -> socket.socket:
    """With no port, the usual one, or a free one if that is taken."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, USUAL_PORT if port is None else port), family=family)
    except OSError as error:
        if port is None and error.errno == errno.EADDRINUSE:
            return listen(host, 0)
        raise GradsightError(
            f"Cannot listen on {host!r}: {error.strerror}. Choose another --host or --port."
        ) from None


def address(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"


def serve(runs: Sequence[Answers], host: str, listener: socket.socket) -> None:
    app = application(runs, [host, listener.getsockname()[0]])
    config = uvicorn.Config(app, log_level="warning", ws="none", lifespan="off")
    with suppress(KeyboardInterrupt), ThreadPoolExecutor() as ahead:
        ahead.submit(runs[0].overview, None, EVERY_STEP, Detail())  # while the page is loading
        uvicorn.Server(config).run([listener])
