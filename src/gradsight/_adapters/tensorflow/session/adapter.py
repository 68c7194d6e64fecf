"""The adapter for `tf.compat.v1` graphs and sessions. It never changes an op of a graph."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import tensorflow as tf

from gradsight._adapters.tensorflow.graph import compat
from gradsight._adapters.tensorflow.graph.objectives import find_objectives
from gradsight._adapters.tensorflow.graph.train_ops import objectives
from gradsight._adapters.tensorflow.ops.graph.dry_run import dry_run
from gradsight._adapters.tensorflow.ops.graph.paths import gradients, trace
from gradsight._adapters.tensorflow.restrict.v1_optimizer import restrict
from gradsight._adapters.tensorflow.session import run_hook
from gradsight._adapters.tensorflow.session.activations import TAPS
from gradsight._adapters.tensorflow.session.listener import SessionWatch
from gradsight._core.observer import Attachment, Observer

__all__ = [
    "attach",
    "claims",
    "count_optimizers",
    "dry_run",
    "gradients",
    "objectives",
    "restrict",
    "tap",
    "trace",
]  # fmt: skip


def claims(target: object) -> bool:
    return isinstance(target, compat.Session | compat.MonitoredSession)


def attach(observer: Observer, targets: Sequence[Any], optimizers: Sequence[Any]) -> Attachment:
    """Every train op that the sessions run is a step, so `optimizers` is not needed."""
    return run_hook.add(SessionWatch(observer, targets))


def tap(value: Any, name: str) -> None:
    if tf.is_symbolic_tensor(value) and not value.graph.building_function:
        taps = TAPS.setdefault(value.graph, {})
        others = {taken for tensor, taken in taps.items() if tensor != value.name}
        calls = (name if call == 1 else f"{name}#{call}" for call in count(1))
        taps[value.name] = next(call for call in calls if call not in others)


def count_optimizers() -> int:
    graphs = {tf.compat.v1.get_default_graph(), *run_hook.SEEN_GRAPHS}
    plain = (graph for graph in graphs if not graph.building_function)
    return sum(len(find_objectives(graph.get_operations())) for graph in plain)
