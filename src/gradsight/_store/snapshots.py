"""A snapshot as JSON and arrays, which open with no framework. Nothing is pickled."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any, NoReturn

import numpy as np

from gradsight._core.errors import GradsightError
from gradsight._core.framework import Framework
from gradsight._core.ops import Op, OpGraph, Spec, Term, Weight
from gradsight._core.snapshot import Snapshot
from gradsight._core.source import Frame
from gradsight._core.tensors import Array, widened
from gradsight._stats.histogram import Histogram
from gradsight._stats.moments import Moments
from gradsight._stats.summary import Summary, summarize_kept

_PLAIN = (str, int, float, bool)


class Arrays(dict[str, Array]):
    """What goes into one `.npz` file, where a tensor's name would become a path."""

    def __init__(self) -> None:
        super().__init__()
        self._keys: dict[int, tuple[str, Array]] = {}

    def put(self, values: Array) -> str:
        if id(values) not in self._keys:
            self._keys[id(values)] = str(len(self)), values
            array = np.asarray(values)
            if array.dtype.kind == "O":
                array = array.astype(bytes)
            is_numpys = array.dtype.type.__module__ == "numpy"  # bfloat16 is not
            self[str(len(self))] = array if is_numpys else widened(array)
        return self._keys[id(values)][0]


def packed(snapshot: Snapshot, arrays: Arrays) -> dict[str, Any]:
    tensors = snapshot._tensors.items()
    return {
        "scalars": dict(snapshot.scalars),
        "tensors": [[*key, None if x is None else arrays.put(x)] for key, x in tensors],
        "summaries": [[*key, _packed_summary(x)] for key, x in snapshot._summaries.items()],
        "feature_axes": dict(snapshot._feature_axes),
        "facts": snapshot.facts,
        "memory_limit": snapshot.memory_limit,
        "ops": snapshot.ops and _packed_ops(snapshot.ops, arrays),
    }


def unpacked(optimizer: str, step: int, stored: Any, arrays: Mapping[str, Array]) -> Snapshot:
    return Snapshot(
        optimizer,
        step,
        stored["scalars"],
        {
            (name, kind): None if key is None else arrays[key]
            for name, kind, key in stored["tensors"]
        },
        stored["feature_axes"],
        stored["facts"],
        stored["ops"] and _unpacked_ops(stored["ops"], arrays),
        stored["memory_limit"],
        {(name, kind): _unpacked_summary(x) for name, kind, x in stored["summaries"]},
        _summarize=summarize_kept,
    )


def without_ops() -> OpGraph:
    return OpGraph({}, {}, [], {}, lambda *_: False, _no_float64_step)


def _packed_ops(ops: OpGraph, arrays: Arrays) -> dict[str, Any]:
    def of_op(op: Op) -> dict[str, Any]:
        attributes = {str(key): x for key, x in op.attributes.items() if type(x) in _PLAIN}
        return {x.name: getattr(op, x.name) for x in fields(op)} | {"attributes": attributes}

    return {
        "ops": list(map(of_op, ops.ops.values())),
        "specs": ops.specs,
        "losses": ops.losses,
        "weights": {name: weight.is_held for name, weight in ops.weights.items()},
        "values": {name: arrays.put(values) for name, values in ops.values.items()},
        "summaries": {name: _packed_summary(each) for name, each in ops.summaries.items()},
        "gradients": ops.gradients,
        "loss_scale": ops.loss_scale,
        "framework": ops.framework,
    }


def _unpacked_ops(stored: Any, arrays: Mapping[str, Array]) -> OpGraph:
    def passes(op: Op, place: int) -> bool:
        return op.role not in ("stop", "step", "shape") and graph.specs[op.inputs[place]].is_float

    ops = (Op(**x | {"stack": tuple(Frame(*each) for each in x["stack"])}) for x in stored["ops"])
    graph = OpGraph(
        {op.name: op for op in ops},
        {x: Spec(y if y is None else tuple(y), dtype) for x, (y, dtype) in stored["specs"].items()},
        stored["losses"],
        {name: Weight(None, is_held=is_held) for name, is_held in stored["weights"].items()},
        passes,
        _no_float64_step,
        {name: arrays[key] for name, key in stored["values"].items()},
        {x: tuple(Term(*term) for term in terms) for x, terms in stored["gradients"].items()},
        stored["loss_scale"],
        Framework(stored["framework"]),
    )
    graph.summaries = {name: _unpacked_summary(x) for name, x in stored["summaries"].items()}
    return graph


def _no_float64_step(_: OpGraph) -> NoReturn:
    raise GradsightError("A stored step cannot be computed again.")


def _packed_summary(summary: Summary | None) -> list[Any] | None:
    if summary is None:
        return None
    parts = summary.moments, summary.histogram
    return [[np.asarray(each).tolist() for each in part] for part in parts]


def _unpacked_summary(stored: Any) -> Summary | None:
    if stored is None:
        return None
    moments, (starts, counts, shift) = stored
    histogram = Histogram(np.array(starts, float), np.array(counts, np.int64), shift)
    return Summary(Moments(*moments), histogram)
