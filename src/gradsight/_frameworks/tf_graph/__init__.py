"""The adapter for `tf.compat.v1` graphs and sessions. It never changes an op of a graph."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import tensorflow as tf

from gradsight._core.observer import Attachment, Observer, Rehearsal, StepCall
from gradsight._core.ops import OpGraph
from gradsight._core.snapshot import Objective
from gradsight._frameworks.tf_graph import private
from gradsight._frameworks.tf_graph.activations import TAPS
from gradsight._frameworks.tf_graph.hook import SessionAttachment
from gradsight._frameworks.tf_graph.watch import SessionWatch


def claims(target: object) -> bool:
    return isinstance(target, private.Session | private.MonitoredSession)


def attach(observer: Observer, targets: Sequence[Any], optimizers: Sequence[Any]) -> Attachment:
    """Every train op that the sessions run is a step, so `optimizers` is not needed."""
    return SessionAttachment(SessionWatch(observer, targets))


def tap(value: Any, name: str) -> None:
    if tf.is_symbolic_tensor(value) and not value.graph.building_function:
        taps = TAPS.setdefault(value.graph, {})
        others = {taken for tensor, taken in taps.items() if tensor != value.name}
        calls = (name if call == 1 else f"{name}#{call}" for call in count(1))
        taps[value.name] = next(call for call in calls if call not in others)


def rehearse(observer: Observer, call: StepCall) -> Rehearsal | None:
    return None


def trace(loss: Any, x: Any) -> tuple[OpGraph, str] | None:
    return None


def objectives(graph_or_op: Any) -> list[Objective] | None:
    return None


def count_optimizers() -> int:
    return 0
