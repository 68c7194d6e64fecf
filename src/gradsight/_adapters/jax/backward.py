"""The events of one differentiation, as a backward pass under the user's names."""

import math
from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gradsight._adapters.vocabulary import weight_purpose
from gradsight._capture.assembler import StepAssembler
from gradsight._capture.events import (
    Axes,
    BackwardPass,
    ForwardPass,
    LayerCall,
    NamedWeight,
    target_name,
)
from gradsight._core.facts import LayerFacts, LossFacts, WeightFacts
from gradsight._core.tensors import TARGET, Array
from .device import values_of
from .harvest import Event, sampled
from .marks import CallNote, PartNote, Root, TreeNote


def read_numbers(note: TreeNote, numbers: Array) -> tuple[float, bool, dict[int, Array]]:
    """A gradient's norm, whether it has one for each example, and its samples."""
    samples, start = {}, 2
    for place, stride in sampled(note.shapes):
        length = len(range(0, math.prod(note.shapes[place]), stride))
        samples[place], start = numbers[start : start + length], start + length
    return float(numbers[0]), bool(numbers[1]), samples


class Differentiation:
    """One call of `jax.grad`. Its loss, norm and gradients are known once it has ended."""

    def __init__(self, begin: Event, is_recorded: bool, origin: Any) -> None:
        self.note: TreeNote = begin.note
        self.weights, self.is_recorded, self.origin = begin.tensors, is_recorded, origin
        self.events: list[Event] = []  # of its layers, until it ends
        self.roots: dict[str, Root] = {}
        self._waiting: list[tuple[LayerCall, Any, str]] = []

    def end(self, end: Event, steps: StepAssembler) -> None:
        self.loss, self.gradients, self._numbers = float(end.numbers[0]), end.tensors, end.numbers
        self.norm, self.is_mapped = float(end.numbers[1]), bool(end.numbers[2])
        self.backward = BackwardPass(steps.observer, self.loss, 1.0, self.is_recorded)
        events, self.events = self.events, []
        self.roots = {x.label: x for x in (event.note.call.root for event in events) if x}
        self.backward.sees_layers = bool(self.roots)
        if events:
            self._add_calls(events, steps)

    @property
    def samples(self) -> dict[int, Array]:
        return read_numbers(self.note, self._numbers[1:])[2]

    def _add_calls(self, events: list[Event], steps: StepAssembler) -> None:
        """Gradients come in the reverse order of the outputs, also through a scan."""
        forward, observer = ForwardPass(steps.observer), steps.observer
        self.backward.forwards[forward] = None
        gradients, outputs = defaultdict(list), defaultdict(list)
        targets = [id(x) for x in events if x.note.call.path == TARGET]
        latest: dict[CallNote, LayerCall] = {}
        for event in events:
            part: PartNote = event.note
            note, values = part.call, event.tensors[0]
            if event.what == "gradient":
                gradients[part].append(values)
                continue
            if note not in latest or part.part in latest[note].axes:  # a scan calls it again
                name = self._name(note.root, note.path)
                if isinstance(note.facts, LossFacts):
                    name = target_name(targets.index(id(event)), len(targets))
                latest[note] = self._add_call(forward, name, event, latest)
                if observer.wants_layer(name):
                    observer.describe_settings(name, dict, note.settings)
            call, axes = latest[note], Axes(-1, 0 if np.ndim(values) > 1 else None)
            call.axes[part.part] = axes
            if observer.wants_name(call.name + part.part):
                call.add_output(values_of(values), part.part, axes)
                outputs[part].append(call)
        for part, calls in outputs.items():
            if len(calls) == len(gradients[part]):
                for call, gradient in zip(calls, reversed(gradients[part]), strict=True):
                    self._waiting.append((call, gradient, part.part))

    def _add_call(
        self, forward: ForwardPass, name: str, event: Event, latest: dict[CallNote, LayerCall]
    ) -> LayerCall:
        """`event` is of the call's first output, or for a loss of its targets and its terms."""
        note: CallNote = event.note.call
        facts, inputs = note.facts, None
        if note.inputs is not None:
            inputs = [(latest[x.call], x.part) for x in note.inputs if x.call in latest]
        if isinstance(facts, LayerFacts):
            facts = replace(facts, then=event.note.then)
        elif isinstance(facts, LossFacts):
            terms = np.asarray(event.tensors[1], np.float64)
            facts = replace(
                facts, is_summed=bool(terms.size > 2 and self.loss > 0.99 * terms.sum())
            )
        call = forward.add_call(name, facts, inputs)
        if isinstance(facts, LossFacts) and facts.loss_kind == "sparse":
            call.ids = partial(np.asarray, np.array(event.tensors[0]))
        return call

    def scaled(self, scale: float) -> BackwardPass:
        """The loss scale shows only at the update, so the gradients wait until then."""
        self.backward.scale = scale
        for call, gradient, part in self._waiting:
            self.backward.add_gradient(call, values_of(gradient), part)
        self._waiting = []
        return self.backward

    def _name(self, root: Root | None, path: str) -> str:
        """With several models, each name starts with its model's class."""
        if root is None or len(self.roots) < 2:
            return path
        return root.label + (path if path.startswith(":") else f"/{path}")

    def named(self, note: TreeNote) -> list[NamedWeight]:
        """A weight belongs to the model that has most of the tree's paths and shapes."""
        found = [(root, _paths_in(root, note)) for root in self.roots.values()]
        found.sort(key=lambda pair: pair[1].count(None))
        named = []
        for place, path in enumerate(note.paths):
            root, own = next(((x, its[place]) for x, its in found if its[place]), (None, None))
            layer, _, label = (own or path).rpartition("/")
            axis = -1 if root and label in ("kernel", "bias", "embedding") else None
            owner = self._name(root, layer) if root and layer else None
            name = self._name(root, own) if own else path
            named.append((name, WeightFacts(owner, weight_purpose(label), axis)))
        if len({name for name, _ in named}) < len(named):  # as with two models of one class
            plain = (WeightFacts(purpose=facts.purpose) for _, facts in named)
            return list(map(NamedWeight, note.paths, plain))
        return [NamedWeight(*each) for each in named]


def _paths_in(root: Root, tree: TreeNote) -> list[str | None]:
    """Each weight's path in a model: the longest end of its path in the tree that fits, or None."""
    found = []
    for path, shape in zip(tree.paths, tree.shapes, strict=True):
        ends = (path.split("/", count)[-1] for count in range(path.count("/") + 1))
        found.append(next((end for end in ends if root.weights.get(end) == shape), None))
    return found
