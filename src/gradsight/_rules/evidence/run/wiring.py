"""The model's layers and what joins them, as far as a run tells."""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from gradsight._core.facts import TensorFacts
from gradsight._core.roles import LayerRole
from gradsight._core.tensors import Array
from .history import Curve, History, Series

_END = re.compile(r":(input|output|target)(?=$|[:#])")


class Wiring:
    """Which recorded output feeds which, and which weights each layer owns.

    Outside sessions, an op between two layers hides that they are joined.
    """

    def __init__(self, history: History) -> None:
        self._history = history
        self.names = history.names("activation")
        self._known = set(self.names)
        self.users: dict[str, list[str]] = defaultdict(list)
        self.weights: dict[str, list[str]] = defaultdict(list)
        for name in self.names:
            for source in self.sources(name):
                self.users[source].append(name)
        for weight in history.names("weight"):
            self.weights[history.weight(weight).layer or ""].append(weight)

    def ends(self, role: str) -> list[str]:
        return ends(self._history, role)

    def sources(self, name: str) -> list[str]:
        inputs = self._history.facts.of(name, TensorFacts).inputs or ()
        return [each for each in dict.fromkeys(inputs) if each in self._known and each != name]

    def role(self, name: str) -> LayerRole | None:
        return self._history.layer(name).role

    def function(self, name: str) -> str | None:
        """The activation function that gave this tensor. Logits carry their layer's facts."""
        function = self._history.layer(name).activation
        return "linear" if function and name.endswith(":logits") else function

    def is_bent(self, name: str) -> bool:
        """Whether it comes out of an activation function, or goes straight into one."""
        return self.function(name) not in (None, "linear") or bool(self._history.layer(name).then)

    def biases(self, layer: str) -> list[str]:
        return [name for name in self.weights[layer] if not self._history.is_kernel(name)]

    def kernels(self, layer: str) -> list[str]:
        return [name for name in self.weights[layer] if self._history.is_kernel(name)]

    def values(self, name: str) -> Series:
        return self._history[name, "activation"]

    def behind_reshapes(self, name: str) -> str:
        for _ in self.names:
            if not (self.role(name) == "copy" and self.sources(name)):
                break
            name = self.sources(name)[0]
        return name


def ends(history: History, role: str) -> list[str]:
    """The models' inputs, outputs or targets, given INPUT, OUTPUT or TARGET."""
    return [name for name in history.names("activation") if end_of(name) == role]


def end_of(name: str) -> str | None:
    """INPUT, OUTPUT or TARGET, if the name is one of those."""
    found = _END.search(name)
    return found[0] if found else None


def by_neuron(
    history: History, kind: str, columns: Sequence[str], steps: Array, names: Sequence[str]
) -> dict[str, Curve]:
    """Each neuron's statistics, as (column, step, neuron), for the names of steady width.

    A wide tensor may lack some steps.
    """
    if not names:
        return {}
    found = {}
    wanted = [f"neuron_{column}" for column in columns]
    for name, rows in history.rows(kind, wanted, steps, names).items():
        rows = [row for row in rows if np.ndim(row[wanted[0]])]
        if len({len(row[wanted[0]]) for row in rows}) == 1:
            values = np.array([[row[column] for row in rows] for column in wanted], float)
            found[name] = Curve(np.array([row["step"] for row in rows]), values)
    return found
