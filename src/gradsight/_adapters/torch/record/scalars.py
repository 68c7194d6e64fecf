"""Brings a step's scalars to the host, and ends the step."""

from collections.abc import Mapping
from typing import Any, SupportsFloat

import torch

from gradsight._adapters.torch.tensors import device, transfer
from gradsight._adapters.torch.tensors.transfer import Result
from gradsight._core.observer import Clock, Observer


def as_scale(scale: Any) -> Any:
    """A loss scale, as `Tensor.scale` takes it."""
    return _number(scale)


def finish(observer: Observer, clock: Clock, scalars: Mapping[str, Any], draft: Any | None) -> None:
    numbers = {name: _number(value) for name, value in scalars.items()}
    awaited = [each for each in numbers.values() if isinstance(each, Result)]

    def floats() -> dict[str, float]:
        return {name: float(number) for name, number in numbers.items()}

    if draft is not None or not awaited:
        observer.finish_step(clock, floats(), draft)  # the draft's results come in the same copy
        return
    # A device without streams cannot copy in the background. Its numbers stay until they are due.
    transfer.send([each for each in awaited if each.stream])
    observer.finish_step_later(clock, floats, lambda: all(each.has_arrived() for each in awaited))


def _number(value: Any) -> SupportsFloat:
    if isinstance(value, torch.Tensor) and device.is_remote(value):
        return Result(device.exact(value.detach(), copy=True))
    return float(value)
