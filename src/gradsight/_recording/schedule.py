"""Which steps are recorded."""

import numbers
from dataclasses import dataclass
from typing import Literal

from gradsight._core.errors import GradsightError

Every = int | Literal["auto"]

_DENSE_BITS = 6  # every step up to 2**6
_WIDEST_STRIDE = 128


@dataclass(frozen=True)
class Schedule:
    """Strides are counted from step 0, so that runs, attempts and ranks line up."""

    every: Every

    def __post_init__(self) -> None:
        if self.every != "auto" and not (is_whole(self.every) and self.every >= 1):
            raise GradsightError(
                f"every= takes 'auto' or a number of steps from 1 up, not {self.every!r}."
            )

    def has(self, step: int, first: int = 0) -> bool:
        """An attempt that began at step `first` starts densely. Each stride divides the next."""
        if self.every == "auto":
            doublings = max((step - first).bit_length() - _DENSE_BITS, 0)
            return step % min(1 << doublings, _WIDEST_STRIDE) == 0
        return step % self.every == 0


def is_whole(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)
