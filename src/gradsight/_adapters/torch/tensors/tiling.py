"""Shares out some tensors among the programs of the two fused kernels."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from gradsight._core.tensors import Array

POOLED_COLUMNS = 32  # neurons for each program of the second kernel
_LEAST_WORK = 2**15  # elements for each program of the first, so that its results are far fewer
_MOST_PROGRAMS = 1024  # that one tensor is cut up for. That many fill any GPU


class Block(NamedTuple):
    """A contiguous tensor, as the axes before its neurons, its neurons, and the axes after them."""

    outer: int
    width: int
    inner: int


class Tile(NamedTuple):
    """What a program reads at once. A tensor counts as a matrix with `outer` rows."""

    rows: int
    lanes: int
    by_lane: bool  # each lane is a neuron. Else all are one neuron's

    @classmethod
    def of(cls, block: Block) -> "Tile":
        if block.inner == 1 and block.width > 1:
            return cls(8, 128, True)
        return (
            cls(1, 1024, False) if block.inner >= 1024 or block.outer == 1 else cls(8, 128, False)
        )


class Tiling(NamedTuple):
    """The kernels' docstrings name the columns of these tables."""

    readers: Array
    poolers: Array
    sizes: Array
    partials: int  # tallies that the first kernel writes

    @classmethod
    def of(cls, blocks: Sequence[Block], alignment: int) -> "Tiling":
        """Places in a row are in units of `alignment` elements, which lets loads be that wide."""
        readers, poolers, partials, neurons = [], [], 0, 0
        for tensor, block in enumerate(blocks):
            length, parts = block.width * block.inner // alignment, 0
            for part, neuron, rows, (start, end) in _pieces(block):
                place = partials + part * block.width + neuron
                readers.append((tensor, length, *rows, start // alignment, end // alignment, place))
                parts = part + 1
            for start in range(0, block.width, POOLED_COLUMNS):
                left = block.width - start
                poolers.append((partials + start, parts, block.width, left, neurons + start))
            partials, neurons = partials + parts * block.width, neurons + block.width
        sizes = [block.outer * block.width * block.inner for block in blocks]
        return cls(np.array(readers), np.array(poolers), np.array(sizes), partials)


Span = tuple[int, int]


def _pieces(block: Block) -> Iterator[tuple[int, int, Span, Span]]:
    """Each one's number among its neurons' parts, its first neuron, its rows and its columns."""
    tile, (outer, width, inner) = Tile.of(block), block
    neurons = range(0, width, tile.lanes if tile.by_lane else 1)
    columns = tile.lanes if tile.by_lane else inner
    parts = max(min(outer * columns // _LEAST_WORK, _MOST_PROGRAMS // len(neurons)), 1)
    down = _spans(outer, parts, tile.rows)
    across = _spans(columns, parts // len(down), tile.lanes)
    for part, (rows, (start, end)) in enumerate(product(down, across)):
        for neuron in neurons:
            first = neuron * inner
            yield part, neuron, rows, (first + start, min(first + end, width * inner))


def _spans(length: int, count: int, unit: int) -> list[Span]:
    """At most `count`, which begin at multiples of `unit`."""
    stride = -(-length // (count * unit)) * unit
    return [(start, min(start + stride, length)) for start in range(0, length, stride)]
