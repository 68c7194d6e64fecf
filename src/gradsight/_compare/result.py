"""What `compare` answers with."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field

import pandas as pd

from gradsight._core import notebook
from gradsight._core.errors import GradsightError, listing

# A pair's verdict. It is "unclear" where rounding could explain almost anything.
SAME, ROUNDING, UNCLEAR, PARTS, FOLLOWS = "same", "rounding", "unclear", "parts", "follows"
COLUMNS = ["step", "name", "other_name", "kind", "error", "allowed", "verdict"]
_ROWS_BEFORE, _ROWS_AFTER, _RANKED, _NOTEBOOK_ROWS = 3, 2, 8, 300


@dataclass(frozen=True)
class Parting:
    """The earliest tensor, or scalar, whose difference nothing before it explains."""

    step: int
    name: str
    other_name: str
    kind: str
    error: float
    """The norm of the difference, over the larger of the two norms."""
    message: str


@dataclass(repr=False, eq=False)
class Comparison:
    """Whether two steps or two runs agree, and where they part.

    >>> first = gs.compare(gs.snapshot(train_step, x, y), gs.snapshot(train_step, 2 * x, y)).first
    >>> first.name, first.kind, round(first.error, 2)
    (':input', 'activation', 0.5)
    """

    first: Parting | None
    table: pd.DataFrame
    """Each pair in the order of cause: `step, name, other_name, kind, error, allowed, verdict`."""
    unpaired: list[str]
    """The names that have no partner: a's, and then b's."""
    _summary: str  # what it says if nothing parts
    _notes: Sequence[str] = ()
    _is_covered: bool = True  # enough was paired for agreement to mean something
    ranking: pd.DataFrame = field(default_factory=pd.DataFrame)
    """Of two runs: `layer, name, kind, ratio, difference`, the layer that differs most first."""

    @property
    def ok(self) -> bool:
        """Whether most tensors were paired, and none parts."""
        return self.first is None and self._is_covered

    def assert_ok(self) -> None:
        """Fail a test, with the place and the kind of the difference, unless `ok`."""
        __tracebackhide__ = True  # pytest then shows the caller's line
        if not self.ok:
            raise AssertionError(str(self))

    def __bool__(self) -> bool:
        raise GradsightError("A comparison is neither true nor false. Use its ok or assert_ok().")

    @property
    def verdict(self) -> str:
        return self.first.message if self.first else self._summary

    def __repr__(self) -> str:
        parts = [_wrapped(self.verdict)]
        if self.first and len(around := self._around_first()):
            parts.append(_aligned(around))
        if len(ranked := self._ranked()):
            heading = "The layers that behave most differently, with b's size over a's:"
            parts.append(f"{heading}\n{_aligned(ranked)}")
        return "\n\n".join([*parts, *map(_wrapped, self._remarks())])

    def _repr_html_(self) -> str:
        texts = "".join(map(notebook.paragraph, [self.verdict, *self._remarks()]))
        rows = self.table if len(self.table) <= _NOTEBOOK_ROWS else self._around_first(100, 100)
        tables = (self._ranked(), rows[COLUMNS])
        return texts + "".join(notebook.table(list(x), x.to_numpy().tolist()) for x in tables)

    def _remarks(self) -> list[str]:
        unpaired = [f"Without a partner: {listing(self.unpaired, 8)}."] if self.unpaired else []
        return [*self._notes, *unpaired]

    def _around_first(self, before: int = _ROWS_BEFORE, after: int = _ROWS_AFTER) -> pd.DataFrame:
        place = int((self.table["verdict"] == PARTS).to_numpy().argmax())
        return self.table[COLUMNS].iloc[max(place - before, 0) : place + 1 + after]

    def _ranked(self) -> pd.DataFrame:
        """The top of `ranking`, if the runs are far apart, as with two seeds or two rates."""
        if self.first is None or self.ranking.empty:
            return pd.DataFrame()
        far = self.ranking[self.ranking["difference"] > 0.01]
        return far[["name", "kind", "ratio"]].head(_RANKED)


def _wrapped(text: str) -> str:
    return textwrap.fill(text, 100, break_long_words=False, break_on_hyphens=False)


def _aligned(rows: pd.DataFrame) -> str:
    if "other_name" in rows and rows["name"].equals(rows["other_name"]):
        rows = rows.drop(columns="other_name")
    cells = [list(rows), *([_cell(x) for x in row] for row in rows.itertuples(index=False))]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("    " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _cell(value: object) -> str:
    return f"{value:.2g}" if isinstance(value, float) else str(value).replace("\n", "\\n")
