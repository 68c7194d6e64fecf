"""Tallies by plain ops that never make the host wait: no shape or branch depends on a value."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import product

import numpy as np
import torch

from gradsight._core.tensors import FINITE, MEAN, STD, TALLIES, Array
from .transfer import Result

PIECE = 1 << 23  # elements at a time, which bounds the scratch memory and float32 can count
WITHOUT_FLOAT64 = {"mps"}

Index = tuple[slice, ...]


def widest(device: torch.device) -> torch.dtype:
    lacks = device.type in WITHOUT_FLOAT64 or (
        device.type == "xpu" and not torch.xpu.get_device_properties(device).has_fp64
    )
    return torch.float32 if lacks else torch.float64


def tally(
    piece_at: Callable[[Index], torch.Tensor], shape: Sequence[int], axis: int | None
) -> Callable[[], Array]:
    """Start the tallies of the tensor whose pieces `piece_at` gives as floats."""
    kept = None if axis is None else axis % len(shape)
    width = 1 if kept is None else shape[kept]
    readers = [_tally(piece_at(index), kept) for index in _pieces(shape, kept)]
    return lambda: np.concatenate([read() for read in readers]).reshape(-1, width, len(TALLIES))


def _pieces(shape: Sequence[int], kept: int | None) -> Iterator[Index]:
    """The kept axis is cut first, which keeps the results small, and runs fastest."""
    axes = sorted(range(len(shape)), key=lambda axis: axis == kept)
    lengths = list(shape)
    for axis in sorted(axes, key=lambda axis: axis != kept):
        lengths[axis] = max(PIECE // (math.prod(lengths) // lengths[axis]), 1)
        lengths[axis] = min(lengths[axis], shape[axis])
    for starts in product(*(range(0, shape[axis], lengths[axis]) for axis in axes)):
        corner = sorted(zip(axes, starts, strict=True))
        yield tuple(slice(start, start + lengths[axis]) for axis, start in corner)


def _tally(piece: torch.Tensor, kept: int | None) -> Callable[[], Array]:
    """A row for each place on the kept axis."""
    wide, over = widest(piece.device), (0, 2)
    if kept is None:
        block = piece.reshape(1, 1, -1)
    else:
        block = piece.reshape(math.prod(piece.shape[:kept]), piece.shape[kept], -1)
    each = block.shape[0] * block.shape[2]

    filled = block.nan_to_num(math.inf, math.inf, math.inf)
    low = filled.amin(over).to(wide)
    high = torch.nan_to_num(block, -math.inf, -math.inf, -math.inf, out=filled).amax(over)
    counts = [(filled == -math.inf).sum(over, dtype=torch.int32)]
    counts.append(
        torch.linalg.vector_norm(
            block, 0, over, dtype=None if block.dtype == wide else torch.float32
        )
    )
    counts.append(block.isnan().sum(over, dtype=torch.int32))
    # The least finite value takes the place of each that is not, and the host takes it out again.
    values, frame = torch.maximum(filled, low[:, None]), []
    if block.dtype == wide or wide != torch.float64:
        # With no wider type for the sums, measure from the end of the range that is nearest to 0,
        # in units of the range. Then no square overflows or vanishes, and no mean hides a spread.
        origin = low.clamp(min=0).minimum(high)
        unit = (high - origin).maximum(origin - low).clamp(min=torch.finfo(wide).tiny)
        values.sub_(origin[:, None]).div_(unit[:, None])
        frame = [origin, unit]
    variance, mean = torch.var_mean(values, over, correction=0)
    result = Result(torch.stack([*counts, low, high, mean, variance, *frame]))

    def read() -> Array:
        bad, nonzero, nans, low, high, mean, variance, *frame = result().astype(np.float64)
        origin, unit = frame or (0, 1)
        found = np.stack([each - bad, each - nonzero, nans, low, high, mean, variance], axis=1)
        with np.errstate(all="ignore"):  # where nothing is finite
            beyond, share = mean - (low - origin) / unit, bad / found[:, FINITE]
            variance = (variance - share * beyond**2) * (1 + share)
            found[:, MEAN] = origin + (mean + share * beyond) * unit
            found[:, STD] = np.sqrt(variance.clip(0)) * unit
        return found

    return read
