"""Takes a train op's steps in a private session, on copies of the variables."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial
from typing import Any

import tensorflow as tf

from gradsight._capture.patches import Patches
from gradsight._core.adapter import DryRun
from gradsight._core.errors import GradsightError, listing
from gradsight._core.observer import Observer, StepCall
from ...compat import stop_optimizing
from ...graph import compat
from ...graph.objectives import find_objectives
from ...graph.train_ops import ops_named_by
from ...graph.variables import variables_of
from ...graph.wiring import Edge, Op, ancestors
from ...session import run_hook
from ...session.listener import PRIVATE_SESSIONS, fed_tensors
from .saved import Saved, pulled_tensors

v1 = tf.compat.v1
Feeds = Mapping[Any, Any]


def dry_run(observer: Observer, call: StepCall) -> DryRun | None:
    if not (roots := ops_named_by(call.step)):
        if inspect.isroutine(call.step):
            return nullcontext(partial(_refusing_sessions, call))
        return None
    if call.optimizers:
        raise GradsightError("With a train op, optimizer= takes a name, as gs.objectives gives it.")
    return _dry_run(observer, roots, *_feed_and_session(call))


@contextmanager
def _dry_run(
    observer: Observer, roots: Sequence[Op], feeds: Feeds, given: Any
) -> Iterator[Callable[[], object]]:
    graph = roots[0].graph
    with _explained("The feed does not fit the train op's graph"):
        fed = fed_tensors(graph, feeds)
    _require_feeds(roots, fed)
    losses = [loss.op for objective in find_objectives(roots, fed) for loss in objective.losses]
    needed = ancestors([*roots, *losses], fed)
    if isinstance(given, Saved):
        start = given
    else:
        with _source(graph, given, needed, feeds) as source:
            start = Saved.of(source, partial(_read, source, None))
            with _explained("The step's batch could not be had"):
                feeds = {**feeds, **_read(source, feeds, pulled_tensors(needed, fed))}
    with _private_session(graph, start.config, observer.wants_insides()) as session:
        with _explained("The session's state could not be copied"):
            used = set(needed)
            variables = variables_of(graph)
            start.load_into(
                session, (v for v in variables if v.op in used or v.name in start.variables)
            )
            tables = graph.get_collection(v1.GraphKeys.TABLE_INITIALIZERS)
            session.run([op for op in tables if _acts_on(op, used)], feeds)

        def take_step() -> None:
            with _explained("The step failed"):
                session.run(roots, feeds)

        with closing(run_hook.attach(observer, [session])):
            yield take_step


def _refusing_sessions(call: StepCall) -> None:
    """Call the function, but stop it if it runs a session, since that could not be undone."""

    def refuse(*_: Any, **__: Any) -> None:
        raise GradsightError(
            "The function runs a session. Pass the train op itself, with feed_dict= and session=."
        )

    with Patches() as patches:
        patches.wrap(compat.Session, compat.RUN_METHOD, refuse)
        call.call_function()


def _feed_and_session(call: StepCall) -> tuple[Feeds, Any]:
    given = dict(zip(("feed_dict", "session"), call.args, strict=False), **call.kwargs)
    feeds, session = given.pop("feed_dict", None), given.pop("session", None)
    feeds = {} if feeds is None else feeds
    is_session = isinstance(session, compat.Session | compat.MonitoredSession | Saved | None)
    if given or call.args[2:] or not isinstance(feeds, Mapping) or not is_session:
        raise GradsightError(
            "A train op takes feed_dict={placeholder: array} and session=, and no other arguments."
        )
    return feeds, session


def _require_feeds(roots: Sequence[Op], fed: set[Edge]) -> None:
    placeholders = (
        op for op in ancestors(roots, fed) if op.type in ("Placeholder", "PlaceholderV2")
    )
    if missing := [op.name for op in placeholders if op.outputs[0] not in fed]:
        raise GradsightError(
            f"The step needs a value for {listing(missing)}. Add it to feed_dict=."
        )


@contextmanager
def _source(graph: tf.Graph, given: Any, needed: Sequence[Op], feeds: Feeds) -> Iterator[Any]:
    """The session that the variables and the batch come from."""
    default = v1.get_default_session()
    if given is None and (default is None or default.graph is not graph):
        with _fresh_session(graph, set(needed), feeds) as fresh:
            yield fresh
        return
    session = compat.plain_session(given or default)
    if session is None:
        raise GradsightError("The session is closed. Pass an open one, or none to get a fresh one.")
    if session.graph is not graph:
        raise GradsightError("The session runs another graph. Pass one for the train op's graph.")
    yield session


@contextmanager
def _fresh_session(graph: tf.Graph, used: set[Op], feeds: Feeds) -> Iterator[Any]:
    starts = (op for op in graph.get_operations() if op.type == "MakeIterator")
    # An iterator that can be pointed at several datasets gets the first.
    iterators = {op.inputs[1]: op for op in reversed(list(starts)) if _acts_on(op, used)}
    with _private_session(graph, None) as session, ExitStack() as stack:
        with _explained("A fresh session could not be initialised, so pass session="):
            session.run(list(filter(None, (v.initializer() for v in variables_of(graph)))), feeds)
            session.run(graph.get_collection(v1.GraphKeys.TABLE_INITIALIZERS), feeds)
            session.run(list(iterators.values()), feeds)
        coordinator = tf.train.Coordinator()
        stack.callback(coordinator.join)
        stack.callback(coordinator.request_stop)
        for runner in graph.get_collection(v1.GraphKeys.QUEUE_RUNNERS):
            runner.create_threads(session, coordinator, daemon=True, start=True)
        yield session


def _private_session(graph: tf.Graph, like: Any, as_written: bool = False) -> closing[Any]:
    config = v1.ConfigProto()
    if like is not None:
        config.CopyFrom(like)
    config.allow_soft_placement = True  # the graph may name devices of a cluster
    if as_written:  # nothing in a loop is fetched, so nothing there is safe from being fused
        stop_optimizing(config)
    session = v1.Session(graph=graph, config=config)
    PRIVATE_SESSIONS.add(session)
    return closing(session)


def _read(session: Any, feeds: Feeds | None, edges: list[Edge]) -> dict[Edge, Any]:
    return dict(zip(edges, session.run(edges, feeds), strict=True))


def _acts_on(initializer: Op, used: set[Op]) -> bool:
    handles = (edge for edge in initializer.inputs if edge.dtype == tf.resource)
    return any(handle.op in used for handle in handles)


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except GradsightError:
        raise
    except tf.errors.OpError as error:
        raise GradsightError(f"{what}: {_cause(error)}") from error
    except (TypeError, ValueError, KeyError) as error:
        raise GradsightError(f"{what}: {error}") from error


def _cause(error: tf.errors.OpError) -> str:
    """TensorFlow's message without the tracebacks around it, whose lines are indented."""
    lines = (line for line in error.message.splitlines() if line[:1].strip())
    return " ".join(line for line in lines if not line.endswith(":"))
