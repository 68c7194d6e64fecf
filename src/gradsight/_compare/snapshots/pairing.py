"""All the pairs of two steps, and what is left over."""

from collections.abc import Mapping

from gradsight._core.errors import GradsightError, counted
from .activations import pair_outputs
from .side import Side
from .weights import pair_weights

_LEAST_PAIRED = 0.8  # of the weights that each side trains


class Pairing:
    def __init__(self, a: Side, b: Side, names: Mapping[str, str]) -> None:
        self.a, self.b = a, b
        self.weights = pair_weights(a, b, names)
        self.weights.sort(key=lambda pair: a.place_of_weight(pair.own.name))
        if not self.weights:
            is_kept = a.weights and b.weights
            raise GradsightError(
                "The two steps have no weight in common, by name, value or shape, so there is "
                "nothing to compare. "
                + ("Pair some with names=." if is_kept else "Raise memory=, so that they are kept.")
            )
        self.outputs = pair_outputs(a, b, self.weights, names)
        paired = {a: {x.own.name for x in self.weights}, b: {x.other.name for x in self.weights}}
        # The weights of each side that have no partner.
        self.alone = {side: [x for x in side.weights if x not in paired[side]] for side in (a, b)}

    def unpaired(self) -> list[str]:
        paired = {self.a: {x.own for x in self.outputs}, self.b: {x.other for x in self.outputs}}
        found = []
        for side, keys in paired.items():
            found += [key[0] for key in side.outputs if key not in keys] + self.alone[side]
            found += [name for name, _ in side.snapshot.unkept]
        return list(dict.fromkeys(found))

    def shortfall(self) -> str:
        """Why agreement would mean little, or ""."""
        for label, (side, alone) in zip("ab", self.alone.items(), strict=True):
            trained = [x for x in side.all_weights if (x, "weight_grad") in side.snapshot]
            compared = [x for x in trained if x not in alone and (x, "weight_grad") in side.tensors]
            if len(compared) < _LEAST_PAIRED * len(trained):
                cure = "Raise memory=." if side.snapshot.unkept else "Pair the others with names=."
                return (
                    f"Too little was paired to say that they agree: {len(compared)} of the "
                    f"{counted(len(trained), 'weight')} that {label} trains. {cure}"
                )
        return ""
