"""`gs.gradients` and `gs.why_none`."""

from typing import Any

from gradsight._adapters import registry
from gradsight._core.adapter import DryRuns, ReadsGraphs
from gradsight._core.errors import GradsightError
from gradsight._core.findings import Finding
from gradsight._recording.collector import Collector
from gradsight._rules.evidence.step.breaks import why_no_gradient


def why_none(loss: Any, x: Any) -> Finding | None:
    """Say why `x` gets no gradient, or return None if it gets one. Not for JAX.

    Args:
        loss: A graph's tensor, or a function that computes the loss and takes no arguments.
        x: A variable or a tensor.

    >>> print(gs.why_none(lambda: model(x).round().sum(), model[0].weight).message)
    '0.weight' gets no gradient: the way to the loss leads through 'round' ...
    """
    for adapter in registry.offering(DryRuns):
        if traced := adapter.trace(Collector(ops=True), loss, x):
            return why_no_gradient(*traced, in_function=callable(loss))
    raise registry.refusal(
        "why_none takes a graph's tensor or a function that computes the loss, and then a variable "
        f"or a tensor. It got a {type(loss).__name__} and a {type(x).__name__}. For eager code, "
        "write gs.why_none(lambda: loss_of(batch), x)."
    )


def gradients(loss: Any, tensors: Any) -> list[Any]:
    """As `tf.gradients`, but a gather or slice of a variable gets its part of that gradient.

    A tensor with no path to the loss raises, with the cause.

    >>> import tensorflow as tf
    >>> with tf.Graph().as_default(), tf.compat.v1.Session() as session:
    ...     table = tf.Variable([[1.0], [2.0], [3.0]])
    ...     [gradient] = gs.gradients(tf.reduce_sum(table**2), [table[1:]])
    ...     session.run(table.initializer)
    ...     session.run(gradient).tolist()
    [[4.0], [6.0]]
    """
    tensors = list(tensors) if isinstance(tensors, list | tuple) else [tensors]
    if not (adapters := registry.offering(ReadsGraphs)):
        raise registry.refusal("gs.gradients is for a TensorFlow graph. Use gs.snapshot elsewhere.")
    found = adapters[0].gradients(loss, tensors)
    for tensor, gradient in zip(tensors, found, strict=True):
        if gradient is None:
            cause = why_none(loss, tensor)
            raise GradsightError(str(cause or f"{tensor.name!r} gets no gradient."))
    return found
