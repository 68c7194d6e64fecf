"""How far rounding may have carried two runs apart, at each step and tensor.

Runs that are equal bit for bit so far are held to float32's own rounding. Once they differ at all,
a ReLU or a maximum will sooner or later fall the other way, and move a gradient by a few percent.
From then on only a jump that far exceeds all earlier differences is a break.
"""

import numpy as np
import pandas as pd

from gradsight._core.tensors import Array, is_data
from gradsight._store.layers import layer_of
from ..precision import FLOAT32, unit
from .records import Pairs

EQUAL = 1e-12  # the statistics of equal tensors, if their sums were taken in another order
# Relative errors that are always allowed: of data and weights, of outputs, and of gradients.
_GIVEN, _FORWARD, _BACKWARD = 1e-5, 2e-5, 1e-4
# What a flipped ReLU or maximum may add to a gradient's error, before and after the runs drift.
_KINK_AT_FIRST, _KINK_LATER = 0.02, 0.25
_LOSS_LATER = 0.01  # allowed in the loss once the runs have drifted
_JUMP = 20  # times the largest difference so far
_HALF = 8  # allowed in half precision, in units of the last place
_CANCELLED = 1e-4  # a gradient that is this share of its terms is their rounding


def _largest_before(errors: Array, axis: int = 0) -> Array:
    """For each error, the largest of those before it along the axis."""
    most = np.maximum.accumulate(np.nan_to_num(errors, posinf=0), axis)
    return np.insert(np.delete(most, -1, axis), 0, 0, axis) if errors.size else errors


class Allowances:
    """The relative error that rounding explains. Grids are steps by series, as in `Pairs`."""

    def __init__(self, pairs: Pairs, scalar_errors: pd.Series) -> None:
        """`scalar_errors` is, by step, the larger of the loss's error and that of `grad_norm`."""
        self._pairs, self._scalars = pairs, scalar_errors
        self._kinds = np.array([kind for _, kind in pairs.own])
        self._is_data = np.array([is_data(*each) for each in pairs.own], bool)
        self._half = _half_precision_error(pairs, "activation")
        self._half_weights = _half_precision_error(pairs, "weight")
        self.is_noise = self._noise()
        self.errors = np.where(self.is_noise, np.nan, pairs.errors)
        is_forward = np.isin(self._kinds, ("activation", "state")) & ~self._is_data
        self._forward = _largest(self.errors, is_forward)  # by step

    def _noise(self) -> Array:
        """A mask of the errors that come of a gradient that is only rounding.

        A bias before a normalisation has such a gradient, which Adam follows. So the bias wanders
        off, and moves its own layer's output, to no effect.
        """
        pairs, found = self._pairs, np.zeros(self._pairs.errors.shape, bool)
        if not len(pairs.steps):
            return found
        record, sizes = pairs.a, dict[str, float]()  # the norm of each layer's largest gradient
        for name, kind in (x for x in record.series if x[1] in ("weight_grad", "activation_grad")):
            layer = layer_of(name, record.description) if kind == "weight_grad" else name
            sizes[layer] = max(sizes.get(layer, 0), record.at_first((name, kind), "norm")[0])
        columns = pairs.columns
        for name in (name for name, kind in columns if kind == "weight_grad"):
            layer = layer_of(name, record.description)
            norm = max(grids["norm"][0, columns[name, "weight_grad"]] for grids in pairs.grids)
            if 0 < norm < max(_CANCELLED, self._half) * sizes[layer]:
                for series, first_row in (
                    ((name, "weight_grad"), 0),
                    ((name, "update"), 0),
                    ((name, "weight"), 1),
                    ((layer, "activation"), 1),
                ):
                    if series in columns:
                        found[first_row:, columns[series]] = True
        return found

    def of_tensors(self) -> Array:
        """A grid: a jump over the series' own earlier errors, plus an allowance for its kind."""
        errors, kinds, steps = self.errors, self._kinds, self._pairs.steps
        jump = _JUMP * _largest_before(errors)
        has_drifted = self.level(steps)[:, None] > EQUAL
        is_weight, is_update = kinds == "weight", kinds == "update"
        is_gradient = np.char.endswith(kinds, "_grad") if len(kinds) else is_weight
        is_kernel = is_weight & self._is_matrix()
        given = _largest(errors, is_kernel | self._is_data)[:, None]
        earlier = _largest_before(np.where(is_weight, 0, errors), axis=1)
        forward = _FORWARD + self._half + _JUMP / 2 * np.maximum(given, earlier)
        forward += np.where(has_drifted, _JUMP * _typical(errors, is_weight)[:, None], 0)

        inexact = (self._forward[:, None] > EQUAL) | has_drifted
        kink = np.where(has_drifted, _KINK_LATER, _KINK_AT_FIRST) * inexact
        backward = _BACKWARD + self._half + kink + 3 * np.sqrt(self._forward[:, None]) + 3 * earlier

        # Adam's step is its gradient's sign, so an error e turns a share e of its elements around.
        gradients = np.fmax.accumulate(_largest(errors, kinds == "weight_grad"))[:, None]
        update = _BACKWARD + kink + 8 * np.sqrt(gradients) + self._update_rounding()
        update += np.where(inexact & ~self._is_matrix(), _KINK_LATER, 0)

        data = _GIVEN + self._half / 2 + np.where(jump > EQUAL, _JUMP * given, 0)
        weight = _GIVEN + self._half_weights / 2 + self._moved(has_drifted)
        conditions = [self._is_data, is_weight, is_update, is_gradient]
        choices = [np.broadcast_to(x, errors.shape) for x in (data, weight, update, backward)]
        return jump + np.select(conditions, choices, forward)

    def of_scalar(self, name: str, errors: pd.Series) -> Array:
        """For each step of `errors`, what is allowed in the loss, `grad_norm` or a rate."""
        if name.startswith("learning_rate"):
            return np.full(len(errors), _GIVEN)
        steps = errors.index.to_numpy()
        level, recorded = self.level(steps), self._pairs.steps
        forward = pd.Series(self._forward, recorded).reindex(steps).to_numpy()
        is_inexact = ~(forward <= EQUAL) if len(recorded) else np.ones(len(steps), bool)
        carried = (
            _JUMP * np.maximum(_largest_before(errors.to_numpy()), np.nan_to_num(forward))
            + self._half
        )
        if name == "loss":
            return _FORWARD + carried + np.where(level > EQUAL, _LOSS_LATER + level, 0)
        is_first = steps == steps[:1]
        kink = np.where(
            level > EQUAL,
            _KINK_LATER + level,
            _KINK_AT_FIRST * (is_inexact & (is_first | ~np.isnan(forward))),
        )
        return _BACKWARD + carried + kink

    def level(self, steps: Array) -> Array:
        """How far the runs have drifted: the largest typical error of any step before each."""
        usual = np.maximum(
            _typical(self.errors, ~self._is_data),
            _largest(self.errors, ~self._is_data).clip(max=1e-9),
        )
        both = pd.concat([pd.Series(usual, self._pairs.steps), self._scalars]).sort_index()
        most = np.append(0, np.maximum.accumulate(np.nan_to_num(both.to_numpy(float), posinf=0)))
        return most[both.index.searchsorted(steps)]

    def _of_same_name(self, kind: str, grid: Array) -> Array:
        """Each series gets the column of this kind of the same name, or NaN."""
        columns = [self._pairs.columns.get((name, kind), -1) for name, _ in self._pairs.own]
        return np.column_stack([grid, np.full(len(grid), np.nan)])[:, columns]

    def _is_matrix(self) -> Array:
        record = self._pairs.a
        return np.array([len(record.shapes[record.series[x]]) > 1 for x in self._pairs.own], bool)

    def _update_rounding(self) -> Array:
        """The error of reading an update as the difference of two rounded weights."""
        norms = np.maximum(*(grids["norm"] for grids in self._pairs.grids))
        ratio = np.nan_to_num(self._of_same_name("weight", norms) / norms, posinf=0)
        is_inexact = _largest(self.errors, self._kinds != "update")[:, None] > EQUAL
        return ratio * (4 * unit(FLOAT32) + self._half_weights / 4 * is_inexact)

    def _moved(self, has_drifted: Array) -> Array:
        """What the updates since the last recorded step may have added to a weight's error."""
        norms = np.maximum(*(grids["norm"] for grids in self._pairs.grids))
        updates = self._of_same_name("update", norms)
        largest = np.fmax(updates, np.roll(updates, 1, axis=0))
        gaps = np.diff(self._pairs.steps, prepend=self._pairs.steps[:1] - 1)[:, None]
        return np.where(has_drifted, np.nan_to_num(2 * gaps * largest / norms, nan=1), 0)


def _half_precision_error(pairs: Pairs, kind: str) -> float:
    """What half precision adds to the error of this kind of tensor. 0 if neither run uses it."""
    bits = min(pairs.a.bits(kind), pairs.b.bits(kind))
    return 0 if bits == FLOAT32 else _HALF * unit(bits)


def _largest(errors: Array, columns: Array) -> Array:
    """By step, the largest finite error in these columns."""
    return np.nan_to_num(errors[:, columns], posinf=0).max(axis=1, initial=0)


def _typical(errors: Array, columns: Array) -> Array:
    """By step, the median finite error in these columns."""
    known = pd.DataFrame(errors[:, columns]).replace(np.inf, np.nan)
    return known.median(axis=1).fillna(0).to_numpy(float)
