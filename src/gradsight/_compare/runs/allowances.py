"""How far rounding may have carried two runs apart, at each step and tensor.

Runs that are equal bit for bit so far are held to float32's own rounding. Once they differ at all,
a ReLU or a maximum will sooner or later fall the other way, and move a gradient by a few percent.
From then on only a jump that far exceeds all earlier differences is a break.
"""

import numpy as np
import pandas as pd

from gradsight._core.tensors import Array
from gradsight._store.layers import layer_of
from ..precision import FLOAT32, unit
from ..wording import is_data
from .records import Pairs

EQUAL = 1e-12  # the statistics of equal tensors, if their sums were taken in another order
_GIVEN, _FORWARD, _BACKWARD = 1e-5, 2e-5, 1e-3
_KINK_AT_FIRST, _KINK_LATER = 0.02, 0.25
_LOSS_LATER = 0.01
_JUMP = 20  # times the largest difference so far
_HALF = 8  # units of the last place
_CANCELLED = 1e-4  # a gradient that is this share of its terms is their rounding


def before(errors: Array, axis: int = 0) -> Array:
    """The largest of all earlier ones."""
    most = np.maximum.accumulate(np.nan_to_num(errors, posinf=0), axis)
    return np.insert(np.delete(most, -1, axis), 0, 0, axis) if errors.size else errors


class Allowances:
    def __init__(self, pairs: Pairs, scalar_errors: pd.Series) -> None:
        """`scalar_errors` is, by step, the larger of the loss's error and that of `grad_norm`."""
        self._pairs, self._scalars = pairs, scalar_errors
        self._kinds = np.array([kind for _, kind in pairs.own])
        self._is_data = np.array([is_data(*each) for each in pairs.own], bool)
        bits = (
            min(x.bits(*kinds) for x in (pairs.a, pairs.b))
            for kinds in (["activation"], ["weight"])
        )
        self._half, self._half_weights = (0 if x == FLOAT32 else _HALF * unit(x) for x in bits)
        self.is_noise = self._noise()
        self.errors = np.where(self.is_noise, np.nan, pairs.errors)
        is_forward = np.isin(self._kinds, ("activation", "state")) & ~self._is_data
        self._forward = _largest(self.errors, is_forward)

    def _noise(self) -> Array:
        """A bias before a normalisation has only rounding for a gradient, which Adam follows.

        Such a bias wanders off, and moves its own layer's output, to no effect.
        """
        pairs, found = self._pairs, np.zeros(self._pairs.errors.shape, bool)
        places = {series: place for place, series in enumerate(pairs.own)}
        record, sizes = pairs.a, dict[str, float]()
        for name, kind in (x for x in record.series if x[1] in ("weight_grad", "activation_grad")):
            layer = layer_of(name, record.description) if kind == "weight_grad" else name
            sizes[layer] = max(sizes.get(layer, 0), record.at_first((name, kind), "norm")[0])
        for name in (name for name, kind in places if kind == "weight_grad"):
            layer = layer_of(name, record.description)
            norms = [
                x["norm"][0, places[name, "weight_grad"]] for x in pairs.grids if len(pairs.steps)
            ]
            if norms and 0 < max(norms) < max(_CANCELLED, self._half) * sizes[layer]:
                for series, first in (
                    ((name, "weight_grad"), 0),
                    ((name, "update"), 0),
                    ((name, "weight"), 1),
                    ((layer, "activation"), 1),
                ):
                    if series in places:
                        found[first:, places[series]] = True
        return found

    def of_tensors(self) -> Array:
        errors, kinds, steps = self.errors, self._kinds, self._pairs.steps
        own = _JUMP * before(errors)
        has_drifted = self.level(steps)[:, None] > EQUAL
        is_weight, is_update = kinds == "weight", kinds == "update"
        is_gradient = np.char.endswith(kinds, "_grad") if len(kinds) else is_weight
        is_kernel = is_weight & self._of_matrix()
        given = _largest(errors, is_kernel | self._is_data)[:, None]
        earlier = before(np.where(is_weight, 0, errors), axis=1)
        forward = _FORWARD + self._half + _JUMP / 2 * np.maximum(given, earlier)
        forward += np.where(has_drifted, _JUMP * _typical(errors, is_weight)[:, None], 0)

        inexact = (self._forward[:, None] > EQUAL) | has_drifted
        kink = np.where(has_drifted, _KINK_LATER, _KINK_AT_FIRST) * inexact
        backward = (
            _BACKWARD / 10 + self._half + kink + 3 * np.sqrt(self._forward[:, None]) + 3 * earlier
        )

        # Adam's step is its gradient's sign, so an error e turns a share e of its elements around.
        gradients = np.fmax.accumulate(_largest(errors, kinds == "weight_grad"))[:, None]
        update = _BACKWARD / 10 + kink + 8 * np.sqrt(gradients) + self._update_rounding()
        update += np.where(inexact & ~self._of_matrix(), _KINK_LATER, 0)

        data = _GIVEN + self._half / 2 + np.where(own > EQUAL, _JUMP * given, 0)
        weight = _GIVEN + self._half_weights / 2 + self._moved(has_drifted)
        ways = [self._is_data, is_weight, is_update, is_gradient]
        return own + np.select(
            ways, np.broadcast_arrays(data, weight, update, backward, own)[:4], forward
        )

    def of_scalar(self, name: str, errors: pd.Series) -> Array:
        if name.startswith("learning_rate"):
            return np.full(len(errors), _GIVEN)
        steps = errors.index.to_numpy()
        level, recorded = self.level(steps), self._pairs.steps
        forward = pd.Series(self._forward, recorded).reindex(steps).to_numpy()
        is_inexact = ~(forward <= EQUAL) if len(recorded) else np.ones(len(steps), bool)
        carried = _JUMP * np.maximum(before(errors.to_numpy()), np.nan_to_num(forward)) + self._half
        if name == "loss":
            return _FORWARD + carried + np.where(level > EQUAL, _LOSS_LATER + level, 0)
        is_first = steps == steps[:1]
        kink = np.where(
            level > EQUAL,
            _KINK_LATER + level,
            _KINK_AT_FIRST * (is_inexact & (is_first | ~np.isnan(forward))),
        )
        return _BACKWARD / 10 + carried + kink

    def level(self, steps: Array) -> Array:
        """The difference that was usual at the worst of the steps before each of these."""
        usual = np.maximum(
            _typical(self.errors, ~self._is_data),
            _largest(self.errors, ~self._is_data).clip(max=1e-9),
        )
        both = pd.concat([pd.Series(usual, self._pairs.steps), self._scalars]).sort_index()
        most = np.append(0, np.maximum.accumulate(np.nan_to_num(both.to_numpy(float), posinf=0)))
        return most[both.index.searchsorted(steps)]

    def _of_weights(self, kind: str, grid: Array) -> Array:
        """Each series gets the column of this kind of the same name, or NaN."""
        places = {series: place for place, series in enumerate(self._pairs.own)}
        columns = [places.get((name, kind), -1) for name, _ in self._pairs.own]
        return np.column_stack([grid, np.full(len(grid), np.nan)])[:, columns]

    def _of_matrix(self) -> Array:
        record = self._pairs.a
        return np.array([len(record.shapes[record.series[x]]) > 1 for x in self._pairs.own], bool)

    def _update_rounding(self) -> Array:
        """An update is read as the difference of two weights, each of which was rounded."""
        norms = np.maximum(*(grids["norm"] for grids in self._pairs.grids))
        ratio = np.nan_to_num(self._of_weights("weight", norms) / norms, posinf=0)
        is_inexact = _largest(self.errors, self._kinds != "update")[:, None] > EQUAL
        return ratio * (4 * unit(FLOAT32) + self._half_weights / 4 * is_inexact)

    def _moved(self, has_drifted: Array) -> Array:
        """What the updates since the last recorded step may have added to a weight's error."""
        norms = np.maximum(*(grids["norm"] for grids in self._pairs.grids))
        updates = self._of_weights("update", norms)
        largest = np.fmax(updates, np.roll(updates, 1, axis=0))
        gaps = np.diff(self._pairs.steps, prepend=self._pairs.steps[:1] - 1)[:, None]
        return np.where(has_drifted, np.nan_to_num(2 * gaps * largest / norms, nan=1), 0)


def _largest(errors: Array, columns: Array) -> Array:
    return np.nan_to_num(errors[:, columns], posinf=0).max(axis=1, initial=0)


def _typical(errors: Array, columns: Array) -> Array:
    known = pd.DataFrame(errors[:, columns]).replace(np.inf, np.nan)
    return known.median(axis=1).fillna(0).to_numpy(float)
