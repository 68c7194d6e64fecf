"""Temporary changes to other people's classes and objects."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

_MISSING = object()


class Patches:
    """A set of replaced attributes that can be put back."""

    def __init__(self) -> None:
        self._undo: list[tuple[Any, str, Any, Any]] = []
        self._live = True

    def wrap(self, owner: Any, attribute: str, around: Callable[..., Any]) -> Callable[..., Any]:
        """Send calls of a function or method to `around(original, *args, **kwargs)`."""
        original = getattr(owner, attribute)

        @functools.wraps(original, updated=())
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if self._live:
                return around(original, *args, **kwargs)
            return original(*args, **kwargs)

        # Some frameworks read a method's arguments without looking through wrappers.
        setattr(wrapper, "__signature__", inspect.signature(original))  # noqa: B010
        self.replace(owner, attribute, wrapper)
        return wrapper

    def replace(self, owner: Any, attribute: str, value: Any) -> None:
        self._undo.append((owner, attribute, vars(owner).get(attribute, _MISSING), value))
        setattr(owner, attribute, value)

    def has(self, owner: Any, attribute: str) -> bool:
        return any(entry[0] is owner and entry[1] == attribute for entry in self._undo)

    def undo(self) -> None:
        self._live = False
        while self._undo:
            owner, attribute, original, ours = self._undo.pop()
            if vars(owner).get(attribute) is not ours:
                continue  # someone has wrapped our wrapper, which from now on only passes calls on
            if original is _MISSING:
                delattr(owner, attribute)
            else:
                setattr(owner, attribute, original)
