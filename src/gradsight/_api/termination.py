"""Closes the open watches when SIGTERM is about to end the process, which it then does.

The program must not see our handler, or a library that calls the handler before its own would end
the process where it would have gone on. So `signal` shows the default action in its place.
"""

import math
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any

from gradsight._capture.patches import Patches
from gradsight._core.guard import is_own_code
from gradsight._core.source import live_frames

_GRACE = 20.0  # seconds, after which a disk or a bucket that hangs no longer holds up the end
_STEP_GRACE = 2.0  # seconds that our own code gets, if the signal finds it at work
_RECORDING_CODE = tuple(str(Path(__file__).parents[1] / x) for x in ("_capture", "_recording"))

_closers: list[Callable[[], None]] = []
_patches = Patches()
_first_signal_time = math.inf


def close_on_sigterm(close: Callable[[], None]) -> None:
    """Have `close` called at SIGTERM.

    No handler is set off the main thread, or in process 1, which by default ignores the signal.
    """
    _closers.append(close)
    is_possible = threading.current_thread() is threading.main_thread() and os.getpid() != 1
    if is_possible and not _patches.has(signal, "signal"):
        _patches.wrap(signal, "signal", _set_handler)
        _patches.wrap(signal, "getsignal", lambda get, number: _shown(get(number)))
        if _real_handler(signal.SIGTERM) is signal.SIG_DFL:
            _set_real_handler(signal.SIGTERM, _on_sigterm)


def forget(close: Callable[[], None]) -> None:
    with suppress(ValueError):
        _closers.remove(close)
    if not _closers:
        _uninstall()


def _uninstall() -> None:
    _closers.clear()
    _patches.close()
    if _real_handler(signal.SIGTERM) is _on_sigterm:
        with suppress(ValueError):  # off the main thread. It then stays, with nothing to close
            _set_real_handler(signal.SIGTERM, signal.SIG_DFL)


def _set_handler(set_it: Callable[..., Any], number: int, handler: Any) -> Any:
    is_default = number == signal.SIGTERM and handler == signal.SIG_DFL
    return _shown(set_it(number, _on_sigterm if is_default else handler))


def _shown(handler: Any) -> Any:
    """The handler as the program is told of it: ours passes for the default action."""
    return signal.SIG_DFL if handler is _on_sigterm else handler


def _on_sigterm(number: int, frame: FrameType | None) -> None:
    global _first_signal_time
    if _real_handler(number) is not _on_sigterm:
        return  # another handler has called us, and it decides
    _first_signal_time = min(_first_signal_time, time.monotonic())
    # A wrapper is on the stack for as long as the program's own call is, so only the rest counts.
    files = (x.f_code.co_filename for x in live_frames() if x.f_code.co_name != "wrapper")
    is_recording = is_own_code() or any(file.startswith(_RECORDING_CODE) for file in files)
    if is_recording and time.monotonic() < _first_signal_time + _STEP_GRACE:
        _send_again(0.001)
        return
    _set_real_handler(number, signal.SIG_DFL)
    _send_again(_GRACE)
    try:
        for close in list(_closers):
            with suppress(Exception):
                close()
    finally:
        signal.raise_signal(number)


def _send_again(seconds: float) -> None:
    threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGTERM)).start()


_real_handler, _set_real_handler = signal.getsignal, signal.signal
if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=_uninstall)
