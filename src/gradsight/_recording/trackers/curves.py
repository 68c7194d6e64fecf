"""A step as a tracker's row: its scalars, and a bounded number of curves by block."""

import math
import re
from collections.abc import Iterator

from gradsight._store.rows import Entry

MOST_BLOCKS = 24
_NORM = 5  # its place among the moments


class Curves:
    """Makes one optimizer's rows. The blocks are fixed at its first recorded step."""

    def __init__(self) -> None:
        self._blocks: dict[str, str] = {}  # by weight

    def of(self, entry: Entry) -> dict[str, float]:
        norms = {(name, kind): norm for name, kind, norm in _norms(entry)}
        if norms and not self._blocks:
            self._blocks = _blocks([x for x, kind in norms if kind == "weight" and ":" not in x])
        pooled: dict[tuple[str, str], float] = {}
        for (name, kind), norm in norms.items():
            if block := self._blocks.get(name):
                pooled[block, kind] = math.hypot(pooled.get((block, kind), 0), norm)
        row = dict(entry.scalars)
        for (block, kind), norm in pooled.items():
            if kind == "weight_grad":
                row[f"grad_norm_by_block/{block}"] = norm
            elif kind == "update" and (size := pooled.get((block, "weight"))):
                row[f"update_ratio_by_block/{block}"] = norm / size
        return row


def _norms(entry: Entry) -> Iterator[tuple[str, str, float]]:
    for record in entry.records:
        moments = record.summary.moments
        yield record.name, record.kind, moments.norm if moments.is_finite else math.nan
    if entry.scanned:
        norms = entry.scanned.scans.moments[:, _NORM].tolist()
        yield from ((*series, x) for series, x in zip(entry.scanned.series, norms, strict=True))


def _blocks(weights: list[str]) -> dict[str, str]:
    """Each weight's block: its name up to a number, as `h.3`, or its layer. Many share a range."""

    def stem(weight: str) -> str:
        numbered = re.match(r"(.*?\d+)[./]", weight)
        return numbered[1] if numbered else re.sub(r"[./][^./]*$", "", weight)

    def natural(name: str) -> list[str]:
        return [part.zfill(9) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]

    stems = sorted(set(map(stem, weights)), key=natural)
    size, labels = math.ceil(len(stems) / MOST_BLOCKS), dict[str, str]()
    for start in range(0, len(stems), size or 1):
        group = stems[start : start + size]
        labels |= dict.fromkeys(group, f"{group[0]} to {group[-1]}" if group[1:] else group[0])
    return {weight: labels[stem(weight)] for weight in weights}
