"""Where a run parts from another, and a map of their difference."""

from dataclasses import asdict

import numpy as np

from gradsight._compare.runs.judge import Judge
from gradsight._export.text import spelled_out
from gradsight._store.layers import homes_of, layers
from gradsight._store.reader import Reader
from .points import Answer, Detail, listed


class Compared:
    """The comparison of one optimizer of each run, made once and then shown at any zoom."""

    def __init__(self, reader: Reader, other: Reader) -> None:
        judge = Judge(reader, other, {}, None)
        self._comparison, self._pairs = judge.comparison(), judge.pairs
        self._errors = np.nan_to_num(judge.errors, nan=-np.inf, posinf=np.inf)
        self._home = homes_of(layers(reader.description()))

    def answer(self, steps: range, detail: Detail) -> Answer:
        """A cell is the largest error over the column's steps and over the layer's tensors."""
        start, end = self._pairs.steps.searchsorted([steps.start, steps.stop])
        shown = self._pairs.steps[start:end]
        count = min(len(shown), detail.columns)
        starts = np.arange(count) * len(shown) // max(count, 1)
        rows: dict[str, np.ndarray] = {}
        if count:
            columns = np.maximum.reduceat(self._errors[start:end], starts).T
            for (name, _), column in zip(self._pairs.own, columns, strict=True):
                layer = self._home(name) or name
                rows[layer] = np.maximum(rows.get(layer, column), column)
        first = self._comparison.first
        return {
            "ok": self._comparison.ok,
            "message": self._comparison.verdict,
            "parting": first and spelled_out(asdict(first)) | {"layer": self._home(first.name)},
            "first": shown[starts].tolist(),
            "last": shown[np.append(starts[1:], len(shown))[:count] - 1].tolist(),
            "heat": [[name, listed(row, 3, row == -np.inf)] for name, row in rows.items()],
        }
