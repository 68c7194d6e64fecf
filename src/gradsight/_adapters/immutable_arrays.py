"""TensorFlow's and JAX's tensors on an accelerator, reduced there by their NumPy-like functions."""

import math
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gradsight._core.tensors import Array, Change, OnDevice, Reduction, dense, widened
from gradsight._stats.histogram import sample_places
from gradsight._stats.summary import around_axis

PIECE = 1 << 23  # elements at a time, which bounds the scratch memory


def tally(numpy: Any, piece: Any) -> Any:
    """The float64 tallies of each neuron of a piece (outer, neurons, inner). Adapters trace it."""
    over, is_good = (0, 2), numpy.isfinite(piece)
    masks = is_good, numpy.equal(piece, 0), numpy.isnan(piece)
    counts = [numpy.sum(numpy.asarray(mask, np.float32), over) for mask in masks]
    low = numpy.min(numpy.where(is_good, piece, np.float32(math.inf)), over)
    high = numpy.max(numpy.where(is_good, piece, np.float32(-math.inf)), over)
    finite, *others = (numpy.asarray(each, np.float64) for each in (*counts, low, high))
    wide = numpy.asarray(numpy.where(is_good, piece, np.float32(0)), np.float64)
    mean = numpy.sum(wide, over) / finite
    distances = numpy.where(is_good, wide - mean[:, None], np.float64(0))
    std = numpy.sqrt(numpy.sum(distances * distances, over) / finite)
    return numpy.stack([finite, *others, mean, std], axis=1)


@dataclass(eq=False)
class Library:
    """The functions that a framework provides. Each starts its work, and only `fetch` waits."""

    # tally(after, before, shape, start, end): of those rows of `after - before`, or of `after`.
    tally: Callable[[Any, Any, tuple[int, int, int], int, int], Any]
    take: Callable[[Any, Array], Any]  # the elements at these places of the flattened tensor
    split: Callable[[Any, int, int], Sequence[Any]]
    fetch: Callable[[list[Any]], Sequence[Array]]
    _unsent: "weakref.WeakSet[_Result]" = field(default_factory=weakref.WeakSet)
    _lock: threading.RLock = field(default_factory=threading.RLock)

    def later(self, tensor: Any) -> Callable[[], Array]:
        """A function that reads the tensor. Calling one fetches all the tensors that wait."""
        with self._lock:
            self._unsent.add(result := _Result(tensor))

        def read() -> Array:
            with self._lock:
                if result in self._unsent:
                    waiting = list(self._unsent)
                    arrays = self.fetch([each.values for each in waiting])
                    for each, array in zip(waiting, arrays, strict=True):
                        each.values = array
                    self._unsent.clear()
            return result.values

        return read


@dataclass(eq=False)
class _Result:
    values: Any


class Immutable(OnDevice):
    """A tensor of floats with at most 32 bits, or its change since `before`."""

    def __init__(self, library: Library, tensor: Any, before: Any = None) -> None:
        self.shape = tuple(map(int, tensor.shape))
        self._library, self._tensor, self._before = library, tensor, before

    def reduce(self, axis: int | None) -> Callable[[], Reduction]:
        library, size = self._library, math.prod(self.shape)
        width, inner = around_axis(self.shape, axis)
        if width == 1:
            inner = math.gcd(size, 1 << 10)
        block, rows = (size // width // inner, width, inner), max(PIECE // (width * inner), 1)
        parts = [
            library.later(library.tally(self._tensor, self._before, block, start, start + rows))
            for start in range(0, block[0], rows)
        ]
        sample = self._at(sample_places(size), widened)
        return lambda: Reduction(np.stack([part() for part in parts]), sample())

    def pick(self, places: Array) -> Callable[[], Array]:
        return self._at(places, lambda values: values.astype(np.float64))

    def copy(self) -> Callable[[], Array]:
        tensors = self._tensor, self._before
        return lambda: _less(*(x if x is None else widened(np.asarray(x)) for x in tensors))

    def rows(self, mask: Array) -> "Immutable":
        """The mask must choose consecutive examples."""
        chosen = np.flatnonzero(mask).tolist()
        return Immutable(self._library, self._tensor[chosen[0] : chosen[-1] + 1])

    def since(self, before: "Immutable") -> "Immutable":
        return Immutable(self._library, self._tensor, before._tensor)

    def split(self, count: int, axis: int) -> list["Immutable"]:
        parts = (self._library.split(each, count, axis) for each in self._operands())
        return [Immutable(self._library, *pair) for pair in zip(*parts, strict=True)]

    def _operands(self) -> list[Any]:
        return [self._tensor] if self._before is None else [self._tensor, self._before]

    def _at(self, places: Array, convert: Callable[[Array], Array]) -> Callable[[], Array]:
        reads = [self._library.later(self._library.take(x, places)) for x in self._operands()]
        return lambda: _less(*(convert(read()) for read in reads))


def _less(after: Any, before: Any = None) -> Array:
    return after if before is None else dense(Change(before, after))
