"""Every private TensorFlow name that is used on single ops."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf.config_pb2 import CallableOptions
from tensorflow.python.framework import kernels, op_def_library, op_def_registry
from tensorflow.python.ops import control_flow_util

op_definition = op_def_registry.get
registered_kernels = kernels.get_registered_kernels_for_op
_make_callable = tf.compat.v1.Session._make_callable_from_options
_attr_value = op_def_library.value_to_attr_value


def attr_values(op_type: str, attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Attributes as a NodeDef holds them, from those of an eager op or of `op.get_attr`."""
    return {
        formal.name: _attr_value(attributes[formal.name], formal.type, formal.name)
        for formal in op_definition(op_type).attr
        if attributes.get(formal.name) is not None
    }


def runner(
    session: Any, feeds: Sequence[str], fetches: Sequence[str], targets: Sequence[str] = ()
) -> Callable[..., list[Any]]:
    """A function from the feeds' values to the fetches', which goes around `Session.run`."""
    options = CallableOptions(feed=feeds, fetch=fetches, target=targets)
    run: Callable[..., list[Any]] = _make_callable(session, options)
    return run


def stop_optimizing(config: Any) -> Any:
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
    return config


def is_tracing_for_xla() -> bool:
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    return graph is not None and control_flow_util.GraphOrParentsInXlaContext(graph)
