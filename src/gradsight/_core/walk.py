"""Walks over graphs, nested containers and the program's objects."""

import gc
from collections.abc import Callable, Hashable, Iterable, Iterator
from types import FrameType, ModuleType
from typing import Any, TypeVar

from .source import is_users

Node = TypeVar("Node", bound=Hashable)


def reachable(starts: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """The starts and all that they lead to, each after its neighbours (cycles aside)."""
    order: list[Node] = []
    seen: set[Node] = set()
    for start in starts:
        if start in seen:
            continue
        seen.add(start)
        stack = [(start, iter(neighbours(start)))]
        while stack:
            node, rest = stack[-1]
            for other in rest:
                if other not in seen:
                    seen.add(other)
                    stack.append((other, iter(neighbours(other))))
                    break
            else:
                order.append(node)
                stack.pop()
    return order


def all_objects(start: Any) -> list[Any]:
    """The objects that the collector lists, and those that `gc.freeze()` hides behind `start`."""
    gc.collect()
    found = {id(each): each for each in gc.get_objects()}
    seen: set[int] = set()
    waiting = [start] if gc.get_freeze_count() else []
    while waiting:
        thing = waiting.pop()
        if id(thing) not in seen and _may_be_users(thing):
            seen.add(id(thing))
            found[id(thing)] = thing
            waiting += filter(gc.is_tracked, gc.get_referents(thing))
    return list(found.values())


def _may_be_users(thing: Any) -> bool:
    """Whether to walk into it. Libraries' modules and their dicts would lead to everything."""
    if issubclass(type(thing), ModuleType):
        thing = vars(thing)
    if type(thing) is dict and "__spec__" in thing:
        return is_users(thing.get("__file__") or "<frozen") or thing.get("__name__") == "__main__"
    return not issubclass(type(thing), type | FrameType)


def leaves(given: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """What nested dicts, lists and tuples hold, each with its path, such as `batch['x'][0]`."""
    if isinstance(given, dict):
        for key, item in given.items():
            yield from leaves(item, f"{path}[{key!r}]" if path else key)
    elif isinstance(given, list | tuple):
        for place, item in enumerate(given):
            yield from leaves(item, f"{path}[{place}]")
    else:
        yield path, given
