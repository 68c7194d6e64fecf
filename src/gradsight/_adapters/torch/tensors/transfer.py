"""Results on their way from a device to the host, all in one copy."""

import threading
import weakref
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch

from gradsight._core.tensors import Array

_AS_NUMPY = {torch.float32: np.float32, torch.float64: np.float64, torch.int64: np.int64}

_lock = threading.Lock()  # each device's backward pass has its own thread
# Weak, so that the results for a step that never ends are neither kept nor copied.
_unsent: defaultdict[torch.device, weakref.WeakSet["Result"]] = defaultdict(weakref.WeakSet)


class Result:
    """A tensor that nothing will write to. To read one is to fetch all that its device holds."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._shape, self._dtype = tuple(tensor.shape), _AS_NUMPY[tensor.dtype]
        self.bytes = tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
        self.device, self.stream = tensor.device, stream_of(tensor.device)
        self._place: tuple[Transfer, int, int] | None = None
        with _lock:
            _unsent[self.device].add(self)

    def __call__(self) -> Array:
        if self._place is None:
            send([each for each in unsent() if each.device == self.device])
        assert self._place
        transfer, start, end = self._place
        return transfer.read(start, end).view(self._dtype).reshape(self._shape)

    def __float__(self) -> float:
        return float(self().item())

    def has_arrived(self) -> bool:
        return self._place is not None and self._place[0].has_arrived()

    def assign(self, transfer: "Transfer", start: int) -> int:
        """Place this result at a byte of the transfer. Returns where the next one starts."""
        self._place = transfer, start, start + len(self.bytes)
        del self.bytes
        _unsent[self.device].discard(self)
        return self._place[2]


def unsent() -> list[Result]:
    with _lock:
        return [result for results in _unsent.values() for result in results]


def send(results: Sequence[Result]) -> None:
    """Start one copy for each device. One that has no streams is waited for."""
    with _lock:
        for device in {result.device for result in results}:
            if waiting := [each for each in set(results) if each in _unsent[device]]:
                transfer, start = Transfer(waiting), 0
                for result in waiting:
                    start = result.assign(transfer, start)


class Transfer:
    """One copy of some results of one device. It starts at once, and nobody has to wait for it."""

    def __init__(self, results: Sequence[Result]) -> None:
        stream = stream_of(results[0].device)
        for theirs in {result.stream for result in results} - {stream}:
            assert stream
            assert theirs
            stream.wait_stream(theirs)
        self._sources = [result.bytes for result in results]  # other streams may not reuse them yet
        self._packed = to_host(torch.cat(self._sources), wait=stream is None)
        self._event = stream.record_event() if stream else None

    def has_arrived(self) -> bool:
        return self._event is None or self._event.query()

    def read(self, start: int, end: int) -> Array:
        if self._event is not None:
            self._event.synchronize()
        self._event, self._sources = None, []
        return np.array(self._packed.numpy()[start:end])


def stream_of(device: torch.device) -> torch.Stream | None:
    return torch.accelerator.current_stream(device) if device.type in ("cuda", "xpu") else None


def to_host(tensor: torch.Tensor, wait: bool = True) -> torch.Tensor:
    return tensor.to("cpu", non_blocking=not wait, copy=True)


def to_device(array: Array, device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    if device.type == "cuda":  # a copy from other memory may wait for the device's work
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
