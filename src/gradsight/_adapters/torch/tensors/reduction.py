"""Exact statistics by ops that never make the host wait: no shape or branch depends on a value."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import product

import numpy as np
import torch

from gradsight._core.tensors import Tallies
from .transfer import Result

PIECE = 1 << 22  # elements at a time, which bounds the scratch memory
WITHOUT_FLOAT64 = {"mps"}

Index = tuple[slice, ...]


def widest(device: torch.device) -> torch.dtype:
    lacks = device.type in WITHOUT_FLOAT64 or (
        device.type == "xpu" and not torch.xpu.get_device_properties(device).has_fp64
    )
    return torch.float32 if lacks else torch.float64


def tally(
    piece_at: Callable[[Index], torch.Tensor], shape: Sequence[int], axis: int | None
) -> Callable[[], Tallies]:
    """Of the tensor whose pieces `piece_at` gives, as float32 or float64."""
    kept = None if axis is None else axis % len(shape)
    width = 1 if kept is None else shape[kept]
    results = [_tally(piece_at(index), kept) for index in _pieces(shape, kept)]

    def tallies() -> Tallies:
        counts, floats = (
            np.concatenate([result() for result in each], axis=1)
            for each in zip(*results, strict=True)
        )
        finite, zeros, nans = counts.reshape(3, -1, width)
        low, high, mean, spread, *frame = floats.astype(np.float64).reshape(len(floats), -1, width)
        origin, unit = frame or (0, 1)
        with np.errstate(invalid="ignore"):  # where nothing is finite
            std = spread / np.sqrt(finite)
            return Tallies(finite, zeros, nans, low, high, origin + mean * unit, std * unit)

    return tallies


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


def _tally(piece: torch.Tensor, kept: int | None) -> tuple[Result, Result]:
    """Counts and floats, a row for each statistic and a column for each place on the kept axis."""
    wide = widest(piece.device)
    if kept is None:
        block = piece.reshape(1, 1, -1)
    else:
        block = piece.reshape(math.prod(piece.shape[:kept]), piece.shape[kept], -1)
    over = (0, 2)

    raised = block.nan_to_num(math.inf, math.inf, math.inf)
    low, bad = raised.amin(over), raised == math.inf
    high = torch.nan_to_num(block, -math.inf, -math.inf, -math.inf, out=raised).amax(over)
    del raised
    counts = torch.stack([each.sum(over) for each in (~bad, block == 0, block.isnan())])

    values, frame = block.to(wide, copy=True), []
    if block.dtype == wide:
        # With no wider type for the sums, measure from the end of the range that is nearest to 0,
        # in units of the range. Then no square overflows or vanishes, and no mean hides a spread.
        origin = low.clamp(min=0).minimum(high)
        unit = (high - origin).maximum(origin - low).clamp(min=torch.finfo(wide).tiny)
        values.sub_(origin[:, None]).div_(unit[:, None])
        frame = [origin, unit]
    mean = values.masked_fill_(bad, 0).sum(over) / counts[0]
    spread = values.sub_(mean[:, None]).masked_fill_(bad, 0).square_().sum(over).sqrt_()
    return Result(counts), Result(torch.stack([low, high, mean, spread, *frame]))
