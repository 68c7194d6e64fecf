"""One of two snapshots, as pairing needs it."""

from functools import cached_property
from typing import Any

from gradsight._core.facts import Facts, LayerFacts, TensorFacts, WeightFacts
from gradsight._core.snapshot import Snapshot
from gradsight._core.tensors import Array, is_data
from gradsight._core.walk import reachable
from .. import settings
from ..precision import FLOAT32, bits_of

Key = tuple[str, str]  # a name and a kind


class Side:
    """A snapshot's kept tensors, with its outputs and weights in forward order."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot, self.facts = snapshot, Facts(snapshot.facts)
        self.tensors: dict[Key, Array] = {
            key: values for key, values in snapshot._tensors.items() if values is not None
        }
        self.framework = snapshot.facts.get("", {}).get("framework")
        self.outputs = [key for key in self.tensors if key[1] in ("activation", "state")]
        self.places = {key: place for place, key in enumerate(self.outputs)}
        named = dict.fromkeys(name for name, kind in snapshot._tensors if kind == "weight")
        # A gate is named `weight:gate`, and is no weight of its own.
        self.all_weights = [name for name in named if name.rpartition(":")[0] not in named]
        kept = (name for name in self.all_weights if (name, "weight") in self.tensors)
        self.weights = sorted(kept, key=self.place_of_weight)

    def weight(self, name: str) -> WeightFacts:
        return self.facts.of(name, WeightFacts)

    def layer(self, name: str) -> LayerFacts:
        return self.facts.of(name, LayerFacts)

    def gradient(self, output: Key) -> Array | None:
        """The gradient at an activation or a state, if it was kept."""
        name, kind = output
        return self.tensors.get((name, f"{kind}_grad"))

    def gates(self, weight: str) -> list[str]:
        prefix = f"{weight}:"
        return [
            x.removeprefix(prefix)
            for x, kind in self.tensors
            if kind == "weight" and x.startswith(prefix)
        ]

    def outputs_of(self, layer: str | None) -> list[Key]:
        """The outputs and states of the layer's first call."""
        return self._by_layer.get(layer or "", [])

    def place_of_weight(self, name: str) -> int:
        """The place of its layer's first output in `outputs`, or -1 if that was not seen."""
        outputs = self.outputs_of(self.weight(name).layer)
        return self.places[outputs[0]] if outputs else -1

    def fed_by(self, name: str) -> tuple[str, ...]:
        facts = self.facts.of(name, TensorFacts)
        return (*(facts.sources or ()), *(facts.inputs or ()))

    def downstream(self, name: str) -> set[str]:
        """The tensors that are known to depend on it."""
        return set(reachable([name], lambda each: self._users.get(each, ()))) - {name}

    @property
    def optimizer_settings(self) -> dict[str, Any]:
        return settings.of_optimizer(
            self.snapshot.facts, self.snapshot.optimizer, self.snapshot.scalars
        )

    @cached_property
    def bits(self) -> int:
        """The lowest precision of any layer."""
        return min(
            (bits_of(self.tensors[x]) for x in self.outputs if not is_data(*x)), default=FLOAT32
        )

    @cached_property
    def _users(self) -> dict[str, list[str]]:
        users: dict[str, list[str]] = {}
        for name, _ in self.outputs:
            for source in self.fed_by(name):
                users.setdefault(source, []).append(name)
        return users

    @cached_property
    def _by_layer(self) -> dict[str, list[Key]]:
        found: dict[str, list[Key]] = {}
        for key in self.outputs:
            name = key[0]
            stem = name[:1] + name[1:].partition(":")[0]  # the colon of ":input" begins no part
            for layer in {name, stem}:
                found.setdefault(layer, []).append(key)
        return found
