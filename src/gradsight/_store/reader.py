"""Finds the rows of a run that are in view, while it may still be written and merged."""

import copy
import itertools
import math
import warnings
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from gradsight._core.errors import GradsightError, GradsightWarning, listing
from . import latest_neurons, layout, model_parallel, parquet, rollups, salvage
from .description import Description
from .layout import Chunk, Source
from .parquet import Wanted
from .ranks import NO_END, Ranks, in_whole_steps
from .remote import located
from .rows import KEYS, OPTIONAL, SCHEMA, is_ours

BATCH_BYTES = 128 * 2**20  # beyond which `batches` reads a file in several passes
_WITHOUT_ROWS = "The rest of the run is read. Restore the file from a copy."
_WITHOUT_DESCRIPTION = (
    "Its rows are read without their forward order, facts and gaps. Restore the file from a copy."
)
_AMBIGUOUS = (
    "several pipeline stages have layers named {}, so the merged view leaves those out. "
    "gs.load(dir, rank=...) reads one stage."
)


class Reader:
    """Gives the ranks' rows merged, unless it is for one `rank`."""

    def __init__(
        self,
        run: Path,
        optimizer: str | None = None,
        rank: int | None = None,
        attempt: int | None = None,
        is_quiet: bool = False,
    ) -> None:
        """`run` may be a URL. `is_quiet` is for a reader of our own, whose warnings help nobody."""
        layout.require_run(run := located(run))
        self._is_quiet = is_quiet
        self.run, self.optimizer, self.rank, self.attempt = run, optimizer, rank, attempt
        self._damaged: set[Path] = set()
        self._told_of_partial = False
        self._footers: dict[Chunk, pq.FileMetaData] = {}  # files never change
        self._salvaged: dict[Source, Description] = {}
        sources = {*layout.sources(run), *layout.with_rows(run)}
        _require_among("attempt", attempt, sorted({source.attempt for source in sources}))
        _require_among("rank", rank, sorted({source.rank for source in sources}))
        _require_among("optimizer", optimizer, list(self.description().first_steps))
        self._tell_of_missing_files()
        for text in self.description().warnings:
            if text.startswith(_AMBIGUOUS.partition("{")[0]):
                self._warn(text)

    def of(self, optimizer: str | None) -> "Reader":
        """The same view, for one optimizer."""
        _require_among("optimizer", optimizer, list(self.description().first_steps))
        reader = copy.copy(self)
        reader.optimizer = optimizer
        return reader

    def description(self) -> Description:
        """The joined description of the attempts that still have rows in view."""
        parts = self._descriptions()
        shown = {
            source: part.before(_all_hidden_from(parts, source))
            for source, part in parts.items()
            if self._chosen(source) and not _is_all_hidden(parts, source)
        }
        whole = Description.joined(shown.values())
        if self.rank is None and whole.world_size > 1:
            latest = _of_attempt(parts, max(shown).attempt)
            whole.closed = all(part.closed for part in latest.values())
            whole.warnings += _absences(latest, whole.world_size)
            if ambiguous := model_parallel.ambiguous_names(latest):
                whole.kinds = {x: kinds for x, kinds in whole.kinds.items() if x not in ambiguous}
                whole.warnings.append(_AMBIGUOUS.format(listing(ambiguous)))
        return whole.of_model(self.optimizer)

    def shows(self, source: Source, optimizer: str, step: int) -> bool:
        """Whether that process's account of this step is in view."""
        parts = self._descriptions()
        is_known = source in parts and optimizer in parts[source].first_steps
        is_chosen = self._chosen(source) and self.optimizer in (None, optimizer)
        return is_known and is_chosen and step < _hidden_from(parts, source, optimizer)

    def awaits_ranks(self) -> bool:
        """Whether a rank of a job of several has yet to close."""
        description = self.description()
        return description.world_size > 1 and not description.closed

    def read(self, columns: Sequence[str], **wanted: Sequence[str] | Sequence[int]) -> pa.Table:
        """The KEYS and these columns, of the rows whose `name`, `kind` or `step` is wanted."""
        return _joined(list(self._batches(self._chunks(), columns, wanted, math.inf)), columns)

    def read_ranks(
        self, columns: Sequence[str], **wanted: Sequence[str] | Sequence[int]
    ) -> pa.Table:
        """As `read`, but each rank's rows as it wrote them, with a `rank` column."""
        return _joined(list(self.batches_of_ranks(columns, **wanted)), ["rank", *columns])

    def batches_of_ranks(
        self, columns: Sequence[str], **wanted: Sequence[str] | Sequence[int]
    ) -> Iterator[pa.Table]:
        chunks, parts = self._chunks(), self._descriptions()
        return self._files(chunks, parts, _with_keys(["rank", *columns]), wanted, BATCH_BYTES)

    def batches(
        self, columns: Sequence[str], **wanted: Sequence[str] | Sequence[int]
    ) -> Iterator[pa.Table]:
        """As `read`, a few writes at a time and oldest first, so that memory stays small."""
        return self.batches_outside((), columns, wanted)

    def batches_outside(
        self, skipped: Collection[Chunk], columns: Sequence[str], wanted: Wanted
    ) -> Iterator[pa.Table]:
        chunks = [chunk for chunk in self._chunks() if chunk not in skipped]
        return self._batches(chunks, columns, wanted, BATCH_BYTES)

    def plain_chunks(self) -> dict[Chunk, int]:
        """The files that need no merging of ranks, each with a step below which all is in view."""
        chunks, parts = self._chunks(), self._descriptions()
        ends = {
            source: min((_hidden_from(parts, source, name) for name in part.first_steps), default=0)
            for source, part in parts.items()
            if self._is_plain(_of_attempt(parts, source.attempt))
        }
        return {c: int(min(ends[c.source], NO_END)) for c in chunks if c.source in ends}

    def _is_plain(self, members: dict[int, Description]) -> bool:
        return self.rank is not None or all(part.world_size == 1 for part in members.values())

    def _batches(
        self, chunks: list[Chunk], columns: Sequence[str], wanted: Wanted, most_bytes: float
    ) -> Iterator[pa.Table]:
        columns = _with_keys(columns)
        parts = self._descriptions()  # after the listing, so that it covers all that was listed
        for attempt, its_chunks in itertools.groupby(chunks, lambda chunk: chunk.source.attempt):
            members = _of_attempt(parts, attempt)
            if self._is_plain(members):
                yield from self._files(list(its_chunks), parts, columns, wanted, most_bytes)
                continue
            ranks = Ranks(members, self._tell_of_partial)
            needed = _with_keys(["rank", *ranks.needed_for(columns)])
            streams = [
                self._files(list(files), parts, needed, wanted, BATCH_BYTES)
                for _, files in itertools.groupby(its_chunks, lambda chunk: chunk.source)
            ]
            for table in in_whole_steps(streams):
                if (merged := ranks.merged(table)).num_rows:
                    yield merged.select(columns)

    def _files(
        self,
        chunks: list[Chunk],
        parts: dict[Source, Description],
        columns: list[str],
        wanted: Wanted,
        most_bytes: float,
    ) -> Iterator[pa.Table]:
        """The rows of each chunk, following merges and skipping damaged files."""
        if self.optimizer is not None:
            wanted = {**wanted, "optimizer": [self.optimizer]}
        waiting = [(chunk, range(chunk.first, chunk.last + 1)) for chunk in chunks]
        latest = {x: self._latest_neurons(x, columns, wanted) for x in {c.source for c in chunks}}
        while waiting:
            chunk, batches = waiting.pop(0)
            try:
                found = self._read(chunk, batches, columns, wanted, most_bytes)
            except FileNotFoundError:  # merged since the listing
                merged = [x for x in self._chunks() if x.holds(chunk) and x != chunk]
                waiting[:0] = [(each, batches) for each in merged]
            except parquet.DAMAGE as error:
                self._skip(chunk.path(self.run), error, _WITHOUT_ROWS)
            else:
                if isinstance(found, list):
                    waiting[:0] = [(chunk, fewer) for fewer in found]
                elif found.num_rows:
                    found = latest_neurons.filled_in(found, latest[chunk.source])
                    yield _in_view(found, parts, chunk.source)

    def _latest_neurons(
        self, source: Source, columns: list[str], wanted: Wanted
    ) -> pa.Table | None:
        try:
            return latest_neurons.read(self.run, source, columns, wanted)
        except parquet.DAMAGE as error:
            self._skip(self.run / layout.NEURONS / f"{source}_*.parquet", error, _WITHOUT_ROWS)
            return None

    def _chunks(self) -> list[Chunk]:
        # A listing taken during a merge can miss both the old files and the new one.
        listed, again = None, layout.chunks(self.run)[0]
        while listed != again:
            listed, again = again, layout.chunks(self.run)[0]
        self._footers = {chunk: self._footers[chunk] for chunk in again if chunk in self._footers}
        return [chunk for chunk in again if self._chosen(chunk.source)]

    def _chosen(self, source: Source) -> bool:
        return self.attempt in (None, source.attempt) and self.rank in (None, source.rank)

    def _descriptions(self) -> dict[Source, Description]:
        """Every rank's description, since an attempt also hides the rows of a rank it lacks."""
        parts, with_rows = {}, layout.with_rows(self.run)
        for source in sorted({*layout.sources(self.run), *with_rows}):
            if self.attempt not in (None, source.attempt):
                continue
            try:
                parts[source] = _parsed(source.description(self.run).read_bytes())
            except layout.DAMAGE as error:
                if isinstance(error, FileNotFoundError) and source not in with_rows:
                    continue  # withdrawn since the listing, by a rank in the wrong attempt
                self._skip(source.description(self.run), error, _WITHOUT_DESCRIPTION)
                if source not in self._salvaged:
                    self._salvaged[source] = salvage.description(self.run, source)
                parts[source] = self._salvaged[source]
        return parts

    def _read(
        self, chunk: Chunk, batches: range, columns: list[str], wanted: Wanted, most_bytes: float
    ) -> pa.Table | list[range]:
        """The rows, or if they prove too many, the batches cut into parts that should fit."""
        if len(batches) <= chunk.last - chunk.first:
            wanted = {**wanted, "batch": batches}
        if (sampled := rollups.sample(self.run, chunk, columns, wanted)) is not None:
            return sampled
        with parquet.opened(chunk.path(self.run), self._footers.get(chunk)) as file:
            if chunk not in self._footers and not is_ours(file.schema_arrow):
                raise TypeError("its columns are not those of a run")
            self._footers[chunk] = file.metadata
            groups, tables, nbytes = parquet.groups_with(file, wanted), [], 0
            absent = [x for x in OPTIONAL if x in columns and x not in file.schema_arrow.names]
            held = [column for column in columns if column not in absent]
            for table in parquet.pieces(file, groups, held, wanted):
                for column in absent:
                    table = table.append_column(column, pa.nulls(len(table), OPTIONAL[column]))
                tables.append(table.select(columns))
                nbytes += table.nbytes
                if nbytes > most_bytes and len(batches) > 1:
                    size = max(len(batches) * len(tables) * 2 // (3 * len(groups)), 1)
                    return [batches[start : start + size] for start in range(0, len(batches), size)]
        return _joined(tables, columns)

    def _warn(self, message: str) -> None:
        if not self._is_quiet:
            warnings.warn(f"gradsight: {message}", GradsightWarning, stacklevel=3)

    def _skip(self, path: Path, error: Exception, outcome: str) -> None:
        if path not in self._damaged:
            self._damaged.add(path)
            self._warn(f"skipped the damaged file '{path}' ({error}). {outcome}")

    def _tell_of_missing_files(self) -> None:
        parts, chunks = self._descriptions(), self._chunks()  # in this order, for a live run
        for source, part in parts.items():
            own = [chunk for chunk in chunks if chunk.source == source]
            # The first files of a folder that vanished during the run are noted as a gap.
            first = own[0].first if own and part.gaps else 0
            ends = zip(
                [first - 1, *(x.last for x in own)],
                [*(x.first for x in own), part.batches],
                strict=True,
            )
            missing = [(a + 1, b - 1) for a, b in ends if b - a > 1]
            if missing and self._chosen(source):
                self._warn(
                    f"'{self.run}' lacks the steps of "
                    f"{listing(Chunk(source, *span).path(self.run).name for span in missing)}, or "
                    "of the files that make up that range. The rest is read. Copy the run again."
                )

    def _tell_of_partial(self, rows: pa.Table) -> None:
        if not self._told_of_partial:
            self._told_of_partial = True
            self._warn(
                f"{listing(rows['name'].unique().to_pylist(), 3)} lack a rank's part at "
                f"step {pc.min(rows['step'])}, and are left out at every step where they do. That "
                "rank died, lags behind, or is not watched. gs.load(dir, rank=...) reads a part."
            )


@lru_cache(maxsize=16)
def _parsed(description: bytes) -> Description:
    """Cached, as a large model's description is slow to parse. Do not mutate the result."""
    return Description.parse(description)


def _of_attempt(parts: dict[Source, Description], attempt: int) -> dict[int, Description]:
    return {source.rank: part for source, part in parts.items() if source.attempt == attempt}


def _absences(members: dict[int, Description], world_size: int) -> list[str]:
    """Once a rank has finished, name those that have not."""
    closed = {rank for rank, part in members.items() if part.closed}
    if not closed or len(closed) == world_size:
        return []
    absent = listing(rank for rank in range(world_size) if rank not in closed)
    return [
        f"of {world_size} ranks, these died, still run, or were not watched: {absent}. At steps "
        "that they lack, activations and an averaged loss cover the other ranks only."
    ]


def _joined(tables: list[pa.Table], columns: Sequence[str]) -> pa.Table:
    return pa.concat_tables(tables or [SCHEMA.empty_table().select(_with_keys(columns))])


def _with_keys(columns: Sequence[str]) -> list[str]:
    return list(dict.fromkeys([*KEYS, *columns]))


def _hidden_from(parts: dict[Source, Description], source: Source, optimizer: str) -> float:
    """The step from which later attempts hide a source's rows of one optimizer."""
    return min(
        (
            part.first_steps.get(optimizer, min(part.first_steps.values()))
            for later, part in parts.items()
            if later.attempt > source.attempt and part.first_steps
        ),
        default=float("inf"),
    )


def _all_hidden_from(parts: dict[Source, Description], source: Source) -> float:
    ends = (_hidden_from(parts, source, name) for name in parts[source].first_steps)
    return max(ends, default=math.inf)


def _is_all_hidden(parts: dict[Source, Description], source: Source) -> bool:
    """Whether a source took steps, and later attempts hide every one of them."""
    first_steps = parts[source].first_steps
    return bool(first_steps) and all(
        step >= _hidden_from(parts, source, name) for name, step in first_steps.items()
    )


def _in_view(table: pa.Table, parts: dict[Source, Description], source: Source) -> pa.Table:
    if any(later.attempt > source.attempt for later in parts):
        for optimizer in table["optimizer"].unique().to_pylist():
            end = _hidden_from(parts, source, optimizer)
            table = table.filter((pc.field("optimizer") != optimizer) | (pc.field("step") < end))
    return table


def _require_among(argument: str, value: object, present: Sequence[object]) -> None:
    if value is not None and value not in present:
        choices = listing(present) if present else "none yet"
        raise GradsightError(f"The run has no {argument} {value!r}. It has: {choices}.")
