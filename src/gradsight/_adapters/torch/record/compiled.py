"""A call of a compiled module, held so that it can be run again eagerly after its backward pass.

By then the compiled graph has freed its activations, so the two are never in memory together. The
side pass starts from the real call's arguments, and goes back from the gradients of its outputs.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from gradsight._core.errors import GradsightError
from gradsight._core.guard import Guard, as_users_code
from gradsight._core.walk import reachable
from .. import compat
from ..ops.isolation import in_isolation, without_collectives
from ..ops.undo import UndoWrites
from ..tensors import sharding
from ..tensors.values import at_least_float32
from . import autograd_graph, running
from .call_state import CallState
from .forward_log import tensors_in

_SETTINGS = (int, float, str, bytes, type(None), slice, torch.dtype, torch.device, np.number)
_SAMPLE = 4096  # elements of each output, by which the two passes are compared
# How far rounding may take them apart, as a share of an output's norm.
_ROUNDING = {torch.bfloat16: 5e-2, torch.float16: 1e-2}
_FLOAT32, _TENSOR_FLOAT32, _SAME_DRAWS = 1e-4, 1e-2, 1e-5

Edge = tuple[int, int]  # of autograd's graph: a node's number, and one of its outputs


class CompiledCall:
    """Holds no node of autograd's graph, since that graph's hooks hold this object."""

    def __init__(self, name: str, module: Any, args: Any, kwargs: Any, turn: int) -> None:
        self.name, self.module, self.turn = name, compat.unwrapped(module), turn
        self._modules = list(self.module.modules())
        if any(map(compat.is_fully_sharded, self._modules)) or any(
            sharding.is_distributed(x) or compat.is_flattened(x) for x in self.module.parameters()
        ):
            raise GradsightError("its weights are sharded over ranks")
        self.copies: dict[int, Any] = {}  # of the tensors that it was given, by their ids
        self.makers: list[tuple[Any, Any]] = []  # those copies, each with the call that made it
        self._arguments = compat.map_leaves(self._copy, (args, kwargs))
        self._buffers = [
            (held, {key: x if x is None else x.detach().clone() for key, x in held.items()})
            for held in map(compat.buffers_of, self._modules)
            if held
        ]
        self._modes = [each.training for each in self._modules]
        self._state, self._draws = CallState.now(True), (random.getstate(), np.random.get_state())
        self._has_grad = torch.is_grad_enabled()
        self._nodes = range(compat.next_node_number(), 0)  # those that the call made
        self._edges: list[Edge | None] = []  # of its outputs
        self._samples: list[Any] = []
        self._gradients: dict[Edge, Any] = {}  # that come from outside the call

    def _copy(self, given: Any) -> Any:
        if isinstance(given, _SETTINGS):
            return given
        if type(given) not in sharding.PLAIN_TYPES:
            raise GradsightError(f"it is given a {type(given).__name__}, which it might change")
        if id(given) not in self.copies:
            self.copies[id(given)] = given.detach().requires_grad_(given.requires_grad).clone()
        return self.copies[id(given)]

    def end(self, result: Any, guard: Guard) -> None:
        self._nodes = range(self._nodes.start, compat.next_node_number())
        outputs = tensors_in(result)
        self._samples = list(map(_sample, outputs))
        for output in outputs:
            edge = output.grad_fn and (compat.number_of(output.grad_fn), output.output_nr)
            is_new = edge and edge[0] in self._nodes and edge not in self._edges
            self._edges.append(edge if is_new else None)
            if is_new:
                output.register_hook(partial(self._add, guard, edge, 1))
        # After a graph break one output may be computed from another, as a loss is from logits.
        for node in self._own_nodes(outputs):
            for place, edge in _edges_from(node):
                if edge in self._edges:
                    node.register_hook(partial(self._subtract, guard, edge, place))

    def _own_nodes(self, outputs: Sequence[Any]) -> list[Any]:
        def own(nodes: Any) -> list[Any]:
            return [x for x in nodes if x is not None and compat.number_of(x) in self._nodes]

        starts = own(each.grad_fn for each in outputs)
        return reachable(starts, lambda node: own(x for x, _ in node.next_functions))

    def _add(self, guard: Guard, edge: Edge, sign: int, gradient: Any) -> None:
        if gradient is not None and running.backward_pass():
            with guard, compat.without_modes():
                self._gradients[edge] = self._gradients.get(edge, 0) + sign * gradient.detach()

    def _subtract(
        self, guard: Guard, edge: Edge, place: int, gradients: Sequence[Any], _: Any
    ) -> None:
        self._add(guard, edge, -1, gradients[place])

    def has_other_exits(self, edges: Sequence[tuple[int, Edge]]) -> bool:
        """Whether the loss uses a tensor that it did not return, as one kept in an attribute."""
        return any(
            edge[0] in self._nodes and reader not in self._nodes and edge not in self._edges
            for reader, edge in edges
        )

    def run(self, is_differentiated: bool, on_graph: Callable[[list[Any]], None]) -> float:
        """Take the side pass. Returns its outputs' distance from the real ones, 0 if rounding."""
        with self._as_it_was(), torch.set_grad_enabled(self._has_grad):
            args, kwargs = self._arguments
            with as_users_code():
                outputs = tensors_in(self._state.run(compat.call_module, self.module, args, kwargs))
            difference = self._difference(outputs)
            pairs = zip(outputs, self._edges, strict=True)
            ends = {x: self._gradients[edge] for x, edge in pairs if edge in self._gradients}
            if ends and is_differentiated:
                on_graph(roots := list(ends))
                leaves = autograd_graph.leaves(roots)
                with compat.without_hooks_on(leaves):
                    torch.autograd.grad(roots, leaves, list(ends.values()), allow_unused=True)
        return difference

    def _difference(self, outputs: Sequence[Any]) -> float:
        samples = list(map(_sample, outputs))
        if [x.shape for x in samples] != [x.shape for x in self._samples]:
            raise GradsightError("run eagerly, it returns other tensors")
        gaps = [
            float((ours - real).norm() / real.norm().clamp(min=1e-30))
            for ours, real in zip(samples, self._samples, strict=True)
        ]
        dtypes = [*(x.dtype for x in outputs), *(dtype for _, dtype in self._state.autocasts)]
        single = _TENSOR_FLOAT32 if any(x.is_cuda for x in outputs) else _FLOAT32
        rounding = max(_ROUNDING.get(dtype, single) for dtype in (*dtypes, None))
        gap = max(gaps, default=0)
        return gap if gap > (_SAME_DRAWS if self._state.has_drawn_since() else rounding) else 0

    @contextmanager
    def _as_it_was(self) -> Iterator[None]:
        with ExitStack() as afterwards:
            afterwards.enter_context(torch.compiler.set_stance("force_eager"))
            afterwards.callback(CallState.now(True).set_generators)
            afterwards.callback(random.setstate, random.getstate())
            afterwards.callback(np.random.set_state, np.random.get_state())
            random.setstate(self._draws[0])
            np.random.set_state(self._draws[1])
            afterwards.enter_context(in_isolation(self._modules, runs_hooks=False))
            for module, is_training in zip(self._modules, self._modes, strict=True):
                module.training = is_training
            for buffers, earlier in self._buffers:
                afterwards.callback(buffers.update, dict(buffers))
                buffers.update(earlier)
            afterwards.enter_context(afterwards.enter_context(UndoWrites()).following_writes())
            if torch.distributed.is_available() and torch.distributed.is_initialized():
                afterwards.enter_context(compat.OnEachOp(without_collectives))
            yield


def edges_behind(roots: list[Any]) -> list[tuple[int, Edge]]:
    """Each edge of a backward pass, with the number of the node that reads it, or -1."""
    first = [(-1, (compat.number_of(x.grad_fn), x.output_nr)) for x in roots if x.grad_fn]
    nodes = autograd_graph.nodes_of(roots)
    return first + [(compat.number_of(x), edge) for x in nodes for _, edge in _edges_from(x)]


def _edges_from(node: Any) -> Iterator[tuple[int, Edge]]:
    for place, (source, output) in enumerate(node.next_functions):
        if source is not None:
            yield place, (compat.number_of(source), output)


def _sample(output: Any) -> Any:
    if not output.is_floating_point() or output.layout != torch.strided:
        return torch.zeros(0)
    flat = output.detach().reshape(-1)
    return at_least_float32(flat[:: len(flat) // _SAMPLE | 1]).nan_to_num(0, 0, 0)
