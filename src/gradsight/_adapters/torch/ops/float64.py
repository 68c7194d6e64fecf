"""Runs a step's aten ops again in float64, the backward pass included."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from gradsight._capture.op_log import Node, Value
from gradsight._core.budget import MORE_MEMORY, OverBudget
from gradsight._core.errors import GradsightError
from gradsight._core.ops import Op, OpGraph
from gradsight._core.tensors import Array
from gradsight._core.walk import reachable
from .. import compat
from .versions import Origin, as_array

_WORTH_FREEING = 2**16  # elements


class Replay:
    def __init__(
        self, nodes: Mapping[str, Node], values: Mapping[str, Value], ops: OpGraph
    ) -> None:
        self._ops, self._values = ops, values
        self._runs = {ops.ops[name]: node.run for name, node in nodes.items() if node.run}
        self._recorded: dict[str, Any] = {}
        self.stopping: Sequence[str] = ()
        self.coarse: Sequence[str] = ()
        self.evaluate(ops.losses, {})  # which finds the coarse ones

    def evaluate(self, wanted: Sequence[str], given: Mapping[str, Array]) -> dict[str, Array]:
        producers, kept = self._ops.producers, {*wanted, *given}

        def is_recorded(tensor: str) -> bool:
            """Whether the tensor is read from the record: a leaf, or the transpose of one.

            Such a tensor is read anew for each op, so that no copy of all the weights is held.
            """
            if tensor in given:
                return False
            op = producers[tensor]
            if op not in self._runs:
                return True
            if op.type != "t" or op.inputs[0] in given:
                return False
            return producers[op.inputs[0]] not in self._runs

        def sources(tensor: str) -> Sequence[str]:
            return () if tensor in given or is_recorded(tensor) else producers[tensor].inputs

        with (
            compat.without_dispatch(),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            torch.random.fork_rng(),
        ):
            found = {name: self._tensor(name, values) for name, values in given.items()}
            order = reachable(wanted, sources)
            readers = {x: tensor for tensor in order for x in sources(tensor)}  # the last of each
            for tensor in order:
                if tensor not in found and not is_recorded(tensor):
                    op = producers[tensor]
                    for name, result in zip(op.outputs, self._run(op, found), strict=True):
                        found.setdefault(name, result)
                for spent in sources(tensor):
                    if readers[spent] == tensor and spent not in kept:
                        found.pop(spent, None)
            return {name: as_array(self._value(name, found)) for name in wanted}

    def _run(self, op: Op, found: Mapping[str, Any]) -> list[Any]:
        # Some kernels count on the layout that they had in the real step.
        given = ((self._value(x, found), self._origin(x)) for x in op.inputs)
        inputs = [x.contiguous() if origin.is_contiguous else x for x, origin in given]
        if op.type == "native_dropout":
            kept = self._as_recorded(op.outputs[1])
            return [inputs[0] * kept / ((1 - op.attributes["p"]) or 1), kept]
        try:
            results = list(self._runs[op](*inputs))
        except RuntimeError:
            results = self._run_coarsely(op, inputs)
        if op.type == "embedding" and (padding := op.attributes.get("padding_idx", -1)) >= 0:
            row = self._as_recorded(op.inputs[0])[padding]  # it is meant to get no gradient
            results[0] = torch.where(inputs[1][..., None] == padding, row, results[0])
        if op.role == "batch_norm" and op.attributes["training"] and op.outputs[1] in found:
            results[0] = _with_statistics(results[0], inputs, results[1:3], op, found)
        return [each.double() if each.is_floating_point() else each for each in results]

    def _run_coarsely(self, op: Op, inputs: list[Any]) -> list[Any]:
        try:
            results = self._runs[op](*(x.float() if x.is_floating_point() else x for x in inputs))
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
            raise GradsightError(f"{op.name!r} cannot be run again ({reason})") from error
        if op.name not in self.coarse:
            self.coarse = [*self.coarse, op.name]
        return list(results)

    def _value(self, name: str, found: Mapping[str, Any]) -> Any:
        return found[name] if name in found else self._as_recorded(name)

    def _as_recorded(self, name: str) -> Any:
        if name in self._recorded:
            return self._recorded[name]
        if name not in self._ops.values:
            raise OverBudget(f"the values of {name!r} did not fit in memory. {MORE_MEMORY}")
        tensor = self._tensor(name, self._ops.values[name])
        if tensor.numel() < _WORTH_FREEING:
            self._recorded[name] = tensor
        return tensor

    def _tensor(self, name: str, values: Array) -> Any:
        value = self._values[name]
        array = np.array(values, np.float64 if value.spec.is_float else None, order="C")
        return torch.from_numpy(array).to(self._origin(name).device)

    def _origin(self, name: str) -> Origin:
        return self._values[name].origin or Origin()


def _with_statistics(
    result: Any, inputs: list[Any], own: list[Any], op: Op, found: Mapping[str, Any]
) -> Any:
    """Batch norm's result, had it been given the mean and the inverse deviation in `found`."""
    across = (-1,) + (1,) * (result.ndim - 2)
    mean, scale, new_mean, new_scale = (
        each.reshape(across) for each in (*own, found[op.outputs[1]], found[op.outputs[2]])
    )
    gain = 1 if "weight" in op.attributes else inputs[1].reshape(across)  # a setting, if None
    return result + gain * ((inputs[0] - new_mean) * new_scale - (inputs[0] - mean) * scale)
