"""A dictionary for keys that cannot be hashed, such as a framework's variables."""

import weakref
from collections.abc import Iterator, KeysView, MutableMapping
from typing import Any, Generic, TypeVar

V = TypeVar("V")


class OwnReference(weakref.ref[Any]):
    """An entry of an `IdentityMap`. Its class tells it from the program's weak references."""

    __slots__ = ("place", "value")
    place: int
    value: Any


class IdentityMap(MutableMapping[Any, V], Generic[V]):
    """Compares keys with `is`, and does not keep them alive."""

    def __init__(self) -> None:
        entries: dict[int, OwnReference] = {}
        self._entries, self._drop = entries, lambda dead: entries.pop(dead.place, None)

    def __getitem__(self, key: Any) -> V:
        return self._entries[id(key)].value

    def __setitem__(self, key: Any, value: V) -> None:
        if (entry := self._entries.get(id(key))) is None:
            entry = OwnReference(key, self._drop)
        entry.place, entry.value = id(key), value
        self._entries[id(key)] = entry

    def __delitem__(self, key: Any) -> None:
        del self._entries[id(key)]

    def __contains__(self, key: object) -> bool:
        return id(key) in self._entries

    def __iter__(self) -> Iterator[Any]:
        keys = [reference() for reference in list(self._entries.values())]
        return (key for key in keys if key is not None)

    # The inherited versions of these raise and catch a KeyError, which is slow.

    def get(self, key: Any, default: Any = None) -> Any:
        entry = self._entries.get(id(key))
        return default if entry is None else entry.value

    def pop(self, key: Any, *default: Any) -> Any:
        if default and id(key) not in self._entries:
            return default[0]
        return self._entries.pop(id(key)).value

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if id(key) not in self._entries:
            self[key] = default
        return self[key]

    @property
    def ids(self) -> KeysView[int]:
        return self._entries.keys()

    def clear(self) -> None:
        self._entries.clear()

    def __len__(self) -> int:
        return len(self._entries)
