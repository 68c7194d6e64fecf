"""The state of each recurrent cell at each time step, and the gradient that reaches it."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from gradsight._capture.assembler import StepAssembler
from gradsight._core.facts import LayerFacts
from gradsight._core.tensors import Tensor
from ..graph import compat
from ..graph.objectives import GraphObjective
from ..graph.variables import variable_behind
from ..graph.wiring import Edge, Op, Results, enclosed, sources
from ..session.fetching import RunAnatomy
from . import graph_loop
from .graph_cells import CellCall, cell_calls

_BACKWARDS = re.compile(r"(^|/)bw/bw(_\d+)?/")  # the scope that bidirectional networks make


@dataclass(frozen=True)
class Unrolled:
    """One state of a cell that has ops of its own for each time step."""

    name: str
    states: list[Edge]
    gradients: list[list[Edge]]  # the terms of each step's

    def edges(self) -> list[Edge]:
        return [*self.states, *(edge for terms in self.gradients for edge in terms)]

    def tensors(self, results: Results, scale: float) -> Iterator[Tensor]:
        states = np.stack([results[edge] for edge in self.states], axis=1)
        zero = np.zeros_like(states[:, 0])
        steps = [sum((results[edge] for edge in terms), zero) for terms in self.gradients]
        yield Tensor(self.name, "state", states)
        yield Tensor(self.name, "state_grad", np.stack(steps, axis=1), scale=scale)


@dataclass(frozen=True)
class Looped:
    """One state of a cell in a loop. Tensors are (time, batch, units), the last computed first."""

    name: str
    products: list[list[Edge]]
    gradient: Edge
    lengths: Edge | None
    backwards: bool

    def edges(self) -> list[Edge]:
        factors = (edge for product in self.products for edge in product)
        return [self.gradient, *factors, *([] if self.lengths is None else [self.lengths])]

    def tensors(self, results: Results, scale: float) -> Iterator[Tensor]:
        gradient = results[self.gradient]
        with np.errstate(invalid="ignore", over="ignore"):
            terms = [np.prod([results[e] for e in factors], axis=0) for factors in self.products]
            state = np.sum(terms, axis=0)
        steps, batch = gradient.shape[:2]
        lengths = np.full(batch, steps) if self.lengths is None else results[self.lengths]
        time, lengths = np.arange(steps), np.minimum(lengths, steps)[:, None]
        mask = time < lengths
        computed = np.where(mask & self.backwards, lengths - 1 - time, time)
        order = steps - 1 - computed, np.arange(batch)[:, None]
        padding = None if self.lengths is None else mask
        yield Tensor(self.name, "state", state[order], mask=padding)
        yield Tensor(self.name, "state_grad", gradient[order], scale=scale, mask=padding)


class Recurrence:
    """The recurrent cells of one objective."""

    def __init__(self, objective: GraphObjective, run: RunAnatomy, steps: StepAssembler) -> None:
        self._objective, self._run, observer = objective, run, steps.observer
        self.profiles: list[Unrolled | Looped] = []
        self.gates: dict[str, tuple[str, ...]] = {}
        self.layers: dict[str, str] = {}  # the cell of each weight
        self.missed: list[str] = []
        self._scopes: dict[str, str] = {}  # the loop of each cell
        for name, calls in self._find_calls().items():
            first, loop = calls[0]
            backwards = bool(_BACKWARDS.search((loop or first.product).name))
            self.gates |= first.gates
            self.layers |= dict.fromkeys(first.gates, name)
            wanted = [s for s in first.states or [name] if observer.wants_name(s)]
            found = None
            with observer.guard(f"finding the state of {name!r}"):
                if wanted and all(call.states for call, _ in calls):
                    found = self._profiles(calls, wanted, backwards)
            self.profiles += found or ()
            if wanted and not found:
                self.missed.append(name)
            for state in first.states or [name]:
                steps.describe(state, LayerFacts(first.type, "recurrent", backwards=backwards))

    def covers(self, name: str) -> bool:
        """Whether a tensor of this name lies in a loop that the profiles stand for."""
        return name.startswith(tuple(self._scopes.values()))

    def _find_calls(self) -> dict[str, list[tuple[CellCall, Op | None]]]:
        """Each cell's calls in forward order, with the functional loop that each is in."""
        order = {edge.op: position for position, edge in enumerate(self._objective.forward)}
        found: list[tuple[CellCall, Op | None]] = [
            (call, None)
            for variable in self._objective.variables
            for call in cell_calls(variable, variable.handle)
            if call.product in order
        ]
        for loop in (op for op in order if op.type.endswith("While")):
            for given, inner in zip(loop.inputs, compat.loop_body(loop).inputs, strict=True):
                if variable := variable_behind(given):
                    found += [(call, loop) for call in cell_calls(variable, inner)]
        calls = defaultdict(list)
        for call, loop in sorted(found, key=lambda pair: order[pair[1] or pair[0].product]):
            calls[call.name].append((call, loop))
        return calls

    def _profiles(
        self, calls: list[tuple[CellCall, Op | None]], names: list[str], backwards: bool
    ) -> list[Any] | None:
        products = [call.product for call, _ in calls]
        if not any(loop for _, loop in calls) and not enclosed(products):
            return None if backwards else self._unrolled([call for call, _ in calls], names)
        return self._looped(*calls[0], names, backwards) if len(calls) == 1 else None

    def _unrolled(self, calls: list[CellCall], names: list[str]) -> list[Unrolled] | None:
        for earlier, later in pairwise(calls):
            if earlier.states[earlier.name] not in set(sources([later.product.inputs[0]])):
                return None  # several sequences share the cell
        profiles = []
        for name in names:
            states = [call.states[name] for call in calls]
            gradients = [self._objective.gradient(state) for state in states]
            if any(g is None or any(term.rows is not None for term in g) for g in gradients):
                return None
            terms = [[term.values for term in gradient or ()] for gradient in gradients]
            profiles.append(Unrolled(name, states, terms))
        edges = {edge for profile in profiles for edge in profile.edges()}
        return profiles if self._run.fetchable(edges) == edges else None

    def _looped(
        self, call: CellCall, loop: Op | None, names: list[str], backwards: bool
    ) -> list[Looped] | None:
        outer = loop or call.product
        scope = f"{outer.name}/".rpartition("while/")[0]
        siblings = {op.name.removeprefix(scope): op for op in self._objective.executed}
        passes = [backward for backward in self._objective.passes if outer in backward.steps]
        # Only dynamic_rnn starts a loop from a constant called "time".
        if len(passes) != 1 or "time" not in siblings or enclosed([siblings["time"]]):
            return None
        steps, reverse = passes[0].ops, None
        if loop is not None:
            reverse = next(op for op in passes[0].steps[loop] if op.type.endswith("While"))
            steps = compat.loop_body(reverse).get_operations()
        by_state = {
            name: found
            for name in names
            if (found := graph_loop.state_slots(call.states[name].op, steps))
        }
        slots = list(dict.fromkeys(slot for found in by_state.values() for slot in found.slots))
        if len(by_state) < len(names) or not (loop or compat.loop_context(slots[0][0])):
            return None
        stacks = graph_loop.collect(slots, reverse)
        lengths = siblings["CheckSeqLen"].outputs[0] if "CheckSeqLen" in siblings else None
        self._scopes[call.name] = f"{scope}while/"
        return [
            Looped(
                name,
                [[stacks[slot] for slot in factors] for factors in found.products],
                stacks[found.gradient],
                lengths,
                backwards,
            )
            for name, found in by_state.items()
        ]
