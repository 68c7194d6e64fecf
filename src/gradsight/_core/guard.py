"""Runs gradsight's own code inside a training step, so that it neither fails nor is recorded."""

import re
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .errors import GradsightError, GradsightWarning

FAILURE = "failure"  # begins the topic of each warning about a fault of our own


class _Thread(threading.local):
    guards = 0  # how many are open


_this_thread = _Thread()


def is_own_code() -> bool:
    """Whether this thread is inside a `Guard`. Hooks then pass calls on unseen."""
    return _this_thread.guards > 0


@contextmanager
def as_users_code() -> Iterator[None]:
    """Lift the open guards. The debugger's prompt runs inside one, and may take a step."""
    guards, _this_thread.guards = _this_thread.guards, 0
    try:
        yield
    finally:
        _this_thread.guards = guards


class Guard:
    """Turns a failure in its block into a warning. A class, since it wraps each tensor."""

    __slots__ = ("_task", "_warn")

    def __init__(self, warn: Callable[[str, str], None], task: str) -> None:
        self._warn, self._task = warn, task

    def __enter__(self) -> None:
        _this_thread.guards += 1

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        _this_thread.guards -= 1
        # With a warning of ours raised, the user has asked for warnings to be errors.
        if error is None or not isinstance(error, Exception) or isinstance(error, GradsightWarning):
            return False
        if isinstance(error, GradsightError):
            self._warn(str(error), str(error))
        else:
            self._warn(
                f"{FAILURE}: {signature(error)}",
                f"failed while {self._task} ({type(error).__name__}: {error}). Training goes on, "
                "but the record has gaps. Leave the tensor out with exclude=, and please report "
                "this.",
            )
        return True


def signature(error: BaseException) -> str:
    """The same for each recurrence of one failure, whichever tensor, file or size it names."""
    raised_at = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    gist = re.sub(r"""'[^']*'|"[^"]*"|\d+""", "", str(error))
    return f"{type(error).__name__} {raised_at[-1:]} {gist}"
