"""What to fetch for one objective's step, and how the results become named tensors."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from gradsight._capture.assembler import StepAssembler
from gradsight._capture.events import NamedWeight, WeightUpdate
from gradsight._core.errors import listing
from gradsight._core.tensors import (
    INPUT,
    TARGET,
    Array,
    Change,
    Sparse,
    Tensor,
    Values,
    as_real,
    dense,
    total,
)
from gradsight._stats.kernels import sum_of_squares
from ..graph.gradients import Gradient, Term, edges_of
from ..graph.objectives import GraphObjective
from ..graph.variables import Variable
from ..graph.wiring import Edge, Results, ancestors, constant, enclosed, origin
from ..ops.graph.saved import pulled_tensors
from ..ops.roles import role_of
from ..rnn.graph_states import Recurrence
from ..shapes import full_shape
from .activations import Activations
from .fetching import Fetches, RunAnatomy

_MOST_STATE = 2**28  # bytes of weights, which are fetched before each step
_ROUNDING = 1e-5


@dataclass(frozen=True)
class _Probe:
    """A tensor to record, with the terms of its gradient."""

    name: str
    value: Edge
    gradient: tuple[Term, ...]
    feature_axis: int = -1

    def edges(self) -> list[Edge]:
        return [self.value, *edges_of(self.gradient)]


class StepPlan:
    """The fetches of a step: `full` for a recorded one, and `light` for any other."""

    def __init__(self, objective: GraphObjective, run: RunAnatomy, steps: StepAssembler) -> None:
        self.objective = objective
        self.run = run
        self._steps, self._observer = steps, steps.observer
        self._missed: dict[str, list[str]] = {}
        self._scale = [objective.scaling[1]] if objective.scaling else []
        self._constants: dict[str, float] = {}
        self._scalars = self._find_scalars()
        self._recurrence = Recurrence(objective, run, steps)
        for name in self._recurrence.missed:
            self._miss(_NO_PROFILE, name)
        self._named: dict[str, NamedWeight] = {}
        self._found = Activations(objective, run.fed)
        self._activations = self._find_activations()
        self._weights = self._find_weights()
        recorded = self._fetches_to_record()
        self._gradients = self._find_gradients()
        self._applied = self._find_applied()
        self.state, self.drawn = self._find_state() if self._observer.wants_incidents else ({}, [])
        self.light = self._fetches_for_every_step()
        self.full = recorded + self.light
        if run.draws_in_functions():  # every step must then run with the same fetches
            self.light = Fetches(self.light.before, self.full.pinned, self.full.during)

    def _fetches_to_record(self) -> Fetches:
        scalars = [edge for edges in self._scalars.values() for edge in edges]
        gradients = [edge for probe in self._weights for edge in edges_of(probe.gradient)]
        activations = [edge for probe in self._activations for edge in probe.edges()]
        states = [edge for profile in self._recurrence.profiles for edge in profile.edges()]
        fetches = self.run.schedule([*scalars, *self._scale, *gradients, *activations, *states])
        fetches.after = [probe.value for probe in self._weights]
        fetches.before += fetches.after
        return fetches

    def _fetches_for_every_step(self) -> Fetches:
        """The scalars, the gradients for their norm, and what a replay needs."""
        scalars = [edge for edges in self._scalars.values() for edge in edges]
        others = edges_of(*self._gradients.values(), *self._applied.values())
        if others or self.drawn:
            others += [*self._scale, *self.drawn]
        return self.run.schedule([*scalars, *others]) + Fetches(before=list(self.state))

    def gaps(self) -> str | None:
        """A message on what cannot be recorded, if anything."""
        missed = dict(self._missed)
        if self._observer.wants_insides():  # then they are among the step's ops
            missed.pop(_ENCLOSED, None)
        return " ".join(text.format(listing(names)) for text, names in missed.items()) or None

    def scalars(self, results: Results) -> dict[str, float]:
        scalars = self._constants | {
            name: sum(float(np.sum(results[edge], dtype=np.float64)) for edge in edges)
            for name, edges in self._scalars.items()
        }
        if self._gradients:
            with self._observer.guard("taking the gradient's norm"):
                scale = self._loss_scale(results)
                norm = scalars["grad_norm"] = self._norm(self._gradients, results) / scale
                factor = self._norm(self._applied, results) / norm if self._applied and norm else 1
                if factor < 1 - _ROUNDING:
                    scalars["clip_factor"] = factor
        return scalars

    def _norm(self, gradients: Mapping[Variable, tuple[Term, ...]], results: Results) -> float:
        squares = 0.0
        for variable, terms in gradients.items():
            probe = _Probe(variable.name, variable.handle, terms)
            if (values := self._gradient(probe, full_shape(variable), results)) is not None:
                held = values.values if isinstance(values, Sparse) else values
                squares += sum_of_squares(dense(as_real(held)).ravel())
        return math.sqrt(squares)

    def _find_gradients(self) -> dict[Variable, tuple[Term, ...]]:
        """The gradients of all the weights, or of none. They are fetched at every step."""
        variables = self.objective.variables
        if not (self.objective.passes and all(v.shape.is_fully_defined() for v in variables)):
            return {}
        found = {variable: self.objective.weight_gradient(variable) for variable in variables}
        known = {variable: terms for variable, terms in found.items() if terms is not None}
        edges = edges_of(*known.values())
        return known if len(known) == len(found) and self.run.usable(edges) == set(edges) else {}

    def _find_applied(self) -> dict[Variable, tuple[Term, ...]]:
        """The gradients as the optimizer gets them, if the graph changes them on the way."""
        found = self.objective.applied_gradients()
        edges = edges_of(*found.values())
        is_known = found.keys() == self._gradients.keys() and self.run.usable(edges) == set(edges)
        own = set(map(origin, edges_of(*self._gradients.values())))
        return found if is_known and not own.issuperset(map(origin, edges)) else {}

    def _find_state(self) -> tuple[dict[Edge, str], list[Edge]]:
        """What a replay needs: each weight's reader and name, and what the step pulls or draws."""
        variables, fed = self.objective.variables, self.run.fed
        readers = {variable.reader(): variable.name for variable in variables}
        sizes = (variable.shape.num_elements() or 0 for variable in variables)
        ops = ancestors((loss.op for loss in self.objective.losses), fed)
        draws = (op.outputs[0] for op in ops if role_of(op.type) == "random")
        drawn = self.run.fetchable([*pulled_tensors(ops, fed), *draws]) - fed
        drawn = {edge for edge in drawn if edge.graph.is_feedable(edge)}
        is_kept = None not in readers and 4 * sum(sizes) <= _MOST_STATE
        return readers if is_kept else {}, list(drawn)

    def batch(self, values: Mapping[Edge, Array]) -> dict[str, Array]:
        """The inputs and targets among what was fed and pulled, by their names."""
        arrays = {edge: np.array(x) for edge, x in values.items() if np.ndim(x)}
        data = [edge for edge in arrays if role_of(edge.op.type) != "random"]
        batch: dict[str, Array] = {}
        for end, edges in self._found.ends_among(data).items():
            for edge in edges:
                part = "" if len(edges) == 1 else f":{edge.op.name}:{edge.value_index}"
                batch[end + part] = arrays[edge]
        return dict(sorted(batch.items()))

    def activations(self, results: Results) -> Iterator[Tensor]:
        scale = self._loss_scale(results)
        for probe in self._activations:
            value = np.asarray(results[probe.value])
            yield Tensor(probe.name, "activation", as_real(value), probe.feature_axis)
            if (gradient := self._gradient(probe, value.shape, results)) is not None:
                gradient = as_real(gradient)
                yield Tensor(probe.name, "activation_grad", gradient, probe.feature_axis, scale)
        for profile in self._recurrence.profiles:
            yield from profile.tensors(results, scale)

    def weight_updates(
        self, results: Results, before: Results, after: Results
    ) -> Iterator[WeightUpdate]:
        for probe in self._weights:
            change = Change(np.asarray(before[probe.value]), np.asarray(after[probe.value]))
            gradient = self._gradient(probe, change.shape, results)
            weight, scale = self._named[probe.name], self._loss_scale(results)
            yield WeightUpdate(weight, change.before, change, gradient, scale)

    def _loss_scale(self, results: Results) -> float:
        return float(results[self._scale[0]]) if self._scale else 1.0

    def _gradient(self, probe: _Probe, shape: tuple[int, ...], results: Results) -> Values | None:
        parts: list[Values] = []
        for term in probe.gradient:
            values = np.asarray(results[term.values])
            if term.rows is not None:
                rows = np.reshape(results[term.rows], (-1, 1))
                parts.append(Sparse.summed(rows, values.reshape(len(rows), *shape[1:]), shape))
            elif values.shape == shape:
                parts.append(values)
            else:
                self._observer.warn(f"shape of {probe.name}", _UNTRACED.format(repr(probe.name)))
                return None
        return reduce(total, parts) if parts else None

    def _find_scalars(self) -> dict[str, list[Edge]]:
        objective, scalars = self.objective, {}
        losses, rate = objective.losses, objective.learning_rate
        if not losses:
            self._miss(_NO_PASS, objective.optimizer)
        elif any(backward.is_weighted for backward in objective.passes):
            self._miss(_WEIGHTED, objective.optimizer)
        elif self.run.fetchable(losses) == set(losses):
            scalars["loss"] = losses
        else:
            self._miss(_NOT_RUN, "loss")
        if rate is not None and rate not in self.run.fed and (value := constant(rate)) is not None:
            self._constants["learning_rate"] = value  # one fetch less at every step
        elif rate is not None and self.run.fetchable([rate]):
            scalars["learning_rate"] = [rate]
        return scalars

    def _find_weights(self) -> list[_Probe]:
        variables = self.objective.variables
        wanted = [v for v in variables if self._steps.wants_weight(self._named[v.name])]
        gradients = {v.name: self.objective.weight_gradient(v) for v in wanted}
        usable = self._usable(gradients) if self.objective.passes else {}
        probes = []
        for variable in wanted:
            if (reader := variable.reader()) is None:
                self._miss(_NOT_RUN, variable.name)
            else:
                probes.append(_Probe(variable.name, reader, usable.get(variable.name, ())))
        return probes

    def _find_activations(self) -> list[_Probe]:
        found, wants = self._found, self._observer.wants_name
        names = {e: name for e, name in (found.names | found.optional).items() if wants(name)}
        fetchable, hidden = self.run.fetchable(names), enclosed(edge.op for edge in names)
        for edge, name in names.items():
            if edge.op in hidden:
                if edge.name in found.tapped or not self._recurrence.covers(edge.name):
                    self._miss(_ENCLOSED, name)
            elif edge not in fetchable and edge not in found.optional:
                self._miss(_NOT_RUN, name)
        for op in found.calls:
            if wants(f"{op.name}/*") and not self._recurrence.covers(f"{op.name}/"):
                self._miss(_ENCLOSED, f"{op.name}/*")
        names = {edge: name for edge, name in names.items() if edge in fetchable}
        for name, facts in found.facts(names):
            self._steps.describe(name, facts)
        for name, facts in found.weight_facts(names):
            if cell := self._recurrence.layers.get(name):
                facts = replace(facts, layer=cell, unit_axis=-1)
            self._named[name] = NamedWeight(name, facts, self._recurrence.gates.get(name, ()))
        inner = {edge: name for edge, name in names.items() if name not in (INPUT, TARGET)}
        usable = self._usable({name: self.objective.gradient(e) for e, name in inner.items()})
        return [
            _Probe(name, edge, usable.get(name, ()), found.feature_axis(edge))
            for edge, name in names.items()
        ]

    def _usable(self, gradients: Mapping[str, Gradient]) -> dict[str, tuple[Term, ...]]:
        fetchable = self.run.usable(edges_of(*filter(None, gradients.values())))
        usable = {}
        for name, gradient in gradients.items():
            if gradient is not None and fetchable.issuperset(edges_of(gradient)):
                usable[name] = gradient
            else:
                self._miss(_UNTRACED, name)
        return usable

    def _miss(self, text: str, name: str) -> None:
        self._missed.setdefault(text, []).append(name)


_ENCLOSED = (
    "A session cannot fetch from inside a loop, branch or function, so {} are not recorded. "
    "Return a tensor from there to see it, or leave them out with exclude=."
)
_NO_PROFILE = (
    "No state is recorded through time for {}. Use the cell in one dynamic_rnn, or in a static_rnn "
    "without sequence_length, with tanh, sigmoid or relu and no projection or clipping. "
    "Or leave it out with exclude=."
)
_NOT_RUN = (
    "Not recorded, because fetching would need another feed or run an op with side effects: {}. "
    "Fetch the loss in the same run as the train op."
)
_UNTRACED = (
    "No gradient is recorded for {}, since this run has no tensor that is surely it. "
    "Pass it through tf.reshape(x, tf.shape(x)), or leave it out with exclude=."
)
_NO_PASS = (
    "Only weights and updates are recorded for {}, since no loss could be traced from its train "
    "op. Build the gradients with minimize or tf.gradients, and apply them in the same run."
)
_WEIGHTED = (
    "No loss is recorded for {}, whose gradients start from grad_ys. "
    "Differentiate the weighted sum itself."
)
