"""What to fetch to have a step op by op, and how the results become an `OpGraph`."""

from collections.abc import Mapping
from functools import cached_property, partial

import numpy as np

from gradsight._core import ops as neutral
from gradsight._core.observer import StepCall
from gradsight._core.tensors import Array
from ...graph.gradients import Term, edges_of
from ...graph.objectives import GraphObjective, find_objectives
from ...graph.variables import RESTRICTING, objects_for, trainable_variables
from ...graph.wiring import Edge, Results, has_value, sources
from ...session.fetching import RunAnatomy
from ..float64.step import of_graph
from .insides import Insides
from .listing import Listing, name_of
from .saved import Saved, pulled_tensors

Terms = tuple[Term, ...]


class OpCapture:
    """The fetches for one objective's ops. Serves every run with the same fetches and feeds."""

    def __init__(self, objective: GraphObjective, run: RunAnatomy) -> None:
        self._objective, self._run = objective, run
        graph = objective.variables[0].op.graph
        self._weights = objects_for(graph, [*trainable_variables(graph), *objective.variables])
        everyone = find_objectives(graph.get_operations())
        others = (other for other in everyone if other.identity.isdisjoint(objective.identity))
        self._held_elsewhere = {variable for other in others for variable in other.variables}
        losses = objective.differentiated
        # With grad_ys, no tensors add up to what was differentiated.
        self._losses = [] if any(backward.is_weighted for backward in objective.passes) else losses
        self._gradients = self._find_gradients()
        weights = {variable.op for variable in self._weights}
        ends = [*losses, *edges_of(*self._gradients.values())]
        ends += [variable.handle for variable in self._weights]
        needed = [*run.roots, *(edge.op for edge in ends if edge not in run.fed)]
        self._listing = Listing(needed, losses, weights, run.fed)
        outputs = (edge for op in self._listing.order for edge in op.outputs)
        self._kept = self._trustworthy([edge for edge in outputs if has_value(edge)])
        self.fetches = run.schedule(self._kept)

    @cached_property
    def insides(self) -> Insides:
        return Insides(self._listing)

    def op_graph(self, results: Results, start: Saved) -> neutral.OpGraph:
        values = self._values(results, start)
        specs = {
            name: spec._replace(shape=values[name].shape) if name in values else spec
            for name, spec in self._listing.specs.items()
        }
        gradients = {
            name_of(edge): _named(terms)
            for edge, terms in self._gradients.items()
            if name_of(edge) in specs and _fit(_named(terms), specs[name_of(edge)], values)
        }
        scaling = self._objective.scaling
        return neutral.OpGraph(
            self._listing.ops,
            specs,
            [name_of(loss) for loss in self._losses],
            self._describe_weights(),
            self._listing.passes,
            partial(of_graph, start.graph, start.variables),
            values,
            gradients,
            loss_scale=float(results[scaling[1]]) if scaling else 1.0,
            arguments=self._arguments(values),
        )

    def again(self, ops: neutral.OpGraph, start: Saved) -> StepCall:
        """The same step: from the same weights, on the same batch."""
        given = [*self._run.fed, *pulled_tensors(self._listing.order, self._run.fed)]
        feeds = {edge: ops.values[name_of(edge)] for edge in given if name_of(edge) in ops.values}
        return StepCall(list(self._run.roots), kwargs={"feed_dict": feeds, "session": start})

    def _find_gradients(self) -> dict[Edge, Terms]:
        objective = self._objective
        found = {edge: objective.gradient(edge) for edge in objective.forward}
        if objective.passes:
            found |= {v.handle: objective.weight_gradient(v) for v in objective.variables}
        known = {edge: terms for edge, terms in found.items() if terms}
        usable = self._run.usable(edges_of(*known.values()))
        return {edge: terms for edge, terms in known.items() if usable.issuperset(edges_of(terms))}

    def _trustworthy(self, edges: list[Edge]) -> list[Edge]:
        """The fetchable tensors, less views of a ref variable that might show it updated."""
        run = self._run
        fetchable = run.fetchable(edges)
        return [
            edge
            for edge in edges
            if edge in fetchable
            and (edge in run.fed or not run.is_view(edge) or run.can_precede(edge))
        ]

    def _values(self, results: Results, start: Saved) -> dict[str, Array]:
        values = {name_of(edge): np.asarray(results[edge]) for edge in self._kept}
        # A fed array comes back as the user's own, which they may fill again.
        for name in values.keys() & map(name_of, self._run.fed):
            values[name] = values[name].copy()
        values |= start.variables
        return {name: values[name] for name in self._listing.specs if name in values}

    def _describe_weights(self) -> dict[str, neutral.Weight]:
        applied = {x.name: _named(y) for x, y in self._objective.applied_gradients().items()}
        held = set(self._objective.variables)
        return {
            variable.name: neutral.Weight(
                its_object,
                is_held=variable in held,
                is_held_elsewhere=variable in self._held_elsewhere,
                is_restricted=variable in self._objective.restricted,
                applied=applied.get(variable.name, ()),
            )
            for variable, its_object in self._weights.items()
        }

    def _arguments(self, values: Mapping[str, Array]) -> dict[str, list[str]]:
        """The fed arrays. A scalar is a setting, such as a learning rate."""
        fed = self._run.fed
        # What leads to another fed tensor only seems to be unused.
        overridden = set(sources(source for edge in fed for source in edge.op.inputs))
        # So does what only tells `restrict` which elements to train.
        restricting = (op for op in self._objective.executed if RESTRICTING in op.name)
        choosing = set(sources(edge for op in restricting for edge in op.inputs))
        choosing -= set(sources(self._objective.losses))
        names = {name_of(edge) for edge in fed if edge not in overridden and edge not in choosing}
        return {name: [name] for name, value in values.items() if name in names and value.ndim}


def _named(terms: Terms) -> tuple[neutral.Term, ...]:
    return tuple(
        neutral.Term(name_of(term.values), None if term.rows is None else name_of(term.rows))
        for term in terms
    )


def _fit(terms: tuple[neutral.Term, ...], spec: neutral.Spec, values: Mapping[str, Array]) -> bool:
    """Whether the terms were had, and are shaped as this tensor's gradient must be."""
    if not all(name in values for name in neutral.tensors_of(terms)):
        return False
    return all(term.rows or values[term.values].shape == spec.shape for term in terms)
