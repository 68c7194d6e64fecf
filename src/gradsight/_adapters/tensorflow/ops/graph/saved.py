"""A session's state, copied out of it and into another."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import tensorflow as tf

from gradsight._core.errors import GradsightError, listing
from gradsight._core.tensors import Array
from ...compat import runner
from ...graph import compat
from ...graph.variables import Variable, variables_of
from ...graph.wiring import Edge, Op, enclosed, is_fetched_as_array, origin
from ..roles import role_of

_UNINITIALISED = (tf.errors.FailedPreconditionError, tf.errors.NotFoundError)


@dataclass(frozen=True)
class Saved:
    """Stands in for a session as the start of a dry run, and outlives it."""

    graph: tf.Graph
    config: Any
    variables: Mapping[str, Array]  # all that are initialised

    @classmethod
    def of(cls, session: Any, read: Callable[[list[Edge]], Mapping[Edge, Array]]) -> Self:
        readers = {variable.reader(): variable.name for variable in variables_of(session.graph)}
        edges = [edge for edge in readers if edge is not None and is_fetched_as_array(edge)]
        values: dict[Edge, Array] = {}
        try:
            values |= read(edges)
        except _UNINITIALISED:
            for edge in edges:
                with suppress(*_UNINITIALISED):
                    values |= read([edge])
        named = {readers[edge]: np.asarray(value) for edge, value in values.items()}
        return cls(session.graph, compat.session_config(session), named)

    def load_into(self, session: Any, variables: Iterable[Variable]) -> None:
        """Set variables by feeding their initializers, which adds no op to the graph."""
        variables = list(variables)
        if unset := [v.name for v in variables if v.name not in self.variables]:
            raise GradsightError(
                f"The session has not initialised {listing(unset)}. Run the initializers first, "
                "or pass no session and have no default one, to get a fresh one."
            )
        sharers = defaultdict(list)
        for variable in variables:
            if (initializer := variable.initializer()) is None:
                raise GradsightError(f"{variable.name!r} cannot be copied: it has no initializer.")
            sharers[initializer.inputs[1]].append((initializer, self.variables[variable.name]))
        # Variables that start from one tensor have to take turns.
        while turn := {start: waiting.pop() for start, waiting in sharers.items() if waiting}:
            # `Session.run` refuses to feed a constant whose value Python has looked at.
            run = runner(session, [x.name for x in turn], [], [op.name for op, _ in turn.values()])
            run(*(np.array(value) for _, value in turn.values()))


def pulled_tensors(ops: Iterable[Op], fed: Container[Edge]) -> list[Edge]:
    """What these ops take from state that cannot be copied: iterators, queues, mutable tables."""
    taken = dict.fromkeys(e for op in ops for e in op.inputs if e not in fed and _pulls(e.op))
    hidden = enclosed(edge.op for edge in taken)
    return [edge for edge in taken if edge.op not in hidden and is_fetched_as_array(edge)]


def _pulls(op: Op) -> bool:
    if op.type.startswith("LookupTableFind"):
        return "Mutable" in origin(op.inputs[0]).op.type
    if role_of(op.type) == "input":
        return not op.type.startswith("Placeholder")
    return op.type.startswith(("ReaderRead", "Unstage"))
