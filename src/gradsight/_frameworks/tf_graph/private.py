"""Every private TensorFlow name that this adapter uses."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from gradsight._core.errors import GradsightError

try:
    from tensorflow.python.client.session import BaseSession, _FetchMapper
    from tensorflow.python.training.monitored_session import _MonitoredSession

    BaseSession._run, tf.Graph._get_function  # noqa: B018
except (ImportError, AttributeError) as error:
    raise GradsightError(
        f"Sessions of TensorFlow {tf.__version__} cannot be watched ({error}). "
        "Install a version from 2.18 to 2.22."
    ) from error

Session: Any = BaseSession
MonitoredSession: Any = _MonitoredSession

# Below `run`, so that a bound `session.run` that was put aside earlier comes this way too.
RUN_METHOD = "_run"
Run = Callable[[Any, Any, Any, Any, Any, Any], Any]  # session, handle, fetches, feeds, 2 options

GRADIENT_OVERRIDE = "_gradient_op_type"


def fetched_elements(graph: tf.Graph, fetches: Any) -> list[Any]:
    """The ops and tensors that a session would take the fetches to mean."""
    with graph.as_default():
        return list(_FetchMapper.for_fetch(fetches).unique_fetches())


def function_definition(graph: tf.Graph, name: str) -> Any:
    return graph._get_function(name).cached_definition
