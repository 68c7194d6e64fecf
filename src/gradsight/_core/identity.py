"""A dictionary for keys that cannot be hashed, such as a framework's variables."""

import weakref
from collections.abc import Iterator, MutableMapping
from typing import Any, Generic, TypeVar

V = TypeVar("V")


class IdentityMap(MutableMapping[Any, V], Generic[V]):
    """Compares keys with `is`, and does not keep them alive."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Any], V]] = {}

    def __getitem__(self, key: Any) -> V:
        return self._entries[id(key)][1]

    def __setitem__(self, key: Any, value: V) -> None:
        entries, place = self._entries, id(key)
        entries[place] = weakref.ref(key, lambda _: entries.pop(place, None)), value

    def __delitem__(self, key: Any) -> None:
        del self._entries[id(key)]

    def __contains__(self, key: object) -> bool:
        return id(key) in self._entries

    def __iter__(self) -> Iterator[Any]:
        keys = [reference() for reference, _ in list(self._entries.values())]
        return (key for key in keys if key is not None)

    def __len__(self) -> int:
        return len(self._entries)
