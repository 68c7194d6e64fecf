"""What gradsight raises and warns with."""

import difflib
from collections.abc import Iterable


class GradsightError(ValueError):
    """A request that cannot be met. The message names the cause and the cure.

    >>> gs.watch(model, every=0)
    Traceback (most recent call last):
    GradsightError: every= takes 'auto' or a number of steps from 1 up, not 0.
    """


class GradsightWarning(UserWarning):
    """Something was not recorded or not read. The message names the cause and the cure.

    >>> import warnings
    >>> warnings.simplefilter("error", gs.GradsightWarning)  # so that a test fails on any gap
    >>> gs.watch(model).close()
    Traceback (most recent call last):
    GradsightWarning: gradsight: the watch saw no training step, ...
    """


def listing(names: Iterable[object], most: int = 6) -> str:
    """Quote the first few names and count the rest."""
    names = list(names)
    shown = ", ".join(repr(name) for name in names[:most])
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def nearest(wanted: str, names: Iterable[str]) -> str:
    """A sentence that offers the names closest to a mistyped one."""
    close = difflib.get_close_matches(wanted, list(dict.fromkeys(names)), n=3, cutoff=0)
    return f"The nearest names are {listing(close)}." if close else "There are no names yet."
