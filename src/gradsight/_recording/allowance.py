"""Decides which of a step's values fit in memory, and summarises the rest."""

import math
import weakref
from functools import reduce
from numbers import Real

import numpy as np

from gradsight._core.errors import GradsightError
from gradsight._core.ops import OpGraph, tensors_of
from gradsight._core.tensors import Array, Tensor
from gradsight._stats.summary import Summary, summarize

DEFAULT_MEMORY = 2 * 2**30
_TINY = 256  # bytes. A summary would take more
_LARGE = 2**16
_LEAST_ROWS = 32  # with fewer, the neurons' statistics take about as much as the values


def require_bytes(memory: float) -> float:
    if isinstance(memory, bool) or not isinstance(memory, Real) or not float(memory) >= 0:
        raise GradsightError(f"memory= takes a number of bytes, as in 500 * 10**6, not {memory!r}.")
    return memory


class Allowance:
    """The bytes that may be kept. An array counts for as long as it lives, and a view is free."""

    def __init__(self, limit: float) -> None:
        self.limit, self.used = limit, 0
        self._sizes: dict[int, int] = {}  # by the array's id
        self._large: weakref.WeakValueDictionary[object, Array] = weakref.WeakValueDictionary()

    def fits(self, size: float) -> bool:
        return size <= max(self.limit - self.used, _TINY)

    def count(self, values: Array) -> Array:
        """Charge the array to the allowance until it is freed, and return it."""
        if math.isfinite(self.limit):
            if not self._is_counted(values):
                self._sizes[id(values)] = values.nbytes
                self.used += values.nbytes
                weakref.finalize(values, self._release, id(values))
            if values.nbytes > _LARGE and values.dtype.kind == "f":
                self._large[_fingerprint(values)] = values
        return values

    def offer(self, values: Array, reserve: float = 0) -> Array | Summary:
        """The values if they fit, else their summary. A large one must leave `reserve` free."""
        has_no_statistics = values.dtype.kind in "OSUc"
        size = values.nbytes + (reserve if values.nbytes > _LARGE else 0)
        if has_no_statistics or self._is_counted(values) or self.fits(size):
            return self.count(values)
        return summary_of(values)

    def twin_of(self, values: Array) -> Array | None:
        """An equal array that is kept already, as a weight is by the op that read it."""
        twin = self._large.get(_fingerprint(values)) if values.nbytes > _LARGE else None
        return twin if twin is not None and np.array_equal(twin, values) else None

    def trim(self, ops: OpGraph) -> dict[str, Summary | None]:
        """Put summaries in place of the values that do not fit. Returns those of lost gradients."""
        offered = {name: self.offer(np.asarray(values)) for name, values in ops.values.items()}
        ops.summaries |= {name: x for name, x in offered.items() if isinstance(x, Summary)}
        gradients = {
            name: _gradient_summary(ops, name)
            for name, terms in ops.gradients.items()
            if any(part in ops.summaries for part in tensors_of(terms))
        }
        for name in ops.summaries:
            ops.values.pop(name, None)
            if ops.outline and ops.outline.values.pop(name, None) is not None:
                ops.outline.summaries[name] = ops.summaries[name]
        for name, turns in list(ops.iterations.items()):
            if any(isinstance(self.offer(np.asarray(turn)), Summary) for turn in turns):
                del ops.iterations[name]
                if name not in ops.values:
                    parts = (summary_of(np.ravel(turn)) for turn in turns)
                    ops.summaries[name] = reduce(Summary.pooled, parts)
        return gradients

    def _is_counted(self, values: Array) -> bool:
        return id(values) in self._sizes or id(values.base) in self._sizes

    def _release(self, array_id: int) -> None:
        self.used -= self._sizes.pop(array_id)


def _fingerprint(values: Array) -> object:
    return values.shape, values.dtype, values.flat[:: values.size // 61 + 1].tobytes()


def summary_of(values: Array) -> Summary:
    """The summary of an op's output, which may hold integers or booleans."""
    by_neuron = math.prod(values.shape[:-1]) >= _LEAST_ROWS
    return summarize(Tensor("", "activation" if by_neuron else "weight", values))


def _gradient_summary(ops: OpGraph, name: str) -> Summary | None:
    """The summary of a tensor's gradient. None if its terms' summaries do not determine it."""
    if (whole := ops.gradient(name)) is not None:
        return summary_of(np.asarray(whole))
    first, *others = ops.gradients[name]
    if others or first.rows:
        return None
    scaled: Summary = ops.summaries[first.values]
    if (scale := ops.loss_scale) == 1:
        return scaled
    # Bins that lie within an octave stay whole when divided by a power of two.
    if math.frexp(scale)[0] != 0.5 or scaled.histogram.shift > np.finfo(float).nmant:
        return None
    return Summary(
        scaled.moments.divided(scale),
        scaled.histogram._replace(starts=scaled.histogram.starts / scale),
        scaled.neurons and scaled.neurons.divided(scale),
    )
