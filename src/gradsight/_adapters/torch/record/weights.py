"""A parameter's value, gradient and update as named tensors, gate by gate where it has gates."""

from collections.abc import Iterator
from typing import Any

from gradsight._adapters.torch import compat
from gradsight._adapters.torch.record import scalars
from gradsight._adapters.torch.record.names import Names
from gradsight._adapters.torch.restrict.step_hooks import RESTRICTED
from gradsight._adapters.torch.tensors import sharding
from gradsight._adapters.torch.tensors.values import change_of, values_of
from gradsight._core.observer import Draft, Observer
from gradsight._core.tensors import Tensor


class Weights:
    def __init__(self, observer: Observer, names: Names) -> None:
        self._observer, self._names = observer, names

    def is_wanted(self, parameter: Any) -> bool:
        return next(self._parts(parameter), None) is not None

    def of_gradient(self, parameter: Any, gradient: Any, scale: Any) -> Draft:
        draft, scale = self._observer.draft(), scalars.as_scale(scale)
        for name, rows in self._parts(parameter):
            values = values_of(gradient if rows is ... else gradient[rows])
            draft.add(Tensor(name, "weight_grad", values, scale=scale, is_gate=rows is not ...))
        return draft

    def add(self, draft: Draft, parameter: Any, before: Any, gradient: Draft | None) -> None:
        before, after = sharding.local(before), sharding.local(parameter).detach()
        for name, rows in self._parts(parameter):
            self._observer.describe(name, layer=self._names.layer(parameter))
            if parameter in RESTRICTED:
                self._observer.describe(name, restricted=True)
            is_gate = rows is not ...
            old, new = (before[rows], after[rows]) if is_gate else (before, after)
            draft.add(Tensor(name, "weight", values_of(old), is_gate=is_gate))
            draft.add(Tensor(name, "update", change_of(old, new), is_gate=is_gate))
        if gradient:
            draft.absorb(gradient)

    def _parts(self, parameter: Any) -> Iterator[tuple[str, Any]]:
        """The wanted ones, each with its rows."""
        if (name := self._names.of(parameter)) is None:
            return
        if compat.is_flattened(parameter):
            self._observer.warn(
                "flattened",
                "weights inside FullyShardedDataParallel are not recorded, since a rank's part "
                "cannot be told from the whole. Use fully_shard to see them.",
            )
            return
        gates = self._names.gates(parameter)
        if sharding.is_distributed(parameter):
            self._observer.describe(name, **sharding.facts(parameter))
            gates = gates[:0]  # they do not line up with the shards
        size = len(parameter) // len(gates) if gates else 0
        parts = [(f"{name}:{g}", slice(i * size, (i + 1) * size)) for i, g in enumerate(gates)]
        yield from (part for part in [(name, ...), *parts] if self._observer.wants_name(part[0]))
