"""The norms of many gradients, taken at every step, and so at the cost of one read."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch

from gradsight._stats.kernels import sum_of_squares
from .. import compat
from . import device, reduction, sharding
from .transfer import Result
from .values import is_ordinary, view_of


class Norms:
    """The norms of some tensors as they are now, by key. Of a DTensor, this rank's part."""

    def __init__(self, tensors: Mapping[int, Any], earlier: Sequence["Norms"] = ()) -> None:
        self._squares: dict[int, float] = {k: x for y in earlier for k, x in y._squares.items()}
        self._groups: list[tuple[list[int], Any]] = [x for each in earlier for x in each._groups]
        alike: dict[object, dict[int, Any]] = defaultdict(dict)
        for key, tensor in tensors.items():
            if is_ordinary(tensor):
                self._squares[key] = sum_of_squares(view_of(tensor).ravel("K"))
            elif not sharding.is_partial(tensor):
                plain = sharding.local(tensor.detach())
                plain = plain.coalesce().values() if plain.is_sparse else plain
                plain = torch.view_as_real(plain.resolve_conj()) if plain.is_complex() else plain
                alike[plain.device, plain.dtype][key] = plain
        for group in alike.values():
            first = next(iter(group.values()))
            is_narrow = device.is_remote(first) and first.element_size() <= 4
            dtype = torch.float32 if is_narrow else reduction.widest(first.device)
            norms = torch.stack(compat.norms_of(list(group.values()), 2, dtype=dtype))
            self._groups.append((list(group), Result(norms) if device.is_remote(norms) else norms))

    @property
    def awaited(self) -> list[object]:
        return [norms for _, norms in self._groups]

    @cached_property
    def squares(self) -> dict[int, float]:
        """The squared norms. Reading them waits for the device."""
        for keys, norms in self._groups:
            values = (norms() if isinstance(norms, Result) else norms).tolist()
            self._squares |= {key: norm * norm for key, norm in zip(keys, values, strict=True)}
        return self._squares
