"""The two kernels that reduce any number of tensors. `tiling` makes their tables.

Each accumulator sums, in float64, the distances from the first finite value that it met. So one
read is enough, whatever the mean, and no square of a float32 overflows. There is no atomic
operation, so the results are the same at each run.
"""

import triton
import triton.language as tl

from gradsight._core.tensors import TALLIES
from gradsight._stats import histogram
from . import tiling

FIELDS = tl.constexpr(len(TALLIES))
SAMPLE = tl.constexpr(histogram.SAMPLE)
COLUMNS = tl.constexpr(tiling.POOLED_COLUMNS)
PARTS = tl.constexpr(32)  # that the second kernel reads at once
INF = tl.constexpr(float("inf"))


@triton.jit
def read(
    values: tl.tensor,
    before: tl.tensor,
    offsets: tl.tensor,
    readers: tl.tensor,
    partials: tl.tensor,
    IS_CHANGE: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
    BY_LANE: tl.constexpr,
) -> None:
    """A row of `offsets` is where a tensor and its `before` lie, from the first tensor's.

    A row of `readers` is a tensor, its rows' length, the first row and the end, the first column
    and the end, and a place in `partials`.
    """
    job = readers + 7 * tl.program_id(0)
    offsets += 2 * tl.load(job)
    values += tl.load(offsets) * ALIGNMENT
    before += tl.load(offsets + 1) * ALIGNMENT
    length, first_row, end_row = tl.load(job + 1) * ALIGNMENT, tl.load(job + 2), tl.load(job + 3)
    first_column, end_column = tl.load(job + 4) * ALIGNMENT, tl.load(job + 5) * ALIGNMENT

    finite = tl.zeros((ROWS, LANES), tl.int32)
    zeros, nans = tl.zeros_like(finite), tl.zeros_like(finite)
    low, high = tl.full((ROWS, LANES), INF, tl.float32), tl.full((ROWS, LANES), -INF, tl.float32)
    origin = tl.zeros((ROWS, LANES), tl.float64)
    total, squares = tl.zeros_like(origin), tl.zeros_like(origin)
    for row in range(first_row, end_row, ROWS):
        for column in range(first_column, end_column, LANES):
            rows, columns = row + tl.arange(0, ROWS)[:, None], column + tl.arange(0, LANES)[None, :]
            is_inside = (rows < end_row) & (columns < end_column)
            value = _load(values, before, rows * length + columns, is_inside, IS_CHANGE)
            is_good = is_inside & (tl.abs(value) < INF)
            wide = tl.where(is_good, value, 0).to(tl.float64)
            origin = tl.where(finite == 0, wide, origin)
            distance = tl.where(is_good, wide - origin, 0)
            total += distance
            squares += distance * distance
            finite += is_good.to(tl.int32)
            zeros += (is_inside & (value == 0)).to(tl.int32)
            nans += (value != value).to(tl.int32)
            low = tl.minimum(low, tl.where(is_good, value, INF))
            high = tl.maximum(high, tl.where(is_good, value, -INF))

    count = finite.to(tl.float64)
    offset = total / tl.maximum(count, 1)
    mean, squares = origin + offset, tl.maximum(squares - total * offset, 0)
    axis: tl.constexpr = 0 if BY_LANE else None
    whole = tl.sum(count, axis)
    whole_mean = tl.sum(count * mean, axis) / tl.maximum(whole, 1)
    squares = tl.sum(squares + count * (mean - whole_mean) * (mean - whole_mean), axis)
    place, is_neuron = partials + FIELDS * tl.load(job + 6), first_column < end_column
    if BY_LANE:
        place += FIELDS * tl.arange(0, LANES)
        is_neuron = first_column + tl.arange(0, LANES) < end_column
    zeros, nans = tl.sum(zeros.to(tl.float64), axis), tl.sum(nans.to(tl.float64), axis)
    low, high = tl.min(low, axis), tl.max(high, axis)
    _store(place, is_neuron, whole, zeros, nans, low, high, whole_mean, squares)


@triton.jit(do_not_specialize=["pooling"])
def finish(
    values: tl.tensor,
    before: tl.tensor,
    offsets: tl.tensor,
    poolers: tl.tensor,
    sizes: tl.tensor,
    jitter: tl.tensor,
    partials: tl.tensor,
    tallies: tl.tensor,
    samples: tl.tensor,
    pooling: tl.int32,
    IS_CHANGE: tl.constexpr,
    ALIGNMENT: tl.constexpr,
) -> None:
    """The first `pooling` programs pool some neurons' parts. Each later one samples a tensor.

    A row of `poolers` is a place in `partials`, the number of parts, the tensor's neurons, those
    from here on, and a place in `tallies`.
    """
    program = tl.program_id(0)
    if program < pooling:
        _pool(poolers + 5 * program, partials, tallies)
    else:
        tensor = program - pooling
        values += tl.load(offsets + 2 * tensor) * ALIGNMENT
        before += tl.load(offsets + 2 * tensor + 1) * ALIGNMENT
        size, each = tl.load(sizes + tensor), tl.arange(0, SAMPLE)
        start, end = each * size // SAMPLE, (each + 1) * size // SAMPLE  # as `sample_places`
        places = start + (tl.load(jitter + each) * (end - start).to(tl.float64)).to(tl.int64)
        places = tl.where(size > SAMPLE, places, each)
        sample = _load(values, before, places, places < size, IS_CHANGE)
        tl.store(samples + tensor * SAMPLE + each, sample)


@triton.jit
def _pool(job: tl.tensor, partials: tl.tensor, tallies: tl.tensor) -> None:
    first, parts, width = tl.load(job), tl.load(job + 1), tl.load(job + 2)
    neurons = tl.arange(0, COLUMNS)
    is_neuron = neurons < tl.load(job + 3)
    finite = tl.zeros((COLUMNS,), tl.float64)
    zeros, nans = tl.zeros_like(finite), tl.zeros_like(finite)
    mean, squares = tl.zeros_like(finite), tl.zeros_like(finite)
    low, high = finite + INF, finite - INF
    for part in range(0, parts, PARTS):
        rows = part + tl.arange(0, PARTS)[:, None]
        place = partials + FIELDS * (first + rows * width + neurons[None, :])
        is_inside = (rows < parts) & is_neuron[None, :]
        counts, means = tl.load(place, is_inside, 0), tl.load(place + 5, is_inside, 0)
        zeros += tl.sum(tl.load(place + 1, is_inside, 0), 0)
        nans += tl.sum(tl.load(place + 2, is_inside, 0), 0)
        low = tl.minimum(low, tl.min(tl.load(place + 3, is_inside, INF), 0))
        high = tl.maximum(high, tl.max(tl.load(place + 4, is_inside, -INF), 0))
        more = finite + tl.sum(counts, 0)
        later = (finite * mean + tl.sum(counts * means, 0)) / tl.maximum(more, 1)
        stds, offsets = tl.load(place + 6, is_inside, 0), means - later[None, :]
        squares += finite * (mean - later) * (mean - later)
        squares += tl.sum(counts * (stds * stds + offsets * offsets), 0)
        finite, mean = more, later
    place = tallies + FIELDS * (tl.load(job + 4) + neurons)
    _store(place, is_neuron, finite, zeros, nans, low, high, mean, squares)


@triton.jit
def _load(
    values: tl.tensor,
    before: tl.tensor,
    places: tl.tensor,
    mask: tl.tensor,
    IS_CHANGE: tl.constexpr,
) -> tl.tensor:
    value = tl.load(values + places, mask, 0).to(tl.float32)
    if IS_CHANGE:
        value -= tl.load(before + places, mask, 0).to(tl.float32)
    return value


@triton.jit
def _store(
    place: tl.tensor,
    mask: tl.tensor,
    finite: tl.tensor,
    zeros: tl.tensor,
    nans: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    mean: tl.tensor,
    squares: tl.tensor,
) -> None:
    """In the order of `TALLIES`. `squares` are those of the distances from the mean."""
    tl.store(place, finite, mask)
    tl.store(place + 1, zeros, mask)
    tl.store(place + 2, nans, mask)
    tl.store(place + 3, low.to(tl.float64), mask)
    tl.store(place + 4, high.to(tl.float64), mask)
    tl.store(place + 5, mean, mask)
    tl.store(place + 6, tl.sqrt(squares / tl.maximum(finite, 1)), mask)
