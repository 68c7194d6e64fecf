"""Names: making them unique, matching them with `*` and `?`, and the index that may follow."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from types import EllipsisType

import numpy as np

from .errors import GradsightError, listing, nearest
from .tensors import Array

Patterns = str | Sequence[str]
Index = tuple[int | slice | EllipsisType | list[int], ...]


def as_patterns(patterns: Patterns | None, argument: str) -> tuple[str, ...]:
    """Accept one pattern or several."""
    if patterns is None:
        return ()
    listed = list(patterns) if isinstance(patterns, list | tuple | set) else [patterns]
    if not all(isinstance(pattern, str) and pattern for pattern in listed):
        raise GradsightError(
            f"{argument}= takes a name or a list of names, such as 'hidden1' or '*/kernel', "
            f"not {patterns!r}."
        )
    return tuple(map(str, listed))


@lru_cache(maxsize=1024)
def _regex(pattern: str, below: bool) -> re.Pattern[str]:
    body = re.escape(pattern).replace(r"\*", ".*").replace(r"\?", ".")
    return re.compile(body + ("([/.:#].*)?" if below else ""), re.DOTALL)


def matches(pattern: str, name: str) -> bool:
    return _regex(pattern, below=False).fullmatch(name) is not None


def covers(pattern: str, name: str) -> bool:
    """Whether the pattern matches the name, or a layer that it is a part, call or weight of."""
    return _regex(pattern, below=True).fullmatch(name) is not None


def select(patterns: Patterns, names: Sequence[str]) -> list[str]:
    """The names that the patterns mean, in the order of `names`. An exact name wins."""
    chosen: set[str] = set()
    for pattern in as_patterns(patterns, "name"):
        found = [pattern] if pattern in names else [n for n in names if matches(pattern, n)]
        if not found:
            raise GradsightError(no_match(pattern, names))
        chosen.update(found)
    return [name for name in names if name in chosen]


def require_name(name: object) -> None:
    if not isinstance(name, str):
        raise GradsightError(f"Give one name, such as 'hidden1', not {name!r}. names() lists them.")


def select_one(pattern: str, names: Sequence[str]) -> str:
    require_name(pattern)
    found = select(pattern, names)
    if len(found) > 1:
        raise GradsightError(f"{pattern!r} could mean {listing(found, 20)}. Name one of them.")
    return found[0]


def unique(name: str, taken: Sequence[str] | set[str]) -> str:
    """`name`, or the first of `name_1`, `name_2`... that is free."""
    candidate, number = name, 0
    while candidate in taken:
        number += 1
        candidate = f"{name}_{number}"
    return candidate


def no_match(pattern: str, names: Iterable[str]) -> str:
    return f"Nothing matches {pattern!r}. {nearest(pattern, names)}"


@dataclass(frozen=True)
class ElementPattern:
    """A pattern of tensors and the elements meant in each, as in `*/bias[:3]`."""

    text: str
    name: str
    index: Index

    @classmethod
    def parse(cls, text: str) -> "ElementPattern":
        found = re.fullmatch(r"(.+?)\[(.*)\]", text, re.DOTALL)
        if not found:
            return cls(text, text, (...,))
        parts = re.split(r",(?![^\[]*\])", found[2].strip().removesuffix(","))
        try:
            return cls(text, found[1].rstrip(), tuple(_axis_index(part.strip()) for part in parts))
        except (ValueError, TypeError):
            raise GradsightError(
                f"The index in {text!r} cannot be read. Use integers, slices and lists, "
                "as in 'out/kernel[2, 0]' or '*/bias[:3]'."
            ) from None

    def count(self, shape: tuple[int, ...]) -> int:
        """How many elements it means in a tensor of this shape, without listing them."""
        try:
            return int(np.broadcast_to(False, shape)[self.index].size)
        except IndexError as error:
            raise GradsightError(
                f"{self.text!r} does not fit a tensor of shape {shape} ({error}). "
                "Change the index, or narrow the name."
            ) from None

    def places(self, shape: tuple[int, ...]) -> Array:
        """Where its elements lie in the flattened tensor."""
        if not self.count(shape) or not shape:
            return np.zeros(self.count(shape), np.int64)
        axes = [np.broadcast_to(axis, shape)[self.index] for axis in np.indices(shape, sparse=True)]
        return np.unique(np.ravel_multi_index(axes, shape))


def element_labels(places: Array, shape: tuple[int, ...]) -> list[str]:
    """Places in a flattened tensor, written like `[2, 0]`."""
    return [str([int(i) for i in np.unravel_index(place, shape)]) for place in places]


def _axis_index(text: str) -> int | slice | EllipsisType | list[int]:
    if text == "...":
        return ...
    if text.startswith("[") and text.endswith("]"):
        return [int(item) for item in text[1:-1].split(",")]
    if ":" in text:
        found = slice(*(int(bound) if bound.strip() else None for bound in text.split(":")))
        found.indices(0)  # refuses a step of 0
        return found
    return int(text)
