"""Finds the first step and tensor at which two runs part, and says what the answer rests on."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from gradsight._core.errors import GradsightError, counted, listing
from gradsight._core.facts import optimizer_key
from gradsight._core.tensors import WEIGHT_KINDS, Array
from gradsight._store.layers import homes_of, is_gate, layers
from gradsight._store.reader import Reader
from gradsight._store.rows import SCALAR
from .. import result, wording
from ..result import Comparison, Parting
from .allowances import EQUAL, Allowances
from .records import Record, paired

_LEAST_PAIRED = 0.5  # of the weights of the run that recorded fewer
_BLIND = 0.05  # a usual difference from which a break would no longer stand out


class _Place(NamedTuple):
    """Sorts in the order of cause."""

    step: int
    order: float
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
    """By name, or else in order."""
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
    """Of one optimizer of each run."""

    def __init__(self, a: Reader, b: Reader, names: Mapping[str, str], rtol: float | None) -> None:
        self._rtol = rtol
        with np.errstate(all="ignore"):
            self.pairs = pairs = paired(Record(a), Record(b), names)
            self._scalars = _scalar_errors(pairs.a, pairs.b)
            self._require_common(a, b)
            telling = [x for name, x in self._scalars.items() if name in ("loss", "grad_norm")]
            self._allowances = Allowances(
                pairs, pd.concat(telling) if telling else pd.Series(dtype=float)
            )
            self._places = sorted(self._of_tensors() + self._of_scalars(), key=lambda x: x.order)

    def _require_common(self, a: Reader, b: Reader) -> None:
        pairs, start = self.pairs, f"'{a.run}' and '{b.run}' have nothing in common:"
        if all(name.startswith(":") for name, _ in pairs.own) and (
            pairs.a.series or pairs.b.series
        ):
            raise GradsightError(
                f"{start} no layer or weight has the same name or values in both. If they are of "
                "one model, pair some names with gs.compare(a, b, names=...)."
            )
        if not len(pairs.steps) and not any(map(len, self._scalars.values())):
            raise GradsightError(f"{start} they share no step. Number them alike with start_step=.")

    def _of_tensors(self) -> list[_Place]:
        """For each series, the first step at which it goes too far, or else its largest error."""
        pairs, errors = self.pairs, self.pairs.errors
        if not errors.size:
            return []
        allowed = (
            self._allowances.of_tensors()
            if self._rtol is None
            else np.full(errors.shape, self._rtol)
        )
        allowed[self._allowances.is_noise & np.isfinite(errors)] = np.inf
        exceeds = errors > allowed
        rows = np.where(exceeds.any(0), exceeds.argmax(0), np.nan_to_num(errors, nan=-1).argmax(0))
        return [
            _Place(
                int(pairs.steps[row]), x, own[0], other[0], own[1], errors[row, x], allowed[row, x]
            )
            for x, (row, own, other) in enumerate(zip(rows, pairs.own, pairs.other, strict=True))
            if not np.isnan(pairs.errors[:, x]).all()
        ]

    def _of_scalars(self) -> list[_Place]:
        kinds = [kind for _, kind in self.pairs.own]
        backward = sum(not kind.endswith("_grad") and kind != "update" for kind in kinds)
        orders = {"loss": backward - 0.5, "grad_norm": len(kinds) - kinds.count("update") - 0.5}
        places = []
        for name, errors in self._scalars.items():
            if len(errors):
                allowed = (
                    self._allowances.of_scalar(name, errors)
                    if self._rtol is None
                    else np.full(len(errors), self._rtol)
                )
                exceeds = errors.to_numpy() > allowed
                row = exceeds.argmax() if exceeds.any() else errors.to_numpy().argmax()
                where = int(errors.index[row]), orders.get(name, len(kinds)), name, name, SCALAR
                places.append(_Place(*where, errors.iloc[row], allowed[row]))
        return places

    def comparison(self) -> Comparison:
        first = min((x for x in self._places if x.error > x.allowed), default=None)
        rows = [(x.step, *x[2:], _verdict(x, first)) for x in self._places]
        table = pd.DataFrame(rows, columns=result.COLUMNS).assign(optimizer=self.pairs.a.optimizer)
        parting = first and Parting(first.step, *first[2:5], float(first.error), self._tell(first))
        shortfall = self._shortfall()
        summary = shortfall or self._agreement()
        return Comparison(
            parting, table, self._unpaired(), summary, self._notes(), not shortfall, self._ranking()
        )

    @property
    def errors(self) -> Array:
        """By step and series, without those of a bias whose gradient is only rounding."""
        return self._allowances.errors

    def _ratios(self) -> Array:
        """Each tensor's RMS in b over that in a, as a logarithm to the base 10."""
        with np.errstate(all="ignore"):
            a, b = (grids["rms"] for grids in self.pairs.grids)
            return np.where(a == b, 0, np.log10(b / a))

    def _ranking(self) -> pd.DataFrame:
        """`difference` is in decades. Each quarter is averaged first, against batches' noise."""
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

    # Telling.

    def _tell(self, first: _Place) -> str:
        name, other_name, kind = first[2:5]
        stage, steps = wording.stage(name, kind), self.pairs.steps
        is_start = (
            first.step == min(x.index.min() for x in self._scalars.values())
            if self._scalars
            else False
        )
        stage = "the initial weights" if kind == "weight" and is_start else stage
        is_recorded = first.step in steps
        where = f" in {stage}," if is_recorded or name != "loss" else ""
        said = [
            f"They part at step {first.step},{where} at {wording.noun(name, other_name, kind)}."
        ]
        said.append(self._numbers(first))
        if settings := self._settings(first):
            said.append(f"The settings differ: {settings}.")
        if self._rtol is not None and self._is_only_rounding(first):
            said.append("That is no break, but rounding that has grown beyond rtol.")
        said.append(self._basis(first, is_recorded))
        return " ".join(said)

    def _is_only_rounding(self, first: _Place) -> bool:
        self._rtol, rtol = None, self._rtol
        with np.errstate(all="ignore"):
            places = self._of_tensors() + self._of_scalars()
        self._rtol = rtol
        return not any(x.error > x.allowed and x.step <= first.step for x in places)

    def _numbers(self, first: _Place) -> str:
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
        if all(
            abs(b[x] - factor * a[x]) <= slack * (1 + abs(a[x]) / a["rms"])
            for x in ("mean", "min", "max")
        ):
            if abs(factor - 1) < first.error / 100:
                return f"{size} The statistics agree and the fingerprints do not: a permutation."
            if (
                not abs(a["fingerprint"] - b["fingerprint"]) > first.error / 100
                or not self.pairs.has_order[column]
            ):
                return f"{size} {wording.factor_words(factor)}"
        return size

    def _settings(self, first: _Place) -> str:
        a, b = self.pairs.a, self.pairs.b
        if first.kind in ("activation", "state"):
            own = wording.settings(a.description.facts, first.name)
            return wording.differing(own, wording.settings(b.description.facts, first.other_name))
        if first.kind != "update":
            return ""
        own, other = (
            wording.optimizer_settings(
                x.description.facts,
                x.optimizer,
                {name: its[first.step] for name, its in x.scalars.items() if first.step in its},
            )
            for x in (a, b)
        )
        return wording.differing(own, other)

    def _basis(self, first: _Place, is_recorded: bool) -> str:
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
        around = [
            f"{word} at step {x[i]}"
            for word, x, i in (("last", earlier, -1), ("next", later, 0))
            if len(x)
        ]
        basis += f" Tensors were recorded {' and '.join(around)}." if around else ""
        data = (x for x in self._places if wording.is_data(x.name, x.kind) and x.error > x.allowed)
        if found := min(data, default=None):
            basis += f" At step {found.step} the data differ, in {found.name!r}."
        return basis

    def _agreement(self) -> str:
        steps = self.pairs.steps
        count = max(map(len, [steps, *self._scalars.values()]))
        basis = f"in the scalars of {counted(count, 'step')} and the tensors of {len(steps)}"
        if all(not place.error > EQUAL for place in self._places):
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
            own = (
                x
                for x in record.series
                if x[1] not in WEIGHT_KINDS or not is_gate(*x, record.description)
            )
            found += [name for name, _ in own if name not in names]
        return list(dict.fromkeys(found))

    def _shortfall(self) -> str:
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
        notes = wording.settings_note(named.items(), a.description.facts, b.description.facts)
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
    found = {}
    for name in (x for x in a.scalars if x in b.scalars):
        if name in ("loss", "grad_norm") or name.startswith("learning_rate"):
            own, other = a.scalars[name].align(b.scalars[name], join="inner")
            errors = (own - other).abs() / np.maximum(own.abs(), other.abs())
            is_equal = (own == other) | ~(np.isfinite(own) | np.isfinite(other))
            found[name] = errors.fillna(np.inf).mask(is_equal, 0).sort_index()
    return found


def _verdict(place: _Place, first: _Place | None) -> str:
    if place is first:
        return result.PARTS
    if place.error <= EQUAL:
        return result.SAME
    if first and place > first:
        return result.FOLLOWS
    return result.ROUNDING if place.allowed < 0.5 else result.UNCLEAR
