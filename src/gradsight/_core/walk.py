"""The one walk over a graph."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeVar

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
