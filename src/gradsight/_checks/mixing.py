"""batch-mixing: change some examples, and see whether the others' predictions move."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from gradsight._checks.case import Case
from gradsight._checks.dataflow import Dataflow, is_batch_norm
from gradsight._checks.pairings import pairings
from gradsight._core.findings import Finding
from gradsight._core.ops import Op
from gradsight._core.tensors import Array

# A change below this share of a tensor's largest change is rounding, even in float32. A mean over
# n examples passes on about 1 / sqrt(n) of it.
FAINT = 1e-4
# And so is one below this share of its largest value.
ROUNDING = 1e-10
# An adjacency matrix has at least this share of zeros, and features that happen to be square don't.
SPARSE = 0.3

_REDUCTIONS = ("mean", "sum", "softmax", "log_softmax")


def batch_mixing(case: Case) -> Iterator[Finding]:
    flow = Dataflow(case.ops)
    batches = [each for each in flow.inputs if flow.shape(each) and flow.value(each) is not None]
    features = [each for each in batches if each in flow.inner]
    if not features:
        return
    features.sort(key=flow.size, reverse=True)
    lengths = Counter(flow.shape(each)[0] for each in batches)
    count = max((flow.shape(each)[0] for each in features), key=lambda length: lengths[length])
    if count < 2:
        case.skip("batch-mixing", "the batch has only one example")
        return
    predictions = _predictions(flow)
    trial = Trial(case, flow, features, axis=0, count=count)
    mixed = trial.mixed(predictions)
    if not trial.moved:
        case.skip("batch-mixing", "no prediction moved when the examples were changed")
    if not mixed or _has_adjacency(flow, count):
        return
    # Time may come first, or the examples may be columns.
    for length in {length for each in features for length in flow.shape(each)[1:2] if length > 1}:
        other = Trial(case, flow, features, axis=1, count=length)
        if not other.mixed(predictions) and other.moved:
            return
    targets = [each for each in batches if each not in flow.inner]
    for prediction in mixed:
        op = trial.first_to_mix(prediction)
        if _is_meant(flow, op, prediction) or _are_mixed_too(case, flow, op, targets, count):
            continue
        yield Finding(
            "batch-mixing",
            "error" if op.role == "copy" else "warning",
            op.name,
            f"One example's output depends on the others in its batch. With half of the {count} "
            f"examples changed, {prediction} moved for the rest. They first mix in this {op.type}, "
            f"which turns {flow.shape(next(t for t in op.inputs if t in flow.data))} into "
            f"{flow.shape(op.outputs[0])}.",
            "Keep the examples on their own axis: swap axes with a transpose, never a reshape."
            if op.role == "copy"
            else "Check the axis that it works along: that must not be the batch's.",
            source=op.source,
        )
        return


class Trial:
    """The step run twice more, each time with another half of the examples changed."""

    def __init__(
        self, case: Case, flow: Dataflow, inputs: Sequence[str], axis: int, count: int
    ) -> None:
        self._replica, self._flow, self._count = case.replica, flow, count
        self._half = np.random.default_rng(0).permutation(count) < count // 2
        self._halves = self._half, ~self._half
        self._inputs = [each for each in inputs if flow.shape(each)[axis : axis + 1] == (count,)]
        self._axis = axis
        self._changes: dict[str, list[Array]] = {}

    @property
    def moved(self) -> bool:
        return any(change.any() for changes in self._changes.values() for change in changes)

    def mixed(self, tensors: Sequence[str]) -> list[str]:
        self._run(tensors)
        return [each for each in tensors if self._is_mixed(each, axes=1)]

    def first_to_mix(self, tensor: str) -> Op:
        ops = self._flow.ops
        self._run([each for each in ops.upstream([tensor]) if each in self._flow.data])
        seen = {tensor}
        while True:
            sources = (each for each in ops.producers[tensor].inputs if each not in seen)
            earlier = next((each for each in sources if self._is_mixed(each, axes=None)), None)
            if earlier is None:
                return ops.producers[tensor]
            seen.add(tensor := earlier)

    def _run(self, tensors: Sequence[str]) -> None:
        """Note which elements of these tensors each half moves."""
        flow = self._flow
        tensors = [each for each in tensors if flow.value(each) is not None]
        statistics = _batch_statistics(flow)
        before = self._replica.evaluate(list({*tensors, *statistics}), {})
        held = {each: before[each] for each in statistics}
        self._changes = {each: [] for each in tensors}
        for half in self._halves:
            given = {each: _vary(flow.ops.values[each], self._axis, half) for each in self._inputs}
            after = self._replica.evaluate(tensors, held | given)
            for each in tensors:
                if after[each].shape == before[each].shape:
                    self._changes[each].append(_moved(before[each], after[each]))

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


def _moved(before: Array, after: Array) -> Array:
    with np.errstate(invalid="ignore"):
        change = np.nan_to_num(abs(after.astype(float) - before), nan=0, posinf=0)
    size = np.nan_to_num(abs(before.astype(float)), nan=0, posinf=0).max()
    return change > max(FAINT * change.max(), ROUNDING * size)


def _predictions(flow: Dataflow) -> list[str]:
    """What meets a target, and both sides of the last layers: one may start out as zeros."""
    lasts = [each for each in flow.meetings if each.result not in flow.inner]
    found = [each.result for each in lasts] + [each.operand for each in lasts]
    found += [each.prediction for each in pairings(flow) if each.target in flow.data]
    return [each for each in dict.fromkeys(found) if each in flow.data]


def _batch_statistics(flow: Dataflow) -> list[str]:
    """The means and variances of batch normalisation, fused or written out."""
    found: list[str] = []
    for op in flow.forward:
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


def _has_adjacency(flow: Dataflow, count: int) -> bool:
    """Whether the rows are the nodes of one graph."""
    operands = {each.operand for each in flow.meetings}
    for op in flow.forward:
        for tensor in op.inputs:
            values = flow.value(tensor)
            if values is None or values.shape != (count, count) or tensor in flow.weighted:
                continue
            is_used = op.role == "product" or (op.role != "copy" and tensor in flow.inner)
            is_fixed = tensor not in flow.random and tensor not in operands
            if is_used and is_fixed and (values == 0).mean() >= SPARSE:
                return True
    return False


def _is_meant(flow: Dataflow, op: Op, prediction: str) -> bool:
    """Whether the data says which rows meet, or all are compared once the network is done."""
    indices = (each for each in op.inputs[1:] if not flow.ops.specs[each].is_float)
    if op.role in ("lookup", "other") and any(each in flow.data for each in indices):
        return True  # a graph's edges, or the routing to experts
    if op.outputs[0] in flow.inner or any(op is each.op for each in flow.meetings):
        return False
    return op.role not in (*_REDUCTIONS, "copy") or any(
        flow.ops.producers[each].role == "product"
        for each in flow.ops.downstream(op.outputs).intersection(flow.ops.upstream([prediction]))
    )


def _are_mixed_too(case: Case, flow: Dataflow, op: Op, targets: list[str], count: int) -> bool:
    """Whether the targets are shuffled or blended as well, as by mixup."""
    if op.role in _REDUCTIONS:
        return False
    derived = (flow.ops.downstream(targets) & flow.tensors) - flow.weighted
    rows = sorted(each for each in derived if flow.shape(each)[:1] == (count,))
    return bool(rows and Trial(case, flow, targets, axis=0, count=count).mixed(rows))
