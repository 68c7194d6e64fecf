"""The examples of a batch, and the rows that a tensor has for each."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gradsight._core.tensors import INPUT, TARGET, Array

Batch = Mapping[str, Array]
_LISTED = 8


class Layout(NamedTuple):
    """How many examples a batch has, and on which axis. Time may come first."""

    size: int
    axis: int = 0

    @classmethod
    def of(cls, batch: Batch) -> "Layout":
        first = next((x for name, x in batch.items() if name.startswith(INPUT)), None)
        if first is None:
            return cls(0)
        target = batch.get(TARGET, first)
        is_time_major = first.ndim > 2 and len(first) != len(target) == first.shape[1]
        axis = 1 if is_time_major else 0
        return cls(first.shape[axis], axis)

    def rows(self, values: Array, may_be_flattened: bool = True) -> Array | None:
        """A row for each example, or None if the tensor has no such axis."""
        if not (self.size and values.ndim and values.size):
            return None
        for axis in (self.axis, 0):
            if values.shape[axis : axis + 1] == (self.size,):
                return np.moveaxis(values, axis, 0).reshape(self.size, -1)
        if may_be_flattened and not self.axis and len(values) % self.size == 0:
            return values.reshape(self.size, -1)
        return None

    def norms(self, values: Array) -> Array | None:
        """Each example's L2 norm, which is NaN or Inf if the example holds any."""
        if (rows := self.rows(values)) is None or rows.dtype.kind not in "fiub":
            return None
        with np.errstate(all="ignore"):
            return np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=float))


def input_or_target(name: str) -> str:
    """The side of the batch that an array such as `:input:0` belongs to."""
    return INPUT if name.startswith(INPUT) else TARGET


def non_finite_in(norms: Array | None) -> list[int]:
    return [] if norms is None else np.flatnonzero(~np.isfinite(norms)).tolist()


def joined(batches: Sequence[Batch], layout: Layout) -> dict[str, Array]:
    """The micro-batches as one. Sequences of unlike lengths stay apart, as `:input@1`..."""
    whole: dict[str, Array] = {}
    for name in dict.fromkeys(name for batch in batches for name in batch):
        parts = [batch[name] for batch in batches if name in batch]
        axis = layout.axis if name.startswith(INPUT) and parts[0].ndim > 1 else 0
        if len({part.shape[:axis] + part.shape[axis + 1 :] for part in parts}) == 1:
            whole[name] = np.concatenate(parts, axis)
        else:
            whole |= {
                f"{name}@{i}": batch[name] for i, batch in enumerate(batches) if name in batch
            }
    return whole


def in_words(examples: Iterable[int]) -> str:
    """Such as "examples 3 and 5"."""
    *others, last = numbers = list(map(str, examples))
    if len(numbers) > _LISTED:
        others, last = numbers[:_LISTED], f"{len(numbers) - _LISTED} more"
    return f"examples {', '.join(others)} and {last}" if others else f"example {last}"
