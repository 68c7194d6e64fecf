"""Two small companions of a large file, for the questions that its order by series makes slow.

Both only repeat what the file holds, so a reader that cannot use one reads the file.
"""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from gradsight._core.tensors import KINDS
from . import layout, parquet, sizes
from .layout import Chunk
from .parquet import Wanted
from .rows import KEYS, PROFILE, STATISTICS, STEP

LEAST_ROWS = 2**16  # of a file that gets them
STEPS_IN_A_STRETCH = 16  # or more
SAMPLED_STEPS = 48

_TOPS, _SAMPLE = "tops", "sample"
_SAMPLED = [*KEYS, "batch", "value", *STATISTICS, "cosine", *PROFILE]


def write(run: Path, chunk: Chunk, rows: Path, checkpoint: Callable[[], None]) -> None:
    """From the chunk's file of rows, which need not have its name yet. `checkpoint` may raise."""
    with parquet.opened(rows) as file:

        def read(columns: Sequence[str], **wanted: Any) -> pa.Table:
            found = [file.schema_arrow.empty_table().select(columns)]
            for piece in parquet.pieces(file, parquet.groups_with(file, wanted), columns, wanted):
                checkpoint()
                found.append(piece)
            return pa.concat_tables(found)

        if file.metadata.num_rows < LEAST_ROWS:
            return
        steps = np.unique(read(["step"], kind=[STEP])["step"].to_numpy())
        if len(steps) < 2:
            return
        span = [bound.as_py() for bound in pc.min_max(read(["step"])["step"]).values()]

        shift, tops = sizes.shift_for(steps, max(len(steps) // STEPS_IN_A_STRETCH, 1)), []
        for kind in (*KINDS, sizes.UPDATE_RATIO):
            found = read([*KEYS, *sizes.COLUMNS], kind=sizes.stored_kinds([kind]))
            tops.append(sizes.largest(sizes.of_rows(found, [kind]), shift))
        _publish(_path(run, chunk, _TOPS), pa.concat_tables(tops), span=span, shift=shift)

        count = min(SAMPLED_STEPS, len(steps) // STEPS_IN_A_STRETCH + 2)
        chosen = np.unique(steps[np.linspace(0, len(steps) - 1, count).astype(int)]).tolist()
        sample = read(_SAMPLED, step=chosen).sort_by("step")
        _publish(_path(run, chunk, _SAMPLE), sample, span=span, steps=chosen)


def remove(run: Path, chunk: Chunk) -> None:
    for part in (_TOPS, _SAMPLE):
        _path(run, chunk, part).unlink(missing_ok=True)


def tops(run: Path, chunk: Chunk, wanted: Wanted, within: range, shift: int) -> pa.Table | None:
    """The chunk's largest sizes, if all its steps are `within` and its stretches are no wider."""
    with suppress(*parquet.DAMAGE), parquet.opened(_path(run, chunk, _TOPS)) as file:
        notes = _notes(file)
        if notes["shift"] <= shift and all(step in within for step in notes["span"]):
            return parquet.read(file, sizes.SCHEMA.names, wanted)
    return None


def sample(run: Path, chunk: Chunk, columns: Sequence[str], wanted: Wanted) -> pa.Table | None:
    """The chunk's wanted rows, if its sample has them all."""
    steps = wanted.get("step")
    if not isinstance(steps, list) or not {*columns, *wanted} <= set(_SAMPLED):
        return None
    with suppress(*parquet.DAMAGE), parquet.opened(_path(run, chunk, _SAMPLE)) as file:
        notes = _notes(file)
        low, high = notes["span"]
        if {step for step in steps if low <= step <= high} <= set(notes["steps"]):
            return parquet.read(file, columns, wanted)
    return None


def nearest_sampled(run: Path, steps: Sequence[int]) -> list[int]:
    """Each step, or where it lies in a large file, the nearest that is quick to read there."""
    moved = list(steps)
    for chunk in layout.chunks(run)[0]:
        with suppress(*parquet.DAMAGE), parquet.opened(_path(run, chunk, _SAMPLE)) as file:
            notes = _notes(file)
            for place, step in enumerate(steps):
                if notes["span"][0] <= step <= notes["span"][1]:
                    moved[place] = min((abs(other - step), other) for other in notes["steps"])[1]
    return moved


def _path(run: Path, chunk: Chunk, part: str) -> Path:
    return run / layout.ROLLUPS / f"{chunk.path(run).stem}.{part}.parquet"


def _notes(file: pq.ParquetFile) -> Any:
    return json.loads(file.metadata.metadata[b"gradsight"])


def _publish(path: Path, table: pa.Table, **notes: object) -> None:
    with layout.publishing(path) as temporary, parquet.native(temporary, "wb") as file:
        pq.write_table(
            table.replace_schema_metadata({"gradsight": json.dumps(notes)}),
            file,
            row_group_size=8192,
            compression="zstd",
            use_dictionary=["optimizer", "name", "kind", "step"],
            write_statistics=KEYS,
            write_page_checksum=True,
        )
