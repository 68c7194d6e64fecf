"""What a backward pass starts from, and the gradient that it brings to each forward value."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from gradsight._capture.op_log import Node, Value
from .. import compat
from ..record.autograd_graph import nodes_of


@dataclass(eq=False)
class EnginePass:
    losses: list[Value]
    scale: float
    is_differentiable: bool  # as for a gradient penalty, where it is part of a forward pass
    is_kept: bool  # autograd keeps the graph for a further pass
    gradients: dict[Value, list[Value]] = field(default_factory=lambda: defaultdict(list))


class Edges:
    """The values that autograd's nodes stand for. The notes live and die with those nodes."""

    def mark(self, tensor: Any, value: Value) -> None:
        if (function := tensor.grad_fn) is not None:
            function.metadata.setdefault(self, {}).setdefault(tensor.output_nr, value)

    def differentiated(self) -> Node | None:
        """The forward op whose gradient autograd is computing now."""
        function = compat.running_node()
        marked = function.metadata.get(self, {}) if function else {}
        return next((value.node for value in marked.values()), None)

    @contextmanager
    def followed(
        self,
        roots: Sequence[Any],
        on_gradient: Callable[[Any, Any], None],
        is_kept: bool,
    ) -> Iterator[None]:
        """Tell `on_gradient` each value, or leaf tensor, with the gradient that arrives at it."""

        def arrive(subjects: dict[int, Any], gradients: Sequence[Any]) -> None:
            for place, subject in subjects.items():
                on_gradient(subject, gradients[place])

        with ExitStack() as undo:
            for function in nodes_of(roots):
                is_leaf = type(function).__name__ == "AccumulateGrad"
                if subjects := {0: function.variable} if is_leaf else function.metadata.get(self):
                    undo.callback(function.register_prehook(partial(arrive, subjects)).remove)
                if not is_kept:
                    undo.callback(function.metadata.pop, self, None)
            yield


def is_made_from(tensor: Any, source: Any) -> bool:
    """Whether autograd has a path between the two."""
    if tensor is source or tensor.grad_fn is None:
        return False
    functions = nodes_of([tensor])
    return any(f is source.grad_fn or getattr(f, "variable", None) is source for f in functions)
