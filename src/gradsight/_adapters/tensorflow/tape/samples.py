"""A few values of a few weights' gradients, by which a gradient is known again."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from gradsight._capture import provenance
from gradsight._core.identity import IdentityMap
from gradsight._core.tensors import Array

_probes: IdentityMap[None] = IdentityMap()  # the weights that speak for the others
_sparse: IdentityMap[None] = IdentityMap()  # those whose gradients have a few rows

Key = tuple[int, bool]  # a weight's id, and whether its rows are to be summed


def choose_probes(weights: Sequence[Any], gradients: Sequence[Any]) -> None:
    """Choose the weights whose gradients are sampled. Call for each pass, before `probed`."""
    reached = [w for w, gradient in zip(weights, gradients, strict=True) if gradient is not None]
    if sum(weight in _probes for weight in reached) < min(len(reached), 2):
        sizes = [weight.shape.num_elements() or 0 for weight in reached]
        new = [each for each in provenance.choose_probes(reached, sizes) if each not in _probes]
        _probes.update((weight, None) for weight in new)
        pairs = zip(weights, gradients, strict=True)
        sparse = {id(weight) for weight, each in pairs if isinstance(each, tf.IndexedSlices)}
        _sparse.update((weight, None) for weight in new if id(weight) in sparse)


def is_probe(weight: Any) -> bool:
    return weight in _probes


def probed(weights: Sequence[Any], gradients: Sequence[Any]) -> dict[Key, Any]:
    """The probes' gradients. They stay whole, so a step pays nothing unless samples are needed."""
    found = {}
    for weight, gradient in zip(weights, gradients, strict=True):
        if gradient is not None and weight in _probes:
            is_rows = isinstance(gradient, tf.IndexedSlices) and weight in _sparse
            tensor = gradient.values if is_rows else tf.convert_to_tensor(gradient)
            found[id(weight), weight in _sparse] = tensor
    return found


class Samples:
    """Samples of the sum of `parts`, each as `probed` gave it, with `scale` divided out."""

    def __init__(self, parts: Iterable[Mapping[Key, Any]], scale: float = 1.0) -> None:
        self._tensors = [pair for part in parts for pair in part.items()]
        self._values: dict[int, Array] = {}
        self._scale = scale
        narrowest = min((tensor.dtype.size for _, tensor in self._tensors), default=4)
        self.rounding = provenance.rounding_of(narrowest)

    def keys(self) -> set[int]:
        return {*self._values, *(key for (key, _), _ in self._tensors)}

    def read(self, keys: Iterable[Any]) -> dict[Any, Array]:
        self.shrink()
        return {key: self._values[key] for key in keys if key in self._values}

    def shrink(self) -> None:
        """Keep the samples, and let go of the tensors."""
        tensors, self._tensors = self._tensors, []
        for (key, sums_rows), tensor in tensors:
            flat = tf.reshape(tf.reduce_sum(tensor, 0) if sums_rows else tensor, [-1])
            if (stride := provenance.stride_for(flat.shape[0])) > 1:
                flat = flat[::stride]
            self._add(key, np.real(flat.numpy()).astype(float) / self._scale)

    def add(self, other: "Samples") -> None:
        for key, values in other.read(other.keys()).items():
            self._add(key, values)

    def _add(self, key: int, values: Array) -> None:
        with np.errstate(invalid="ignore"):
            self._values[key] = self._values.get(key, 0) + values
