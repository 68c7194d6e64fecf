"""Notices that parameters which no optimizer holds have been changed."""

import threading
from collections.abc import Sequence
from typing import Any

import torch

from .. import compat
from ..tensors import device, sharding

_PROBES = 3  # parameters whose values are compared, since a change through `.data` leaves no mark
_PROBE_SIZE = 4096


class ManualUpdate:
    """The parameters that have got a gradient, as they were at that time."""

    def __init__(self, parameters: Sequence[Any], before: dict[int, Any] | None) -> None:
        self.parameters = list(parameters)
        self.before = before  # copies by their ids, if the step may be recorded
        self.thread = threading.get_ident()  # another might find the update half done
        self._versions = list(map(compat.version, parameters))
        smallest = sorted(parameters, key=torch.numel)[:_PROBES]
        self._probes = [(each, _probe(each).clone()) for each in smallest]

    def has_moved(self, may_wait: bool) -> bool:
        """Whether any has changed. Values on an accelerator are compared only if `may_wait`."""
        if self._versions != list(map(compat.version, self.parameters)):
            return True
        probes = (pair for pair in self._probes if may_wait or not device.is_remote(pair[1]))
        return any(_values_differ(_probe(each), before) for each, before in probes)


def _probe(parameter: Any) -> Any:
    flat = sharding.local(parameter).detach().flatten()
    return flat[:: max(len(flat) // _PROBE_SIZE, 1)]


def _values_differ(first: Any, second: Any) -> bool:
    """False after a change of shape, dtype or device, which is no update."""
    is_alike = len({(each.shape, each.dtype, each.device) for each in (first, second)}) == 1
    return is_alike and not torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)
