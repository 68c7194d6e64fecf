"""Pairs the outputs of two steps' layers: by name, by value, by their weights, and last by place.

Values pair all that lies before a slip. The rest is a guess, which can be wrong where two ports cut
the same work into layers differently. So a guess that differs is dropped if what follows agrees.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile

import numpy as np

from gradsight._core.tensors import INPUT, OUTPUT, TARGET, Array, is_data
from .functions import FORMS, Function, slope
from .layouts import Layout, error_between, layouts
from .matching import Item, layout_for, matches, nearness
from .side import Key, Side
from .weights import WeightPair, same_model

_GROSS = 0.05  # two different things differ by more than this
_MOST_OPS = 4  # that a layer of a graph may run after its last weight
_HEALED = 0.01  # what follows must differ by less than this share of the guess's error


@dataclass(frozen=True, eq=False)
class OutputPair:
    own: Key
    other: Key
    layout: Layout | None  # None if the sizes differ
    is_certain: bool = False  # paired by name, and so never dropped
    # An activation function that only the other side's layer includes, to be applied to this one.
    own_function: Function | None = None
    other_function: Function | None = None

    def outputs(self, a: Side, b: Side) -> tuple[Array, Array]:
        """Both outputs in a's layout, after any activation function that one of them lacks."""
        own, other = self._as_recorded(a, b)
        if self.own_function:
            own = self.own_function(own.astype(np.float64))
        elif self.other_function:
            other = self.other_function(other.astype(np.float64))
        return own, other

    def gradients(self, a: Side, b: Side) -> tuple[Array, Array] | None:
        """Both gradients in a's layout, before any activation function that one output lacks."""
        own, other = a.gradient(self.own), b.gradient(self.other)
        if own is None or other is None or other.shape != b.tensors[self.other].shape:
            return None
        other = self.layout(other) if self.layout else other
        if self.own_function:
            other = other * slope(self.own_function, a.tensors[self.own].astype(np.float64))
        elif self.other_function:
            own = own * slope(self.other_function, self._as_recorded(a, b)[1].astype(np.float64))
        return own, other

    def _as_recorded(self, a: Side, b: Side) -> tuple[Array, Array]:
        other = b.tensors[self.other]
        return a.tensors[self.own], self.layout(other) if self.layout else other


def pair_outputs(
    a: Side, b: Side, weights: Sequence[WeightPair], names: Mapping[str, str]
) -> list[OutputPair]:
    """The pairs of outputs and states, in a's forward order."""
    matcher = _OutputMatcher(a, b, weights)
    for name, other in names.items():
        matcher.by_layers(a.outputs_of(name), b.outputs_of(other), is_certain=True)
    if same_model(a, b):
        matcher.by_name()
    else:
        matcher.by_value()
        matcher.by_weights()
        for key in a.outputs:
            if key in b.tensors and not key[0].startswith(":"):
                matcher.by_layers([key], [key])
        matcher.by_ends()
        matcher.by_place()
    return matcher.without_wrong_guesses()


class _OutputMatcher:
    """Each `by_` method adds pairs among the outputs that are still free."""

    def __init__(self, a: Side, b: Side, weights: Sequence[WeightPair]) -> None:
        self.a, self.b, self._weights = a, b, weights
        self._pairs: dict[Key, OutputPair] = {}  # by a's key
        self._taken: set[Key] = set()  # b's
        # The permutations that paired weights needed along some axis.
        self._orders = [x for each in weights if each.layout for _, x in each.layout.orders]
        # The outputs of the layers that have weights.
        self._weighted = {
            side: {key for x in side.weights for key in side.outputs_of(side.weight(x).layer)}
            for side in (a, b)
        }

    def _add(self, pair: OutputPair) -> None:
        self._pairs[pair.own] = pair
        self._taken.add(pair.other)

    def _is_free(self, own: Key, other: Key) -> bool:
        return own not in self._pairs and other not in self._taken and own[1] == other[1]

    def _error(self, pair: OutputPair) -> float:
        return error_between(*pair.outputs(self.a, self.b))

    def _guess(self, own: Key, other: Key) -> OutputPair:
        """The pair in the layout that fits best.

        Features may be in the order of the next kernel's rows.
        """
        layout = layout_for(_item(self.a, own), _item(self.b, other))[1]
        pair = OutputPair(own, other, layout)
        if not (layout and layout.shape):
            return pair
        orders = (order for order in self._orders if len(order) == layout.shape[-1])
        moved = (replace(pair, layout=replace(layout, orders=((-1, x),))) for x in orders)
        return min([pair, *moved], key=self._error) if self._orders else pair

    def by_name(self) -> None:
        for key in self.a.outputs:
            if key in self.b.tensors and self._is_free(key, key):
                own, other = self.a.tensors[key], self.b.tensors[key]
                plain = Layout.plain(other, own.shape) if own.shape == other.shape else None
                self._add(OutputPair(key, key, plain or self._guess(key, key).layout, True))

    def by_value(self) -> None:
        """Pair equal tensors. Data goes first, since a layer may hand on its input as it is."""
        for kind, only_data in (("activation", True), ("activation", False), ("state", False)):
            own = [x for x in self.a.outputs if x not in self._pairs]
            other = [x for x in self.b.outputs if x not in self._taken]
            own, other = (
                [x for x in keys if x[1] == kind and (is_data(*x) or not only_data)]
                for keys in (own, other)
            )
            items = [_item(self.a, x) for x in own], [_item(self.b, x) for x in other]
            for i, j, layout in matches(*items):
                self._add(OutputPair(own[i], other[j], layout))

    def by_weights(self) -> None:
        """Pair the outputs of layers whose weights are paired.

        A graph has an op for each weight of a layer, and the last of them gives its output.
        """
        partners: dict[str | None, list[str | None]] = {}
        fused = set()  # layers that do the work of several on the other side
        for pair in self._weights:
            layer = self.a.weight(pair.own.name).layer
            partners.setdefault(layer, []).append(self.b.weight(pair.other.name).layer)
            if pair.own.is_slice or pair.other.is_slice:
                fused.add(layer)
        last_first = sorted(partners, key=partial(_last_place, self.a), reverse=True)
        served: set[str | None] = set()
        for layer in (layer for layer in last_first if layer not in fused):
            other = max(partners[layer], key=partial(_last_place, self.b))
            if other not in served:
                served.add(other)
                own, its = self.a.outputs_of(layer), self.b.outputs_of(other)
                if len(own) == len(its) == 1:
                    own, its = self._ends_of_layers(own[0], its[0])
                self.by_layers(own, its)
        for layer, others in partners.items():  # ports differ in which projections are layers
            own_name, other_name = _attention_at(self.a, layer), _attention_at(self.b, others[0])
            self.by_layers(self.a.outputs_of(own_name), self.b.outputs_of(other_name))

    def _ends_of_layers(self, own: Key, other: Key) -> tuple[list[Key], list[Key]]:
        """The two outputs, with one of them moved on by a few ops if that fits better.

        A normalisation in a graph goes on for some ops after its last weight.
        """
        ways = [(x, other) for x in self._ops_after(self.a, own)]
        ways += [(own, x) for x in self._ops_after(self.b, other)]
        free = [way for way in [(own, other), *ways] if self._is_free(*way)]
        if ways and free and own not in self._pairs:
            own, other = min(free, key=lambda way: self._error(self._guess(*way)))
        return [own], [other]

    def _ops_after(self, side: Side, key: Key) -> list[Key]:
        following = side.outputs[side.places[key] + 1 :][:_MOST_OPS]
        own = takewhile(lambda each: each not in self._weighted[side], following)
        return [each for each in own if side.layer(each[0]).role in ("add", "subtract", "multiply")]

    def by_layers(self, own: list[Key], other: list[Key], is_certain: bool = False) -> None:
        """Pair each of `own` with the free one of `other` that differs least from it."""
        for key in own:
            fitting = [x for x in other if x[1] == key[1] and x not in self._taken]
            if len(own) > 1 or len(other) > 1:
                fitting = [
                    x for x in fitting if _shapes_fit(self.a.tensors[key], self.b.tensors[x])
                ]
            if key not in self._pairs and fitting:
                pairs = filter(None, (self._across_activation(key, x) for x in fitting))
                if pair := min(pairs, key=self._error, default=None):
                    self._add(replace(pair, is_certain=is_certain))

    def _across_activation(self, own: Key, other: Key) -> OutputPair | None:
        """A pair of two layers, of which only one may include its activation function.

        Where the other is followed by an activation layer, that layer's output may be paired too.
        """
        own_function, other_function = (
            _fused_activation(self.a, own),
            _fused_activation(self.b, other),
        )
        if bool(own_function) == bool(other_function):
            return self._guess(own, other)
        bare, key = (self.b, other) if own_function else (self.a, own)
        function = bare.layer(key[0]).then
        if following := _activation_layer_after(bare, key):
            function = bare.layer(following[0]).activation
            after = self._guess(own, following) if own_function else self._guess(following, other)
            if own_function or function != other_function or function not in FORMS:
                return after if self._is_free(after.own, after.other) else None
            if self._is_free(following, other):  # a slip in the layer itself then shows there first
                self._pairs[following] = after
        elif function is None and any(key[0] in _inputs_of(bare, x) for x in self._weighted[bare]):
            return self._guess(own, other)  # it goes on to the next layer as it is
        forms = FORMS.get(function or own_function or other_function or "", [])
        shapes = self.a.tensors[own].shape, self.b.tensors[other].shape
        ways: Sequence[Layout | None] = layouts(*shapes) or [None]
        plain = [OutputPair(own, other, way) for way in ways]
        if own_function:
            pairs = [replace(pair, other_function=form) for pair in plain for form in forms]
        else:
            pairs = [replace(pair, own_function=form) for pair in plain for form in forms]
        return min(pairs, key=self._error, default=None)

    def by_ends(self) -> None:
        """Pair the models' inputs, targets and outputs, in order."""
        for end in (INPUT, TARGET, OUTPUT):
            own, other = ([x for x in side.outputs if end in x[0]] for side in (self.a, self.b))
            for key in own:
                fitting = [x for x in other if _shapes_fit(self.a.tensors[key], self.b.tensors[x])]
                if end == INPUT and len(own) == len(other) == 1:
                    fitting = other
                self.by_layers([key], [x for x in fitting if x not in self._taken][:1])

    def by_place(self) -> None:
        """A layer without weights goes with the like one that comes next after the same pair."""
        place = -1
        for key in self.a.outputs:
            if key not in self._pairs and key not in self._weighted[self.a] and not is_data(*key):
                for other in self.b.outputs[place + 1 :]:
                    if other in self._weighted[self.b] or other in self._taken:
                        break
                    if self._is_free(key, other) and self._are_alike(key, other):
                        self._add(self._guess(key, other))
                        break
            if key in self._pairs:
                place = self.b.places[self._pairs[key].other]

    def _are_alike(self, own: Key, other: Key) -> bool:
        one, two = self.a.layer(own[0]), self.b.layer(other[0])
        if is_data(*other) or (one.role and two.role and one.role != two.role):
            return False
        return _shapes_fit(self.a.tensors[own], self.b.tensors[other])

    def without_wrong_guesses(self) -> list[OutputPair]:
        """The pairs in a's order, less the guesses that differ while what follows agrees."""
        pairs = sorted(self._pairs.values(), key=lambda pair: self.a.places[pair.own])
        if all(pair.is_certain for pair in pairs):
            return pairs
        errors = {pair: self._error(pair) for pair in pairs}
        computed = [pair for pair in pairs if not is_data(*pair.own)]
        own_loss, other_loss = (np.array(x.snapshot.loss, float) for x in (self.a, self.b))
        loss_error = error_between(own_loss, other_loss) if np.isfinite(own_loss) else np.inf

        def is_wrong(pair: OutputPair) -> bool:
            near = nearness(self.a.tensors[pair.own], self.b.tensors[pair.other])
            has_weights = (
                pair.own in self._weighted[self.a] and pair.other in self._weighted[self.b]
            )
            is_likely = has_weights or is_data(*pair.own)
            if pair.is_certain or errors[pair] <= max(near, _GROSS * is_likely):
                return False
            if pair.own[0].startswith(TARGET) or computed[-1:] in ([], [pair]):
                return loss_error <= near * _HEALED  # a loss hides much, so it must agree well
            own, other = self.a.downstream(pair.own[0]), self.b.downstream(pair.other[0])
            later = [x for x in computed if x.own[0] in own or x.other[0] in other]
            least = min(errors[each] for each in [*later, computed[-1]])
            return least <= min(errors[pair], 1) * max(_HEALED, near)

        return [pair for pair in pairs if not is_wrong(pair)]


def _item(side: Side, key: Key) -> Item:
    return Item(side.tensors[key], side.gradient(key), side.places[key] / len(side.outputs))


def _shapes_fit(own: Array, other: Array) -> bool:
    return bool(layouts(own.shape, other.shape))


def _last_place(side: Side, layer: str | None) -> int:
    return max(map(side.places.__getitem__, side.outputs_of(layer)), default=-1)


def _attention_at(side: Side, layer: str | None) -> str | None:
    """The attention layer that is this layer, or holds it."""
    names = (layer, re.sub(r"[./][^./]*$", "", layer)) if layer else ()
    return next((name for name in names if side.layer(name).role == "attention"), None)


def _inputs_of(side: Side, key: Key) -> tuple[str, ...]:
    return tuple(side.snapshot.facts.get(key[0], {}).get("inputs", ()))


def _fused_activation(side: Side, key: Key) -> str | None:
    """The activation function that a dense or convolutional layer ends with."""
    facts = side.layer(key[0])
    is_fused = facts.role in ("product", "convolution", "separable") and ":logits" not in key[0]
    return facts.activation if is_fused and facts.activation != "linear" else None


def _activation_layer_after(side: Side, key: Key) -> Key | None:
    following = side.outputs[side.places[key] + 1 :][:1]
    if following and key[0] in side.fed_by(following[0][0]):
        facts = side.layer(following[0][0])
        if facts.role == "activation" or (
            facts.role is None and facts.is_library and facts.activation
        ):
            return following[0]
    return None
