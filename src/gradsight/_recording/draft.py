"""A step's tensors, each reduced to a record as it comes."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from gradsight._core.observer import Observer
from gradsight._core.tensors import (
    WEIGHT_KINDS,
    Array,
    Change,
    Sparse,
    Tensor,
    Values,
    dense,
    joined_batches,
)
from gradsight._recording.selection import Selection
from gradsight._stats.summary import summarize
from gradsight._store.rows import Record


class RecordDraft:
    def __init__(self, selection: Selection, observer: Observer) -> None:
        self._selection, self._observer = selection, observer
        self.records: dict[tuple[str, str], Record] = {}

    def add(self, tensor: Tensor) -> None:
        if not self._selection.wants(tensor.name):
            return
        with self._observer.guard(f"recording the {tensor.kind} of {tensor.name!r}"):
            record = Record(tensor.name, tensor.kind, tensor.values.shape, summarize(tensor))
            if self._selection.wants_whole(tensor.name):
                record.whole = tensor.whole()
            self._pool(record)
            if tensor.kind in WEIGHT_KINDS and not tensor.is_gate:
                self._selection.learn_weights({tensor.name: record.shape})
                if (places := self._selection.places(tensor.name)) is not None:
                    record.element_value = _pick(tensor.values, places) / tensor.scale
                    record.element_index = places

    def absorb(self, later: "RecordDraft", renamed: Mapping[str, str] = {}) -> None:
        for record in later.records.values():
            self._pool(replace(record, name=renamed.get(record.name, record.name)))

    def _pool(self, record: Record) -> None:
        # A new record, since two optimizers' steps may share the earlier one.
        earlier = self.records.get((record.name, record.kind))
        if earlier is not None:
            record = replace(
                earlier, summary=earlier.summary.pooled(record.summary), whole=record.whole
            )
            if earlier.whole is not None and record.whole is not None:
                record.whole = joined_batches(earlier.whole, record.whole)
        self.records[record.name, record.kind] = record


def _pick(values: Values, places: Array) -> Array:
    """Some elements as float64, without making the whole tensor."""
    if isinstance(values, Change):
        with np.errstate(invalid="ignore"):
            return _pick(values.after, places) - _pick(values.before, places)
    if isinstance(values, Sparse):
        values = dense(values)
    return values.take(places).astype(np.float64)
