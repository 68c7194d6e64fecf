"""Keeps the number of a process's files small by merging them in tiers."""

from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from gradsight._store import layout, rows
from gradsight._store.layout import Chunk

FAN_IN = 8
MOST_BYTES = 128 * 2**20  # of one merge, in memory


class _Piece(NamedTuple):
    chunk: Chunk
    nbytes: int
    tier: int


class Merger:
    """Call from one thread. A merge that fails leaves its files as they were."""

    def __init__(self, run: Path) -> None:
        self._run = run
        self._pieces: list[_Piece] = []

    def add(self, chunk: Chunk, nbytes: int) -> None:
        self._pieces.append(_Piece(chunk, nbytes, tier=0))
        while True:
            tier = [piece for piece in self._pieces if piece.tier == self._pieces[-1].tier]
            full = sum(piece.nbytes for piece in tier) > MOST_BYTES / 2
            if len(tier) < FAN_IN and not full:
                return
            self._merge(len(tier))
            if full:
                self._pieces.clear()
                return

    def finish(self) -> None:
        """Merge the small files at the end."""
        while sum(piece.nbytes for piece in self._pieces) > MOST_BYTES / 8:
            del self._pieces[0]
        if self._pieces:
            self._merge(len(self._pieces))

    def _merge(self, count: int) -> None:
        if count < 2:
            return
        earlier, pieces = self._pieces[:-count], self._pieces[-count:]
        self._pieces = []  # so that a file which cannot be read is not tried again and again
        paths = [piece.chunk.path(self._run) for piece in pieces]
        table = pa.concat_tables(_read(path) for path in paths)
        merged = pieces[0].chunk._replace(last=pieces[-1].chunk.last)
        with layout.publishing(merged.path(self._run)) as temporary:
            rows.write_table(table, temporary)
            layout.sync(temporary)  # its sources are about to go
        for path in paths:
            path.unlink()
        nbytes = sum(piece.nbytes for piece in pieces)
        self._pieces = [*earlier, _Piece(merged, nbytes, pieces[0].tier + 1)]


def _read(path: Path) -> pa.Table:
    with pq.ParquetFile(path, page_checksum_verification=True) as file:
        return file.read(use_threads=False)
