"""Keeps the number of a process's files small by merging them in tiers."""

import bisect
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from . import layout, parquet, rollups, rows
from .layout import Chunk

FAN_IN = 32  # so that a run that is written fast has each row merged only twice
# A file is left alone once it is this large, in rows or in bytes as a table.
FULL_ROWS, FULL_BYTES = 2 * 10**6, 2 * 2**30
WINDOW = 16 * 2**20  # bytes of a merge's sources that are in memory, and that closing waits for


class _Piece(NamedTuple):
    chunk: Chunk
    length: int
    nbytes: int
    tier: int


class _AbandonedError(Exception):
    pass


class Merger:
    """Call from one thread. A merge that fails leaves its files as they were.

    Once `closing` is set, a large merge is given up and no other is begun.
    """

    def __init__(self, run: Path, closing: threading.Event | None = None) -> None:
        self._run, self._closing = run, closing or threading.Event()
        self._pieces: list[_Piece] = []

    def add(self, chunk: Chunk, length: int, nbytes: int) -> None:
        self._pieces.append(_Piece(chunk, length, nbytes, tier=0))
        while True:
            tier = [piece for piece in self._pieces if piece.tier == self._pieces[-1].tier]
            if _is_full(self._pieces):
                self._merge(len(self._pieces))
                self._pieces.clear()
            if not self._pieces or len(tier) < FAN_IN:
                return
            self._merge(len(tier))

    def finish(self) -> None:
        """Merge the small files at the end."""
        while sum(piece.nbytes for piece in self._pieces) > WINDOW:
            del self._pieces[0]
        self._merge(len(self._pieces))

    def _merge(self, count: int) -> None:
        if count < 2:
            return
        earlier, pieces = self._pieces[:-count], self._pieces[-count:]
        self._pieces = []  # so that a file which cannot be read is not tried again and again
        merged = _Piece(
            pieces[0].chunk._replace(last=pieces[-1].chunk.last),
            sum(piece.length for piece in pieces),
            sum(piece.nbytes for piece in pieces),
            pieces[0].tier + 1,
        )

        def checkpoint() -> None:
            if merged.nbytes > WINDOW and self._closing.is_set():
                raise _AbandonedError

        with suppress(_AbandonedError):
            checkpoint()
            with layout.publishing(merged.chunk.path(self._run)) as temporary:
                with ExitStack() as stack:
                    writer = stack.enter_context(rows.SortedWriter(temporary))
                    streams = [self._stream(piece, merged.nbytes, stack) for piece in pieces]
                    for table in _interleaved(streams):
                        checkpoint()
                        writer.write(table)
                layout.sync(temporary)  # its sources are about to go
                with suppress(_AbandonedError):
                    rollups.write(self._run, merged.chunk, temporary, checkpoint)
            for piece in pieces:
                remove(self._run, piece.chunk)
            self._pieces = [*earlier, merged]

    def _stream(self, piece: _Piece, total: int, stack: ExitStack) -> Iterator[pa.Table]:
        """The same share of every source at a time, so that they advance together."""
        file = stack.enter_context(parquet.opened(piece.chunk.path(self._run)))
        length = max(piece.length * WINDOW // total, 1)
        batches = file.iter_batches(length, use_threads=False)
        return (pa.Table.from_batches([batch]) for batch in batches if len(batch))


def remove(run: Path, chunk: Chunk) -> None:
    rollups.remove(run, chunk)  # first, so that a crash leaves none without its file
    chunk.path(run).unlink(missing_ok=True)


def _is_full(pieces: Sequence[_Piece]) -> bool:
    length, nbytes = sum(p.length for p in pieces), sum(p.nbytes for p in pieces)
    return length >= FULL_ROWS or nbytes >= FULL_BYTES


def _interleaved(streams: Sequence[Iterator[pa.Table]]) -> Iterator[pa.Table]:
    """Sorted streams as one. Each round gives the rows that no stream can still precede."""
    held = dict.fromkeys(streams, rows.SCHEMA.empty_table())
    lengths = dict.fromkeys(streams, 1)  # of the latest table, for streams that may have more
    while True:
        for stream in [stream for stream in lengths if len(held[stream]) < lengths[stream]]:
            if (table := next(stream, None)) is None:
                del lengths[stream]
            else:
                held[stream], lengths[stream] = pa.concat_tables([held[stream], table]), len(table)
        if not lengths:
            yield rows.in_series_order(pa.concat_tables(held.values()))
            return
        bound, ready = min(_key(held[stream], -1) for stream in lengths), []
        for stream, table in held.items():
            cut = _count_up_to(table, bound)
            ready.append(table[:cut])
            held[stream] = table[cut:]
        yield rows.in_series_order(pa.concat_tables(ready))


def _key(table: pa.Table, row: int) -> tuple[Any, ...]:
    return tuple(table[column][row].as_py() for column in rows.ORDER)


def _count_up_to(table: pa.Table, bound: tuple[Any, ...]) -> int:
    return bisect.bisect_right(range(len(table)), bound, key=lambda row: _key(table, row))
