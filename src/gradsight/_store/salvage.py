"""What the rows alone can tell of a description that was lost."""

from contextlib import suppress
from pathlib import Path

from gradsight._core.tensors import KINDS
from . import layout, parquet
from .description import Description
from .layout import Source
from .rows import KEYS, is_ours


def description(run: Path, source: Source) -> Description:
    """Enough to show each row once: without its first steps, an attempt would hide nothing."""
    sources = {source, *layout.sources(run), *layout.with_rows(run)}
    part = Description(world_size=1 + max(s.rank for s in sources if s.attempt == source.attempt))
    for chunk in (chunk for chunk in layout.chunks(run)[0] if chunk.source == source):
        # The reader warns of a damaged file when it comes to it.
        with suppress(*parquet.DAMAGE), parquet.opened(chunk.path(run)) as file:
            if not is_ours(file.schema_arrow):
                continue
            groups = parquet.read(file, KEYS, {}).group_by(["optimizer", "name", "kind"], False)
            series = groups.aggregate([("step", "min")]).to_pylist()
            part.learn((row["name"], row["kind"]) for row in series if row["kind"] in KINDS)
            for row in series:
                name, step = row["optimizer"], row["step_min"]
                part.first_steps[name] = min(step, part.first_steps.get(name, step))
    return part
