"""The adapter for `tf.compat.v1` graphs and sessions. It never changes an op of a graph."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import tensorflow as tf

from gradsight._core.observer import Attachment, Observer
from gradsight._frameworks.tf_graph import hook, private
from gradsight._frameworks.tf_graph.activations import TAPS
from gradsight._frameworks.tf_graph.objectives import find_objectives
from gradsight._frameworks.tf_graph.paths import gradients, trace
from gradsight._frameworks.tf_graph.rehearsal import rehearse
from gradsight._frameworks.tf_graph.restriction import restrict
from gradsight._frameworks.tf_graph.train_ops import objectives
from gradsight._frameworks.tf_graph.watch import SessionWatch

# `gradients` and `objectives` are the functions here, and hide the modules of those names.
__all__ = [
    "attach", "claims", "count_optimizers", "gradients", "objectives", "rehearse", "restrict",
    "tap", "trace",
]  # fmt: skip


def claims(target: object) -> bool:
    return isinstance(target, private.Session | private.MonitoredSession)


def attach(observer: Observer, targets: Sequence[Any], optimizers: Sequence[Any]) -> Attachment:
    """Every train op that the sessions run is a step, so `optimizers` is not needed."""
    return hook.add(SessionWatch(observer, targets))


def tap(value: Any, name: str) -> None:
    if tf.is_symbolic_tensor(value) and not value.graph.building_function:
        taps = TAPS.setdefault(value.graph, {})
        others = {taken for tensor, taken in taps.items() if tensor != value.name}
        calls = (name if call == 1 else f"{name}#{call}" for call in count(1))
        taps[value.name] = next(call for call in calls if call not in others)


def count_optimizers() -> int:
    graphs = {tf.compat.v1.get_default_graph(), *hook.SEEN_GRAPHS}
    plain = (graph for graph in graphs if not graph.building_function)
    return sum(len(find_objectives(graph.get_operations())) for graph in plain)
