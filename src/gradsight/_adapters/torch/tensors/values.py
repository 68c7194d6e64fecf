"""PyTorch's tensors as the values of `_core.tensors`."""

from collections.abc import Callable, Iterable
from typing import Any, SupportsFloat

import torch

from gradsight._core.tensors import Array, Change, Sparse, Values
from .. import compat
from . import device, sharding, transfer


def values_of(tensor: Any) -> Values:
    if _is_ordinary(tensor):
        return tensor.numpy(force=True)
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
    if not _is_ordinary(after):
        before, after = _plain(before), _plain(after)
    if device.is_remote(after):
        return device.Dense(after, before)
    return Change(_array(before), _array(after))


def as_number(value: Any) -> SupportsFloat:
    """A scalar as it is now. One on an accelerator is not waited for."""
    if isinstance(value, torch.Tensor) and device.is_remote(value):
        return transfer.Result(device.exact(value.detach(), copy=True))
    return float(value)


def fetch_later(numbers: Iterable[SupportsFloat | None]) -> Callable[[], bool] | None:
    """Start copying those that are on a device. Returns a test of whether they have arrived."""
    if not (awaited := [each for each in numbers if isinstance(each, transfer.Result)]):
        return None
    # A device without streams cannot copy in the background. Its numbers stay until they are due.
    transfer.send([each for each in awaited if each.stream])
    return lambda: all(each.has_arrived() for each in awaited)


def _is_ordinary(tensor: Any) -> bool:
    """Most tensors are, and each question that the others need costs them a little."""
    is_dense = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_sparse
    return is_dense and tensor.dtype is torch.float32 and not device.is_remote(tensor)


def _plain(tensor: Any) -> Any:
    """This rank's part, as real numbers."""
    tensor = sharding.readable(tensor).detach()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _array(tensor: Any) -> Array:
    """A view of the tensor's memory, where NumPy has its dtype."""
    if tensor.is_floating_point() and tensor.element_size() < 4:
        tensor = tensor.float()
    return tensor.numpy(force=True)
