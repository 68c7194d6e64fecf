"""A forward pass, noted so that it can be run again although it is written inline in a loop.

Each call of a model is one piece of work, and so is each op between the models and the loss. Only
what came from outside, such as the batch, is held, so no activation is kept alive.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

from gradsight._core.source import Frame, as_if_at
from gradsight._core.tensors import INPUT, TARGET, Array
from gradsight._core.walk import reachable
from .events import next_turn, numbered
from .names import parts_of

_LABELS = "labels", "label", "targets", "target"  # keywords by which a model is given its targets

Read = Callable[[Any], Array | None]


class Held:
    """A tensor from outside the pass. `tensor` may be a slot, for a traced step to fill."""

    __slots__ = ("is_cut", "mark", "tensor")

    def __init__(self, tensor: Any, is_cut: bool = False, mark: object = None) -> None:
        self.tensor, self.mark = tensor, mark  # the mark changes if the tensor does
        self.is_cut = is_cut  # it came from the weights, by a way that was not seen


class Result:
    """One of the tensors that a piece of work gave."""

    __slots__ = ("place", "work")

    def __init__(self, work: "Work", place: int) -> None:
        self.work, self.place = work, place


@dataclass(eq=False, slots=True)
class Work:
    """`run(args, kwargs)` gives its tensors. `Held` and `Result` stand for those in `arguments`."""

    run: Callable[[Any, Any], Sequence[Any]]
    arguments: tuple[Any, ...]  # empty once they have been let go
    line: Frame | None  # of the user's, that led to it
    model: Any = None  # if it is the call of one
    turn: int = field(default_factory=next_turn)
    is_loss: bool = False  # one of the framework's, so that what it is given is the target
    is_differentiated: bool = False
    name: str = ""  # of its function

    def sources(self) -> list["Work"]:
        return [each.work for each in stand_ins(self.arguments) if isinstance(each, Result)]


def mapped(function: Callable[[Any], Any], given: Any) -> Any:
    """The same nest of tuples, lists and dicts, with the function applied to its leaves."""
    kind = type(given)
    if kind is tuple or kind is list:
        return kind([mapped(function, each) for each in given])
    if kind is dict:
        return {key: mapped(function, each) for key, each in given.items()}
    if isinstance(given, tuple) and hasattr(given, "_make"):
        return given._make([mapped(function, each) for each in given])
    return function(given)


def stand_ins(given: Any) -> list[Held | Result]:
    leaves: list[Any] = []
    mapped(leaves.append, given)
    return [each for each in leaves if isinstance(each, Held | Result)]


def works_behind(roots: Any) -> list[Work]:
    """In the order in which they ran."""
    ends = (each.work for each in stand_ins(roots) if isinstance(each, Result))
    return sorted(reachable(ends, Work.sources), key=lambda work: work.turn)


def held_by(works: Sequence[Work]) -> list[Held]:
    return [x for work in works for x in stand_ins(work.arguments) if isinstance(x, Held)]


def run_again(roots: Any, value_of: Callable[[Held], Any]) -> Any:
    """The roots, made anew."""
    results: dict[Work, Sequence[Any]] = {}

    def resolve(leaf: Any) -> Any:
        if isinstance(leaf, Result):
            return results[leaf.work][leaf.place]
        return value_of(leaf) if isinstance(leaf, Held) else leaf

    for work in works_behind(roots):
        results[work] = as_if_at(work.line, work.run, *mapped(resolve, work.arguments))
    return mapped(resolve, roots)


def batch_of(works: Sequence[Work], read: Read) -> dict[str, Array]:
    """What the models were given, and the arrays beside it that have a row for each example.

    `read` gives the values of any leaf of the arguments that is data, and else None.
    """
    batch: dict[str, Array] = {}
    seen: set[object] = set()

    def unseen(leaf: Any) -> Array | None:
        if (values := _array(read, leaf)) is None:
            return None
        if (key := (values.dtype, hash(values.tobytes()))) in seen:
            return None
        seen.add(key)
        return values

    takers = [work for work in works if work.model is not None]
    if not takers:  # then the first op that is given data stands for the model
        takers = [work for work in works if parts_of(work.arguments, partial(_array, read))][:1]
    given = filter(None, (dict(_named(work, read, unseen)) for work in takers))
    for call, parts in enumerate(given, 1):
        batch |= {name.replace(INPUT, numbered(INPUT, call), 1): x for name, x in parts.items()}
    sizes = _batch_sizes(next(iter(batch.values()))) if batch else set()
    seen.clear()  # a target may equal the input
    ops = sorted((x for x in works if x not in takers), key=lambda work: not work.is_loss)
    others = (x for work in ops for x in parts_of(work.arguments, unseen).values())
    for values in others:
        if values.size and any(len(values) % size == 0 for size in sizes):
            names = (f"{TARGET}:{place}" if place else TARGET for place in count())
            batch[next(name for name in names if name not in batch)] = values
    return batch


def _batch_sizes(first_input: Array) -> set[int]:
    """The lengths that may be the batch's. In a sequence, time may come first."""
    axes = 2 if first_input.ndim > 2 else 1
    return {length for length in first_input.shape[:axes] if length}


def _array(read: Read, leaf: Any) -> Array | None:
    values = read(leaf)
    return values if values is not None and values.ndim else None


def _named(work: Work, read: Read, unseen: Read) -> Iterator[tuple[str, Array]]:
    args, kwargs = work.arguments
    labels = next((key for key in _LABELS if key in kwargs), None)
    rest = {key: value for key, value in kwargs.items() if key != labels}
    positional = parts_of(args[0] if len(args) == 1 else args, unseen)
    for part, values in (positional | parts_of(rest, unseen)).items():
        yield INPUT + part, values
    for part, values in parts_of(kwargs.get(labels or ""), read).items():
        yield TARGET + part, values
