"""Turns the runs of train ops into events, for one observer."""

import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import tensorflow as tf

from gradsight._capture.events import BackwardPass, Update
from gradsight._capture.hook_set import Listener
from gradsight._core.errors import listing
from gradsight._core.observer import MicroBatch, Observer, StepCall
from gradsight._core.ops import OpGraph
from ..framework import SESSION
from ..graph import compat
from ..graph.objectives import GraphObjective, find_objectives
from ..graph.variables import Variable
from ..graph.wiring import Edge, Results, op_of
from ..ops.graph.capture import OpCapture
from ..ops.graph.dumps import Dumped
from ..ops.graph.saved import Saved
from ..shapes import full_shape
from .fetching import Fetches, RunAnatomy
from .plan import StepPlan

_MOST_PLANS = 512  # a script that builds new ops for every run must not fill the memory

_REWRITTEN = (
    "The session has optimised away {}, inside a loop or branch. To see them, create it with "
    "config.graph_options.rewrite_options.disable_meta_optimizer = True."
)

# The sessions of dry runs. Only a watch that names one sees it.
PRIVATE_SESSIONS: WeakSet[Any] = WeakSet()


@dataclass
class Request:
    """A call of `Session.run`."""

    session: Any
    fetches: Any
    feeds: Any
    read: Callable[[list[Edge]], Results]  # runs the session unwatched


@dataclass
class Step:
    """One objective's part in a call of `Session.run`, for one listener."""

    listener: "SessionListener"
    plan: StepPlan
    optimizer: Hashable
    fetches: Fetches
    is_wanted: bool
    capture: OpCapture | None = None
    start: Saved | None = None  # with `capture`: the variables before the step
    dumped: Dumped | None = None  # with `capture`: what its loops and branches made


class SessionListener(Listener):
    def __init__(self, observer: Observer, targets: Sequence[Any], dry_run: Any = None) -> None:
        super().__init__(observer, SESSION)
        self._dry_run = dry_run
        self._targets = list(targets)
        self._plans: dict[Hashable, tuple[list[StepPlan], object]] = {}
        self._optimizers: dict[Hashable, Hashable] = {}  # one object for equal identities
        self._captures: WeakKeyDictionary[StepPlan, OpCapture] = WeakKeyDictionary()
        self._announced: set[tf.Graph] = set()
        self._lock = threading.RLock()  # threads may share a session
        for target in targets:
            self._announce(target.graph, [])

    def covers(self, session: Any) -> bool:
        if session in PRIVATE_SESSIONS:
            return session in self._targets
        # A monitored session replaces the session within it when it recovers from a failure.
        return not self._targets or any(
            target is session
            or (isinstance(target, compat.MonitoredSession) and target.graph is session.graph)
            for target in self._targets
        )

    def plans(self, request: Request) -> list[StepPlan]:
        """A plan for each step that this run will take."""
        fetched, fed = _leaves(request.fetches), _leaves(tuple(request.feeds or ()))
        leaves = fetched, fed
        graph = request.session.graph
        key = graph, *(tuple(x if isinstance(x, str) else id(x) for x in part) for part in leaves)
        with self._lock:
            if key not in self._plans:
                if len(self._plans) >= _MOST_PLANS:
                    del self._plans[next(iter(self._plans))]
                self._plans[key] = [], leaves  # kept, so that their ids stay theirs
                self._plans[key] = self._plan(graph, request.fetches, fed), leaves
            return self._plans[key][0]

    def begin(self, plan: StepPlan, request: Request) -> Step:
        with self._lock:
            optimizer = self._optimizer(plan.objective, request)
            wanted = self.steps.wants_step(optimizer)
            step = Step(self, plan, optimizer, plan.full if wanted else plan.light, wanted)
            if wanted and self.observer.wants_ops():
                with self.observer.guard("listing the step's ops"):
                    if plan not in self._captures:
                        self._captures[plan] = OpCapture(plan.objective, plan.run)
                    step.start = Saved.of(request.session, request.read)
                    step.capture = self._captures[plan]
                    step.fetches += step.capture.fetches
        return step

    def finish(self, step: Step, results: Results, before: Results, request: Request) -> None:
        with self._lock, self.observer.guard("ending a step"):
            scalars = step.plan.scalars(results)
            backward = BackwardPass(self.observer, scalars.pop("loss", None))
            backward.sees_layers = False  # the plan has said what it lacks
            update = Update(step.optimizer, [backward], None, scalars)
            update.to_replay = partial(self._micro_batches, step.plan, results, request, backward)
            if step.is_wanted:
                with self.observer.guard("recording a step"):
                    backward.tensors = self.observer.draft()
                    for tensor in step.plan.activations(results):
                        backward.tensors.add(tensor)
                    after = request.read(step.fetches.after)
                    update.weights = step.plan.weight_updates(results, before, after)
            if (capture := step.capture) and (start := step.start):
                ops = cache(partial(self._ops, capture, results, start, step.dumped))
                update.ops, update.again = ops, lambda: capture.again(ops(), start)
            self.steps.update(update)

    def _micro_batches(
        self, plan: StepPlan, results: Results, request: Request, backward: BackwardPass
    ) -> list[MicroBatch]:
        graph, feeds = request.session.graph, dict(request.feeds or {})
        drawn = {edge: results[edge] for edge in plan.drawn}
        keys = (key for key in feeds if isinstance(key, str | tf.Tensor))
        fed = {graph.as_graph_element(key): feeds[key] for key in keys}
        loss = None if backward.loss is None else float(backward.loss)
        found = MicroBatch(loss, partial(plan.batch, fed | drawn))

        def replay(observer: Observer) -> None:
            """Take the step again in a private session, from the weights that it began with."""
            # The optimizer's state has moved on, which matters only to the update.
            now = Saved.of(request.session, request.read)
            weights = {name: results[reader] for reader, name in plan.state.items()}
            start = replace(now, variables={**now.variables, **weights})
            updates = [write.op for write in plan.objective.updates]
            call = StepCall(updates, kwargs={"feed_dict": feeds | drawn, "session": start})
            assert self._dry_run
            with self._dry_run(observer, call) as take:
                take()

        if plan.state and self._dry_run:
            found.replays = [replay]
        else:
            found.obstacle = "its weights are too large to be fetched at each step"
        return [found]

    def _ops(
        self, capture: OpCapture, results: Results, start: Saved, dumped: Dumped | None
    ) -> OpGraph:
        ops = capture.op_graph(results, start)
        if dumped is not None:
            ops = capture.insides.fill(ops, dumped)
            if lost := capture.insides.lost():
                self.observer.warn("rewritten", _REWRITTEN.format(listing(lost)))
        return ops

    def _plan(self, graph: tf.Graph, fetches: Any, feeds: list[Any]) -> list[StepPlan]:
        try:
            elements = compat.fetched_elements(graph, fetches)
            fed = fed_tensors(graph, feeds)
        except (TypeError, ValueError, KeyError):
            return []  # the session is about to raise this in its own words
        roots = [op_of(element) for element in elements if element not in fed]
        objectives = find_objectives(roots, fed)
        if not objectives:
            return []
        with self.observer.guard("matching patterns to the weights"):
            self._announce(graph, [v for objective in objectives for v in objective.variables])
        run = RunAnatomy(roots, fed)
        plans = [StepPlan(objective, run, self.steps) for objective in objectives]
        for gaps in filter(None, (plan.gaps() for plan in plans)):
            self.observer.warn(gaps, gaps)
        return plans

    def _optimizer(self, objective: GraphObjective, request: Request) -> Hashable:
        optimizer = self._optimizers.setdefault(objective.identity, objective.identity)
        if not self.steps.is_counting(optimizer):
            reader = objective.counter.reader() if objective.counter else None
            count = None if reader is None else int(request.read([reader])[reader])
            self.steps.count_steps(optimizer, objective.optimizer, count)
        return optimizer

    def _announce(self, graph: tf.Graph, trained: Iterable[Variable]) -> None:
        listed = graph.get_collection(tf.compat.v1.GraphKeys.TRAINABLE_VARIABLES)
        sized = (v for v in (*listed, *trained) if v.shape.is_fully_defined())
        known = {v.name.removesuffix(":0"): full_shape(v) for v in sized}
        if known and graph not in self._announced:
            self.steps.go_on_to_model(is_certain=True)  # each graph has names of its own
            self._announced.add(graph)
            self.observer.announce(known)


def fed_tensors(graph: tf.Graph, keys: Iterable[Any]) -> set[Edge]:
    """The tensors that the keys of a feed stand for."""
    parts = (part for key in _leaves(tuple(keys)) for part in _fed_parts(key))
    return {graph.as_graph_element(part) for part in parts}


def _leaves(structure: Any) -> list[Any]:
    """Like `tf.nest.flatten`, which cannot sort the keys that a monitored session fetches by."""
    if isinstance(structure, list | tuple):
        return [leaf for item in structure for leaf in _leaves(item)]
    if isinstance(structure, tf.Operation | tf.Tensor | str):
        return [structure]
    if isinstance(structure, Mapping):
        return _leaves(list(structure.values()))
    return _leaves(tf.nest.flatten(structure)) if tf.nest.is_nested(structure) else [structure]


def _fed_parts(feed: Any) -> list[Any]:
    if isinstance(feed, tf.Variable):
        return [feed]
    return tf.nest.flatten(feed, expand_composites=True)
