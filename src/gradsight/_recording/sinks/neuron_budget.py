"""Keeps a large model's run small, by storing its wide tensors' neurons at fewer steps."""

import math
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gradsight._core.tensors import Array
from gradsight._store.rows import NEURONS
from gradsight._store.shaping import taken, taken_from

BUDGET = 500_000  # bytes on disk for a recorded step
_ROW, _NEURON = 220, 7  # bytes, as they compress for published models
_LEAST_SHARE = 0.2  # of the budget, that neurons get however many rows there are


class NeuronBudget:
    """Half of the room goes to the narrowest tensors at every step, and half to the rest in turn.

    It goes by shapes and by the count of steps alone, so that ranks choose alike.
    """

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()  # of each optimizer's steps that were too large
        self.latest: dict[str, pa.Table] = {}  # by optimizer: whole, the rows last thinned
        self.has_news = False  # `latest` has changed

    def thinned(self, rows: pa.Table) -> pa.Table:
        """The rows, less the neurons that do not fit. Call with whole steps, in their order."""
        widths = pc.list_value_length(rows["neuron_mean"]).fill_null(0).to_numpy()
        steps, is_tensor = rows["step"].to_numpy(), rows["count"].is_valid().to_numpy()
        is_thinned = np.zeros(len(rows), bool)
        for optimizer in rows["optimizer"].unique().to_pylist():
            own = np.flatnonzero(is_tensor & pc.equal(rows["optimizer"], optimizer).to_numpy())
            if not len(own):
                continue
            own = own[np.argsort(steps[own], kind="stable")]
            for of_step in np.split(own, np.flatnonzero(np.diff(steps[own])) + 1):
                last = of_step[self._left_out(optimizer, widths[of_step])]
                is_thinned[last] = True
            if len(last) or self.latest.get(optimizer):
                self.latest[optimizer], self.has_news = taken(rows, last), True
        if not is_thinned.any():
            return rows
        kept = np.where(is_thinned, -1, np.arange(len(rows)))
        for name in NEURONS:
            rows = rows.set_column(
                rows.column_names.index(name), name, taken_from(rows[name], kept)
            )
        return rows

    def _left_out(self, optimizer: str, widths: Array) -> Array:
        """A mask of one step's tensors whose neurons are not stored this time."""
        room = max(BUDGET - _ROW * len(widths), _LEAST_SHARE * BUDGET) / _NEURON
        if widths.sum() <= room:
            return np.zeros(len(widths), bool)
        rising = np.sort(widths)
        is_wide = widths >= rising[np.searchsorted(rising.cumsum(), room / 2, "right")]
        stride = 2 ** math.ceil(math.log2(widths[is_wide].sum() / (room / 2)))
        self._counts[optimizer] += 1
        return is_wide & ((self._counts[optimizer] - 1) % stride > 0)
