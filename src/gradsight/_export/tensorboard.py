"""TensorBoard's event files, written without TensorFlow. docs/tensorboard.md lists the tags."""

import itertools
import math
import struct
import textwrap
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gradsight._core.errors import GradsightError
from gradsight._core.patterns import element_labels
from gradsight._core.tensors import KINDS
from gradsight._stats.histogram import Histogram
from gradsight._stats.profile import Profile
from gradsight._store.reader import Reader
from gradsight._store.rows import HISTOGRAM, KEYS, MEASURE, PROFILE, SCALAR, STATISTICS, STEP
from .time_plot import plot

try:
    import google_crc32c
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
except ImportError as error:
    _MISSING: ImportError | None = error
else:
    _MISSING = None

_ELEMENTS = ["shape", "element_index", "element_value"]
COLUMNS = [*KEYS, "value", *STATISTICS, *HISTOGRAM, *PROFILE, *_ELEMENTS]
_PERCENTS = (0, 25, 50, 75, 100)  # of the way through a sequence
_OWN_FOLDER = "gradsight"
_ROWS_AT_ONCE = 1024  # as Python objects

_Row = dict[str, Any]


class EventWriter:
    """Turns rows of the store into events. The first `write` makes the folder and the file."""

    def __init__(self, folder: Path, suffix: str = "gradsight") -> None:
        if _MISSING:
            raise GradsightError(
                f"Writing for TensorBoard needs packages that are missing ({_MISSING}). "
                "Install them with: pip install tensorboard google-crc32c"
            )
        self.folder, self._suffix = folder, suffix
        self._path: Path | None = None
        self._has_begun = False
        self.most_bytes = 0  # of a file, if there is a limit
        self._owners: dict[tuple[str, str], str] = {}  # each series' first optimizer
        self._labels: dict[str, tuple[Any, list[str]]] = {}

    def write(self, table: pa.Table) -> None:
        """Append these rows, in step order."""
        table = (
            table.select(COLUMNS).filter(~pc.field("kind").isin([STEP, MEASURE])).sort_by("step")
        )
        rows = (row for part in table.to_batches(_ROWS_AT_ONCE) for row in part.to_pylist())
        self._keep_apart()
        # A write that fails may leave half a record, behind which TensorBoard reads nothing.
        path, self._path = self._path or self._new_path(), None
        self.folder.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            if not file.tell():
                file.write(_record(Event(wall_time=time.time(), file_version="brain.Event:2")))
            for step, group in itertools.groupby(rows, lambda row: row["step"]):
                if not self._has_begun:
                    # TensorBoard then drops what an earlier attempt has from this step on.
                    start = SessionLog(status=SessionLog.START)
                    file.write(_record(Event(wall_time=time.time(), step=step, session_log=start)))
                    self._has_begun = True
                event = Event(wall_time=time.time(), step=step)
                for row in group:
                    self._add(event.summary.value.add, row)
                file.write(_record(event))
        self._path = path if not self.most_bytes or path.stat().st_size < self.most_bytes else None

    def _keep_apart(self) -> None:
        """A folder's `loss` is one curve, so beside others' files ours move to a folder below."""
        files = list(self.folder.glob("*tfevents*"))
        own = [each for each in files if each.suffix.startswith(".gradsight")]
        if self.folder.name != _OWN_FOLDER and (
            len(own) < len(files) or (self.folder / _OWN_FOLDER).is_dir()
        ):
            self.folder /= _OWN_FOLDER
            self.folder.mkdir(exist_ok=True)
            for each in own:
                each.replace(self.folder / each.name)
            self._path = self._path and self.folder / self._path.name

    def _new_path(self) -> Path:
        name = f"events.out.tfevents.{time.time():.6f}.{uuid.uuid4().hex[:8]}.{self._suffix}"
        return self.folder / name

    def _add(self, add_value: Any, row: _Row) -> None:
        # Tags cannot be changed once written, so the optimizer that came first keeps the plain one.
        owner = self._owners.setdefault((row["name"], row["kind"]), row["optimizer"])
        ending = "" if owner == row["optimizer"] else f" ({row['optimizer']})"
        for tag, value in self._scalars(row):
            add_value(tag=tag + ending, simple_value=value)
        if row["bin_starts"]:
            add_value(tag=f"{row['kind']}/{row['name']}{ending}", histo=_histogram(row))
        if row["time_index"]:
            add_value(tag=f"{row['kind']}/{row['name']}/through_time{ending}", **_plot(row))

    def _scalars(self, row: _Row) -> Iterator[tuple[str, float]]:
        name, kind = row["name"], row["kind"]
        if kind == SCALAR:
            yield name, row["value"]
            return
        # The norm of no finite element is 0, which would draw a blown-up tensor as a vanished one.
        spoiled = row["count"] and not row["bin_starts"]
        yield f"{kind}/{name}/norm", math.nan if spoiled else row["norm"]
        for statistic in ("mean", "std", "zeros"):
            yield f"{kind}/{name}/{statistic}", row[statistic]
        for statistic in ("nans", "infs"):
            if row[statistic]:
                yield f"{kind}/{name}/{statistic}", row[statistic]
        if norms := row["time_norm"]:
            for percent in _PERCENTS:
                place = (len(norms) - 1) * percent // 100
                yield f"{kind}/{name}/norm_at_time/{percent}%", norms[place]
        if row["element_index"]:
            stem = name if kind == "weight" else f"{kind}/{name}"
            for label, value in zip(self._labels_of(row), row["element_value"], strict=True):
                yield stem + label, value

    def _labels_of(self, row: _Row) -> list[str]:
        """The labels of a row's elements. Cached, as they take longer to make than the events."""
        chosen = row["element_index"], tuple(row["shape"])
        if row["name"] not in self._labels or self._labels[row["name"]][0] != chosen:
            self._labels[row["name"]] = chosen, element_labels(*chosen)
        return self._labels[row["name"]][1]


def export(reader: Reader, folder: Path) -> list[Path]:
    """Write the whole run, in place of an earlier export to this folder."""
    writer = EventWriter(folder, suffix="gradsight-export")
    pattern = "events.out.tfevents.*.gradsight-export"
    earlier = [*folder.glob(pattern), *folder.glob(f"{_OWN_FOLDER}/{pattern}")]
    for table in reader.batches(COLUMNS, kind=[*KINDS, SCALAR]):
        writer.write(table)
    written = [x for x in writer.folder.glob(pattern) if x.name not in {y.name for y in earlier}]
    if not written:
        raise GradsightError(f"'{reader.run}' holds no step yet, so there is nothing to export.")
    for path in earlier:
        (writer.folder / path.name).unlink(missing_ok=True)
    return written


def _histogram(row: _Row) -> dict[str, Any]:
    bins = Histogram(np.array(row["bin_starts"]), np.array(row["bin_counts"]), row["bin_shift"])
    edges, counts = bins.with_edges(row["min"], row["max"])
    finite = row["count"] - row["nans"] - row["infs"]
    return {
        "min": row["min"],
        "max": row["max"],
        "num": finite,
        "sum": row["mean"] * finite,
        "sum_squares": row["norm"] * row["norm"],
        "bucket_limit": edges[1:].tolist(),
        "bucket": counts.tolist(),
    }


def _plot(row: _Row) -> dict[str, Any]:
    """For the Text tab, as a Markdown code block. TensorBoard would rebin a histogram."""
    lines = plot(Profile(np.array(row["time_index"]), np.array(row["time_norm"])))
    text = "L2 norm against time, on a log scale:\n\n" + textwrap.indent("\n".join(lines), "    ")
    return {
        "metadata": {"plugin_data": {"plugin_name": "text"}},
        "tensor": {"dtype": "DT_STRING", "string_val": [text.encode()]},
    }


def _record(event: Any) -> bytes:
    """An event in TFRecord framing. TensorBoard's own writer checksums in pure Python."""
    data = event.SerializeToString()
    length = struct.pack("<Q", len(data))
    return b"".join([length, _masked_checksum(length), data, _masked_checksum(data)])


def _masked_checksum(data: bytes) -> bytes:
    checksum = google_crc32c.value(data)
    return struct.pack("<I", ((checksum >> 15 | checksum << 17) + 0xA282EAD8) & 0xFFFFFFFF)
