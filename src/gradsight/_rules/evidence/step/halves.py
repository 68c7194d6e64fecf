"""An experiment on the float64 step: change half of the examples, and see what moves."""

from collections.abc import Sequence

import numpy as np

from gradsight._core.ops import Op
from gradsight._core.tensors import Array
from .case import Case
from .dataflow import Dataflow, is_batch_norm

# A change below this share of a tensor's largest change is rounding, even in float32. A mean over
# n examples passes on about 1 / sqrt(n) of it.
FAINT = 1e-4
# And so is one below this share of its largest value.
ROUNDING = 1e-10


class Trial:
    """The step run twice more, each time with another half of the examples changed."""

    def __init__(
        self, case: Case, flow: Dataflow, inputs: Sequence[str], axis: int, count: int
    ) -> None:
        self._float64, self._flow, self._count = case.float64, flow, count
        half = np.random.default_rng(0).permutation(count) < count // 2
        self._halves = half, ~half
        self._inputs = [each for each in inputs if flow.shape(each)[axis : axis + 1] == (count,)]
        self._axis = axis
        self._changes: dict[str, list[Array]] = {}

    @property
    def moved(self) -> bool:
        return any(change.any() for changes in self._changes.values() for change in changes)

    def mixed(self, tensors: Sequence[str]) -> list[str]:
        """The tensors in which a change to some examples moves the others."""
        self._run(tensors)
        return [each for each in tensors if self._is_mixed(each, axes=1)]

    def first_to_mix(self, tensor: str) -> Op:
        """The earliest op on the way to a mixed tensor whose result is mixed."""
        ops = self._flow.ops
        self._run([each for each in ops.upstream([tensor]) if each in self._flow.data])
        seen = {tensor}
        while True:
            sources = (each for each in ops.producers[tensor].inputs if each not in seen)
            earlier = next((each for each in sources if self._may_be_mixed(each)), None)
            if earlier is None:
                return ops.producers[tensor]
            seen.add(tensor := earlier)

    def _run(self, tensors: Sequence[str]) -> None:
        """Note which elements of these tensors each half moves."""
        flow = self._flow
        tensors = [each for each in tensors if flow.value(each) is not None]
        statistics = _batch_statistics(flow, set(flow.ops.upstream(tensors)))
        before = self._float64.evaluate(list({*tensors, *statistics}), {})
        held = {each: before[each] for each in statistics}
        self._changes = {each: [] for each in tensors}
        for half in self._halves:
            given = {each: _vary(flow.ops.values[each], self._axis, half) for each in self._inputs}
            after = self._float64.evaluate(tensors, held | given)
            for each in tensors:
                if after[each].shape == before[each].shape:
                    self._changes[each].append(moved(before[each], after[each]))

    def _is_mixed(self, tensor: str, axes: int | None) -> bool:
        """`axes` is how many of its first axes may be the batch's, by their length alone."""
        changes = self._changes.get(tensor, [])
        if len(changes) < 2:
            return False
        if (changes[0] & changes[1]).any():
            return True
        shape = changes[0].shape
        return self._count in shape[:axes] and not any(
            self._keeps_to_its_rows(changes, axis)
            for axis, length in enumerate(shape)
            if length == self._count
        )

    def _may_be_mixed(self, tensor: str) -> bool:
        """Only one half can move a maximum, so also count what has no room for the batch."""
        pooled = (each for each in self._changes.get(tensor, []) if each.size % self._count)
        return self._is_mixed(tensor, axes=None) or any(each.any() for each in pooled)

    def _keeps_to_its_rows(self, changes: Sequence[Array], axis: int) -> bool:
        pairs = zip(changes, self._halves, strict=True)
        return not any(np.compress(~half, change, axis).any() for change, half in pairs)


def _vary(values: Array, axis: int, half: Array) -> Array:
    """Move these examples towards their neighbours, which keeps ids and ranges valid."""
    rows = np.moveaxis(values, axis, 0)
    others = np.roll(rows, 1, axis=0)
    if values.dtype.kind == "f":
        if (rows == others).all():
            others = rows / 2 + 0.25  # the examples are all alike
        elif (rows % 1 != 0).any():
            others = (rows + others) / 2
    varied = rows.copy()
    varied[half] = others[half]
    return np.moveaxis(varied, 0, axis)


def moved(before: Array, after: Array) -> Array:
    """A mask of the elements that changed by more than rounding."""
    with np.errstate(invalid="ignore"):
        change = np.nan_to_num(abs(after.astype(float) - before), nan=0, posinf=0)
    size = np.nan_to_num(abs(before.astype(float)), nan=0, posinf=0).max()
    return change > max(FAINT * change.max(), ROUNDING * size)


def _batch_statistics(flow: Dataflow, within: set[str]) -> list[str]:
    """The means and variances of batch normalisation, fused or written out."""
    found: list[str] = []
    for op in flow.forward:
        if op.outputs[0] not in within:
            continue
        if op.role == "batch_norm":
            found += op.outputs[1:3]
        elif op.role in ("mean", "sum") and is_batch_norm(op):
            found.append(op.outputs[0])
        elif op.role == "mean" and (means := _means_for(flow, op)):
            found += [op.outputs[0], *means]
    return [each for each in dict.fromkeys(found) if flow.value(each) is not None]


def _means_for(flow: Dataflow, variance: Op) -> list[str]:
    """The means that go with this op, if it is the mean square of each of a tensor's features."""
    square, result = flow.maker(variance.inputs[0]), variance.outputs[0]
    if square.role not in ("square", "squared_difference", "other", "multiply"):
        return []
    if flow.size(result) == 1 and flow.shape(square.outputs[0])[-1:] != (1,):
        return []
    parts = [each for each in square.inputs if each in flow.data]
    if square.role == "multiply" and (len(parts) != 2 or parts[0] != parts[1]):
        return []
    near = flow.behind(parts, ("copy", "stop", "subtract"))
    means = (op for each in near for op in flow.users(each) if op.role == "mean")
    return [op.outputs[0] for op in means if flow.size(op.outputs[0]) == flow.size(result)]
