"""A dictionary for keys that cannot be hashed, such as a framework's variables."""

import weakref
from collections.abc import Iterator, KeysView, MutableMapping
from typing import Any, Generic, TypeVar

V = TypeVar("V")


class OwnReference(weakref.ref[Any]):
    """Ours can be told from the program's."""

    __slots__ = ()


class IdentityMap(MutableMapping[Any, V], Generic[V]):
    """Compares keys with `is`, and does not keep them alive."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Any], V]] = {}

    def __getitem__(self, key: Any) -> V:
        return self._entries[id(key)][1]

    def __setitem__(self, key: Any, value: V) -> None:
        entries, place = self._entries, id(key)
        entries[place] = OwnReference(key, lambda _: entries.pop(place, None)), value

    def __delitem__(self, key: Any) -> None:
        del self._entries[id(key)]

    def __contains__(self, key: object) -> bool:
        return id(key) in self._entries

    def __iter__(self) -> Iterator[Any]:
        keys = [reference() for reference, _ in list(self._entries.values())]
        return (key for key in keys if key is not None)

    def get(self, key: Any, default: Any = None) -> Any:  # the inherited one raises and catches
        entry = self._entries.get(id(key))
        return default if entry is None else entry[1]

    @property
    def ids(self) -> KeysView[int]:
        return self._entries.keys()

    def clear(self) -> None:
        self._entries.clear()

    def __len__(self) -> int:
        return len(self._entries)
