"""How much two tensors may differ, given their precision and the differences before them."""

import math

import numpy as np

from gradsight._core.tensors import Array
from ..precision import FLOAT32, bits_of, rounded, unit
from .layouts import error_between, norm

# What one layer's own rounding may add in float32, where the order of long sums matters most.
_FORWARD, _BACKWARD = 4e-6, 1e-4
_HALF = 4  # the same in half precision, in units of its last place
_GROWTH = 6  # how many times a layer may enlarge the error of its input
_GRADIENT_GROWTH = 3
_KINKS = 3  # an error e turns a share e of the ReLUs, which moves a gradient by about sqrt(e)
_TIES = 50  # times the forward error: the share of elements whose maximum may be another


def of_given(a: Array, b: Array) -> float:
    """The allowance for data and weights, which are not computed: one may be the other, rounded."""
    if a.shape != b.shape or (own := bits_of(a)) == (other := bits_of(b)):
        return 4 * unit(FLOAT32)
    finer, bits = (a, other) if own > other else (b, own)
    return 4 * unit(FLOAT32) + 1.1 * error_between(finer, rounded(finer, bits))


def _own_rounding(a: Array, b: Array, least: float) -> float:
    return max(least, _HALF * unit(min(bits_of(a), bits_of(b))))


class Allowances:
    """The relative error that rounding explains in each pair, asked in the order of cause.

    `forward` and `backward` are the largest errors explained so far, which explain later ones.
    """

    def __init__(self) -> None:
        self.forward = self.backward = 0.0
        self._at_loss = 0.0  # the error that the forward pass gives the first gradient

    def of_output(self, a: Array, b: Array, layers: int) -> float:
        """For an output, where `layers` have run since the last one that was compared."""
        return math.sqrt(layers) * _own_rounding(a, b, _FORWARD) + _GROWTH * self.forward

    def of_loss(self, a: Array, b: Array, effect: float) -> float:
        """For the loss. `effect` is what the outputs' difference does to it, to first order."""
        size = max(norm(a), norm(b))
        carried = max(_GROWTH * self.forward, 2 * effect / size if size else 0)
        # A loss near 0 is the difference of numbers near 1.
        return _own_rounding(a, b, _FORWARD) + carried + (unit(FLOAT32) * 4 / size if size else 0)

    def note_predictions(self, a: Array, b: Array, target: Array | None) -> None:
        """Note the error that the predictions' difference gives the first gradient.

        A loss's gradient follows the residual, or with logits their absolute difference.
        """
        apart = norm(a - b)
        scale = 0.0
        if target is not None and target.size == a.size:
            scale = norm(a.ravel() - target.ravel())
        self._at_loss = max(self._at_loss, apart / (scale or math.sqrt(a.size) or 1))

    def of_gradient(self, a: Array, b: Array, outputs: tuple[Array, Array] | None = None) -> float:
        """For a gradient. `outputs` show where a ReLU or a maximum has flipped."""
        carried = _GRADIENT_GROWTH * max(self.backward, self._at_loss)
        allowed = _own_rounding(a, b, _BACKWARD) + max(carried, _KINKS * math.sqrt(self.forward))
        if outputs is None or not a.shape == b.shape == outputs[0].shape:
            return allowed
        size = max(norm(a), norm(b))
        if 0 < size < math.inf and norm(difference := a - b) > allowed * size:
            # Where an output is on the other side of 0, or a near tie falls the other way.
            turned = np.sign(outputs[0]) != np.sign(outputs[1])
            self.backward = max(self.backward, norm(a[turned]) / size, norm(b[turned]) / size)
            ties = _TIES * self.forward * a.size
            count = min(math.ceil(ties) + 1, a.size // 50) if ties > 0.01 else 0
            largest = np.sort(np.abs(difference[~turned]))[::-1][:count]
            allowed += (norm(difference[turned]) + norm(largest)) / size
        return allowed

    def of_update(
        self,
        updates: tuple[Array, Array],
        weights: tuple[Array, Array],
        gradients: tuple[Array, Array] | None,
        epsilon: float,
    ) -> float:
        """For an update. An adaptive optimizer gives a tiny gradient, and its noise, a full step.

        `epsilon` is how far apart the two optimizers may take a gradient to be by their formulas.
        """
        size = max(map(norm, updates))
        if not 0 < size < math.inf or updates[0].shape != updates[1].shape:
            return _BACKWARD
        # An update is read as the difference of two weights, each of which was rounded.
        ends = [weight + update for weight, update in zip(weights, updates, strict=True)]
        allowed = _BACKWARD + sum(unit(bits_of(x)) * norm(x) for x in ends) / size
        if gradients is None:
            return allowed + _GRADIENT_GROWTH * self.backward
        allowed += _GRADIENT_GROWTH * error_between(*gradients)
        if norm(updates[0] - updates[1]) > allowed * size:
            doubt = np.abs(gradients[0] - gradients[1]) + epsilon
            larger = np.maximum(np.abs(gradients[0]), np.abs(gradients[1]))
            shares = np.minimum(doubt / np.where(larger, larger, np.inf), 2)
            allowed += 2 * norm(shares * np.maximum(np.abs(updates[0]), np.abs(updates[1]))) / size
        return allowed
