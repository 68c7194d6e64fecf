"""A step's tensors, each reduced to a record as it comes."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gradsight._core.errors import GradsightError
from gradsight._core.measures import Reading
from gradsight._core.observer import Observer
from gradsight._core.tensors import (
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
from gradsight._stats.cosines import PARTNERS, cosine
from gradsight._stats.summary import Summary, summarize
from gradsight._stats.tallies import summarize_later
from gradsight._store.rows import Record
from .selection import Selection


class RecordDraft:
    def __init__(self, selection: Selection, observer: Observer) -> None:
        self._selection, self._observer = selection, observer
        self.readings: list[Reading] = []
        self._records: dict[tuple[str, str], Record] = {}
        self._awaited: list[tuple[str, Callable[[], Record]]] = []

    @property
    def records(self) -> dict[tuple[str, str], Record]:
        """To ask is to wait for whatever a device is still reducing."""
        awaited, self._awaited = self._awaited, []
        for name, record in awaited:
            with self._observer.guard(f"recording {name!r}"):
                self._pool(replace(record(), name=name))
        return self._records

    def finished(self) -> list[Record]:
        """The records with their cosines, and without the samples that those were taken from."""

        def finish(record: Record) -> Record:
            partner = self._records.get((record.name, PARTNERS.get(record.kind, "")))
            own = record.summary
            return Record(  # `replace` would cost more than the cosine
                record.name,
                record.kind,
                record.shape,
                Summary(own.moments, own.histogram, own.neurons, own.profile),
                record.element_index,
                record.element_value,
                record.whole,
                cosine=cosine(record.kind, own, partner.summary) if partner else None,
            )

        return list(map(finish, self.records.values()))

    def add(self, tensor: Tensor) -> None:
        if not self._selection.wants(tensor.name):
            return
        with self._observer.guard(f"recording the {tensor.kind} of {tensor.name!r}"):
            places = self._places(tensor)
            if isinstance(tensor.values, OnDevice):
                self._awaited.append((tensor.name, self._order(tensor, tensor.values, places)))
                return
            record = Record(tensor.name, tensor.kind, tensor.values.shape, summarize(tensor))
            if self._selection.wants_whole(tensor.name):
                record.whole = tensor.whole()
            if places is not None:
                record.element_value = _pick(tensor.values, places) / float(tensor.scale)
                record.element_index = places
            self._take(record)

    def absorb(self, later: "RecordDraft", rename: Callable[[str], str] = str) -> None:
        self.readings += later.readings
        for record in later._records.values():
            name = rename(record.name)
            self._take(record if name == record.name else replace(record, name=name))
        self._awaited += [(rename(name), record) for name, record in later._awaited]

    def _places(self, tensor: Tensor) -> Array | None:
        if tensor.kind not in WEIGHT_KINDS or tensor.is_gate:
            return None
        try:
            return self._selection.places(tensor.name, tensor.values.shape)
        except GradsightError as refusal:  # of a pattern, which does not cost the statistics
            self._observer.warn(str(refusal), str(refusal))
            return self._places(tensor)

    def _order(
        self, tensor: Tensor, values: OnDevice, places: Array | None
    ) -> Callable[[], Record]:
        """Set the device to work. What is returned does not keep the values alive."""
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

    def _take(self, record: Record) -> None:
        if self._awaited:  # keep the forward order
            self._awaited.append((record.name, lambda: record))
        else:
            self._pool(record)

    def _pool(self, record: Record) -> None:
        # A new record, since two optimizers' steps may share the earlier one.
        earlier = self._records.get((record.name, record.kind))
        if earlier is not None:
            record = replace(
                earlier, summary=earlier.summary.pooled(record.summary), whole=record.whole
            )
            if earlier.whole is not None and record.whole is not None:
                record.whole = joined_batches(earlier.whole, record.whole)
        self._records[record.name, record.kind] = record


def _pick(values: Values, places: Array) -> Array:
    """Some elements as float64, without making the whole tensor."""
    if isinstance(values, Change):
        with np.errstate(invalid="ignore"):
            return _pick(values.after, places) - _pick(values.before, places)
    if isinstance(values, Sparse | OnDevice):
        values = dense(values)
    return values.take(places).astype(np.float64)
