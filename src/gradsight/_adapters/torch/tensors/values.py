"""PyTorch's tensors as the values of `_core.tensors`."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, SupportsFloat

import numpy as np
import torch
from torch.utils.dlpack import to_dlpack

from gradsight._capture.provenance import stride_for
from gradsight._core.errors import GradsightError
from gradsight._core.tensors import Array, Change, Sparse, Values
from .. import compat
from . import device, sharding, transfer


def values_of(tensor: Any) -> Values:
    if is_ordinary(tensor):
        return view_of(tensor)
    tensor = _plain(tensor)
    if device.is_remote(tensor):
        if tensor.is_sparse:
            return device.Scattered(*compat.sparse_entries(tensor), tensor.shape)
        return device.Dense(tensor)
    if tensor.is_sparse:
        merged = tensor.coalesce()
        return Sparse(_array(merged.indices()).T, _array(merged.values()), tuple(tensor.shape))
    return _array(tensor)


def change_of(before: Any, after: Any) -> Values:
    """`before` is as `copies_of` gave it."""
    if isinstance(before, np.ndarray):
        if is_ordinary(after):
            return Change(before, view_of(after))
        before = torch.from_numpy(before).to(after.device)
    before, after = _plain(before), _plain(after)
    if device.is_remote(after):
        return device.Dense(after, before)
    return Change(_array(before), _array(after))


def as_number(value: Any) -> SupportsFloat:
    """A scalar as it is now. One on an accelerator is not waited for."""
    if isinstance(value, torch.Tensor) and device.is_remote(value):
        return transfer.Result(device.exact(value.detach(), copy=True))
    return float(value)


def sample_of(tensor: Any) -> Callable[[], Array]:
    """A few elements as they are now, from the same places in any tensor of this shape."""
    if is_ordinary(tensor):
        values = view_of(tensor).flat[:: stride_for(tensor.numel())]
        return lambda: values
    tensor = sharding.local(tensor.detach())
    if tensor.is_sparse:  # sums of rows, which add up as the elements do
        tensor = compat.sparse_entries(tensor)[1].sum(0)
    flat = (tensor.real if tensor.is_complex() else tensor).flatten()
    picked = device.exact(flat[:: stride_for(len(flat))], copy=True)
    return transfer.Result(picked) if device.is_remote(picked) else picked.numpy


def copy_of(tensor: Any) -> Callable[[], Array]:
    """A small float32 or integer tensor as it is now. One on an accelerator is not waited for."""
    copy = tensor.detach().to(
        torch.float32 if tensor.is_floating_point() else torch.int64, copy=True
    )
    return transfer.Result(copy) if device.is_remote(copy) else copy.numpy


def copies_of(tensors: Sequence[Any]) -> list[Any]:
    """Copy the tensors: in a few launches on an accelerator, and into NumPy on the host.

    NumPy's huge pages fill faster.
    """
    are_remote = all(type(x) in sharding.PLAIN_TYPES and device.is_remote(x) for x in tensors)
    if not (tensors and are_remote):
        return [view_of(x).copy() if is_ordinary(x) else x.detach().clone() for x in tensors]
    copies = list(map(torch.empty_like, tensors))
    with torch.no_grad():
        compat.copy_each(copies, tensors)
    return copies


def array_of(tensor: Any) -> Array:
    """A copy on the host, in its own dtype where NumPy has that."""
    plain = _plain(tensor).cpu()
    return _array(plain.to_dense() if plain.is_sparse else plain).copy()


def as_numpy(tensor: Any) -> Array:
    """A view of a CPU tensor. After `.numpy()` the program could never resize it."""
    if not compat.has_own_memory(tensor):
        raise GradsightError(
            f"a {type(tensor).__name__} is not recorded, since it holds no plain values. Leave it "
            "out with exclude=."
        )
    return view_of(tensor.detach().resolve_conj().resolve_neg())


def view_of(ordinary: Any) -> Array:
    return np.from_dlpack(_Exported(to_dlpack(ordinary)))


@dataclass(slots=True)
class _Exported:
    """A tensor's own `__dlpack__` takes longer than the statistics of a small one."""

    capsule: Any

    def __dlpack__(self, **_: object) -> Any:
        return self.capsule


def fetch_later(numbers: Iterable[object]) -> Callable[[], bool] | None:
    """Start copying those that are on a device. Returns a test of whether they have arrived."""
    if not (awaited := [each for each in numbers if isinstance(each, transfer.Result)]):
        return None
    # A device without streams cannot copy in the background. Its numbers stay until they are due.
    transfer.send([each for each in awaited if each.stream])
    return lambda: all(each.has_arrived() for each in awaited)


def fetch_all_later() -> Callable[[], bool]:
    """`fetch_later` for all that the devices hold when the returned test is first called."""
    start = cache(lambda: fetch_later(transfer.unsent()))
    return lambda: (has_arrived := start()) is None or has_arrived()


def is_awaited(numbers: Iterable[object]) -> bool:
    return any(isinstance(each, transfer.Result) for each in numbers)


def is_ordinary(tensor: Any) -> bool:
    """Whether it is plain float32 on the host, as most tensors are. Those get a fast path."""
    return (
        type(tensor) in sharding.PLAIN_TYPES
        and tensor.dtype is torch.float32
        and compat.is_plain_memory(tensor)
        and not device.is_remote(tensor)
    )


def size_in_bytes(tensor: Any) -> int:
    return math.prod(tensor.shape) * tensor.element_size()


def at_least_float32(tensor: Any) -> Any:
    """Half precision is too narrow for a loss scale, or for a gradient divided by one."""
    return tensor.float() if tensor.element_size() < 4 else tensor


def _plain(tensor: Any) -> Any:
    """This rank's part, as real numbers."""
    tensor = sharding.readable(tensor).detach()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _array(tensor: Any) -> Array:
    """A view of the tensor's memory, where NumPy has its dtype."""
    if tensor.is_floating_point() and tensor.element_size() < 4:
        tensor = tensor.float()
    return as_numpy(tensor)
