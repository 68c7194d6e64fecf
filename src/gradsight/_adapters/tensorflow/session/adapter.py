"""What the rest of gradsight calls, for graphs and sessions."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import tensorflow as tf

from gradsight._capture.events import numbered
from gradsight._core.adapter import Adapter, Attachment, DryRuns, ReadsGraphs, Restricts, Taps
from gradsight._core.observer import Observer
from ..graph import compat, train_ops
from ..graph.objectives import find_objectives
from ..ops.graph import dry_run, paths
from ..restrict import v1_optimizer
from . import run_hook
from .activations import TAPS


class SessionAdapter(Adapter, Taps, DryRuns, Restricts, ReadsGraphs):
    dry_run = staticmethod(dry_run.dry_run)
    trace = staticmethod(paths.trace)
    gradients = staticmethod(paths.gradients)
    objectives = staticmethod(train_ops.objectives)
    restrict = staticmethod(v1_optimizer.restrict)

    def claims(self, target: object) -> bool:
        return isinstance(target, compat.Session | compat.MonitoredSession)

    def attach(
        self, observer: Observer, targets: Sequence[Any], optimizers: Sequence[Any]
    ) -> Attachment:
        """Every train op that the sessions run is a step, so `optimizers` is not needed."""
        return run_hook.attach(observer, targets, dry_run.dry_run)

    def tap(self, value: Any, name: str) -> None:
        if tf.is_symbolic_tensor(value) and not value.graph.building_function:
            taps = TAPS.setdefault(value.graph, {})
            others = {taken for tensor, taken in taps.items() if tensor != value.name}
            calls = (numbered(name, call) for call in count(1))
            taps[value.name] = next(call for call in calls if call not in others)

    def count_optimizers(self) -> int:
        graphs = {tf.compat.v1.get_default_graph(), *run_hook.SEEN_GRAPHS}
        plain = (graph for graph in graphs if not graph.building_function)
        return sum(len(find_objectives(graph.get_operations())) for graph in plain)


ADAPTER = SessionAdapter()
