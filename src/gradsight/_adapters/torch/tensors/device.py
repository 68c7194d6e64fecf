"""Tensors that stay on their accelerator, and are summarised there."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
import torch

from gradsight._core.tensors import Array, Change, OnDevice, Reduction, Sparse, dense
from gradsight._stats import tallies
from gradsight._stats.histogram import SAMPLE, sample_places
from . import fused, reduction
from .transfer import Result, stream_of, to_device

CPU_IS_HOST = True  # the tests clear this, to send CPU tensors the way of an accelerator's


def is_remote(tensor: torch.Tensor) -> bool:
    return not (tensor.is_cpu and CPU_IS_HOST)


def exact(tensor: torch.Tensor, copy: bool = False) -> torch.Tensor:
    """The same numbers as float32 or float64, whichever holds them."""
    is_narrow = tensor.dtype == torch.float32 or tensor.element_size() <= 2
    return tensor.to(torch.float32 if is_narrow else reduction.widest(tensor.device), copy=copy)


class Dense(OnDevice):
    """A tensor, or its change since `before`."""

    def __init__(self, tensor: torch.Tensor, before: torch.Tensor | None = None) -> None:
        self.shape = tuple(tensor.shape)
        self._tensor = tensor.detach()
        self._before = None if before is None else before.detach()

    def _part(self, of: Callable[[torch.Tensor], torch.Tensor], copy: bool = False) -> torch.Tensor:
        if self._before is None:
            return exact(of(self._tensor), copy)
        return exact(of(self._tensor)) - exact(of(self._before))

    @property
    def shares_launches(self) -> bool:  # type: ignore[override]
        return fused.is_gathering() and fused.takes(self._tensor, self._before)

    def reduce(self, axis: int | None) -> Callable[[], Reduction]:
        if fused.takes(self._tensor, self._before):
            return fused.reduce(self._tensor, self._before, axis, _by_plain_ops)
        return self.by_plain_ops(axis)

    def by_plain_ops(self, axis: int | None) -> Callable[[], Reduction]:
        def piece_at(index: reduction.Index) -> torch.Tensor:
            is_usual = self._before is None and self._tensor.dtype in fused.DTYPES
            return self._tensor[index] if is_usual else self._part(lambda x: x[index])

        parts, sample = reduction.tally(piece_at, self.shape, axis), self._sample()
        return lambda: Reduction(parts(), sample())

    def since(self, before: "Dense") -> "Dense":
        return Dense(self._tensor, before._tensor)

    def _sample(self) -> Callable[[], Array]:
        if math.prod(self.shape) <= SAMPLE:
            return Result(self._part(torch.flatten, copy=True))
        device = self._tensor.device
        index = _sample_index(self.shape, device, stream_of(device))
        return Result(self._part(lambda x: x[index]))

    def pick(self, places: Array) -> Callable[[], Array]:
        index = _index(places, self.shape or (1,), self._tensor.device)
        after, before = (
            None if x is None else Result(exact(torch.atleast_1d(x)[index]))
            for x in (self._tensor, self._before)
        )

        def picked() -> Array:
            assert after
            wide = after().astype(np.float64)
            return dense(Change(before(), wide)) if before else wide

        return picked

    def copy(self) -> Callable[[], Array]:
        return Result(self._part(lambda x: x, copy=True))

    def rows(self, mask: Array) -> "Dense":
        index = _index(np.flatnonzero(mask), mask.shape, self._tensor.device)
        return Dense(self._part(lambda x: x[index]))

    def padded(self, mask: Array) -> "Dense":
        outside = ~mask.reshape(mask.shape + (1,) * (len(self.shape) - mask.ndim))
        whole = self._part(lambda x: x)
        return Dense(whole.masked_fill(to_device(outside, whole.device), 0))

    def split(self, count: int, axis: int) -> list["Dense"]:
        whole = [self._tensor] if self._before is None else [self._tensor, self._before]
        return [Dense(*parts) for parts in zip(*(x.chunk(count, axis) for x in whole), strict=True)]


def on_device(tensor: torch.Tensor) -> Dense | None:
    """For a tensor that nothing will change. None if it is better read on the host."""
    is_large = tensor.numel() > tallies.SMALL and tensor.is_floating_point()
    return Dense(tensor) if is_large and is_remote(tensor) and not tensor.is_sparse else None


class Scattered(OnDevice):
    """A sparse tensor, from entries that may repeat a position. `coalesce` would wait."""

    def __init__(self, positions: torch.Tensor, values: torch.Tensor, shape: Sequence[int]) -> None:
        self.shape = tuple(shape)
        self._leading = self.shape[: len(positions)]
        self._values = values.detach()
        self._rows = positions[0]
        for position, length in zip(positions[1:], self._leading[1:], strict=True):
            self._rows = self._rows * length + position

    def _summed(self, slots: torch.Tensor, count: int, entries: torch.Tensor) -> torch.Tensor:
        wide = entries.to(reduction.widest(entries.device))
        return wide.new_zeros((count, *wide.shape[1:])).index_add_(0, slots, wide)

    def stored(self) -> Dense:
        # How many rows differ is not known here. Slots that are left over stand for rows of zeros.
        rows, order = self._rows.sort()
        slots = (rows != torch.cat([rows[:1], rows[:-1]])).cumsum(0)
        count = min(len(rows), math.prod(self._leading))
        return Dense(self._summed(slots, count, self._values[order]))

    def pick(self, places: Array) -> Callable[[], Array]:
        width = math.prod(self._values.shape[1:])
        rows, slot_of_place = np.unique(places // width, return_inverse=True)
        # Entries of other rows go to a last slot, which is not read.
        wanted = to_device(np.append(rows, math.prod(self._leading)), self._rows.device)
        slots = torch.searchsorted(wanted, self._rows.contiguous())
        slots.masked_fill_(wanted[slots] != self._rows, len(rows))
        totals = Dense(self._summed(slots, len(wanted), self._values))
        return totals.pick(slot_of_place * width + places % width)

    def copy(self) -> Callable[[], Sparse]:
        rows, values = Result(self._rows.clone()), Result(exact(self._values, copy=True))
        leading, shape = self._leading, self.shape
        return lambda: Sparse.summed(
            np.stack(np.unravel_index(rows(), leading), 1), values(), shape
        )

    def _dense(self) -> Dense:
        """For what a weight's gradient never needs."""
        whole = self._summed(self._rows, math.prod(self._leading), self._values)
        return Dense(whole.view(self.shape))

    def reduce(self, axis: int | None) -> Callable[[], Reduction]:
        return self._dense().reduce(axis)

    def rows(self, mask: Array) -> Dense:
        return self._dense().rows(mask)

    def padded(self, mask: Array) -> Dense:
        return self._dense().padded(mask)

    def split(self, count: int, axis: int) -> list[Dense]:
        return self._dense().split(count, axis)


def _by_plain_ops(
    tensor: torch.Tensor, before: torch.Tensor | None, axis: int | None
) -> Callable[[], Reduction]:
    return Dense(tensor, before).by_plain_ops(axis)


def _index(places: Array, shape: tuple[int, ...], device: torch.device) -> tuple[torch.Tensor, ...]:
    """An index for each axis, since to flatten a tensor may be to copy it."""
    return to_device(np.stack(np.unravel_index(places, shape)), device).unbind()


@lru_cache(maxsize=128)
def _sample_index(
    shape: tuple[int, ...], device: torch.device, stream: torch.Stream | None
) -> tuple[torch.Tensor, ...]:
    """One for each stream, since another could read it before it has arrived."""
    return _index(sample_places(math.prod(shape)), shape, device)
