"""A step's tensors, each reduced to a record as it comes."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from gradsight._core.errors import GradsightError
from gradsight._core.measures import Reading
from gradsight._core.observer import Observer
from gradsight._core.tensors import (
    KINDS,
    WEIGHT_KINDS,
    Array,
    Change,
    OnDevice,
    Sparse,
    Tensor,
    Values,
    dense,
    joined_batches,
)
from gradsight._stats.cosines import PARTNERS, cosine, fingerprint
from gradsight._stats.scans import Scan, Scans, load_kernels, scan
from gradsight._stats.summary import Summary, summarize
from gradsight._stats.tallies import scan_later, summarize_later
from gradsight._store.rows import Record, Scanned
from .selection import Selection

Series = tuple[str, str]  # a name and a kind
Reduced = Record | Scan


class RecordDraft:
    """Part of a step, with each tensor reduced to a `Record` or a `Scan`.

    A step makes thousands of drafts, so each holds few objects for the garbage collector.
    """

    __slots__ = ("_awaited", "_observer", "_reduced", "_selection", "readings")

    def __init__(self, selection: Selection, observer: Observer) -> None:
        self._selection, self._observer = selection, observer
        self.readings: tuple[Reading, ...] = ()
        self._reduced: dict[Series, Reduced] = {}
        self._awaited: list[tuple[Series, Callable[[], Reduced]]] | None = None

    def reduced(self) -> dict[Series, Reduced]:
        """Every tensor so far. Waits for those that a device is still reducing."""
        awaited, self._awaited = self._awaited or [], None
        for series, read in awaited:
            with self._observer.guard(f"recording {series[0]!r}"):
                self._pool(series, read())
        return self._reduced

    def records(self, kind: str) -> list[Record]:
        return [_as_record(series, x) for series, x in self.reduced().items() if series[1] == kind]

    def finished(self) -> tuple[list[Record], Scanned | None]:
        """The step's records, with cosines in place of samples, and its scans as columns."""
        load_kernels()
        found = self.reduced()
        # `Scans` takes the small tensors, which are not measured yet, first.
        scans = {x: each for x, each in found.items() if type(each) is Scan and not each.measured}
        scans |= {x: each for x, each in found.items() if type(each) is Scan and each.measured}
        apart = [series for series, each in found.items() if type(each) is Record]
        while True:  # again, if some scans prove inexact and so must become records
            for name in {name for name, _ in apart}:  # a cosine needs both tensors in one form
                for kind in KINDS:
                    if scan := scans.pop((name, kind), None):
                        found[name, kind] = _as_record((name, kind), scan)
            scanned = Scanned(list(scans), Scans(list(scans.values()))) if scans else None
            if not (scanned and (apart := [scanned.series[i] for i in scanned.scans.inexact()])):
                break
        records = {series: each for series, each in found.items() if type(each) is Record}
        return [_with_cosines(each, records) for each in records.values()], scanned

    def add(self, tensor: Tensor) -> None:
        try:
            series, values = (tensor.name, tensor.kind), tensor.values
            if (is_plain := self._selection.wants_only_statistics(*series)) is None:
                return
            if is_plain and (found := scan(tensor)):
                self._take(series, found)
            elif is_plain and isinstance(values, OnDevice):
                self._await(
                    series, partial(_read, series, values.shape, scan_later(tensor, values))
                )
            elif isinstance(values, OnDevice):
                self._await(series, self._record_later(tensor, values, self._places(tensor)))
            else:
                self._take(series, self._record_now(tensor, self._places(tensor)))
        except Exception:  # a guard for each tensor would cost as much as its scan
            with self._observer.guard(f"recording the {tensor.kind} of {tensor.name!r}"):
                raise

    def absorb(self, later: "RecordDraft", rename: Callable[[str], str] = str) -> None:
        self.readings += later.readings
        for series, reduced in later._reduced.items():
            if rename is str:
                self._take(series, reduced)
            elif self._selection.admits(name := rename(series[0])):
                self._take((name, series[1]), reduced)
        for (name, kind), read in later._awaited or ():
            if rename is str or self._selection.admits(rename(name)):
                self._await((rename(name), kind), read)

    def _record_now(self, tensor: Tensor, places: Array | None) -> Record:
        record = Record(tensor.name, tensor.kind, tensor.values.shape, summarize(tensor))
        if self._selection.wants_whole(tensor.name):
            record.whole = tensor.whole()
        if places is not None:
            record.element_value = _pick(tensor.values, places) / float(tensor.scale)
            record.element_index = places
        return record

    def _places(self, tensor: Tensor) -> Array | None:
        """The flat indices that `elements=` picks from this tensor, if any."""
        if tensor.kind not in WEIGHT_KINDS or tensor.is_gate:
            return None
        try:
            return self._selection.places(tensor.name, tensor.values.shape)
        except GradsightError as refusal:  # of a pattern, which does not cost the statistics
            self._observer.warn(str(refusal), str(refusal))
            return self._places(tensor)

    def _record_later(
        self, tensor: Tensor, values: OnDevice, places: Array | None
    ) -> Callable[[], Record]:
        """Start the reduction on the device. The returned reader does not keep the values alive."""
        shape, summary = values.shape, summarize_later(tensor, values)
        whole = values.copy() if self._selection.wants_whole(tensor.name) else None
        elements = None if places is None else values.pick(places)
        label = replace(tensor, values=np.empty(0))

        def record() -> Record:
            return Record(
                label.name,
                label.kind,
                shape,
                summary(),
                element_index=places,
                element_value=elements() / float(label.scale) if elements else None,
                whole=replace(label, values=whole()).whole() if whole else None,
            )

        return record

    def _await(self, series: Series, read: Callable[[], Reduced]) -> None:
        self._awaited = self._awaited or []
        self._awaited.append((series, read))

    def _take(self, series: Series, reduced: Reduced) -> None:
        if self._awaited:  # keep the forward order
            self._await(series, partial(_same, reduced))
        else:
            self._pool(series, reduced)

    def _pool(self, series: Series, reduced: Reduced) -> None:
        if (earlier := self._reduced.get(series)) is not None:
            first, second = _as_record(series, earlier), _as_record(series, reduced)
            # A new record, since two optimizers' steps may share the earlier one.
            reduced = replace(
                first, summary=first.summary.pooled(second.summary), whole=second.whole
            )
            if first.whole is not None and second.whole is not None:
                reduced.whole = joined_batches(first.whole, second.whole)
        elif type(reduced) is Record:
            reduced = _as_record(series, reduced)
        self._reduced[series] = reduced


def _read(series: Series, shape: tuple[int, ...], read: Callable[[], Scan | Summary]) -> Reduced:
    return found if isinstance(found := read(), Scan) else Record(*series, shape, found)


def _same(reduced: Reduced) -> Reduced:
    return reduced


def _as_record(series: Series, reduced: Reduced) -> Record:
    if isinstance(reduced, Scan):
        return Record(*series, reduced.shape, reduced.summary())
    return reduced if reduced.name == series[0] else replace(reduced, name=series[0])


def _with_cosines(record: Record, records: Mapping[Series, Record]) -> Record:
    partner, own = records.get((record.name, PARTNERS.get(record.kind, ""))), record.summary
    return replace(
        record,
        summary=Summary(own.moments, own.histogram, own.neurons, own.profile),
        cosine=cosine(record.kind, own, partner.summary) if partner else None,
        fingerprint=fingerprint(own),
    )


def _pick(values: Values, places: Array) -> Array:
    """Some elements as float64, without making the whole tensor."""
    if isinstance(values, Change):
        with np.errstate(invalid="ignore"):
            return _pick(values.after, places) - _pick(values.before, places)
    if isinstance(values, Sparse | OnDevice):
        values = dense(values)
    return values.take(places).astype(np.float64)
