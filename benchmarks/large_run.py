"""Makes a long run of a deep network, as quickly as the store can take it.

python -m benchmarks.large_run FOLDER [STEPS]

It has 500 tensors, each recorded at every step. One real step is repeated with noise, and is
written straight into the files and rollups that merging ends with. The loss and one layer's
gradient have a one-step spike.
"""

import math
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gradsight._core.tensors import Tensor
from gradsight._recording.recorder import Recorder
from gradsight._recording.schedule import Schedule
from gradsight._recording.selection import Selection
from gradsight._store import layout, merging, rollups, rows
from gradsight._store.reader import Reader

LAYERS, UNITS = 100, 4  # five tensors each
STEPS_IN_A_BATCH = 20
SPIKED = "block7/dense0"


def spike_step(steps: int) -> int:
    return steps * 5 // 8 + 1


def make(folder: Path, steps: int) -> Path:
    first, random = rows.in_series_order(_first_step(folder)), np.random.default_rng(0)
    [old] = layout.chunks(folder)[0]
    old.path(folder).unlink()
    in_a_file = math.ceil(merging.FULL_ROWS / len(first) / STEPS_IN_A_BATCH) * STEPS_IN_A_BATCH
    for start in range(0, steps, in_a_file):
        own = np.arange(start, min(start + in_a_file, steps))
        chunk = layout.Chunk(old.source, *(own[[0, -1]] // STEPS_IN_A_BATCH).tolist())
        with rows.SortedWriter(chunk.path(folder)) as writer:
            for place in range(0, len(first), 8):
                writer.write(_repeated(first.slice(place, 8), own, steps, random))
        rollups.write(folder, chunk, chunk.path(folder), lambda: None)
    return folder


def _repeated(
    series: pa.Table, own: np.ndarray, steps: int, random: np.random.Generator
) -> pa.Table:
    table = series.take(np.arange(len(series)).repeat(len(own)))
    step = np.tile(own, len(series))
    is_loss, is_spiked = (pc.equal(table["name"], x).to_numpy() for x in ("loss", SPIKED))
    is_gradient = pc.ends_with(table["kind"], "_grad").to_numpy()
    size = np.where(is_loss | is_gradient, (1 + step / 50) ** -0.5, 1 + step / steps)
    size *= np.where(is_loss | is_gradient, random.lognormal(0, 0.1, len(step)), 1)
    size[(step == spike_step(steps)) & (is_loss | (is_spiked & is_gradient))] *= 1000
    columns = {"step": pa.array(step), "batch": pa.array(step // STEPS_IN_A_BATCH)}
    for name in ("value", "mean", "std", "min", "max", "norm"):
        columns[name] = pc.multiply(table[name], size)
    for name, values in columns.items():
        table = table.set_column(table.column_names.index(name), name, values)
    return table


def _first_step(folder: Path) -> pa.Table:
    recorder, random = Recorder(Schedule(1), Selection(), None), np.random.default_rng(0)
    recorder.open(lambda _: folder)
    draft = recorder.draft()
    for place in range(LAYERS):
        layer = f"block{place // 4}/dense{place % 4}"
        recorder.describe(f"{layer}/kernel", layer=layer)
        weight, gradient = random.normal(size=(2, UNITS, UNITS))
        tensors = {"weight": weight, "weight_grad": gradient / 10, "update": -gradient / 1000}
        for kind, values in tensors.items():
            draft.add(Tensor(f"{layer}/kernel", kind, values))
        for kind in ("activation", "activation_grad"):
            draft.add(Tensor(layer, kind, random.normal(size=(4, UNITS))))
    recorder.on_step("adam", 0, {"loss": 2.0}, draft)
    recorder.close()
    return Reader(folder).read(rows.SCHEMA.names).select(rows.SCHEMA.names)


if __name__ == "__main__":
    make(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 10_000)
