"""Finds the first step and tensor at which two runs part, and says what the answer rests on."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from gradsight._core.errors import GradsightError, counted, listing
from gradsight._core.facts import optimizer_key
from gradsight._core.tensors import Array, is_data
from gradsight._store.layers import homes_of, layers
from gradsight._store.reader import Reader
from gradsight._store.rows import SCALAR
from .. import result, settings, wording
from ..result import Comparison, Parting
from .allowances import EQUAL, Allowances
from .records import Record, paired

_LEAST_PAIRED = 0.5  # of the weights of the run that recorded fewer
_BLIND = 0.05  # a usual difference from which a break would no longer stand out


class _Row(NamedTuple):
    """A row of the comparison's table. Rows sort by step, and then in the order of cause."""

    step: int
    order: float  # a series' column in the grids. A scalar lies between two columns
    name: str
    other_name: str
    kind: str
    error: float
    allowed: float


def compare_runs(a: Reader, b: Reader, names: Mapping[str, str], rtol: float | None) -> Comparison:
    wording.require_names(
        names, *([*x.description().kinds, *x.description().facts] for x in (a, b))
    )
    judges = [Judge(own, other, names, rtol) for own, other in optimizer_pairs(a, b)]
    parts = [judge.comparison() for judge in judges]
    if len(parts) == 1:
        return parts[0]
    # Optimizers that take turns are listed in the order of their steps, and `min` keeps that.
    main = min(parts, key=lambda x: (x.first.step if x.first else math.inf, x.ok))
    table = pd.concat([each.table for each in parts], ignore_index=True)
    is_later = (table["verdict"] == result.PARTS) & (
        table["optimizer"] != main.table["optimizer"][0]
    )
    table.loc[is_later, "verdict"] = result.FOLLOWS
    ranking = pd.concat([each.ranking for each in parts]).sort_values("difference", ascending=False)
    main.table, main.ranking = table, ranking.drop_duplicates("layer", ignore_index=True)
    main.unpaired = list(dict.fromkeys(name for each in parts for name in each.unpaired))
    return main


def optimizer_pairs(a: Reader, b: Reader) -> list[tuple[Reader, Reader]]:
    """A reader of each run for each optimizer. They pair by name, or else in order."""
    own, other = (
        [x.optimizer] if x.optimizer else list(x.description().first_steps) for x in (a, b)
    )
    for reader, names in ((a, own), (b, other)):
        if not names:
            raise GradsightError(f"'{reader.run}' has no step yet, so there is nothing to compare.")
    if len(own) != len(other):
        raise GradsightError(
            f"The runs have different optimizers: {listing(own)} and {listing(other)}. Pick one of "
            "each with gs.load(dir, optimizer=...)."
        )
    other = own if set(own) == set(other) else other
    return [(a.of(x), b.of(y)) for x, y in zip(own, other, strict=True)]


class Judge:
    """Compares one optimizer's steps in a with one optimizer's in b."""

    def __init__(self, a: Reader, b: Reader, names: Mapping[str, str], rtol: float | None) -> None:
        self._rtol = rtol
        with np.errstate(all="ignore"):
            self.pairs = pairs = paired(Record(a), Record(b), names)
            self._scalars = _scalar_errors(pairs.a, pairs.b)
            self._require_common(a, b)
            drift = [x for name, x in self._scalars.items() if name in ("loss", "grad_norm")]
            scalar_errors = pd.concat(drift) if drift else pd.Series(dtype=float)
            self._allowances = Allowances(pairs, scalar_errors)
            rows = self._tensor_rows(rtol) + self._scalar_rows(rtol)
            self._rows = sorted(rows, key=lambda row: row.order)

    def _require_common(self, a: Reader, b: Reader) -> None:
        pairs, start = self.pairs, f"'{a.run}' and '{b.run}' have nothing in common:"
        has_tensors = pairs.a.series or pairs.b.series
        if has_tensors and all(name.startswith(":") for name, _ in pairs.own):
            raise GradsightError(
                f"{start} no layer or weight has the same name or values in both. If they are of "
                "one model, pair some names with gs.compare(a, b, names=...)."
            )
        if not len(pairs.steps) and not any(map(len, self._scalars.values())):
            raise GradsightError(f"{start} they share no step. Number them alike with start_step=.")

    def _tensor_rows(self, rtol: float | None) -> list[_Row]:
        """For each series, the first step at which it goes too far, or else its largest error."""
        pairs, errors = self.pairs, self.pairs.errors
        if not errors.size:
            return []
        allowed = self._allowances.of_tensors() if rtol is None else np.full(errors.shape, rtol)
        allowed[self._allowances.is_noise & np.isfinite(errors)] = np.inf
        exceeds = errors > allowed
        worst = np.where(exceeds.any(0), exceeds.argmax(0), np.nan_to_num(errors, nan=-1).argmax(0))
        rows = []
        for column, (name, kind) in enumerate(pairs.own):
            if not np.isnan(errors[:, column]).all():
                step, other_name = int(pairs.steps[worst[column]]), pairs.other[column][0]
                cell = worst[column], column
                rows.append(_Row(step, column, name, other_name, kind, errors[cell], allowed[cell]))
        return rows

    def _scalar_rows(self, rtol: float | None) -> list[_Row]:
        """The same for each scalar. The loss goes before the gradients, and their norm after."""
        kinds = [kind for _, kind in self.pairs.own]
        first_gradient = sum(not kind.endswith("_grad") and kind != "update" for kind in kinds)
        first_update = len(kinds) - kinds.count("update")
        orders = {"loss": first_gradient - 0.5, "grad_norm": first_update - 0.5}
        rows = []
        for name, errors in self._scalars.items():
            if not len(errors):
                continue
            if rtol is None:
                allowed = self._allowances.of_scalar(name, errors)
            else:
                allowed = np.full(len(errors), rtol)
            exceeds = errors.to_numpy() > allowed
            worst = exceeds.argmax() if exceeds.any() else errors.to_numpy().argmax()
            step, order = int(errors.index[worst]), orders.get(name, len(kinds))
            rows.append(_Row(step, order, name, name, SCALAR, errors.iloc[worst], allowed[worst]))
        return rows

    def comparison(self) -> Comparison:
        first = min((x for x in self._rows if x.error > x.allowed), default=None)
        rows = [
            (x.step, x.name, x.other_name, x.kind, x.error, x.allowed, _verdict(x, first))
            for x in self._rows
        ]
        table = pd.DataFrame(rows, columns=result.COLUMNS).assign(optimizer=self.pairs.a.optimizer)
        parting = self._parting(first) if first else None
        shortfall = self._shortfall()
        summary = shortfall or self._agreement()
        return Comparison(
            parting, table, self._unpaired(), summary, self._notes(), not shortfall, self._ranking()
        )

    @property
    def errors(self) -> Array:
        """The errors by step and series. NaN for a bias whose gradient is only rounding."""
        return self._allowances.errors

    def _ratios(self) -> Array:
        """Each tensor's RMS in b over that in a, as a logarithm to the base 10."""
        with np.errstate(all="ignore"):
            a, b = (grids["rms"] for grids in self.pairs.grids)
            return np.where(a == b, 0, np.log10(b / a))

    def _ranking(self) -> pd.DataFrame:
        """Each layer's tensor whose size differs most. `difference` is in decades.

        Each quarter of the run is averaged first, against the noise of batches.
        """
        ratios = pd.DataFrame(
            np.where(self._allowances.is_noise, np.nan, self._ratios().clip(-6, 6))
        )
        quarters = ratios.groupby(4 * ratios.index // max(len(ratios), 1)).mean()
        home = homes_of(layers(self.pairs.a.description))
        frame = pd.DataFrame(self.pairs.own, columns=["name", "kind"])
        frame.insert(0, "layer", [home(name) or name for name in frame["name"]])
        frame["ratio"], frame["difference"] = 10 ** ratios.mean(), quarters.abs().mean()
        frame = frame.dropna().sort_values("difference", ascending=False, kind="stable")
        return frame.drop_duplicates("layer", ignore_index=True)

    # The words of the answer.

    def _parting(self, first: _Row) -> Parting:
        name, other_name, kind = first.name, first.other_name, first.kind
        stage = wording.stage(name, kind)
        starts = [errors.index.min() for errors in self._scalars.values()]
        if kind == "weight" and starts and first.step == min(starts):
            stage = "the initial weights"
        is_recorded = first.step in self.pairs.steps
        where = f" in {stage}," if is_recorded or name != "loss" else ""
        said = [
            f"They part at step {first.step},{where} at {wording.noun(name, other_name, kind)}.",
            self._numbers(first),
        ]
        if differing := self._differing_settings(first):
            said.append(f"The settings differ: {differing}.")
        if self._rtol is not None and self._is_only_rounding(first):
            said.append("That is no break, but rounding that has grown beyond rtol.")
        said.append(self._basis(first, is_recorded))
        return Parting(first.step, name, other_name, kind, float(first.error), " ".join(said))

    def _is_only_rounding(self, first: _Row) -> bool:
        """Whether nothing would part up to this row's step, if no `rtol` were given."""
        with np.errstate(all="ignore"):
            rows = self._tensor_rows(rtol=None) + self._scalar_rows(rtol=None)
        return not any(x.error > x.allowed and x.step <= first.step for x in rows)

    def _numbers(self, first: _Row) -> str:
        """Says how large the difference is, and of what kind where the statistics show that."""
        limit = "rtol is" if self._rtol is not None else "rounding explains"
        size = f"The error is about {first.error:.2g}, where {limit} {first.allowed:.2g}."
        if first.kind == SCALAR:
            own, other = (x.scalars[first.name][first.step] for x in (self.pairs.a, self.pairs.b))
            return f"{size} It is {own:.7g} in a, and {other:.7g} in b."
        row, column = self.pairs.steps.searchsorted(first.step), int(first.order)
        a, b = ({name: grid[row, column] for name, grid in x.items()} for x in self.pairs.grids)
        if a["count"] != b["count"]:
            return f"It has {a['count']:,.0f} elements in a, and {b['count']:,.0f} in b."
        if math.isinf(first.error):
            return f"Only in {'a' if a['nans'] + a['infs'] else 'b'} does it hold NaN or Inf."
        if not (a["rms"] and b["rms"]):
            return f"It is all zeros in {'b' if a['rms'] else 'a'}."
        factor, slack = b["rms"] / a["rms"], first.error * b["rms"] / 100
        is_multiple = all(
            abs(b[x] - factor * a[x]) <= slack * (1 + abs(a[x]) / a["rms"])
            for x in ("mean", "min", "max")
        )
        if not is_multiple:
            return size
        if abs(factor - 1) < first.error / 100:
            return f"{size} The statistics agree and the fingerprints do not: a permutation."
        prints_differ = abs(a["fingerprint"] - b["fingerprint"]) > first.error / 100
        if prints_differ and self.pairs.has_order[column]:
            return size
        return f"{size} {wording.factor_words(factor)}"

    def _differing_settings(self, first: _Row) -> str:
        a, b = self.pairs.a, self.pairs.b
        if first.kind in ("activation", "state"):
            own = settings.of_layer(a.description.facts, first.name)
            return settings.differing(own, settings.of_layer(b.description.facts, first.other_name))
        if first.kind != "update":
            return ""
        own, other = (
            settings.of_optimizer(
                x.description.facts,
                x.optimizer,
                {name: its[first.step] for name, its in x.scalars.items() if first.step in its},
            )
            for x in (a, b)
        )
        return settings.differing(own, other)

    def _basis(self, first: _Row, is_recorded: bool) -> str:
        """Says which recorded numbers the parting rests on, and what they cannot show."""
        steps = self.pairs.steps
        earlier, later = steps[steps < first.step], steps[steps > first.step]
        if is_recorded and first.kind != SCALAR:
            if len(earlier) and earlier[-1] < first.step - 1:
                return (
                    f"This rests on the tensors, which still agreed at step {earlier[-1]}. "
                    "The loss and grad_norm show nothing between."
                )
            return "This rests on the tensors recorded at that step."
        basis = f"This rests on {first.name}, which is kept at every step."
        if is_recorded:
            return f"{basis} The tensors recorded at that step do not show it sooner."
        if first.name == "loss":
            basis += " The cause is that step's data or forward pass, or the update before it."
        around = []
        if len(earlier):
            around.append(f"last at step {earlier[-1]}")
        if len(later):
            around.append(f"next at step {later[0]}")
        if around:
            basis += f" Tensors were recorded {' and '.join(around)}."
        data = (x for x in self._rows if is_data(x.name, x.kind) and x.error > x.allowed)
        if found := min(data, default=None):
            basis += f" At step {found.step} the data differ, in {found.name!r}."
        return basis

    def _agreement(self) -> str:
        steps = self.pairs.steps
        count = max(map(len, [steps, *self._scalars.values()]))
        basis = f"in the scalars of {counted(count, 'step')} and the tensors of {len(steps)}"
        if not any(row.error > EQUAL for row in self._rows):
            return f"The runs agree exactly, {basis}."
        every = np.unique(np.concatenate([steps, *(x.index for x in self._scalars.values())]))
        levels = self._allowances.level(every + 1)
        start = int((levels > EQUAL).argmax())
        text = (
            f"The runs agree up to rounding, {basis}. It grows without a break from "
            f"{levels[start]:.1g} at step {every[start]} to {levels[-1]:.1g}."
        )
        if levels[-1] > _BLIND:
            blind = every[(levels > _BLIND).argmax()]
            text += f" After step {blind} only a break in the data would stand out."
        return text

    def _unpaired(self) -> list[str]:
        found = []
        for record, series in ((self.pairs.a, self.pairs.own), (self.pairs.b, self.pairs.other)):
            names = {name for name, _ in series}
            own = (x for x in record.series if not record.is_gate(x))
            found += [name for name, _ in own if name not in names]
        return list(dict.fromkeys(found))

    def _shortfall(self) -> str:
        """Why agreement would mean little, or ""."""
        pairs = self.pairs
        fewer = min(len(pairs.a.weights), len(pairs.b.weights))
        count = sum(kind == "weight" for _, kind in pairs.own)
        if not len(pairs.steps):
            return (
                "The loss agrees, but that is too little to say that the runs do: they recorded "
                "tensors at no common step. Record both with the same every=."
            )
        if count < _LEAST_PAIRED * fewer:
            return (
                f"Too little was paired to say that they agree: {count} of "
                f"{counted(fewer, 'weight')}. Pair the others with gs.compare(a, b, names=...)."
            )
        return ""

    def _notes(self) -> list[str]:
        a, b = self.pairs.a, self.pairs.b
        pairs = zip(self.pairs.own, self.pairs.other, strict=True)
        named = {own[0]: other[0] for own, other in pairs if own[1] == "activation"}
        named[optimizer_key(a.optimizer)] = optimizer_key(b.optimizer)
        notes = settings.note(named.items(), a.description.facts, b.description.facts)
        ends = [
            max((int(x.index.max()) for x in each.scalars.values()), default=0) for each in (a, b)
        ]
        if ends[0] != ends[1]:
            notes.append(f"a ends at step {ends[0]}, and b at step {ends[1]}.")
        prints = [grids["fingerprint"] for grids in self.pairs.grids]
        if prints[0].size and any(np.isnan(each).all() for each in prints):
            notes.append("A run has no fingerprints, so a mere change of order would not be seen.")
        elif not self.pairs.has_order.all():
            notes.append(
                "The runs lay out or split their tensors differently, so a mere change of order "
                "would not be seen."
            )
        return notes


def _scalar_errors(a: Record, b: Record) -> dict[str, pd.Series]:
    """The relative error at each common step of the loss, `grad_norm` and each rate."""
    found = {}
    for name in (x for x in a.scalars if x in b.scalars):
        if name in ("loss", "grad_norm") or name.startswith("learning_rate"):
            own, other = a.scalars[name].align(b.scalars[name], join="inner")
            errors = (own - other).abs() / np.maximum(own.abs(), other.abs())
            is_equal = (own == other) | ~(np.isfinite(own) | np.isfinite(other))
            found[name] = errors.fillna(np.inf).mask(is_equal, 0).sort_index()
    return found


def _verdict(row: _Row, first: _Row | None) -> str:
    if row is first:
        return result.PARTS
    if row.error <= EQUAL:
        return result.SAME
    if first and row > first:
        return result.FOLLOWS
    return result.ROUNDING if row.allowed < 0.5 else result.UNCLEAR
