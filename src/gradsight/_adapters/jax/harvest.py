"""Evaluates a jaxpr, as it is traced again, and gathers what its marks say as further results."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import jax
from jax import numpy as jnp
from jax.extend.core import Literal, jaxprs_in_params

from gradsight._capture import provenance
from gradsight._capture.patches import temporarily
from . import compat
from .marks import MARK, OF_THE_STEP, TreeNote, What, results
from .optimizers import NUMBERS, norm_of

CALLS = "jit", "closed_call", "remat2"
# What a loop may still do to its new weights: cast them, clip them, or keep the old ones.
_AFTER_UPDATE = {"convert_element_type", "select_n", "clamp", "max", "min", "sharding_constraint"}
_AFTER_UPDATE |= {"_where", "clip", "copy"}
_FUNCTIONS = {"relu": "relu", "tanh": "tanh", "logistic": "sigmoid", "silu": "silu"}
_found: WeakKeyDictionary[Any, frozenset[str]] = WeakKeyDictionary()


@jax.tree_util.register_dataclass
@dataclass
class Event:
    """What one mark said in one run."""

    note: Any = field(metadata={"static": True})
    what: What = field(metadata={"static": True})
    numbers: Any = None  # a vector, which every step has
    tensors: Sequence[Any] = ()  # only a recorded one


@jax.tree_util.register_dataclass
@dataclass
class Loop:
    """A scan's events, whose values are stacked."""

    turns: range = field(metadata={"static": True})
    events: list["Event | Loop"]


def marks_in(jaxpr: Any) -> frozenset[str]:
    if jaxpr not in _found:
        _found[jaxpr] = frozenset().union(*map(_marks_of, jaxpr.eqns))
    return _found[jaxpr]


def _marks_of(equation: Any) -> frozenset[str]:
    if equation.primitive is MARK:
        return frozenset([equation.params["what"]])
    return frozenset().union(*map(marks_in, jaxprs_in_params(equation.params)))


def name_of(equation: Any) -> str:
    return equation.params["name"] if equation.primitive.name == "jit" else equation.primitive.name


def sampled(shapes: Sequence[tuple[int, ...]]) -> Iterator[tuple[int, int]]:
    """The places of the gradients that tell passes apart, each with the stride of its sample."""
    sizes = [math.prod(shape) for shape in shapes]
    places = provenance.choose_probes(range(len(sizes)), sizes)
    return ((place, provenance.stride_for(sizes[place])) for place in places)


@dataclass
class _Lineage:
    """What each of some weights has become so far."""

    event: Event
    before: Sequence[Any]
    versions: list[list[Any]]  # for each weight: after its update, and after each later op
    is_by_hand: bool = False  # no function of a library has applied an update to them


class Harvest:
    """The events of a jaxpr, or of a scan's body. Calls are inlined, so a value keeps its id."""

    def __init__(self, is_recording: bool, hidden: set[str]) -> None:
        """`hidden` gets the primitives inside which a step's marks cannot be reached."""
        self._is_recording, self._hidden = is_recording, hidden
        self._events: list[Event | Loop] = []
        self._norms: dict[tuple[int, ...], tuple[Any, Any]] = {}
        self._lineages: list[_Lineage] = []
        self._updated: dict[int, list[Any]] = {}  # by an updated weight's id: its versions
        self._unapplied: dict[int, list[Any]] = {}  # the same for weights that await an update
        self._outputs: dict[int, Event] = {}
        self._is_recomputing = False

    def events(self, outputs: Sequence[Any]) -> list[Event | Loop]:
        """Call last. An update by hand is the last sum with a weight that becomes an output."""
        kept = set(map(id, outputs))
        for each in self._lineages:
            returned = [[x for x in versions if id(x) in kept] for versions in each.versions]
            if each.is_by_hand:
                if not any(returned):
                    continue
                self._events.append(each.event)
            defaults = each.before if each.is_by_hand else [x[0] for x in each.versions]
            after = [x[-1] if x else y for x, y in zip(returned, defaults, strict=True)]
            each.event.tensors = [*each.before, *after] if self._is_recording else ()
        return self._events

    def evaluate(self, jaxpr: Any, constants: Sequence[Any], args: Sequence[Any]) -> list[Any]:
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *args], strict=True))

        def read(atoms: Sequence[Any]) -> list[Any]:
            return [each.val if isinstance(each, Literal) else known[each] for each in atoms]

        for equation in jaxpr.eqns:
            outputs = self._apply(equation, values := read(equation.invars))
            known.update(zip(equation.outvars, outputs, strict=True))
            self._follow(name_of(equation), values, outputs)
        return read(jaxpr.outvars)

    def _apply(self, equation: Any, values: list[Any]) -> list[Any]:
        params, name = equation.params, equation.primitive.name
        if equation.primitive is MARK:
            self.note(params["note"], params["what"], values)
            return results(params["what"], values)
        inside = _marks_of(equation)
        if not (inside & OF_THE_STEP or (inside and self._is_recording)):
            return compat.bind(equation, values)
        if name == "scan":
            return self._scan(equation, values)
        if name in CALLS:
            is_recomputing = self._is_recomputing or params.get("differentiated", False)
            with temporarily(self, _is_recomputing=is_recomputing):
                return self.evaluate(*compat.body_of(equation), values)
        if inside & OF_THE_STEP:
            self._hidden.add(name)
        return compat.bind(equation, values)

    def _scan(self, equation: Any, values: list[Any]) -> list[Any]:
        params = equation.params
        first, carried = params["num_consts"], params["num_carry"]

        def body(carry: list[Any], slices: list[Any]) -> Any:
            inner = Harvest(self._is_recording, self._hidden)
            inner._is_recomputing = self._is_recomputing
            outputs = inner.evaluate(*compat.body_of(equation), [*values[:first], *carry, *slices])
            return outputs[:carried], (outputs[carried:], inner.events(outputs))

        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        start, rest = values[first : first + carried], values[first + carried :]
        carry, (stacked, events) = jax.lax.scan(body, start, rest, **options)
        self._events.append(
            Loop(range(params["length"])[:: -1 if params["reverse"] else 1], events)
        )
        return [*carry, *stacked]

    def note(self, note: Any, what: What, values: Sequence[Any]) -> None:
        if what not in OF_THE_STEP:
            is_repeat = self._is_recomputing and what != "gradient"
            if self._is_recording and what != "tangent" and not is_repeat:
                self._events.append(event := Event(note, what, None, list(values)))
                self._outputs[id(values[0])] = event
        elif what == "apply":
            before, after = values[: len(note.shapes)], [[x] for x in values[len(note.shapes) :]]
            self._events.append(event := Event(note, what))
            applied = set(map(id, before))
            self._lineages = [
                each
                for each in self._lineages
                if not each.is_by_hand or applied.isdisjoint(map(id, each.before))
            ]
            self._lineages.append(_Lineage(event, before, after))
            self._updated |= {id(each[0]): each for each in after}
        elif what == "begin":
            self._events.append(Event(note, what, None, values if self._is_recording else ()))
            if not all(id(each) in self._unapplied for each in values):
                versions: list[list[Any]] = [[] for _ in values]
                self._lineages.append(_Lineage(Event(note, "apply"), values, versions, True))
                self._unapplied |= dict(zip(map(id, values), versions, strict=True))
        else:
            first = 1 if what == "end" else len(NUMBERS)
            self._events.append(self._of_gradients(note, what, values[:first], values[first:]))

    def _of_gradients(
        self, note: TreeNote, what: What, numbers: Sequence[Any], gradients: Sequence[Any]
    ) -> Event:
        """An event with these numbers, the norm, whether `vmap` added an axis, and the samples."""
        if (key := tuple(map(id, gradients))) not in self._norms:
            flat = [
                (jnp.ravel(gradients[i]), math.prod(note.shapes[i]), x)
                for i, x in sampled(note.shapes)
            ]
            samples = [values[:size:stride].real for values, size, stride in flat]
            is_mapped = tuple(map(jnp.shape, gradients)) != note.shapes
            self._norms[key] = gradients, [norm_of(list(gradients)), is_mapped, *samples]
        parts = [*map(jnp.mean, numbers), *self._norms[key][1]]
        vector = jnp.concatenate([jnp.ravel(each).astype(jnp.float32) for each in parts])
        return Event(note, what, vector, list(gradients) if self._is_recording else ())

    def _follow(self, name: str, values: list[Any], outputs: list[Any]) -> None:
        """Note an activation function on a layer's output, or what an op makes of a weight."""
        event = self._outputs.get(id(values[0])) if name in _FUNCTIONS else None
        if event and event.what == "output":
            event.note.then = _FUNCTIONS[name]
        is_sum = name in ("add", "sub")
        if is_sum or name in _AFTER_UPDATE:
            for value in values:
                versions = (self._unapplied if is_sum else self._updated).get(id(value))
                if versions is not None and jnp.shape(value) == jnp.shape(outputs[0]):
                    versions.append(outputs[0])
                    self._updated[id(outputs[0])] = versions
