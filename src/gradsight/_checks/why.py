"""Why a tensor gets no gradient."""

from gradsight._core.findings import Finding
from gradsight._core.ops import OpGraph


def why_no_gradient(ops: OpGraph, tensor: str) -> Finding | None:
    """The break on the way from the tensor to the loss, or None. It needs no values."""
    raise NotImplementedError
