"""Finds a port, and serves until interrupted."""

import errno
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import uvicorn

from gradsight._core.errors import GradsightError
from .points import EVERY_STEP, Detail
from .runs import Runs
from .server import application

USUAL_PORT = 6116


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


def serve(runs: Runs, host: str, listener: socket.socket) -> None:
    app = application(runs, [host, listener.getsockname()[0]])
    config = uvicorn.Config(app, log_level="warning", ws="none", lifespan="off")
    with suppress(KeyboardInterrupt), ThreadPoolExecutor() as ahead:
        for run in runs.current()[:1]:  # while the page is loading
            ahead.submit(run.overview, None, EVERY_STEP, Detail())
            ahead.submit(run.findings)
        uvicorn.Server(config).run([listener])
