"""Places in the user's own code."""

import inspect
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib", "scripts")),
    str(Path(__file__).parents[1]) + "/",
    "<frozen",
)
_TAKES_STEPS = str(Path(__file__).parents[1] / "_api" / "steps.py")


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


Stack = tuple[Frame, ...]  # the outermost call first


@cache
def is_users(file: str) -> bool:
    return not file.startswith(_LIBRARIES) and "site-packages" not in file


def users_frames(frames: Iterable[tuple[str, int, str]]) -> Stack:
    return tuple(Frame(*frame) for frame in frames if is_users(frame[0]))


def live_frames() -> Iterator[FrameType]:
    """The calls under way, the innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def locals_of(frame: FrameType) -> dict[str, Any]:
    """A copy of the frame's local variables, which leaves the frame holding none of them.

    Up to Python 3.12 a frame keeps the dict that `f_locals` made, and so all that its names held.
    """
    made = frame.f_locals
    found = dict(made)
    is_unshared = sys.getrefcount(made) <= 3  # by the frame, by us, and as the argument
    if type(made) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED and is_unshared:
        made.clear()
    return found


def stack_now() -> Stack:
    """The user's frames, but for those of a test that called us to take the step."""
    stack = []
    for frame in live_frames():
        code = frame.f_code
        if code is as_if_at.__code__ and (line := frame.f_locals["line"]):
            stack.append(line)
        if code is as_if_at.__code__ or code.co_filename == _TAKES_STEPS:
            break
        if is_users(code.co_filename):
            stack.append(Frame(code.co_filename, frame.f_lineno, code.co_name))
    return tuple(stack[::-1])


def line_now() -> Frame | None:
    """The innermost of the user's frames."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return frame and Frame(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)


def as_if_at(line: Frame | None, function: Callable[..., Any], *args: Any) -> Any:
    """For a replay: what the function does is put down to this line."""
    return function(*args)


def call_site() -> int:
    """A hash of the instructions that led here, those in libraries too."""
    return hash(tuple((id(frame.f_code), frame.f_lasti) for frame in live_frames()))


def depth_of_user() -> int:
    """The `stacklevel` at which a warning of the caller's points to the user's own line."""
    files = (frame.f_code.co_filename for frame in live_frames())
    return next((depth for depth, file in enumerate(files) if is_users(file)), 1)
