"""Walks two steps' pairs in the order of cause, to the first that nothing explains."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from gradsight._core.snapshot import Snapshot
from gradsight._core.tensors import TARGET, Array, is_data
from .. import result, wording
from ..result import Comparison, Parting
from . import telling
from .activations import OutputPair
from .allowances import Allowances, of_given
from .layouts import error_between, norm
from .pairing import Pairing
from .side import Side
from .weights import WeightPair

_UNCLEAR = 0.5  # an allowance from which even a factor of 2 would pass
_GRADIENTS_AGREE = 0.05  # of a guessed pair's error, which the weights' gradients may show
_ADAM_EPSILON = 32  # Keras adds it before the first step's bias correction, and PyTorch after


class _Pair(NamedTuple):
    name: str
    other_name: str
    kind: str
    own: Array
    other: Array
    allowed: Callable[[], float]  # may be costly, and is not called once a pair has parted
    least_norm: float = 0.0  # for a sum that cancels, the size of its terms
    is_guess: bool = False


def _fixed(allowed: float) -> Callable[[], float]:
    return lambda: float(allowed)


def compare_snapshots(
    own: Snapshot, other: Snapshot, names: Mapping[str, str], rtol: float | None
) -> Comparison:
    wording.require_names(names, *([*x.names(), *x.facts] for x in (own, other)))
    with np.errstate(all="ignore"):
        return _Judge(Pairing(Side(own), Side(other), names), rtol).comparison()


class _Judge:
    def __init__(self, pairing: Pairing, rtol: float | None) -> None:
        self._pairing, self._rtol = pairing, rtol
        self.a, self.b, self._weights = pairing.a, pairing.b, pairing.weights
        self._allowances = Allowances()

    def comparison(self) -> Comparison:
        pairing = self._pairing
        rows, first = self._walk()
        if first and (suspect := self._mislaid_weight(first)):
            # Walk again with the layout that its axes call for, so that the weight parts first.
            self._weights[self._weights.index(suspect)] = replace(suspect, layout=suspect.expected)
            self._allowances = Allowances()
            rows, first = self._walk()
        table = pd.DataFrame(rows, columns=result.COLUMNS)
        shortfall = pairing.shortfall()
        summary = shortfall or telling.agreement(table)
        parting = self._parting(first, table) if first else None
        notes = telling.notes(pairing, table)
        return Comparison(parting, table, pairing.unpaired(), summary, notes, not shortfall)

    def _parting(self, first: _Pair, table: pd.DataFrame) -> Parting:
        name, other_name, kind = first.name, first.other_name, first.kind
        row = table[table["verdict"] == result.PARTS].iloc[0]
        said = [
            f"They part in {wording.stage(name, kind)}, at {wording.noun(name, other_name, kind)}."
        ]
        if math.isfinite(row.error):
            limit = "rounding explains" if self._rtol is None else "rtol is"
            said.append(f"The error is {row.error:.2g}, where {limit} {row.allowed:.2g}.")
        said += telling.cause(self._pairing, name, other_name, kind, first.own, first.other)
        message = " ".join(said)
        return Parting(self.a.snapshot.step, name, other_name, kind, float(row.error), message)

    def _walk(self) -> tuple[list[tuple[object, ...]], _Pair | None]:
        """The table's rows, and the first pair that parts."""
        rows: list[tuple[object, ...]] = []
        first, carried = None, self._allowances
        for pair in self._in_order_of_cause():
            error = error_between(pair.own, pair.other, pair.least_norm)
            allowed = math.nan
            if first is None:
                allowed = pair.allowed() if self._rtol is None else self._rtol
            if not error:
                verdict = result.SAME
            elif first:
                verdict = result.FOLLOWS
            elif error <= allowed:
                verdict = result.UNCLEAR if allowed >= _UNCLEAR else result.ROUNDING
                if pair.kind in ("activation", "state", "weight"):
                    carried.forward = max(carried.forward, error)
                elif pair.kind in ("activation_grad", "state_grad"):
                    carried.backward = max(carried.backward, error)
            elif pair.is_guess and self._weight_gradients_agree(error):
                continue  # equal outputs, of which one also feeds something else
            else:
                verdict, first = result.PARTS, pair
            step = self.a.snapshot.step
            rows.append((step, pair.name, pair.other_name, pair.kind, error, allowed, verdict))
        return rows, first

    def _in_order_of_cause(self) -> Iterator[_Pair]:
        data = [pair for pair in self._pairing.outputs if is_data(*pair.own)]
        computed = [pair for pair in self._pairing.outputs if pair not in data]
        for pair in data:
            yield self._given(
                pair.own[0], pair.other[0], "activation", *pair.outputs(self.a, self.b)
            )
        for weight in self._weights:
            own, other = weight.tensors(self.a, self.b, "weight")
            assert own is not None and other is not None
            yield self._given(weight.own.name, weight.other.name, "weight", own, other)
        yield from self._forward(computed)
        yield from self._loss(computed)
        yield from self._backward(computed)
        for weight in self._weights:
            yield from self._update(weight)
        yield from self._trained_alone()

    def _given(self, name: str, other_name: str, kind: str, own: Array, other: Array) -> _Pair:
        return _Pair(name, other_name, kind, own, other, lambda: of_given(own, other))

    def _forward(self, pairs: list[OutputPair]) -> Iterator[_Pair]:
        places = 0, 0
        for pair in pairs:
            before, places = places, (self.a.places[pair.own], self.b.places[pair.other])
            layers = max(places[0] - before[0], places[1] - before[1], 1)
            own, other = pair.outputs(self.a, self.b)
            # A function that we applied hides the digits of what was computed.
            raw = self.a.tensors[pair.own], self.b.tensors[pair.other]
            allowed = self._allowances.of_output(*raw, layers)
            yield _Pair(pair.own[0], pair.other[0], pair.own[1], own, other, _fixed(allowed))

    def _loss(self, computed: list[OutputPair]) -> Iterator[_Pair]:
        effect = 0.0
        with_gradient = (x for x in reversed(computed) if x.gradients(self.a, self.b))
        for pair in with_gradient:
            own, other = pair.outputs(self.a, self.b)
            if own.size > 1 and own.shape == other.shape:
                gradient = self.a.tensors[pair.own[0], f"{pair.own[1]}_grad"]
                effect = norm(gradient) * norm(own - other)
                self._allowances.note_predictions(
                    own, other, self.a.tensors.get((TARGET, "activation"))
                )
                break
        if self.a.snapshot.loss is not None and self.b.snapshot.loss is not None:
            own, other = (np.array(side.snapshot.loss) for side in (self.a, self.b))
            allowed = self._allowances.of_loss(own, other, effect)
            yield _Pair("loss", "loss", "scalar", own, other, _fixed(allowed))

    def _backward(self, computed: list[OutputPair]) -> Iterator[_Pair]:
        """The gradients from the loss back, each weight's after that at its layer's output."""
        waiting = list(self._weights)
        for pair in reversed(computed):
            place = self.a.places[pair.own]
            while waiting and self.a.place_of_weight(waiting[-1].own.name) > place:
                yield from self._weight_gradient(waiting.pop())
            yield from self._output_gradient(pair)
        for weight in reversed(waiting):
            yield from self._weight_gradient(weight)

    def _output_gradient(self, pair: OutputPair) -> Iterator[_Pair]:
        if gradients := pair.gradients(self.a, self.b):

            def allowed() -> float:
                return self._allowances.of_gradient(*gradients, pair.outputs(self.a, self.b))

            names = pair.own[0], pair.other[0], f"{pair.own[1]}_grad"
            yield _Pair(*names, *gradients, allowed, is_guess=not pair.is_certain)

    def _both(self, pair: WeightPair, kind: str) -> tuple[Array, Array] | None:
        """The pair's tensors of this kind, with zeros where one side has none. None if unkept."""
        own, other = pair.tensors(self.a, self.b, kind)
        unkept = self.a.snapshot._is_summarised(pair.own.name, kind)
        if unkept or self.b.snapshot._is_summarised(pair.other.name, kind):
            return None
        if own is None:
            return None if other is None else (np.zeros_like(other), other)
        return own, np.zeros_like(own) if other is None else other

    def _weight_gradient(self, pair: WeightPair) -> Iterator[_Pair]:
        if both := self._both(pair, "weight_grad"):
            allowed = self._allowances.of_gradient(*both)
            terms = max(
                self._size_of_terms(self.a, pair.own.name),
                self._size_of_terms(self.b, pair.other.name),
            )
            # The gradient of a bias before a normalisation is 0, but for the rounding of its terms.
            cancels = max(map(norm, both)) < allowed * terms
            least_norm = 2 * terms if cancels else 0.0
            names = pair.own.name, pair.other.name, "weight_grad"
            yield _Pair(*names, *both, _fixed(allowed), least_norm)

    def _size_of_terms(self, side: Side, weight: str) -> float:
        """The size of what a bias's or a scale's gradient is the sum of."""
        facts = side.weight(weight)
        if side.tensors[weight, "weight"].ndim > 1 and facts.purpose != "bias":
            return 0.0
        keys = [(name, "activation_grad") for name, _ in side.outputs_of(facts.layer)]
        if not any(key in side.tensors for key in keys):
            keys = [(x, "weight_grad") for x in side.weights if side.weight(x).layer == facts.layer]
        return max((norm(side.tensors[key]) for key in keys if key in side.tensors), default=0.0)

    def _update(self, pair: WeightPair) -> Iterator[_Pair]:
        if (updates := self._both(pair, "update")) and (weights := self._both(pair, "weight")):

            def allowed() -> float:
                gradients = self._both(pair, "weight_grad")
                return self._allowances.of_update(updates, weights, gradients, self._epsilon())

            yield _Pair(pair.own.name, pair.other.name, "update", *updates, allowed)

    def _epsilon(self) -> float:
        """How far apart two frameworks' Adam may take a gradient to be, given equal epsilons."""
        own, other = self.a.optimizer_settings, self.b.optimizer_settings
        is_alike = "beta_2" in own and own.get("epsilon") == other.get("epsilon")
        is_across = self.a.framework != self.b.framework
        return _ADAM_EPSILON * own.get("epsilon", 0.0) if is_alike and is_across else 0.0

    def _trained_alone(self) -> Iterator[_Pair]:
        """The update of each weight that only one side trains, paired with zeros."""
        alone = self._pairing.alone
        if alone[self.a] and alone[self.b]:
            return  # we may just have failed to pair them
        for side, names in alone.items():
            for name in names:
                update = side.tensors.get((name, "update"))
                if update is None or not update.any():
                    continue
                gradient = side.tensors.get((name, "weight_grad"), update)
                if norm(gradient) > 1e-4 * self._size_of_terms(side, name):
                    zeros = np.zeros_like(update)
                    own, other = (update, zeros) if side is self.a else (zeros, update)
                    yield _Pair(name, name, "update", own, other, _fixed(0))

    def _weight_gradients_agree(self, error: float) -> bool:
        pairs = (each for weight in self._weights for each in self._weight_gradient(weight))
        limit = error * _GRADIENTS_AGREE
        return all(
            error_between(x.own, x.other, x.least_norm) <= min(max(limit, x.allowed()), _UNCLEAR)
            for x in pairs
        )

    def _mislaid_weight(self, first: _Pair) -> WeightPair | None:
        """A weight of the layer that parts, whose values lie otherwise than its axes say."""
        if first.kind not in ("activation", "state"):
            return None
        for pair in (pair for pair in self._weights if pair.expected):
            own = self.a.outputs_of(self.a.weight(pair.own.name).layer)
            other = self.b.outputs_of(self.b.weight(pair.other.name).layer)
            if (first.name, first.kind) in own or (first.other_name, first.kind) in other:
                return pair
        return None
