"""Pairs the weights of two steps: by name, by value, through their kernels, and last by place."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher
from itertools import product
from typing import Any

import numpy as np

from gradsight._core.tensors import Array
from .layouts import Layout, error_between, layouts, sums_along
from .matching import Item, layout_for, matches, nearness
from .side import Side

_MOST_FUSED = 64  # times as large as one of its parts that a fused weight may be


@dataclass(frozen=True, eq=False)
class Part:
    """A weight, or some of it, such as the queries' rows of a fused projection."""

    name: str
    index: Any = ...
    addends: tuple[str, ...] = ()  # weights that add to it, as PyTorch's two biases of an LSTM do

    @property
    def is_slice(self) -> bool:
        return self.index is not ... and isinstance(self.index[0], slice)

    def of(self, side: Side, kind: str) -> Array | None:
        if (values := side.tensors.get((self.name, kind))) is None:
            return None
        if kind == "weight":
            values = sum((side.tensors[name, kind] for name in self.addends), values)
        return values[self.index]


@dataclass(frozen=True, eq=False)
class WeightPair:
    own: Part
    other: Part
    layout: Layout | None  # None if the sizes differ
    # The layout that the layers' axes and gates call for, where the values have another.
    expected: Layout | None = field(default=None, kw_only=True)

    def tensors(self, a: Side, b: Side, kind: str) -> tuple[Array | None, Array | None]:
        """Both tensors of this kind, in a's layout."""
        own, other = self.own.of(a, kind), self.other.of(b, kind)
        if self.layout and other is not None:
            other = self.layout(other)
        return own, other


def same_model(a: Side, b: Side) -> bool:
    """Whether names can be trusted: both have the same weights under the same ones.

    A frozen weight is in no snapshot, so one side may have fewer.
    """
    own, other = ({x: side.tensors[x, "weight"].shape for x in side.weights} for side in (a, b))
    is_within = own.items() <= other.items() or other.items() <= own.items()
    return a.framework == b.framework and is_within


def pair_weights(a: Side, b: Side, names: Mapping[str, str]) -> list[WeightPair]:
    matcher = _WeightMatcher(a, b)
    matcher.by_name(names)
    if same_model(a, b):
        matcher.by_name({name: name for name in a.weights}, is_plain=True)
    for kernels in (True, False):
        if not kernels:
            matcher.by_kernels()
        matcher.by_value("weight", kernels)
        matcher.by_slices(kernels)
        matcher.by_value("weight_grad", kernels)
        if a.framework == b.framework:
            matcher.by_name({name: name for name in matcher.left(a, kernels)}, same_shapes=True)
        matcher.by_place(kernels)
    return [replace(pair, expected=_expected_layout(pair, a, b)) for pair in matcher.pairs]


class _WeightMatcher:
    """Each `by_` method adds pairs among the weights that are left.

    With `kernels` a method works on the matrices, and without on biases and other vectors.
    """

    def __init__(self, a: Side, b: Side) -> None:
        self.a, self.b = a, b
        self.pairs: list[WeightPair] = []
        self._left = {side: dict.fromkeys(side.weights) for side in (a, b)}

    def left(self, side: Side, kernels: bool) -> list[str]:
        return [name for name in self._left[side] if _is_kernel(side, name) == kernels]

    def _add(self, own: Part, other: Part, layout: Layout | None) -> None:
        self.pairs.append(WeightPair(own, other, layout))
        self._left[self.a].pop(own.name, None)
        self._left[self.b].pop(other.name, None)

    def _add_whole(self, name: str, other: str) -> None:
        items = _item(self.a, Part(name)), _item(self.b, Part(other))
        found = next(matches(items[:1], items[1:], may_reorder=True), None)
        self._add(Part(name), Part(other), found[2] if found else layout_for(*items)[1])

    def by_name(
        self, names: Mapping[str, str], is_plain: bool = False, same_shapes: bool = False
    ) -> None:
        """Pair the weights that `names` maps to each other.

        Equal shapes keep their layout with `is_plain` or `same_shapes`. The latter skips the rest.
        """
        for name, other in names.items():
            if name in self._left[self.a] and other in self._left[self.b]:
                own, its = self.a.tensors[name, "weight"], self.b.tensors[other, "weight"]
                if own.shape == its.shape and (is_plain or same_shapes):
                    self._add(Part(name), Part(other), Layout.plain(its, own.shape))
                elif not same_shapes:
                    self._add_whole(name, other)

    def by_value(self, kind: str, kernels: bool) -> None:
        own, other = (
            [Part(x) for x in self.left(side, kernels) if (x, kind) in side.tensors]
            for side in (self.a, self.b)
        )
        items = [_item(self.a, x, kind) for x in own], [_item(self.b, x, kind) for x in other]
        for i, j, layout in matches(*items, may_reorder=True):
            self._add(own[i], other[j], layout)

    def by_slices(self, kernels: bool) -> None:
        """Pair a weight with a slice of one that fuses several, on either side."""
        for whole_side, part_side in ((self.a, self.b), (self.b, self.a)):
            wholes = {x: _Slices(whole_side, x) for x in self.left(whole_side, kernels)}
            for name in self.left(part_side, kernels):
                small = part_side.tensors[name, "weight"]
                for window in (x for slices in wholes.values() for x in slices.holding(small)):
                    part = Part(name)
                    own, other = (window, part) if whole_side is self.a else (part, window)
                    items = [_item(self.a, own)], [_item(self.b, other)]
                    if found := next(matches(*items, may_reorder=True), None):
                        self._add(own, other, found[2])
                        break

    def by_kernels(self) -> None:
        """Pair the biases of paired kernels, split and reordered as the kernels' neurons are.

        The values of a bias of zeros could not show that.
        """
        found, biases = [], {side: self._biases(side) for side in (self.a, self.b)}
        for pair in self.pairs:
            own = _bias_places(self.a, pair.own, biases[self.a])
            other = _bias_places(self.b, pair.other, biases[self.b])
            if not (own and other and pair.layout):
                continue
            (name, places), (other_name, others) = own, other
            others = pair.layout(others)
            # One element for each neuron. All the others of that neuron must agree with it.
            firsts = tuple(slice(1 if stride == 0 else None) for stride in places.strides)
            if (others == others[firsts]).all():
                distinct, where = np.unique(places[firsts], return_index=True)
                found.append((name, distinct, other_name, others[firsts].ravel()[where]))
        # Biases that pair with the same elements of one partner add up to them.
        sharers = defaultdict(list)
        for name, places, other_name, others in found:
            sharers[self.a, name, np.sort(places).tobytes()].append(other_name)
            sharers[self.b, other_name, np.sort(others).tobytes()].append(name)
        for name, places, other_name, others in found:
            own_sharers = sharers[self.b, other_name, np.sort(others).tobytes()]
            other_sharers = sharers[self.a, name, np.sort(places).tobytes()]
            self._add(
                _bias_part(self.a, name, places, own_sharers),
                _bias_part(self.b, other_name, others, other_sharers),
                Layout((0,), places.shape),
            )

    def _biases(self, side: Side) -> dict[str | None, list[str]]:
        found = defaultdict(list)
        for name in self._left[side]:
            if side.weight(name).purpose == "bias":
                found[side.weight(name).layer].append(name)
        return found

    def by_place(self, kernels: bool) -> None:
        """Constants, and weights that differ, go with those that lie between the same pairs."""
        own, other = self._spots(self.a, kernels), self._spots(self.b, kernels)
        costs = []
        for (name, spot), (other_name, other_spot) in product(own.items(), other.items()):
            one, two = self.a.tensors[name, "weight"], self.b.tensors[other_name, "weight"]
            if one.size and layouts(one.shape, two.shape):
                is_unlike = bool(one.flat[0] != two.flat[0])
                apart = [abs(x - y) for x, y in zip(spot, other_spot, strict=True)]
                costs.append((apart[0], is_unlike, apart[1], spot, name, other_name))
        for *_, name, other_name in sorted(costs):
            if name in self._left[self.a] and other_name in self._left[self.b]:
                items = _item(self.a, Part(name)), _item(self.b, Part(other_name))
                self._add(Part(name), Part(other_name), layout_for(*items)[1])

    def _spots(self, side: Side, kernels: bool) -> dict[str, tuple[int, int]]:
        """The position of each weight that is left, as two counts.

        They are the paired kernels before it, and the weights left over since the last of those.
        """
        counts: defaultdict[str, int] = defaultdict(int)
        for pair in self.pairs:
            counts[(pair.own if side is self.a else pair.other).name] += 1
        spots, paired, since, left = {}, 0, 0, set(self.left(side, kernels))
        for name in side.weights:
            if name in left:
                spots[name], since = (paired, since), since + 1
            elif counts[name] and _is_kernel(side, name):
                paired, since = paired + counts[name], 0
        return spots


class _Slices:
    """The running sums of a weight's slices, by which a stretch of them is found."""

    def __init__(self, side: Side, name: str) -> None:
        self._name, self._values = name, side.tensors[name, "weight"]
        self._sums: dict[int, Array] = {}

    def holding(self, small: Array) -> Iterator[Part]:
        """Along each axis, the stretch of slices whose sum is that of `small`, if any."""
        whole = self._values
        if not small.size < whole.size <= _MOST_FUSED * small.size:
            return
        for axis, slices in enumerate(whole.shape):
            length, rest = divmod(small.size * slices, whole.size)
            if rest:
                continue
            if axis not in self._sums:
                self._sums[axis] = np.append(0, sums_along(whole, axis).cumsum())
            starts = np.unique(
                [*range(0, slices - length + 1, length), *range(slices - length, 0, -length)]
            )
            totals = self._sums[axis][starts + length] - self._sums[axis][starts]
            apart = np.abs(totals - small.sum(dtype=np.float64))
            if apart.min() <= nearness(whole, small) * np.linalg.norm(small.ravel()) / 4:
                start = int(starts[apart.argmin()])
                yield Part(self._name, (*[slice(None)] * axis, slice(start, start + length)))


def _is_kernel(side: Side, name: str) -> bool:
    return side.tensors[name, "weight"].ndim > 1 and side.weight(name).purpose != "bias"


def _item(side: Side, part: Part, kind: str = "weight") -> Item:
    values = part.of(side, kind)
    assert values is not None
    place = side.place_of_weight(part.name) / max(len(side.outputs), 1)
    return Item(values, part.of(side, "weight_grad"), place)


def _bias_places(
    side: Side, kernel: Part, biases: Mapping[str | None, Sequence[str]]
) -> tuple[str, Array] | None:
    """The kernel's bias, and for each element of the kernel the place of its neuron's bias."""
    facts, shape = side.weight(kernel.name), side.tensors[kernel.name, "weight"].shape
    if not _is_kernel(side, kernel.name) or not biases.get(facts.layer):
        return None
    likeness = SequenceMatcher(b=kernel.name.replace("weight", "bias").replace("kernel", "bias"))

    def similarity(name: str) -> float:
        likeness.set_seq1(name)
        return likeness.ratio()

    name = max(biases[facts.layer], key=similarity)
    bias = side.tensors[name, "weight"]
    axis = (-1 if facts.unit_axis is None else facts.unit_axis) % len(shape)
    places = np.arange(bias.size, dtype=np.int32).reshape(bias.shape)
    if side.gates(kernel.name) and bias.shape == (2, shape[axis]):  # a GRU's, for both kernels
        places = places[int(facts.purpose == "recurrent")]
    if places.shape != shape[axis + 1 - places.ndim : axis + 1]:
        return None
    places = places.reshape(*places.shape, *[1] * (len(shape) - axis - 1))
    return name, np.broadcast_to(places, shape)[kernel.index]


def _bias_part(side: Side, name: str, places: Array, sharers: Sequence[str]) -> Part:
    index = np.unravel_index(places, side.tensors[name, "weight"].shape)
    return Part(name, index, tuple(each for each in dict.fromkeys(sharers) if each != name))


def _expected_layout(pair: WeightPair, a: Side, b: Side) -> Layout | None:
    """The layout that the layers' axes and gates call for, if the values paired in another.

    A square kernel that was not transposed, or gates left in their order, match all the same.
    """
    own, other = pair.own.of(a, "weight"), pair.other.of(b, "weight")
    axis, other_axis = a.weight(pair.own.name).unit_axis, b.weight(pair.other.name).unit_axis
    if own is None or other is None or axis is None or other_axis is None or not pair.layout:
        return None
    if not own.ndim == other.ndim == 2:
        return None
    axes = (0, 1) if axis % 2 == other_axis % 2 else (1, 0)
    if other.transpose(axes).shape != own.shape:
        return None
    orders = dict(pair.layout.orders)
    gates, other_gates = a.gates(pair.own.name), b.gates(pair.other.name)
    if gates and sorted(gates) == sorted(other_gates) and not own.shape[axis] % len(gates):
        blocks = np.arange(own.shape[axis]).reshape(len(gates), -1)
        orders[axis % 2] = blocks[[other_gates.index(gate) for gate in gates]].ravel()
    expected = Layout(axes, own.shape, tuple(orders.items()))
    return expected if error_between(pair.layout(other), expected(other)) else None
