"""Reduces tensors in one read and two launches, where the user's torch has brought Triton."""

import math
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, lru_cache, partial
from importlib import import_module
from importlib.util import find_spec
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch

from gradsight._core.errors import GradsightWarning
from gradsight._core.tensors import TALLIES, Array, Reduction
from gradsight._stats.histogram import SAMPLE, jitter
from gradsight._stats.summary import around_axis
from gradsight._stats.tallies import agree
from .tiling import Block, Tile, Tiling
from .transfer import Result, stream_of, to_device

DEVICES = {"cuda"}  # Triton's interpreter also runs on the CPU, which the tests add
DTYPES = torch.float32, torch.bfloat16, torch.float16
_LARGEST_COPY = 1 << 27  # elements of a tensor that must first be made contiguous
_WIDEST_LOAD = 16  # bytes

Read = Callable[[], Reduction]
Plain = Callable[[Any, Any, int | None], Read]  # reduces a tensor, less its `before`, by plain ops


class Variant(NamedTuple):
    """Tensors of one variant can share launches. Each is compiled, and checked, by itself."""

    device: Any
    dtype: Any
    is_change: bool
    alignment: int
    tile: Tile


class _Order:
    """One tensor that waits for its launch, and then what reads its results."""

    def __init__(self, tensor: Any, before: Any | None, axis: int | None, plain: Plain) -> None:
        width, inner = around_axis(tensor.shape, axis)
        size, tensor = tensor.numel(), tensor.contiguous()
        self.block = (
            Block(1, 1, size) if width == 1 else Block(size // width // inner, width, inner)
        )
        self.tensors: Any = tensor, tensor if before is None else before.contiguous()
        self.by_plain_ops: Any = partial(plain, tensor, before, axis)
        self.read: Read | None = None
        alignment, tile = _WIDEST_LOAD // tensor.element_size(), Tile.of(self.block)
        is_aligned = (width if tile.by_lane else self.block.inner) % alignment == 0
        if not is_aligned or any(each.data_ptr() % _WIDEST_LOAD for each in self.tensors):
            alignment = 1
        self.variant = Variant(tensor.device, tensor.dtype, before is not None, alignment, tile)
        self.plain = plain

    def __call__(self) -> Reduction:
        launch_gathered()
        assert self.read
        return self.read()

    def fulfil(self, read: Read) -> None:
        self.read, self.tensors, self.by_plain_ops = read, None, None


class _Thread(threading.local):
    gathered: list[_Order] | None = None


_this_thread = _Thread()
_checked: set[Variant] = set()
_failures: list[str] = []


def takes(tensor: Any, before: Any | None) -> bool:
    if _failures or tensor.device.type not in DEVICES or tensor.dtype not in DTYPES:
        return False
    if before is not None and (before.dtype, before.device) != (tensor.dtype, tensor.device):
        return False
    return (tensor.is_contiguous() or tensor.numel() <= _LARGEST_COPY) and _has_triton()


def reduce(tensor: Any, before: Any | None, axis: int | None, plain: Plain) -> Read:
    order = _Order(tensor, before, axis, plain)
    is_copy = order.tensors[0] is not tensor  # many of those must not be alive at once
    if _this_thread.gathered is None or (is_copy and tensor.numel() > SAMPLE):
        _launch_or_fall_back([order])
    else:
        _this_thread.gathered.append(order)
    return order


@contextmanager
def gathering() -> Iterator[None]:
    """All that is reduced in the block shares launches. No tensor may change until its end."""
    outer, _this_thread.gathered = _this_thread.gathered, []
    try:
        yield
    finally:
        try:
            launch_gathered()
        finally:
            _this_thread.gathered = outer


def is_gathering() -> bool:
    return _this_thread.gathered is not None


def launch_gathered() -> None:
    if orders := _this_thread.gathered:
        _this_thread.gathered, alike = [], defaultdict(list)
        for order in orders:
            alike[order.variant].append(order)
        for group in alike.values():
            _launch_or_fall_back(group)


def _launch_or_fall_back(orders: list[_Order]) -> None:
    if not _failures:
        try:
            _check(orders[0].variant, orders[0].plain)
            return _launch(orders)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # noqa: BLE001  # Triton's compiler may fail in any way
            _failures.append(f"{type(error).__name__}: {error}"[:300])
            message = (
                f"gradsight: its Triton kernels do not work here ({_failures[0]}). The numbers are "
                "right, since plain ops take over, but a recorded step is slower. Please report "
                "this."
            )
            warnings.warn(message, GradsightWarning, stacklevel=2)
    for order in orders:
        order.fulfil(order.by_plain_ops())
    return None


def _launch(orders: list[_Order]) -> None:
    variant, first = orders[0].variant, orders[0].tensors
    device, blocks = variant.device, tuple(order.block for order in orders)
    tables = _tables(blocks, variant.alignment, device, stream_of(device))
    offsets = tables.no_offsets
    if len(orders) > 1:
        places = np.array([[each.data_ptr() for each in order.tensors] for order in orders])
        unit = variant.alignment * first[0].element_size()
        offsets = to_device((places - places[0]) // unit, device)
    starts = list(accumulate((block.width for block in blocks), initial=0))
    new = partial(torch.empty, dtype=torch.float64, device=device)
    partials, tallies = new(tables.partials, len(TALLIES)), new(starts[-1], len(TALLIES))
    samples = new(len(orders), SAMPLE, dtype=torch.float32)
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        run_kernels(variant, (*first, offsets), tables, partials, tallies, samples)
    read_tallies, read_samples = cache(Result(tallies)), cache(Result(samples))

    def read(place: int) -> Reduction:
        own = read_tallies()[None, starts[place] : starts[place + 1]]
        return Reduction(own, read_samples()[place, : math.prod(blocks[place])])

    for place, order in enumerate(orders):
        order.fulfil(partial(read, place))


class Tables(NamedTuple):
    """A `Tiling` on its device."""

    readers: Any
    poolers: Any
    sizes: Any
    jitter: Any
    no_offsets: Any
    partials: int
    elements: int


def run_kernels(
    variant: Variant, tensors: Any, tables: Tables, partials: Any, tallies: Any, samples: Any
) -> None:
    kernels, pooling = import_module(f"{__package__}.triton_kernels"), len(tables.poolers)
    settings = variant.is_change, variant.alignment
    read = *tensors, tables.readers, partials, *settings, *variant.tile
    finish = *tensors, tables.poolers, tables.sizes, tables.jitter, partials, tallies, samples
    kernels.read[(len(tables.readers),)](*read, enable_fp_fusion=True)
    kernels.finish[(pooling + len(samples),)](*finish, pooling, *settings, enable_fp_fusion=True)


@lru_cache(maxsize=256)
def _tables(blocks: tuple[Block, ...], alignment: int, device: Any, stream: Any) -> Tables:
    """One for each stream, since another could read them before they have arrived."""
    tiling = Tiling.of(blocks, alignment)
    arrays: list[Array] = [*tiling[:3], jitter(), np.zeros(2, np.int64)]
    readers, poolers, sizes, places, zeros = (to_device(each, device) for each in arrays)
    return Tables(readers, poolers, sizes, places, zeros, tiling.partials, int(tiling.sizes.sum()))


def _check(variant: Variant, plain: Plain) -> None:
    """Compare the kernels with the plain ops, on two tensors that share their launches."""
    if variant in _checked:
        return
    odd = int(variant.alignment == 1)
    blocks = Block(600, 136 + odd, 1), Block(9, 2, 8200 + odd), Block(700, 2, 104 + odd)
    shape = next(block for block in blocks if Tile.of(block) == variant.tile)
    random, orders = np.random.default_rng(0), []
    for _ in range(2):
        both = (3 + random.standard_normal((2, *shape), np.float32)).clip(2) - 2
        both[0].flat[[0, 777, -1]] = math.nan, math.inf, -math.inf
        tensor, before = (to_device(each, variant.device).to(variant.dtype) for each in both)
        orders.append(_Order(tensor, before if variant.is_change else None, 1, plain))
    expected = [order.by_plain_ops() for order in orders]
    _launch(orders)
    if not all(x.read and agree(x.read(), y()) for x, y in zip(orders, expected, strict=True)):
        raise ArithmeticError("they disagree with the plain ops")
    _checked.add(variant)


@cache
def _has_triton() -> bool:
    return find_spec("triton") is not None
