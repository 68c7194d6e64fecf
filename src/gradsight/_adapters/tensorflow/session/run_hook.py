"""The hooks on sessions, in place while anything watches them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakSet

import tensorflow as tf

from gradsight._capture.hook_set import HookSet
from gradsight._capture.patches import Original, Patches
from gradsight._core.adapter import Attachment
from gradsight._core.observer import Observer
from ..graph import compat
from ..graph.wiring import Edge, Results
from ..ops.graph import paths
from .listener import Request, SessionListener, Step
from .plan import StepPlan

_RUN_ERRORS = (tf.errors.OpError, TypeError, ValueError, RuntimeError)

_HOOKS: HookSet[SessionListener] = HookSet()
SEEN_GRAPHS: WeakSet[tf.Graph] = WeakSet()  # those in which a listener has seen something run


def attach(observer: Observer, sessions: Sequence[Any], dry_run: Any = None) -> Attachment:
    """Watch these sessions, or all if none is given. An incident is replayed through `dry_run`."""
    return _HOOKS.attach(SessionListener(observer, sessions, dry_run), _install)


def _install(patches: Patches) -> None:
    patches.callback(SEEN_GRAPHS.clear)
    patches.wrap(compat.Session, compat.RUN_METHOD, _run)
    patches.wrap(compat.Session, "make_callable", _make_callable)
    patches.wrap(tf.compat.v1.train.Optimizer, "compute_gradients", _compute_gradients)


def _compute_gradients(original: Original, optimizer: Any, loss: Any, *args: Any, **kw: Any) -> Any:
    """Explain why no variable has a gradient, before `minimize` raises over that."""
    pairs = original(optimizer, loss, *args, **kw)

    def explain(listener: SessionListener) -> None:
        if traced := paths.trace(listener.observer, loss, pairs[-1][1]):
            listener.observer.on_no_gradient(*traced)

    if pairs and all(gradient is None for gradient, _ in pairs):
        _HOOKS.broadcast("following the way from a weight to the loss", explain)
    return pairs


def _run(
    run: compat.Run, session: Any, handle: Any, fetches: Any, feeds: Any, *options: Any
) -> Any:
    def read(edges: list[Edge], feeds: Any = None) -> Results:
        values = run(session, None, edges, feeds, None, None) if edges else []
        return dict(zip(edges, values, strict=True))

    request = Request(session, fetches, feeds, read)
    plans: list[tuple[SessionListener, StepPlan]] = []
    for listener in _HOOKS.listeners:
        if listener.covers(session):
            SEEN_GRAPHS.add(session.graph)
            with listener.observer.guard("reading the graph"):
                plans += [(listener, plan) for plan in listener.plans(request)]
    if not plans or handle is not None:  # a handle means a partial run
        for listener, _ in plans:
            listener.observer.warn(
                "partial run",
                "a step taken by partial_run is not recorded, because no fetch can be added to "
                "one. Take it with session.run.",
            )
        return run(session, handle, fetches, feeds, *options)

    try:
        steps = [listener.begin(plan, request) for listener, plan in plans]
        pinned = _distinct(step.fetches.pinned for step in steps)
        before = read(_distinct([pinned, *(step.fetches.before for step in steps)]), feeds)
    except _RUN_ERRORS:
        # A bad feed or an uninitialised variable is for the user's own run to report.
        answer = run(session, handle, fetches, feeds, *options)
        with plans[0][0].observer.guard("reading the weights"):
            raise
        return answer

    if pinned:
        feeds = {**(feeds or {}), **{edge: before[edge] for edge in pinned}}
    during = _distinct(step.fetches.during for step in steps)
    with _dumping(steps, session, options[0]) as watching:
        answer, *values = run(session, None, [fetches, *during], feeds, watching, *options[1:])
    results = {**before, **dict(zip(during, values, strict=True))}
    for step in steps:
        step.listener.finish(step, results, before, request)
    return answer


@contextmanager
def _dumping(steps: list[Step], session: Any, buffer: Any) -> Iterator[Any]:
    """Run options under which the steps get the values inside their loops and branches."""
    opened = []
    with ExitStack() as cleanup:
        for step in steps:
            observer = step.listener.observer
            # A remote session would write to another machine's disk.
            if step.capture and observer.wants_insides() and not session.sess_str:
                with observer.guard("opening the step's loops"):
                    if dumps := step.capture.insides.dumps:
                        options = compat.run_options(buffer)
                        dumps.open(options)
                        cleanup.callback(dumps.close)
                        buffer = cleanup.enter_context(compat.options_buffer(options))
                        opened.append((step, step.capture.insides))
        yield buffer
        for step, insides in opened:
            with step.listener.observer.guard("reading the step's loops"):
                step.dumped = insides.read()


def _make_callable(
    make: Callable[..., Any],
    session: Any,
    fetches: Any,
    feed_list: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    direct = make(session, fetches, feed_list, *args, **kwargs)
    if feed_list is not None:
        return direct  # this form calls `run` by itself

    def call(*options: Any, **named: Any) -> Any:
        if any(listener.covers(session) for listener in _HOOKS.listeners):
            return session.run(fetches, None, *options, **named)
        return direct(*options, **named)

    return call


def _distinct(lists: Iterable[list[Edge]]) -> list[Edge]:
    return list(dict.fromkeys(edge for edges in lists for edge in edges))
