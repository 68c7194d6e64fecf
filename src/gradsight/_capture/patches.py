"""Temporary changes to other people's classes and objects."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

Original = Callable[..., Any]  # what a hook stands in for, and is given first
_MISSING = object()


@contextmanager
def temporarily(owner: Any, **attributes: Any) -> Iterator[None]:
    """Set attributes for the length of a block."""
    earlier = {name: getattr(owner, name) for name in attributes}
    try:
        for name, value in attributes.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in earlier.items():
            setattr(owner, name, value)


class Patches(ExitStack):
    """Replaces attributes, and puts them back when it is closed."""

    def __init__(self) -> None:
        super().__init__()
        self._replaced: set[tuple[int, str]] = set()

    def wrap(self, owner: Any, attribute: str, around: Callable[..., Any]) -> Callable[..., Any]:
        """Send calls of a function or method to `around(original, *args, **kwargs)`."""
        original = getattr(owner, attribute)

        @functools.wraps(original, updated=())
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if self._replaced:
                return around(original, *args, **kwargs)
            return original(*args, **kwargs)

        # Some frameworks read a method's arguments without looking through wrappers.
        setattr(wrapper, "__signature__", inspect.signature(original))  # noqa: B010
        self.replace(owner, attribute, wrapper)
        return wrapper

    def replace(self, owner: Any, attribute: str, value: Any) -> None:
        self.callback(self._put_back, owner, attribute, vars(owner).get(attribute, _MISSING), value)
        self._replaced.add((id(owner), attribute))
        setattr(owner, attribute, value)

    def has(self, owner: Any, attribute: str) -> bool:
        return (id(owner), attribute) in self._replaced

    def _put_back(self, owner: Any, attribute: str, original: Any, ours: Any) -> None:
        self._replaced.clear()
        if vars(owner).get(attribute) is not ours:
            return  # someone has wrapped our wrapper, which from now on only passes calls on
        if original is _MISSING:
            delattr(owner, attribute)
        else:
            setattr(owner, attribute, original)
